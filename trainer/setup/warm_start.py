"""Starting a new run from --tokenizer and --resume_from_ckpt, with the checks that tensor shapes cannot make."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cache.runtime.flags import format_flag
from stateplay_models.action_space import find_saturated
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.loading import TOKENIZER_PREFIX
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from trainer.config.inherited import get_start_sizes
from trainer.config.request import RunRequest
from trainer.data.training_clips import TrainingClips
from trainer.parts import DIT, EXPLICIT_STATE, TOKENIZER
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.weights.load_partial import load_partial
from trainer.weights.metadata import CheckpointMetadata, read_metadata, require_axes
from trainer.weights.parameters import get_backbone_names
from trainer.weights.tokenizer import check_trained_on

_FPS_TOLERANCE = 0.01  # relative


def check_tokenizer_cache(job: Job, request: RunRequest) -> None:
    """Reject a cache that differs from the tokenizer's, unless the user chose it."""
    difference = describe_cache_difference(job)
    if not difference:
        return
    if not request.accepts_cache_difference(difference):
        raise UserError(
            f"The cache at {job.clips.location} is no longer the tokenizer's: {difference}. Run stage1 on it, or "
            "name it with --cache to reuse the tokenizer on purpose."
        )
    job.ranks.print_main(f"The tokenizer was trained on another cache than {job.clips.location}: {difference}.")


def describe_cache_difference(job: Job) -> str:
    """Return how the run's cache differs from the one that --tokenizer was trained on, or "" if it does not.

    config.json stores the result, so after a change of wording a repeated run needs --cache once more.
    """
    if not (job.parent and job.settings.transition_tokenizer_ckpt):
        return ""
    expected = job.parent.spec
    actual = job.clips.spec
    differences = []
    if actual.fit != expected.fit:
        differences.append(f"its fit is {actual.fit}, not {expected.fit}")
    if abs(expected.fps / actual.fps - 1) > _FPS_TOLERANCE:
        differences.append(f"its frame rate is {actual.fps:.4g} fps, not {expected.fps:.4g} fps")

    if expected.game.buttons:  # without any, action tables may have been added since
        if actual.game.name != expected.game.name:
            differences.append(f"its game is {format_flag(actual.game.name)}, not {format_flag(expected.game.name)}")
        if actual.game.buttons != expected.game.buttons:
            differences.append(
                f"its buttons is {format_flag(actual.game.buttons)}, not {format_flag(expected.game.buttons)}"
            )
    if job.parent.training_clips:
        trained_clips = TrainingClips.from_json(job.parent.training_clips)
        if not any(trained_clips.overlaps(clip, actual) for clip in job.clips.records):
            differences.append("it has none of the recordings that the tokenizer was trained on")
    return "; ".join(differences)


def check_start_weights(job: Job) -> None:
    """Check --resume_from_ckpt before the model is loaded. Third-party weights have no metadata to check."""
    path = job.settings.resume_from_ckpt
    metadata = read_metadata(Path(path)) if path else None
    if path is None or metadata is None:
        return
    _check_sizes(job, path, metadata)

    trained_game = metadata.spec.game
    cache_game = job.clips.spec.game
    if metadata.is_baseline and EXPLICIT_STATE in job.mode.parts:
        _check_column_order(job, path, "state_columns", trained_game.state_columns, cache_game.state_columns)
    if metadata.dit_digest and DIT in job.mode.parts:
        _check_column_order(job, path, "buttons", trained_game.buttons, cache_game.buttons)
        require_axes(job.clips, trained_game.axes, path)
        _check_axis_scales(path, trained_game.axes, cache_game.axes)
        trained_names = [axis.name for axis in trained_game.axes]
        cache_names = [axis.name for axis in cache_game.axes]
        if cache_names[: len(trained_names)] != trained_names:
            raise UserError(
                f"{path} has the axes {format_flag(trained_game.axes)}. "
                "Rebuild the cache with those first, in that order."
            )


def _check_axis_scales(path: str, trained_axes: Sequence[Axis], cache_axes: Sequence[Axis]) -> None:
    """A warm start keeps the scales of its deltas. Reject a cache whose usual motion they would saturate."""
    cache_scales = {axis.name: axis.scale for axis in cache_axes}
    for axis in trained_axes:
        cache_scale = cache_scales[axis.name]
        if axis.scale and cache_scale and find_saturated(np.array(cache_scale), axis.scale):
            raise UserError(
                f"{path} was trained with the scale {axis.scale:g} for {axis.name}, at which this cache's motion "
                f"(scale {cache_scale:g}) would saturate. Convert the tables to the checkpoint's units, or train "
                "without --resume_from_ckpt."
            )


def load_start_weights(job: Job, task: Task) -> set[str]:
    """Load --resume_from_ckpt, print a report, and return the names of the loaded tensors."""
    settings = job.settings
    if not settings.resume_from_ckpt:
        return set()
    path = Path(settings.resume_from_ckpt)
    model = task.objective.model
    metadata = read_metadata(path)

    has_tokenizer_file = TOKENIZER in job.mode.parts and bool(settings.transition_tokenizer_ckpt)
    skipped_prefixes = (TOKENIZER_PREFIX,) if has_tokenizer_file else ()
    trained_axis_count = len(metadata.spec.game.axes) if metadata else 0
    new_axis_count = len(job.data.spec.game.axes) - trained_axis_count
    report = load_partial(model, path, skipped_prefixes, new_axis_count)
    loaded_names = set(report.loaded)

    if metadata and metadata.dit_digest and not get_backbone_names(model) <= loaded_names:
        metadata.check_dit(task.metadata.dit_digest, path)
    for module in model.children():
        if isinstance(module, GameTransitionTokenizer):
            check_trained_on(module, job.clips)

    job.ranks.print_main(f"Started from {path}:\n{report}")
    if has_tokenizer_file:
        job.ranks.print_main("  The tokenizer is --tokenizer's.")
    return loaded_names


def _check_sizes(job: Job, path: str, metadata: CheckpointMetadata) -> None:
    sizes = get_start_sizes(job.mode, metadata, has_tokenizer_file=bool(job.settings.transition_tokenizer_ckpt))
    sizes.pop("latent_state_bidirectional", None)  # it changes an attention mask, and no tensor
    for name, expected in sizes.items():
        actual = getattr(job.settings, name)
        if actual != expected:
            raise UserError(
                f"{path} was trained with --{name} {format_flag(expected)}, not {format_flag(actual)}. "
                "Sizes come from the checkpoint: leave the flag out."
            )


def _check_column_order(job: Job, path: str, flag_name: str, expected: Sequence[str], actual: Sequence[str]) -> None:
    """Columns are matched by index. So a column may be renamed, but must not move."""
    if actual == expected:
        return
    difference = (
        f"{path} was trained with the {flag_name} {format_flag(expected)}, but the cache has {format_flag(actual)}."
    )
    for index, column in enumerate(actual):
        if column in expected and expected.index(column) != index:
            raise UserError(f"{difference} Rebuild the cache with --{flag_name} in the checkpoint's order.")
    job.ranks.print_main(f"{difference} They are matched by position.")
