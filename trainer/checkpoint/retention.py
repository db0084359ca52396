"""--keep_checkpoints: which numbered weights are deleted, and which ones a diverged run can restart from."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stateplay_models.errors import UserError
from stateplay_models.weight_files import read_description
from trainer.checkpoint.migration import has_dependency_notes
from trainer.checkpoint.state_record import VALIDATION_STEP_KEY, TrainingProgress
from trainer.weights.export import STEP_FILE_PATTERNS, get_needed_by_path

# Checkpoints are ranked by the first of these that their run reports.
RANKING_LOSSES = ("val_video_loss", "val_action_loss", "val_tokenizer_loss")


@dataclass(frozen=True)
class SavedStep:
    step: int
    paths: list[Path]  # the checkpoint first, then the tokenizer
    validation_loss: float | None  # None unless it was validated at this step
    is_final: bool | None  # None if the file does not record it


def is_diverging(progress: TrainingProgress) -> bool:
    """Whether the last step's loss, or the validation loss after it, was not finite."""
    validation_loss = _get_validation_loss(progress.validation_metrics, progress.step)
    return progress.consecutive_skip_count > 0 or _is_non_finite(validation_loss)


def prune_checkpoints(directory: Path, keep_count: int, current_step: int) -> None:
    """Delete numbered weights up to `current_step`, except the newest `keep_count`, the best and the protected ones."""
    saved_steps = [saved for saved in _read_saved_steps(directory) if saved.step <= current_step]
    newest = saved_steps[-1]
    if newest.validation_loss is None and not newest.is_final:
        keep_count = max(keep_count, 2)  # no loss has yet been computed with the newest weights
    best = _find_best(saved_steps)
    for saved in _exclude_final(saved_steps, saved_steps[:-keep_count]):
        if saved is best:
            continue
        for path in filter(_is_deletable, saved.paths):
            path.unlink()
            path.with_suffix(".json").unlink(missing_ok=True)


def count_additional_saves(directory: Path, keep_count: int) -> int:
    """Return the number of saves by which the directory grows before pruning frees as much as a save adds."""
    peak_count = keep_count + 2  # also the best, and the new one, which is written before any is deleted
    return max(1, peak_count - len(_read_saved_steps(directory)))


def describe_restart(directory: Path, last_finite_step: int) -> str:
    """Name the weights to restart from. Step N's loss is computed with step N - 1's weights, so N's are untested."""
    candidates = [
        saved
        for saved in _read_saved_steps(directory)
        if saved.step < last_finite_step and not _is_non_finite(saved.validation_loss)
    ]
    if not candidates:
        return "No checkpoint has a finite loss. Start again with a lower --learning_rate and another --output_path."
    best = _find_best(candidates)
    chosen = best or candidates[-1]
    evidence = f"the lowest validation loss, {best.validation_loss:.4g}" if best else "a finite loss"
    return (
        f"{chosen.paths[0]} had {evidence}. "
        "Start from it with --resume_from_ckpt, a lower --learning_rate and another --output_path."
    )


def _read_saved_steps(directory: Path) -> list[SavedStep]:
    """Oldest first."""
    paths_by_step: dict[int, list[Path]] = defaultdict(list)
    for pattern in STEP_FILE_PATTERNS:
        for path in directory.glob(pattern):
            match = re.fullmatch(r"(?:transition_tokenizer-)?step-(\d+)", path.stem)
            if match:
                paths_by_step[int(match[1])].append(path)

    saved_steps = []
    for step, paths in sorted(paths_by_step.items()):
        description = _read_description_or_empty(paths[0])
        validation_loss = _get_validation_loss(description.get("held_out", {}), step)
        saved_steps.append(SavedStep(step, paths, validation_loss, description.get("is_final")))
    return saved_steps


def _exclude_final(saved_steps: list[SavedStep], candidates: list[SavedStep]) -> list[SavedStep]:
    """Drop the final weights of runs. Of the files that do not record `is_final`, the newest may be final."""
    final_steps = [saved.step for saved in saved_steps if saved.is_final]
    unrecorded_steps = [saved.step for saved in saved_steps if saved.is_final is None]
    protected_steps = {*final_steps, *unrecorded_steps[-1:]}
    return [saved for saved in candidates if saved.step not in protected_steps]


def _find_best(saved_steps: list[SavedStep]) -> SavedStep | None:
    """Return the one with the lowest finite validation loss, and the newest of equal ones."""
    scored = [
        (saved.validation_loss, -saved.step, saved)
        for saved in saved_steps
        if saved.validation_loss is not None and math.isfinite(saved.validation_loss)
    ]
    return min(scored)[-1] if scored else None


def _is_deletable(path: Path) -> bool:
    description = _read_description_or_empty(path)
    return has_dependency_notes(description) and not get_needed_by_path(path).exists()


def _read_description_or_empty(path: Path) -> dict[str, Any]:
    """An unreadable old file must not stop the run that saves a new one."""
    try:
        return read_description(path)
    except UserError:
        return {}


def _get_validation_loss(metrics: dict[str, float], step: int) -> float | None:
    """Return None unless the metrics were computed at `step`."""
    if metrics.get(VALIDATION_STEP_KEY) != step:
        return None
    return next((metrics[name] for name in RANKING_LOSSES if name in metrics), None)


def _is_non_finite(loss: float | None) -> bool:
    return loss is not None and not math.isfinite(loss)
