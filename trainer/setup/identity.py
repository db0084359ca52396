"""A run's identity: the settings and digests that determine its result. Its ranks and its resumes must share it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from cache.runtime.flags import format_flag
from stateplay_models.errors import UserError
from trainer.checkpoint import state_record
from trainer.checkpoint.state_record import StateRecord, TrainingProgress, get_setting_key
from trainer.config.settings import get_fixed_flags
from trainer.parts import TOKENIZER_LOSS
from trainer.setup.job import Job
from trainer.setup.task import Task

# What messages show for the keys that are not flags. The keys are stored in files, but these labels may be reworded.
_LABEL_BY_KEY = {
    state_record.GLOBAL_BATCH_KEY: "the global batch size (--batch_size × --gradient_accumulation_steps × ranks)",
    state_record.DIT_DIGEST_KEY: "the digest of the backbone's DiT",
    state_record.TOKENIZER_DIGEST_KEY: "the digest of the tokenizer",
    state_record.CHECKPOINT_DIGEST_KEY: "the digest of the checkpoint",
}
# These may change on resume, but they decide which collective operations a rank runs.
_COLLECTIVE_FLAGS = (
    "sharding",
    "gradient_accumulation_steps",
    "save_steps",
    "val_steps",
    "val_max_clips",
    "preview_steps",
)
_MAX_LISTED_DIFFERENCES = 6


class Difference(NamedTuple):
    """The formatted name and values of a setting that differs."""

    label: str
    expected: str
    actual: str


class _RankSummary(NamedTuple):
    settings: dict[str, Any]
    clips_digest: str
    cache_description: str


def build_identity(job: Job) -> dict[str, Any]:
    """Return the part of the identity that is known before the model is built, by serialized key."""
    settings = job.settings
    identity = {get_setting_key(name): getattr(settings, name) for name in get_fixed_flags()}
    identity[state_record.GLOBAL_BATCH_KEY] = job.data.global_batch_size
    if settings.resume_from_ckpt:
        identity[state_record.START_WEIGHTS_KEY] = settings.resume_from_ckpt
    # A frozen tokenizer is identified by its digest instead, so its file may move.
    if settings.transition_tokenizer_ckpt and TOKENIZER_LOSS in job.mode.parts:
        identity[state_record.START_TOKENIZER_KEY] = settings.transition_tokenizer_ckpt
    return identity | job.extra_losses.identity


def create_record(job: Job, task: Task) -> StateRecord:
    """Return the record of a new run at step 0."""
    used_indices = {*job.split.train, *job.split.validation}
    return StateRecord(
        progress=TrainingProgress(),
        identity=build_identity(job) | task.fingerprints.to_identity(),
        split=job.saved_split,
        rank_count=job.ranks.count,
        is_save_step=False,
        clip_weights=job.split.weights,
        unused_clip_keys=[clip.key for index, clip in enumerate(job.clips.records) if index not in used_indices],
        inherited_clips=job.inherited_clips.to_json(),
    )


def find_differences(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[Difference]:
    """Return the first few keys of `actual` that differ. Values are compared as JSON, where a tuple equals a list."""
    expected = json.loads(json.dumps(expected))
    actual = json.loads(json.dumps(actual))
    differences = [
        Difference(_LABEL_BY_KEY.get(key, key), format_flag(expected.get(key)), format_flag(value))
        for key, value in actual.items()
        if value != expected.get(key)
    ]
    return differences[:_MAX_LISTED_DIFFERENCES]


def check_ranks_agree(job: Job) -> None:
    """Ranks with different settings or clips would silently average unrelated gradients. All must call this."""
    job.extra_losses.check_ranks_agree(job.ranks)
    settings = build_identity(job)
    settings |= {get_setting_key(name): getattr(job.settings, name) for name in _COLLECTIVE_FLAGS}
    settings["the number of steps"] = job.data.total_steps
    cache_description = f"{job.clips.location} with {len(job.clips):,} clips"
    summaries = job.ranks.all_gather(_RankSummary(settings, job.clips_digest, cache_description))

    reference = summaries[0]
    for rank, summary in enumerate(summaries):
        if summary.clips_digest != reference.clips_digest:
            raise UserError(
                f"The ranks have different clips: rank 0 reads {reference.cache_description}, and rank {rank} "
                f"{summary.cache_description}. Give all of them the same cache, and wait for any build of it to end."
            )
        differences = find_differences(reference.settings, summary.settings)
        if differences:
            details = "; ".join(
                f"{label} is {expected} on rank 0 and {actual} on rank {rank}"
                for label, expected, actual in differences
            )
            raise UserError(f"The ranks have different settings: {details}. Give all of them the same command.")
