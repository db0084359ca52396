"""The scales of delta axes: fitting them, and failing the recordings whose motion they would saturate."""

from dataclasses import replace

import numpy as np

from cache.builder.outdated import find_rejected_sources
from cache.builder.plan import ClipPlan
from cache.format import AXES, Index, RecordingEntry, SkippedRecording
from cache.spec import ClipSpec
from stateplay_models.action_space import find_saturated, fit_scale

MAX_SATURATED_SHARE = 0.05  # of a recording's frames with motion
MIN_SATURATED_FRAMES = 3  # fewer are glitches, such as a cursor that is recentred
MAX_SCALE_EXCESS = 4  # a cached scale this many times too large was fitted to wrong labels


def resolve_scales(spec: ClipSpec, plan: ClipPlan, previous: Index | None) -> ClipSpec:
    """Give each delta without a stated scale the cache's, or else one fitted to the tables that this build read."""
    cached_scales = {axis.name: axis.scale for axis in previous.spec.game.axes} if previous else {}
    drops_wrong_labels = bool(find_rejected_sources(previous, spec, plan))
    clip_values = list(plan.table_values[AXES].values())

    scales: list[float | None] = []
    for column, axis in enumerate(spec.game.axes):
        if axis.scale or not axis.is_delta:
            scales.append(axis.scale)
            continue
        cached_scale = cached_scales.get(axis.name)
        fitted_scale = None
        if clip_values:
            fitted_scale = fit_scale(np.concatenate([values[:, column] for values in clip_values]))
        if cached_scale and drops_wrong_labels and cached_scale > MAX_SCALE_EXCESS * (fitted_scale or 0):
            plan.notes.append(f"The scale {cached_scale:g} of {axis.name} came from wrong labels, and is fitted again.")
            cached_scale = None
        scales.append(cached_scale or fitted_scale)
    return replace(spec, game=spec.game.replace_scales(scales))


def skip_saturated_recordings(spec: ClipSpec, plan: ClipPlan) -> None:
    """Move the recordings that saturate a scale from `plan.recordings` to `plan.skipped`."""
    causes: dict[str, str] = {}
    suggested_axes = list(spec.game.axes)
    for entry in plan.recordings:
        rows = _collect_axis_rows(entry, plan)
        for column, axis in enumerate(spec.game.axes):
            if rows is None or not axis.scale:
                continue
            deltas = rows[:, column]
            is_saturated = find_saturated(deltas[deltas != 0], axis.scale)
            if is_saturated.sum() < MIN_SATURATED_FRAMES or is_saturated.mean() <= MAX_SATURATED_SHARE:
                continue
            causes[entry.source] = (
                f"{axis.name} reaches {np.abs(deltas).max():g}, and {is_saturated.mean():.0%} of its frames with "
                f"motion saturate at the cache's scale of {axis.scale:g}."
            )
            suggested_scale = max(fit_scale(deltas) or 0, suggested_axes[column].scale or 0)
            suggested_axes[column] = replace(axis, scale=suggested_scale)

    remedy = f"Pass --axes {','.join(map(str, suggested_axes))}, which encodes nothing again, or convert its units."
    plan.skipped += [SkippedRecording(source, f"{cause} {remedy}") for source, cause in causes.items()]
    plan.recordings = [entry for entry in plan.recordings if entry.source not in causes]


def _collect_axis_rows(entry: RecordingEntry, plan: ClipPlan) -> np.ndarray | None:
    """Return the axes [rows, A] of all clips of a recording, or None if this build read no axes of it."""
    rows_by_digest = plan.table_values[AXES]
    digests = [clip.fields[AXES].digest for clip in entry.clips if AXES in clip.fields]
    if not digests or not all(digest in rows_by_digest for digest in digests):
        return None
    return np.concatenate([rows_by_digest[digest] for digest in digests])
