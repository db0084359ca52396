"""Rejecting flags that contradict the mode or each other, or that would have no effect. No file is read."""

from collections.abc import Mapping
from typing import Any

from cache.runtime.flags import format_flag, get_flags
from stateplay_models.errors import UserError
from trainer.config.modes import Mode
from trainer.config.request import RunRequest
from trainer.config.settings import Settings
from trainer.objectives.extra_loss_flag import parse_extra_losses
from trainer.parts import ACTION_HEAD, DIT, LORA, TRANSITION_LOSS

_TIMESTEP_COUNT = 1000


def validate_request(request: RunRequest) -> None:
    mode = request.mode
    defaults = {name: option.default for name, option in get_flags(Settings).items()}
    defaults |= mode.switches | mode.loss_weights
    values = defaults | request.overrides
    for name, value in request.overrides.items():
        if value != defaults[name]:
            _validate_flag_applies(name, values, mode)
    _validate_input_files(values, mode)
    _validate_training_values(values, mode)


def _validate_flag_applies(name: str, values: Mapping[str, Any], mode: Mode) -> None:
    """Validate a flag whose value is not its default."""
    if name in mode.switches:
        raise UserError(
            f"--{name} {format_flag(values[name])} contradicts {mode.command}, where it is "
            f"{format_flag(mode.switches[name])}. Leave it out, or choose another mode."
        )
    if name == "transition_tokenizer_ckpt" and mode.ablations:
        return  # one command line serves a run and its ablations, in which the tokenizer still locates the cache

    option = get_flags(Settings)[name]
    parts = mode.parts | {LORA} if values["lora_rank"] else mode.parts
    if option.required_part and option.required_part not in parts:
        raise UserError(
            f"--{option.alias or name} would do nothing: this {mode.command} run has no {option.required_part.value}."
        )


def _validate_input_files(values: Mapping[str, Any], mode: Mode) -> None:
    if values["resume_state"] and values["resume_from_ckpt"]:
        raise UserError("--resume_state continues a run and --resume_from_ckpt starts a new one. Give only one.")
    has_tokenizer_file = bool(values["transition_tokenizer_ckpt"])
    if TRANSITION_LOSS in mode.parts and has_tokenizer_file == values["allow_random_tokenizer"]:
        raise UserError(
            f"{mode.command} needs --tokenizer FILE, the transition_tokenizer.pt that stage1 writes, "
            "or else, for debugging, --allow_random_tokenizer. Give exactly one."
        )
    if ACTION_HEAD in mode.parts and not values["checkpoint"]:
        raise UserError("action_head needs --checkpoint FILE, a step-N.safetensors that stage2 or joint wrote.")


def _validate_training_values(values: Mapping[str, Any], mode: Mode) -> None:
    if values["precision"] == "fp8" and DIT not in mode.parts:
        raise UserError(f"--precision fp8 applies to the DiT's blocks, which {mode.command} does not run.")
    if values["precision"] == "bf16" and ACTION_HEAD in mode.parts:
        raise UserError("--precision bf16 would do nothing: an action head always trains in fp32.")

    first_timestep_index = int(values["min_timestep_boundary"] * _TIMESTEP_COUNT)
    end_timestep_index = int(values["max_timestep_boundary"] * _TIMESTEP_COUNT)
    if first_timestep_index >= end_timestep_index:
        raise UserError("--min_timestep_boundary must lie at least 0.001 below --max_timestep_boundary.")

    loss_weights = [values[name] for name in mode.loss_weights]
    loss_weights += [spec.weight for spec in parse_extra_losses(values["extra_loss"])]
    if ACTION_HEAD not in mode.parts and not any(loss_weights):
        raise UserError("Every loss weight is 0, so nothing would be learned.")
    if values["lora_rank"] and not values["lora_target_modules"]:
        raise UserError("--lora_target_modules names no module.")
