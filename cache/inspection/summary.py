"""Summarizing a cache, as text or as JSON."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cache import open_cache, report
from cache.clip_names import resolve_clip
from cache.format import AXES, BUTTONS, STATE, VALIDATION, Extent, Field, Index
from cache.inspection.cli import InspectSettings
from cache.store import CorruptionError, Store
from cache.verify import Corruption, find_corruption, record_corruption
from stateplay_models.errors import UserError
lazy from cache.inspection.contact_sheet import write_contact_sheet


class ActionStatistics(NamedTuple):
    button_frequencies: dict[str, float]
    axis_statistics: dict[str, dict[str, float]]


def inspect_cache(settings: InspectSettings) -> None:
    store = Store(settings.cache)
    index = store.read_index()
    corruptions = _verify_cache(store, index) if settings.verify else None
    statistics = ActionStatistics({}, {})
    if not corruptions:
        statistics = ActionStatistics(_compute_button_frequencies(store, index), _compute_axis_statistics(store, index))
    if settings.json:
        print(json.dumps(_build_json_summary(store, index, statistics, corruptions), indent=2))
    else:
        print(*_format_summary_lines(index, statistics, corruptions), sep="\n")
    if corruptions:
        raise UserError(f"{store.location} is corrupt. Run its build_cache command again to repair it.")
    if settings.contact_sheet:
        clips = open_cache(settings.cache)
        write_contact_sheet(clips, resolve_clip(clips, settings.clip or 0), Path(settings.contact_sheet))


def _verify_cache(store: Store, index: Index) -> list[Corruption]:
    """Return the corrupt files, and record them in a local cache, so that the next build repairs them."""
    corruptions = find_corruption(store, index)
    if corruptions and store.is_local:
        try:
            record_corruption(Path(store.location), corruptions)
        except OSError as error:
            print(f"The corrupt files cannot be recorded ({error}). Give the next build --verify.", file=sys.stderr)
    return corruptions


def _compute_button_frequencies(store: Store, index: Index) -> dict[str, float]:
    """Return the fraction of frames in which each button is pressed, over the clips that have buttons."""
    buttons = index.spec.game.buttons
    clip_frequencies = [table.mean(0) for table in _read_clip_tables(store, index, BUTTONS)]
    if not clip_frequencies:
        return dict.fromkeys(buttons, 0.0)
    return dict(zip(buttons, np.mean(clip_frequencies, 0).tolist(), strict=True))


def _compute_axis_statistics(store: Store, index: Index) -> dict[str, dict[str, float]]:
    """Return each axis's range, and the fraction of frames in which it differs from its neutral value."""
    axes = index.spec.game.axes
    neutral_values = np.array([axis.rest for axis in axes], np.float32)
    minimums = []  # for each clip, a value for each axis
    maximums = []
    moving_fractions = []
    for table in _read_clip_tables(store, index, AXES):
        minimums.append(table.min(0))
        maximums.append(table.max(0))
        moving_fractions.append((table != neutral_values).mean(0))
    if not minimums:
        return {}
    return {
        axis.name: {
            "min": float(np.array(minimums)[:, column].min()),
            "max": float(np.array(maximums)[:, column].max()),
            "moving": float(np.array(moving_fractions)[:, column].mean()),
        }
        for column, axis in enumerate(axes)
    }


def _read_clip_tables(store: Store, index: Index, field: Field) -> Iterator[np.ndarray]:
    """Yield the table `field` of each clip that has it, in no particular order. Each file is read once."""
    clip_counts = Counter(
        index.get_extent(field, clip.fields[field]) for _, clip in index.list_clips() if field in clip.fields
    )
    extents_by_file: dict[str, list[Extent]] = defaultdict(list)
    for extent in clip_counts:
        extents_by_file[extent.path].append(extent)
    try:
        for extents in extents_by_file.values():
            for extent, table in zip(extents, store.read_from_one_file(extents), strict=True):
                yield from repeat(table, clip_counts[extent])  # clips with equal tables share an extent
    except CorruptionError as error:
        raise UserError(f"{store.location} is corrupt: {error}. Run inspect_cache with --verify.") from error


def _format_summary_lines(
    index: Index, statistics: ActionStatistics, corruptions: list[Corruption] | None
) -> list[str]:
    """Return the text summary. `corruptions` is None if the cache was not verified."""
    lines = report.describe_cache(index)
    lines.append(report.describe_split(index, index.split.fraction))
    lines.append(f"Prompts:  {len({recording.prompt for recording in index.recordings}):,} distinct")
    if statistics.button_frequencies:
        frequencies = [f"{name} {frequency:.1%}" for name, frequency in statistics.button_frequencies.items()]
        lines.append(f"Pressed:  {', '.join(frequencies)}")
    for name, axis in statistics.axis_statistics.items():
        lines.append(f"Moved:    {name} in {axis['moving']:.1%} of frames, from {axis['min']:.4g} to {axis['max']:.4g}")
    lines += report.describe_recordings(index)
    lines += report.describe_skipped(index.skipped)
    if corruptions:
        lines += [f"Corrupt {corruption.what}: {corruption.cause}" for corruption in corruptions]
    elif corruptions is not None:
        lines.append("Verified: every digest matches.")
    return lines


def _build_json_summary(
    store: Store, index: Index, statistics: ActionStatistics, corruptions: list[Corruption] | None
) -> dict[str, Any]:
    clips = [clip for _, clip in index.list_clips()]
    return {
        "location": store.location,
        "format_version": index.format_version,
        "clips": len(clips),
        "held_out_clips": sum(clip.split == VALIDATION for clip in clips),
        "val_fraction": index.split.fraction,
        "recordings": len(index.recordings),
        "clips_with_buttons": sum(BUTTONS in clip.fields for clip in clips),
        "clips_with_axes": sum(AXES in clip.fields for clip in clips),
        "clips_with_state": sum(STATE in clip.fields for clip in clips),
        "prompts": len({recording.prompt for recording in index.recordings}),
        "spec": index.spec.to_json(),
        "stride": index.stride,
        "backbone": index.backbone._asdict(),
        "visual_tokens": "stored" if index.tokens_stored else "derived",
        "shapes": index.shapes,
        "bytes": sum(extent.nbytes for extent in {extent for _, extent in index.iterate_extents()}),
        "button_frequencies": statistics.button_frequencies,
        "axis_statistics": statistics.axis_statistics,
        "skipped": [skipped._asdict() for skipped in index.skipped],
        "damaged": None if corruptions is None else [corruption._asdict() for corruption in corruptions],
    }
