"""A model's tensors under the names that checkpoints and filters use, and the selection of those that train."""

from typing import Any

from torch import Tensor, nn

from stateplay_models.errors import UserError

PATCH_EMBEDDING_PREFIX = "frozen_patch_embedding."
ROLLOUT_PREFIX = "latent_state_rollout."
HEAD_PREFIX = "action_head."


def remove_peft_wrapper(name: str) -> str:
    """Return the name that a tensor had before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by their names in checkpoints."""
    return {remove_peft_wrapper(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def get_trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that require a gradient, by their names in checkpoints."""
    return {name: tensor for name, tensor in get_named_tensors(model).items() if tensor.requires_grad}


def extract_module_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def apply_filters(model: nn.Module, include: tuple[str, ...], exclude: tuple[str, ...]) -> None:
    """Apply --trainable_filter (`include`), then --trainable_filter_exclude. Neither unfreezes a parameter."""
    parameters = get_trainable_parameters(model)
    _validate_patterns("--trainable_filter", include, list(parameters))
    _validate_patterns("--trainable_filter_exclude", exclude, list(parameters))
    for name, parameter in parameters.items():
        is_included = not include or any(pattern in name for pattern in include)
        is_excluded = any(pattern in name for pattern in exclude)
        parameter.requires_grad_(is_included and not is_excluded)
    if not get_trainable_parameters(model):
        raise UserError(f"--trainable_filter_exclude {','.join(exclude)} leaves nothing to train.")


def get_dit_blocks(model: nn.Module) -> list[Any]:
    """Return the DiT's blocks, or an empty list for a model without a DiT."""
    return list(getattr(model, "blocks", ()))


def get_backbone_names(model: nn.Module) -> frozenset[str]:
    """Return the names of the tensors that come from the backbone. They need no saving while they are unchanged."""
    return getattr(model, "wan_parameter_names", frozenset())


def _validate_patterns(flag: str, patterns: tuple[str, ...], names: list[str]) -> None:
    for pattern in patterns:
        if not any(pattern in name for name in names):
            module_names = dict.fromkeys(name.partition(".")[0] for name in names)
            raise UserError(
                f"{flag} {pattern} matches nothing that this mode trains. Names start with: {', '.join(module_names)}."
            )
