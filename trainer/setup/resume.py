"""Resuming a run: checking that its settings and clips are unchanged, and restoring its split."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache.format import UNUSED
from stateplay_models.errors import UserError
from trainer.checkpoint import migration
from trainer.checkpoint.run_directory import is_saved_path
from trainer.checkpoint.state_record import (
    START_TOKENIZER_KEY,
    START_WEIGHTS_KEY,
    SavedState,
    StateRecord,
    get_setting_key,
)
from trainer.config.settings import get_fixed_flags
from trainer.data.split import Split
from trainer.data.training_clips import TrainingClips
from trainer.setup.history import describe_missing_history
from trainer.setup.identity import build_identity, find_differences
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.training.metrics import read_metrics
from trainer.weights.metadata import require_axes

_NEW_RUN_ADVICE = "choose another --output_path (with --resume_from_ckpt to start from the run's weights)"
_PATH_FLAG_BY_KEY = {START_WEIGHTS_KEY: "resume_from_ckpt", START_TOKENIZER_KEY: "transition_tokenizer_ckpt"}


def restore_job(job: Job, state: SavedState) -> Job:
    """Check the job's settings against the state, and return the job with the clips that the run began with."""
    missing_settings = migration.get_missing_settings(state.record, get_fixed_flags())
    saved_identity = {get_setting_key(name): value for name, value in missing_settings.items()}
    saved_identity |= state.record.identity
    saved_identity |= _find_moved_start_weights(job, state)
    _check_unchanged(saved_identity, build_identity(job), state)
    if "axis_action" in job.cache_fields:
        require_axes(job.clips, job.data.spec.game.axes, str(state.path))

    record = migration.migrate_state_clips(state.record, job.clips, job.cache_fields, job.inherited_clips)
    assert record.inherited_clips is not None
    inherited_clips = TrainingClips.from_json(record.inherited_clips)
    return replace(job, split=_locate_saved_split(job, record), inherited_clips=inherited_clips)


def continue_record(job: Job, task: Task, state: SavedState) -> StateRecord:
    """Check the digests of the frozen weights, and return the record that the run's next states are made from."""
    _check_unchanged(state.record.identity, task.fingerprints.to_identity(), state)
    return replace(state.record, split=job.saved_split, inherited_clips=job.inherited_clips.to_json())


def describe_changes(job: Job, state: SavedState, record: StateRecord) -> list[str]:
    """Return the notes that the user of a resumed run must see."""
    notes = _describe_ignored_cache_changes(job, record)
    notes += describe_missing_history(job)
    notes += _describe_learning_rate_change(job, state)
    return notes


def _check_unchanged(saved: Mapping[str, Any], current: Mapping[str, Any], state: SavedState) -> None:
    differences = find_differences(saved, current)
    if differences:
        details = "; ".join(f"{label} was {expected} and is now {actual}" for label, expected, actual in differences)
        raise UserError(
            f"{state.run_directory} holds a run with other settings: {details}. "
            f"Restore them to resume, or {_NEW_RUN_ADVICE}."
        )


def _find_moved_start_weights(job: Job, state: SavedState) -> dict[str, str]:
    """Return the current paths, by identity key, of the starting weights that moved along with the run."""
    moved_paths = {}
    for key, flag_name in _PATH_FLAG_BY_KEY.items():
        original_path = state.record.identity.get(key)
        current_path = getattr(job.settings, flag_name)
        if not (original_path and current_path and Path(original_path).name == Path(current_path).name):
            continue
        if is_saved_path(state.run_directory, flag_name, Path(current_path)):
            moved_paths[key] = current_path
    return moved_paths


def _locate_saved_split(job: Job, record: StateRecord) -> Split:
    """Return the current cache indices of the clips that the run began with."""
    index_by_clip = {job.identify_clip(index): index for index in range(len(job.clips))}
    missing_clips = [clip for clip in record.split.train + record.split.validation if clip not in index_by_clip]
    if missing_clips:
        edited_sources = [clip.source for clip in job.clips.records if clip.key == missing_clips[0].key]
        example = f", such as those of {edited_sources[0]}" if edited_sources else ""
        raise UserError(
            f"{len(missing_clips)} of the clips that this run started with are changed in or missing from the cache "
            f"{job.clips.location}{example}. Restore them to resume, or {_NEW_RUN_ADVICE}."
        )
    train_indices = [index_by_clip[clip] for clip in record.split.train]
    validation_indices = [index_by_clip[clip] for clip in record.split.validation]
    return Split(train_indices, validation_indices, record.clip_weights)


def _describe_ignored_cache_changes(job: Job, record: StateRecord) -> list[str]:
    notes = []
    known_keys = {clip.key for clip in record.split.train + record.split.validation}
    known_keys.update(record.unused_clip_keys)
    new_clip_count = sum(clip.key not in known_keys and clip.split != UNUSED for clip in job.clips.records)
    if new_clip_count:
        notes.append(
            f"The cache has {new_clip_count:,} new clips, which this run ignores. To use them, {_NEW_RUN_ADVICE}."
        )

    cache_weights = [job.clips.records[index].weight for index in job.split.train]
    is_uniform = len(set(cache_weights)) == 1
    if job.split.weights != (None if is_uniform else cache_weights):
        notes.append("The cache's weights have changed. This run keeps those that it started with.")
    return notes


def _describe_learning_rate_change(job: Job, state: SavedState) -> list[str]:
    """The decay depends on the run's length, so a new length makes the learning rate jump."""
    step = state.record.progress.step
    last_step = job.data.total_steps
    logged_rates = {line["step"]: line.get("lr") for line in read_metrics(state.run_directory)}
    logged_step = next((earlier for earlier in range(step, 0, -1) if logged_rates.get(earlier)), None)
    if logged_step is None or step >= last_step:
        return []
    logged_rate = logged_rates[logged_step] or 0.0
    if math.isclose(logged_rate, job.settings.compute_learning_rate(logged_step, last_step)):
        return []
    next_rate = job.settings.compute_learning_rate(step + 1, last_step)
    message = (
        f"The run's length has changed to {last_step:,} steps, so the learning rate jumps from {logged_rate:.3g} at "
        f"step {logged_step:,} to {next_rate:.3g} at step {step + 1:,} ({next_rate / logged_rate:.3g} times)."
    )
    if next_rate > logged_rate:
        message += " Expect the loss to rise until the new decay."
    return [message]
