"""state.json, the record in each `state-N` directory: its fields and its serialized keys.

The strings in this module are stored in files. Changing one makes existing runs unresumable.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cache.runtime.run_config import FORMAT_VERSION_KEY
from stateplay_models.errors import UserError
from stateplay_models.records import RecordFormat
from stateplay_models.weight_files import FORMAT_VERSION, parse_description

RECORD_FILE = "state.json"
STATE_PREFIX = "state-"

# A state stores each group of tensors as GROUP-RANK.safetensors.
WEIGHTS_GROUP = "weights"
EMA_GROUP = "ema"
REQUIRED_GROUPS = (WEIGHTS_GROUP, "means", "squares")  # with AdamW's exp_avg and exp_avg_sq

# The keys of `StateRecord.identity`, besides those of `get_setting_key`.
GLOBAL_BATCH_KEY = "the global batch (--batch_size × --gradient_accumulation_steps × ranks)"
START_WEIGHTS_KEY = "--resume_from_ckpt"
START_TOKENIZER_KEY = "--tokenizer"
DIT_DIGEST_KEY = "the backbone's DiT"
TOKENIZER_DIGEST_KEY = "the tokenizer"
CHECKPOINT_DIGEST_KEY = "the checkpoint"

VALIDATION_STEP_KEY = "step"  # in `TrainingProgress.validation_metrics`


def get_setting_key(flag_name: str) -> str:
    """Return the key of a setting in `StateRecord.identity`."""
    return f"--{flag_name}"


@dataclass
class TrainingProgress:
    step: int = 0  # the last finished optimizer step
    consecutive_skip_count: int = 0  # of steps with a non-finite loss or gradient
    unlogged_metrics: list[dict[str, float]] = field(default_factory=list)  # of each step since the last log line
    validation_metrics: dict[str, float] = field(default_factory=dict)  # the latest, with their step


class SavedClip(NamedTuple):
    """Stored as a two-element list."""

    key: str
    compute_fingerprint: str  # of the fields that the run reads


@dataclass(frozen=True)
class SavedSplit:
    train: list[SavedClip]
    validation: list[SavedClip]

    def to_json(self) -> dict[str, Any]:
        return {key: [list(clip) for clip in clips] for key, clips in _SPLIT_FORMAT.serialize(self).items()}


@dataclass(frozen=True)
class Fingerprints:
    """Digests of the frozen weights that a run reads. They must be unchanged when it resumes."""

    dit: str | None = None  # the backbone's, before training
    tokenizer: str | None = None
    checkpoint: str | None = None  # the latent modules that an action head reads

    def to_identity(self) -> dict[str, str]:
        return {key: digest for key, digest in _IDENTITY_FINGERPRINTS_FORMAT.serialize(self).items() if digest}

    def to_run_config(self, clips_digest: str) -> dict[str, str]:
        digests = {key: digest for key, digest in _CONFIG_FINGERPRINTS_FORMAT.serialize(self).items() if digest}
        return {_CONFIG_CLIPS_DIGEST_KEY: clips_digest} | digests


@dataclass(frozen=True)
class StateRecord:
    progress: TrainingProgress
    identity: dict[str, Any]  # the settings and digests that must not change when the run resumes
    split: SavedSplit
    rank_count: int  # each rank writes one file per group
    is_save_step: bool  # whether numbered weights files are exported from this state
    clip_weights: list[float] | None = None  # the sampling weights of the training clips, unless all are equal
    unused_clip_keys: list[str] = field(default_factory=list)  # the cache's other clips when the run began
    inherited_clips: dict[str, Any] | None = None  # the `TrainingClips` of the parent weights
    groups: list[str] = field(default_factory=lambda: list(REQUIRED_GROUPS))

    def to_text(self) -> str:
        content = {FORMAT_VERSION_KEY: FORMAT_VERSION} | _STATE_FORMAT.serialize(self)
        content[_PROGRESS_KEY] = _PROGRESS_FORMAT.serialize(self.progress)
        content[_SPLIT_KEY] = self.split.to_json()
        return json.dumps(content)


_PROGRESS_KEY = "progress"
_SPLIT_KEY = "clips"
_STATE_FORMAT = RecordFormat(
    StateRecord,
    {
        _PROGRESS_KEY: "progress",
        "identity": "identity",
        _SPLIT_KEY: "split",
        "ranks": "rank_count",
        "is_save_step": "is_save_step",
        "weights": "clip_weights",
        "unused": "unused_clip_keys",
        "inherited": "inherited_clips",
        "groups": "groups",
    },
)
_PROGRESS_FORMAT = RecordFormat(
    TrainingProgress,
    {
        "step": "step",
        "skipped_in_a_row": "consecutive_skip_count",
        "unlogged": "unlogged_metrics",
        "held_out": "validation_metrics",
    },
)
_SPLIT_FORMAT = RecordFormat(SavedSplit, {"train": "train", "held_out": "validation"})
_IDENTITY_FINGERPRINTS_FORMAT = RecordFormat(
    Fingerprints, {DIT_DIGEST_KEY: "dit", TOKENIZER_DIGEST_KEY: "tokenizer", CHECKPOINT_DIGEST_KEY: "checkpoint"}
)
_CONFIG_CLIPS_DIGEST_KEY = "cache"
_CONFIG_FINGERPRINTS_FORMAT = RecordFormat(
    Fingerprints, {"backbone's DiT": "dit", "tokenizer": "tokenizer", "checkpoint": "checkpoint"}
)


@dataclass(frozen=True)
class SavedState:
    """A `state-N` directory with its record."""

    path: Path
    record: StateRecord

    @property
    def run_directory(self) -> Path:
        return self.path.parent


def list_states(directory: Path) -> list[Path]:
    """Return a run's `state-N` directories, oldest first."""
    paths = [path for path in directory.glob(f"{STATE_PREFIX}*") if path.name.removeprefix(STATE_PREFIX).isdigit()]
    return sorted(paths, key=lambda path: int(path.name.removeprefix(STATE_PREFIX)))


def read_state(state_path: Path) -> SavedState:
    """Read a state's record, and none of its tensors."""
    record_path = state_path / RECORD_FILE
    if not record_path.is_file():
        raise UserError(
            f"{state_path} is not a resumable state: it has no {RECORD_FILE}. Name a state-N directory of a run."
        )
    content = parse_description(record_path.read_bytes(), record_path)
    try:
        return SavedState(state_path, _deserialize_record(content))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{record_path} is corrupt or was edited ({error}).") from error


def _deserialize_record(content: dict[str, Any]) -> StateRecord:
    values = {key: value for key, value in content.items() if key != FORMAT_VERSION_KEY}
    values[_PROGRESS_KEY] = _PROGRESS_FORMAT.deserialize(values[_PROGRESS_KEY])
    clips_by_split = {key: [SavedClip(*clip) for clip in clips] for key, clips in values[_SPLIT_KEY].items()}
    values[_SPLIT_KEY] = _SPLIT_FORMAT.deserialize(clips_by_split)
    record = _STATE_FORMAT.deserialize(values)
    if not record.identity or record.rank_count < 1 or not record.split.train:
        raise ValueError("it lists no settings, ranks or clips")
    return record
