"""Everything that the states, configs and weights of earlier releases need in order to be read as current ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache import open_cache
from cache.format import TRAIN
from cache.reader import ClipDataset
from cache.runtime.flags import Flag
from cache.runtime.run_config import FORMAT_VERSION_KEY
from cache.split import DEFAULT_FRACTION
from stateplay_models.configs import TINY
from stateplay_models.errors import UserError
from trainer.checkpoint.run_directory import read_run_config
from trainer.checkpoint.state_record import SavedClip, SavedSplit, StateRecord, get_setting_key, list_states, read_state
from trainer.data.training_clips import TrainingClips
from trainer.weights.metadata import CheckpointMetadata

# For a setting that a state lacks, the value that its run trained with. Add an entry with each new setting whose
# default changes training. A setting without an entry had its default.
EARLIER_VALUES: dict[str, Any] = {
    "float32_norms": False,
    "null_action": False,
    "timestep_sampling": "uniform",
    "lr_schedule": "constant",
    "tokenizer_loss_form": "squared",
}
# By train mode and backbone, the preset of runs that began before --tokenizer_loss_form existed.
_EARLIER_PRESETS = {("transition_tokenizer", TINY): {"learning_rate": 1e-3, "batch_size": 8}}
_FLAGS_UNSET_BY_ZERO = ("num_epochs", "max_train_steps", "transition_vocab_size")
_PARENT_FLAGS = ("transition_tokenizer_ckpt", "checkpoint", "resume_from_ckpt")


# config.json


def migrate_run_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the zeros that format version 1 wrote for unset flags with None."""
    unset_names = [name for name in _FLAGS_UNSET_BY_ZERO if config.get(name) == 0]
    return {**config, **dict.fromkeys(unset_names)}


# state.json


def get_missing_settings(record: StateRecord, fixed_flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Return the values, by flag name, that the run trained with for the settings that are newer than it.

    They are not added to the run's later states. Their absence is what exempts the run from the current defaults.
    """
    return {
        name: EARLIER_VALUES.get(name, option.default)
        for name, option in fixed_flags.items()
        if get_setting_key(name) not in record.identity
    }


def get_earlier_preset(record: StateRecord, train_mode: str, backbone_name: str) -> dict[str, Any]:
    """Return the preset values, by flag name, that have changed since the run began."""
    if get_setting_key("tokenizer_loss_form") in record.identity:
        return {}
    return _EARLIER_PRESETS.get((train_mode, backbone_name), {})


def migrate_state_clips(
    record: StateRecord, clips: ClipDataset, cache_fields: Sequence[str], inherited_clips: TrainingClips
) -> StateRecord:
    """Return the record with its clips in the current form. `inherited_clips` is used if it records none."""
    index_by_key = {clip.key: index for index, clip in enumerate(clips.records)}

    def migrate_clip(saved: SavedClip) -> SavedClip:
        """Format version 1 saved the digest of the entire clip, not of the fields that the run reads."""
        index = index_by_key.get(saved.key)
        if index is None or saved.compute_fingerprint != clips.records[index].digest:
            return saved
        return SavedClip(saved.key, clips.compute_fingerprint(index, cache_fields))

    train = [migrate_clip(saved) for saved in record.split.train]
    validation = [migrate_clip(saved) for saved in record.split.validation]
    if record.inherited_clips is not None:
        return replace(record, split=SavedSplit(train, validation))

    # Format version 1 also validated on clips that overlap those which the run or its parents trained on.
    train_records = [clips.records[index_by_key[saved.key]] for saved in train if saved.key in index_by_key]
    trained_clips = inherited_clips | TrainingClips.from_records(train_records, clips.spec)
    leaked_keys = {clip.key for clip in clips.records if trained_clips.overlaps(clip, clips.spec)}
    validation = [saved for saved in validation if saved.key not in leaked_keys]
    return replace(record, split=SavedSplit(train, validation), inherited_clips=inherited_clips.to_json())


# Weights files


def has_dependency_notes(description: Mapping[str, Any]) -> bool:
    """Whether every run that builds on these weights left a note in needed-by/. Format version 1 wrote none."""
    return description.get(FORMAT_VERSION_KEY, 1) > 1


def get_inherited_split_settings(parent: CheckpointMetadata) -> dict[str, Any]:
    """In format version 1, the validation fraction belonged to the weights instead of the cache."""
    if parent.training_clips is None and parent.val_fraction != DEFAULT_FRACTION:
        return {"val_fraction": parent.val_fraction}
    return {}


def list_version_1_parents(path: Path, metadata: CheckpointMetadata) -> list[Path]:
    """Return the existing files that the run of the weights at `path` built on, according to its config.json."""
    config = read_run_config(path.parent)
    if config.get("train_mode") != metadata.train_mode:
        return []
    parent_paths = [Path(config[name]) for name in _PARENT_FLAGS if config.get(name)]
    return [parent for parent in parent_paths if parent.is_file() and parent.parent != path.parent]


def infer_version_1_training_clips(path: Path, metadata: CheckpointMetadata, clips: ClipDataset) -> TrainingClips:
    """Such weights record no clips, but the states beside them do. Without one, repeat that version's split."""
    record = _find_matching_record(path.parent, metadata)
    if record:
        keys = {saved.key for saved in record.split.train}
        cached_records = [clip for clip in clips.records if clip.key in keys]
        clips_by_position = TrainingClips.from_start_frames(map(_parse_clip_key, keys), metadata.spec)
        return clips_by_position | TrainingClips.from_records(cached_records, clips.spec)

    if metadata.cache != clips.location:
        with suppress(UserError):  # a cache that is gone has probably moved, and is `clips`
            clips = open_cache(metadata.cache)
    splits = clips.compute_version_1_splits(metadata.val_fraction or 0.0)
    train_records = [clip for clip, split in zip(clips.records, splits, strict=True) if split == TRAIN]
    return replace(TrainingClips.from_records(train_records, clips.spec), is_estimated=True)


def _find_matching_record(directory: Path, metadata: CheckpointMetadata) -> StateRecord | None:
    for state_path in list_states(directory):
        with suppress(UserError):
            record = read_state(state_path).record
            has_same_mode = record.identity.get(get_setting_key("train_mode")) == metadata.train_mode
            has_same_split = record.identity.get(get_setting_key("val_fraction")) == metadata.val_fraction
            if has_same_mode and has_same_split:
                return record
    return None


def _parse_clip_key(key: str) -> tuple[str, int]:
    """Return the video's digest and the start frame."""
    components = key.split("-")
    return components[0], int(components[-1])
