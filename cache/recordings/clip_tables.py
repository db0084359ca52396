"""Reading and writing the action table of a generated video. It is read by the same rules as a recording's."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from cache.io.input_file import InputFile
from cache.recordings.action_tables import CLIP_MARKER, ActionTable
from cache.recordings.alignment import ClipTable, align_table, validate_table_fit
from cache.recordings.layouts import read_raw_action_table, read_table
from cache.recordings.tabular import write_csv
from cache.spec import ClipSpec
from cache.video.timeline import select_frames
from cache.video.timing import Timing
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError

MAX_FRAMES = 10**6
MAX_EXTRA_ROWS = 3  # a table that exceeds a clip by more may be at a recording's frame rate
END_TOLERANCE_FRAMES = 0.01  # for the rounding of a log's last time


def read_clip_table(
    path: Path, spec: ClipSpec, hold_window: int | None = None, rate: float | None = None, at_least: int = 0
) -> ClipTable:
    """Return a row for each frame to generate, up to the frame that the table's last row leads to.

    `hold_window` overrides the game's. `rate` is the table's rows per second, by default `spec.fps`. A log need not
    state where it ends, so it is extended to `at_least` frames.
    """
    if not spec.game.action_names:
        raise UserError(f"{path} cannot be used: the clips had no action tables, so there are no buttons.")
    inherits_hold_window = hold_window is None and spec.game.action_hold_window > 1
    if hold_window is not None:
        spec = replace(spec, game=replace(spec.game, stated_hold_window=hold_window))

    file = InputFile.from_path(path)
    is_rate_ambiguous = spec.resampled and not rate and not _has_clip_marker(file, spec)
    if is_rate_ambiguous and (spec.action_offset or inherits_hold_window):  # both count a recording's frames
        raise _make_rate_error(path, spec)
    rate = rate or spec.fps

    table = read_table(file, spec)
    if table.times is None:
        row_count = len(table.buttons) if table.frame_ids is None else int(table.frame_ids[-1]) + 1
        if is_rate_ambiguous and row_count > spec.num_frames + MAX_EXTRA_ROWS:
            raise _make_rate_error(path, spec)
        if row_count % FRAMES_PER_LATENT_FRAME == 1:  # 1 + 4k rows are a full clip, so no blank line is a missing row
            table = replace(table, blank_lines=())
    else:
        if table.times[-1] < 0:
            raise UserError(f"{path} ends at {table.times[-1]:g} s. Its times must be seconds since the first frame.")
        logged_row_count = math.ceil(table.times[-1] * rate - END_TOLERANCE_FRAMES) + table.offset
        min_frame_count = max(at_least, spec.num_frames)
        row_count = max(logged_row_count, math.ceil((min_frame_count - 1) * rate / spec.fps))
    return _align_with_generated_frames(path, table, row_count, rate, spec.fps)


def write_clip_table(path: Path, actions: np.ndarray, spec: ClipSpec) -> None:
    """Write `actions` [frames, N], marked so that no hold window, offset or time column is applied on reading."""
    button_count = len(spec.game.buttons)
    rows = (
        [frame, *row[:button_count].astype(int), *row[button_count:]]
        for frame, row in enumerate(actions.astype(np.float32))
    )
    write_csv(path, [CLIP_MARKER, *spec.game.action_names], rows)


def _align_with_generated_frames(path: Path, table: ActionTable, row_count: int, rate: float, fps: float) -> ClipTable:
    """Align `table` with a video of `row_count` + 1 frames at `rate`, resampled to `fps`."""
    if row_count * max(1, fps / rate) > MAX_FRAMES:
        raise UserError(
            f"{path} spans {row_count / rate:,.0f} s, over the limit of {MAX_FRAMES:,} frames. Times are in seconds."
        )
    video = Timing(np.arange(row_count + 1) / rate, rate)
    timeline = select_frames(video, None if rate == fps else fps)
    if table.times is None:
        validate_table_fit(table, timeline)
    if table.null_rows is not None and table.null_rows.any():
        raise UserError(f"{path}: row {table.null_rows.argmax()} has no actions. Fill it in.")

    aligned = align_table(table, timeline)
    has_several_episodes = aligned.episodes.max() > 0
    skips_frames = table.times is None and aligned.episodes.min() < 0
    if has_several_episodes or skips_frames:
        raise UserError(f"{path} skips frames or holds several episodes. Give the consecutive rows of one episode.")
    return aligned


def _has_clip_marker(file: InputFile, spec: ClipSpec) -> bool:
    return read_raw_action_table(file, spec).find_column(CLIP_MARKER) is not None


def _make_rate_error(path: Path, spec: ClipSpec) -> UserError:
    return UserError(
        f"The clips were resampled to {spec.fps:g} fps, so {path} could have a row for each of their frames or for "
        f"each of a recording's. Give its rows per second as --actions_fps, or number them in a column {CLIP_MARKER}."
    )
