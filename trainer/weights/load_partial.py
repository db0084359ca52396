"""--resume_from_ckpt: loading the matching tensors of a checkpoint, ours or StatePlay's, into a new model."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.loading import TOKENIZER_PREFIX
from stateplay_models.weight_files import describe_shape_differences, read_trained_weights
from trainer.weights.parameters import PATCH_EMBEDDING_PREFIX, get_named_tensors, remove_peft_wrapper

LORA_A_SUFFIX = ".lora_A.default.weight"
LORA_B_SUFFIX = ".lora_B.default.weight"
ACTION_WEIGHT_PATTERN = re.compile(r"((button|action)_embedders\.\d+|.*\.action)\.weight")  # layers that read actions


@dataclass(frozen=True)
class LoadReport:
    """Tensor names, by outcome."""

    loaded: list[str]
    missing: list[str]  # in the model, but not in the file
    ignored: list[str]  # in the file, but not in the model

    def __str__(self) -> str:
        outcomes = {"loaded": self.loaded, "left at their initial values": self.missing, "ignored": self.ignored}
        lines = [f"  {len(names)} tensors {outcome}{_format_modules(names)}" for outcome, names in outcomes.items()]
        return "\n".join(lines)


@torch.no_grad()
def load_partial(
    model: nn.Module, path: Path, skipped_prefixes: tuple[str, ...] = (), new_axis_count: int = 0
) -> LoadReport:
    """Copy the tensors in `path` to those of `model` with the same names, and merge LoRA adapters that it lacks.

    Tensors under `skipped_prefixes`, and the cache's patch embedding, keep their values. The model's last
    `new_axis_count` action channels, which the checkpoint lacks, get zero weights.
    """
    skipped_prefixes = (PATCH_EMBEDDING_PREFIX, *skipped_prefixes)
    targets = {
        name: tensor for name, tensor in get_named_tensors(model).items() if not name.startswith(skipped_prefixes)
    }
    saved = {_normalize_name(name, targets): tensor for name, tensor in read_trained_weights(path).items()}
    _apply_lora_alphas(saved, path)
    _convert_action_embedders(saved, targets)
    if new_axis_count > 0:
        _pad_action_weights(saved, new_axis_count)

    loaded_names = _copy_matching_tensors(saved, targets, path)
    loaded_names |= _merge_adapters(saved, targets, path)
    if not loaded_names:
        first_name = next(iter(saved), None)
        raise UserError(f"No tensor in {path} has the name of one in this model. The first is {first_name}.")
    return LoadReport(
        loaded=[name for name in targets if name in loaded_names],
        missing=[name for name in targets if name not in loaded_names],
        ignored=[name for name in saved if name not in loaded_names],
    )


def _normalize_name(name: str, targets: dict[str, Tensor]) -> str:
    """Convert a tensor name of DiffSynth, ComfyUI, peft or a bare tokenizer to the name in our checkpoints."""
    name = name.removeprefix("pipe.").removeprefix("dit.").removeprefix("diffusion_model.")
    name = remove_peft_wrapper(name)
    name = name.replace(".lora_down.", ".lora_A.").replace(".lora_up.", ".lora_B.")
    name = re.sub(r"(\.lora_[AB])\.weight$", r"\1.default.weight", name)
    if TOKENIZER_PREFIX + name in targets:
        return TOKENIZER_PREFIX + name
    return name


def _list_adapted_layers(saved: dict[str, Tensor]) -> list[str]:
    return [name.removesuffix(LORA_A_SUFFIX) for name in saved if name.endswith(LORA_A_SUFFIX)]


def _apply_lora_alphas(saved: dict[str, Tensor], path: Path) -> None:
    """Scale each lora_A in `saved` by its layer's alpha / rank, and remove the `.alpha` tensor.

    An adapter then has the same effect whether it is merged or continues training with alpha equal to its rank.
    """
    for layer in _list_adapted_layers(saved):
        alpha = saved.pop(f"{layer}.alpha", None)
        if alpha is None:
            continue
        if alpha.numel() != 1:
            raise UserError(f"{layer}.alpha in {path} must be a scalar, but has the shape {list(alpha.shape)}.")
        lora_a = saved[layer + LORA_A_SUFFIX]
        rank = len(lora_a)
        saved[layer + LORA_A_SUFFIX] = lora_a.float() * (alpha.item() / rank)


def _convert_action_embedders(saved: dict[str, Tensor], targets: dict[str, Tensor]) -> None:
    """Replace StatePlay's `action_embedders` [C, K] in `saved` with `button_embedders` [C, 4K], if the model has those.

    A button that is pressed in all four rows of a latent frame then adds what it added in StatePlay.
    """
    for name in list(saved):
        converted_name = name.replace("action_", "button_")
        if name.startswith("action_embedders.") and converted_name in targets:
            saved[converted_name] = saved.pop(name).repeat(1, FRAMES_PER_LATENT_FRAME) / FRAMES_PER_LATENT_FRAME


def _pad_action_weights(saved: dict[str, Tensor], new_axis_count: int) -> None:
    """Append zero input columns for new axes to each layer in `saved` that reads actions."""
    for name, weight in saved.items():
        if ACTION_WEIGHT_PATTERN.fullmatch(name):
            row_count = FRAMES_PER_LATENT_FRAME if name.startswith("button_") else 1  # table rows that the layer reads
            weight_by_row = weight.unflatten(1, (row_count, -1))
            saved[name] = F.pad(weight_by_row, (0, new_axis_count)).flatten(1)


def _copy_matching_tensors(saved: dict[str, Tensor], targets: dict[str, Tensor], path: Path) -> set[str]:
    """Copy each saved tensor to the target with its name, and return those names."""
    matching = {name: tensor for name, tensor in saved.items() if name in targets}
    differences = describe_shape_differences(matching, {name: targets[name] for name in matching})
    if differences:
        raise UserError(
            f"{path} is a checkpoint of another shape: {differences}. Check the size flags and the game's buttons."
        )
    for name, saved_tensor in matching.items():
        target = targets[name]
        values = saved_tensor.to(target.device)
        # Integer buffers hold sizes. The exception is `trained_on`, which `check_trained_on` validates.
        is_size = not values.is_floating_point() and not name.endswith("trained_on")
        if is_size and not values.equal(target):
            raise UserError(f"{name} is {values.tolist()} in {path}, but the flags make it {target.tolist()}.")
        target.copy_(values)
    return set(matching)


def _merge_adapters(saved: dict[str, Tensor], targets: dict[str, Tensor], path: Path) -> set[str]:
    """Add the adapters that the model lacks to their layers' weights, and return the names of those weights.

    The merged adapters are removed from `saved`.
    """
    merged_names = set()
    for layer in _list_adapted_layers(saved):
        weight_name = f"{layer}.weight"
        model_has_adapter = layer + LORA_A_SUFFIX in targets
        if model_has_adapter or weight_name not in targets or layer + LORA_B_SUFFIX not in saved:
            continue
        weight = targets[weight_name]
        lora_a = saved.pop(layer + LORA_A_SUFFIX).to(weight.device).float()
        lora_b = saved.pop(layer + LORA_B_SUFFIX).to(weight.device).float()
        update = lora_b @ lora_a
        if update.shape != weight.shape:
            raise UserError(
                f"{path} is a checkpoint of another shape: its LoRA for {weight_name} is {list(update.shape)}, "
                f"not {list(weight.shape)}."
            )
        weight.copy_(weight.float() + update)
        merged_names.add(weight_name)
    return merged_names


def _format_modules(names: list[str]) -> str:
    """Format the tensor count of each module, such as ": head (3), blocks/ffn (8)". All blocks are counted together."""
    if not names:
        return ""
    counts = Counter(re.sub(r"^blocks\.\d+\.", "blocks/", name).partition(".")[0] for name in names)
    return ": " + ", ".join(f"{module} ({count})" for module, count in counts.items())
