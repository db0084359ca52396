"""The one function that decides the settings of a run."""

from pathlib import Path
from typing import Any

from cache.runtime.flags import format_flag
from stateplay_models.errors import UserError
from trainer.checkpoint.state_record import SavedState
from trainer.config.inherited import get_inherited_settings
from trainer.config.inputs import RunInputs
from trainer.config.request import RunRequest
from trainer.config.resumed import find_original_tokenizer, get_resumed_settings
from trainer.config.settings import Settings
from trainer.parts import ACTION_HEAD, TOKENIZER
from trainer.weights.settings import TOKENIZER_FLAG_PREFIX, get_size_flags

GPU_WORKER_COUNT = 8


def resolve_settings(request: RunRequest, inputs: RunInputs, state: SavedState | None, on_gpu: bool) -> Settings:
    """Each source overrides those before it: defaults, preset, parent weights, resumed run, the user's flags.

    A value that no source sets has the default of its field in `Settings`.
    """
    mode = request.mode
    backbone_name = inputs.clips.backbone_name
    overrides = _get_overrides(request, inputs)
    tokenizer_path = request.get_path("transition_tokenizer_ckpt")

    values = _get_defaults(request, on_gpu)
    values |= mode.presets[backbone_name]._asdict()
    values |= get_inherited_settings(mode, inputs, has_tokenizer_file=tokenizer_path is not None)
    if state:
        values |= get_resumed_settings(mode, state.record, backbone_name)
    values |= overrides

    # Defaults that depend on other flags
    values.setdefault("val_steps", values["save_steps"])
    if "num_epochs" in overrides and "max_train_steps" not in overrides:
        values["max_train_steps"] = None

    # The forms in which values are saved
    values["cache"] = inputs.clips.location
    values["extra_loss"] = tuple(values.get("extra_loss", ()))
    if values.get("backbone") and Path(values["backbone"]).is_dir():
        values["backbone"] = str(Path(values["backbone"]).resolve())
    if state and tokenizer_path:
        values["transition_tokenizer_ckpt"] = str(find_original_tokenizer(tokenizer_path, state))
    return Settings(**values)


def _get_defaults(request: RunRequest, on_gpu: bool) -> dict[str, Any]:
    """Return the defaults that depend on the mode or the device."""
    mode = request.mode
    return {
        "train_mode": mode.name,
        **mode.switches,
        **mode.loss_weights,
        "output_path": str(request.output_path),
        "precision": "bf16" if on_gpu and ACTION_HEAD not in mode.parts else "fp32",
        "dataset_num_workers": GPU_WORKER_COUNT if on_gpu else 0,
    }


def _get_overrides(request: RunRequest, inputs: RunInputs) -> dict[str, Any]:
    """Return the user's flags. They cannot change the sizes of a trained tokenizer."""
    parent = inputs.parent
    if not (parent and parent.tokenizer and TOKENIZER in request.mode.parts):
        return request.overrides

    tokenizer_sizes = get_size_flags(TOKENIZER_FLAG_PREFIX, parent.tokenizer)
    # A config.json has the sizes of its own run's tokenizer, which --tokenizer may replace.
    overrides = request.drop_saved_values([*tokenizer_sizes, "latent_state_num_tokens"]).overrides
    for name, size in tokenizer_sizes.items():
        if overrides.get(name, size) != size:
            raise UserError(
                f"--{name} {format_flag(overrides[name])} contradicts the tokenizer, which was trained with "
                f"{format_flag(size)}. Leave the flag out."
            )
    return overrides
