"""Checks that --state_history_clips trains the corrector, the module that carries the latent state between clips."""

from pathlib import Path

from stateplay_models.errors import UserError
from trainer.parts import LATENT_STATE
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.weights.metadata import read_metadata
from trainer.weights.optional_modules import CORRECTOR_PREFIX
from trainer.weights.parameters import get_trainable_parameters


def require_history(job: Job) -> None:
    """Reject a new run in which no training clip has history."""
    if _is_history_missing(job):
        raise UserError(
            f"{_format_missing_history(job)}, so the state cannot learn to remember. Pass --state_history_clips 0, or "
            f"build the cache from recordings of at least two clips of {job.clips.spec.num_frames} frames."
        )


def describe_missing_history(job: Job) -> list[str]:
    """Return the note for a resumed run without history, which keeps its settings."""
    if not _is_history_missing(job):
        return []
    return [f"{_format_missing_history(job)}. This run's checkpoints start each window's state from its first frame."]


def require_trained_corrector(job: Job, task: Task) -> None:
    """Reject a new run whose filters freeze the corrector at its random initial values."""
    if not task.metadata.carries_state:
        return
    is_trainable = any(name.startswith(CORRECTOR_PREFIX) for name in get_trainable_parameters(task.objective.model))
    start_path = job.settings.resume_from_ckpt
    start_metadata = read_metadata(Path(start_path)) if start_path else None
    is_pretrained = start_metadata is not None and start_metadata.carries_state
    if not (is_trainable or is_pretrained):
        raise UserError(
            f"--state_history_clips {job.settings.state_history_clips} adds {CORRECTOR_PREFIX}*, which "
            "--trainable_filter or --trainable_filter_exclude freezes at random values. Let the filters keep "
            "`corrector`, or pass --state_history_clips 0."
        )


def _is_history_missing(job: Job) -> bool:
    is_requested = LATENT_STATE in job.mode.parts and job.settings.state_history_clips > 0
    return is_requested and not job.data.trains_with_history


def _format_missing_history(job: Job) -> str:
    return (
        f"--state_history_clips is {job.settings.state_history_clips}, but no clip has history: none of the "
        f"{len(job.split.train):,} training clips of {job.clips.location} follows another in its recording"
    )
