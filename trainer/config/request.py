"""What the user asked for: a mode, and the flags from the command line and --config."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cache.runtime.config_file import read_config_file
from cache.runtime.flags import get_flags, parse_config_values
from cache.runtime.run_config import CACHE_DIFFERENCE_KEY
from stateplay_models.errors import UserError
from trainer.config.modes import DEFAULT_MODE, MODE_BY_NAME, Mode
from trainer.config.settings import Settings
from trainer.parts import LORA, TOKENIZER
lazy from trainer.checkpoint.migration import migrate_run_config


@dataclass(frozen=True)
class RunRequest:
    mode: Mode  # without the parts that ablations remove
    explicit_values: dict[str, Any]  # by flag name, from the command line or a file that the user wrote
    saved_values: dict[str, Any]  # by flag name, from a run's config.json, which also lists what the user never chose
    run_config: dict[str, Any]  # the content of that config.json, or empty

    @property
    def overrides(self) -> dict[str, Any]:
        return self.saved_values | self.explicit_values

    # The settings that are needed to find a resumed run's state, and so before `resolve_settings`.

    @property
    def device(self) -> str:
        return self.overrides.get("device", Settings.device)

    @property
    def is_dry_run(self) -> bool:
        return self.overrides.get("dry_run", Settings.dry_run)

    @property
    def has_output_path(self) -> bool:
        return "output_path" in self.overrides

    @property
    def output_path(self) -> Path:
        return self.get_path("output_path") or Path("outputs", self.mode.command).resolve()

    def get_path(self, flag_name: str) -> Path | None:
        value = self.overrides.get(flag_name)
        return Path(value) if value else None

    def accepts_cache_difference(self, difference: str) -> bool:
        """Whether the user chose to use the tokenizer on this cache. A config.json always lists a cache."""
        return "cache" in self.explicit_values or difference == self.run_config.get(CACHE_DIFFERENCE_KEY)

    def drop_saved_values(self, flag_names: Collection[str]) -> RunRequest:
        return replace(self, saved_values=_drop_keys(self.saved_values, flag_names))

    def drop_values(self, flag_names: Collection[str]) -> RunRequest:
        request = self.drop_saved_values(flag_names)
        return replace(request, explicit_values=_drop_keys(self.explicit_values, flag_names))


def create_request(command_mode: Mode | None, command_line: Mapping[str, Any]) -> RunRequest:
    """Combine the command's mode, if there is one, with the parsed command line and its --config file."""
    request = _read_flag_values(command_line)
    mode = _select_mode(command_mode, request.overrides.get("train_mode"))
    request = replace(request, mode=mode).drop_values(["train_mode"])

    if TOKENIZER in mode.parts:
        if request.overrides.get("state_loss_weight") and os.environ.get("RANK", "0") == "0":
            print(f"{mode.command} has no explicit state, so --state_loss_weight is forced to 0.")
        request = request.drop_values(["state_loss_weight"])
    if request.run_config:
        request = _drop_derived_values(request)
    return replace(request, mode=mode.apply_ablations(request.overrides))


def _read_flag_values(command_line: Mapping[str, Any]) -> RunRequest:
    explicit_values = _drop_keys(command_line, ["config"])
    if "config" not in command_line:
        return RunRequest(DEFAULT_MODE, explicit_values, saved_values={}, run_config={})

    config_file = read_config_file(Path(command_line["config"]))
    if not config_file.is_run_config:
        file_values = parse_config_values(Settings, config_file, explicit_values)
        return RunRequest(DEFAULT_MODE, file_values | explicit_values, saved_values={}, run_config={})

    config_file = replace(config_file, content=migrate_run_config(config_file.content))
    saved_values = parse_config_values(Settings, config_file, explicit_values)
    return RunRequest(DEFAULT_MODE, explicit_values, saved_values, run_config=config_file.content)


def _select_mode(command_mode: Mode | None, train_mode: str | None) -> Mode:
    if train_mode is None:
        return command_mode or DEFAULT_MODE
    if command_mode and command_mode.name != train_mode:
        raise UserError(f"--train_mode {train_mode} contradicts the command {command_mode.command}. Give only one.")
    return MODE_BY_NAME[train_mode]


def _drop_derived_values(request: RunRequest) -> RunRequest:
    """Drop the saved values that were derived from other flags, so that they follow the command line."""
    mode = request.mode
    run_config = request.run_config
    request = request.drop_saved_values(mode.switches.keys() - _find_ablation_switches(mode, run_config))
    if run_config.get("val_steps") == run_config.get("save_steps"):
        request = request.drop_saved_values(["val_steps"])

    # A saved value is only a placeholder for a part that the saved run lacked, and unused for one that this run lacks.
    shared_parts = mode.apply_ablations(run_config).parts & mode.apply_ablations(request.overrides).parts
    if request.overrides.get("lora_rank"):
        shared_parts.add(LORA)
    unused_names = {
        name
        for name, flag in get_flags(Settings).items()
        if flag.required_part and flag.required_part not in shared_parts
    }
    if mode.ablations:  # in an ablation, the tokenizer still selects the validation clips
        unused_names.discard("transition_tokenizer_ckpt")
    return request.drop_saved_values(unused_names)


def _find_ablation_switches(mode: Mode, run_config: Mapping[str, Any]) -> set[str]:
    """Return the switches that the saved run turned off, without those that another of them implies."""
    removed_parts = {name: parts for name, parts in mode.ablations.items() if run_config.get(name) is False}
    return {name for name, parts in removed_parts.items() if not any(parts < other for other in removed_parts.values())}


def _drop_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
