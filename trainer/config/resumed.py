"""The settings that a resumed run takes from its state. The command must repeat all the others."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stateplay_models.configs import convert_lists_to_tuples
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.loading import read_tokenizer_tensors
from stateplay_models.weight_files import compute_tensor_digest
from trainer.checkpoint import migration
from trainer.checkpoint.state_record import (
    START_WEIGHTS_KEY,
    TOKENIZER_DIGEST_KEY,
    SavedState,
    StateRecord,
    get_setting_key,
)
from trainer.config.modes import Mode
from trainer.config.settings import get_fixed_flags
from trainer.parts import ACTION_HEAD
from trainer.weights.settings import STATE_FLAG_PREFIX, TOKENIZER_FLAG_PREFIX

_PREFIXES_INHERITED_FROM_START_WEIGHTS = (
    STATE_FLAG_PREFIX,
    TOKENIZER_FLAG_PREFIX,
    "chunk_frames",
    "state_history_clips",
)


def get_resumed_settings(mode: Mode, record: StateRecord, backbone_name: str) -> dict[str, Any]:
    """Return the values by flag name."""
    fixed_flags = get_fixed_flags()
    names = [name for name, option in fixed_flags.items() if option.parse is None]  # no command can repeat these
    names.append("val_fraction")  # the state holds the split
    if START_WEIGHTS_KEY in record.identity:  # that file may have been deleted
        names += [name for name in fixed_flags if name.startswith(_PREFIXES_INHERITED_FROM_START_WEIGHTS)]
    if ACTION_HEAD in mode.parts:  # inherited from --checkpoint
        names.append("state_history_clips")

    values: dict[str, Any] = convert_lists_to_tuples(
        {name: record.identity.get(get_setting_key(name)) for name in names}
    )
    values |= migration.get_missing_settings(record, fixed_flags)
    values |= migration.get_earlier_preset(record, mode.name, backbone_name)
    return values


def find_original_tokenizer(tokenizer_path: Path, state: SavedState) -> Path:
    """Return the file of the frozen tokenizer that the run began with.

    Extending Stage 1 replaces transition_tokenizer.pt, but leaves the numbered copy beside it.
    """
    expected_digest = state.record.identity.get(TOKENIZER_DIGEST_KEY)
    if expected_digest is None or _compute_tokenizer_digest(tokenizer_path) == expected_digest:
        return tokenizer_path
    for numbered_path in sorted(tokenizer_path.parent.glob("transition_tokenizer-step-*.pt")):
        with suppress(UserError):
            if _compute_tokenizer_digest(numbered_path) == expected_digest:
                return numbered_path
    raise UserError(
        f"The run in {state.run_directory} began with another tokenizer than {tokenizer_path} or any beside it. "
        "Pass the one that its config.json names, or that one's numbered copy, as --tokenizer."
    )


def _compute_tokenizer_digest(path: Path) -> str:
    return compute_tensor_digest(read_tokenizer_tensors(path).items())
