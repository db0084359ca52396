"""Aligning an action table with the frames that the cache keeps, and validating that it fits its video.

Row r holds the actions that lead from video frame r to frame r + 1, and the state that frame r shows. If the cache
keeps every third frame, the first kept frame gets rows 0, 1 and 2 pooled, and the state of row 0. A log's rows are
assigned in the same way, by their times.

A frame's *number* is its index in the video, or the index that it would have if the recorder had dropped no frame,
whichever the table's row count matches.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cache.recordings.action_tables import ActionTable
from cache.video.timeline import Timeline
from cache.video.timing import Timing
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError

LOG_ROUNDING = 1.001e-3  # seconds; loggers and containers each round to the millisecond
FLOAT_TOLERANCE = 1e-9  # seconds
MAX_LATENCY_FRAMES = FRAMES_PER_LATENT_FRAME  # an offset up to this size compensates input latency, and costs no clip
RATE_TOLERANCE = 0.01  # relative


@dataclass(frozen=True)
class ClipTable:
    """A table with one row per kept frame, of a clip or of a full recording."""

    buttons: np.ndarray  # uint8 [frames, K]
    state: np.ndarray | None  # [frames, S] in [-1, 1]
    table_rows: int  # the number of frames before the table's end; in a clip, all frames or all but the last
    episodes: np.ndarray  # [frames] the episode index; -1 where the table skips a row
    has_row: np.ndarray  # bool [frames]: False where a row is null, or a large offset leaves the frame without one
    axes: np.ndarray | None = None  # float32 [frames, A]

    @property
    def actions(self) -> np.ndarray:
        """The buttons, then the axes: float32 [frames, K + A]."""
        if self.axes is None:
            return self.buttons.astype(np.float32)
        return np.hstack([self.buttons, self.axes], dtype=np.float32)

    def slice_clip(self, start: int, frame_count: int) -> ClipTable:
        """Return the rows of the clip that begins at frame `start`."""
        frames = slice(start, start + frame_count)
        passes_table_end = frames.stop > self.table_rows
        return ClipTable(
            buttons=self.buttons[frames],
            state=None if self.state is None else self.state[frames],
            table_rows=frame_count - 1 if passes_table_end else frame_count,
            episodes=self.episodes[frames],
            has_row=self.has_row[frames],
            axes=None if self.axes is None else self.axes[frames],
        )


class RowAssignment(NamedTuple):
    """The table rows of each of N kept frames. Arrays are [N] unless noted."""

    start_rows: np.ndarray  # the frame's actions are pooled over the rows [start_rows, stop_rows)
    stop_rows: np.ndarray
    state_rows: np.ndarray  # the row whose state the frame shows
    is_in_table: np.ndarray  # False where the offset has moved the table away from the frame
    is_complete: np.ndarray  # False where the table skips one of the frame's rows
    table_rows: int  # see `ClipTable.table_rows`
    axis_times: np.ndarray  # the video time of each row of `ActionTable.axes`, in seconds


class Numbering(NamedTuple):
    """Before any offset, a row belongs to the video frame with the same number."""

    row_numbers: np.ndarray  # [rows]
    frame_numbers: np.ndarray  # [video frames]


def align_table(table: ActionTable, timeline: Timeline) -> ClipTable:
    """Return, for each kept frame, the actions until the next kept frame and the state that it shows."""
    if table.times is None:
        assignment = _assign_rows_by_number(table, timeline)
    else:
        assignment = _assign_rows_by_time(table, table.times, timeline)
    state_rows = np.clip(assignment.state_rows, 0, len(table.buttons) - 1)
    offset_is_latency = abs(table.offset) <= MAX_LATENCY_FRAMES

    episodes = np.zeros_like(state_rows) if table.episodes is None else table.episodes[state_rows]
    if table.has_fixed_boundaries and table.offset:
        # A frame stays in its own episode. If a large offset gives it another episode's row, it is not used.
        unshifted_episodes = align_table(replace(table, offset=0, axes=None), timeline).episodes
        is_usable = (unshifted_episodes == episodes) | offset_is_latency
        episodes = np.where(is_usable, unshifted_episodes, -1)

    has_row = assignment.is_in_table | offset_is_latency
    if table.times is None and table.null_rows is not None:  # a log's null rows are gaps; see coverage.py
        has_null_row = _pool_flags(table, table.null_rows[:, None], assignment)[:, 0] > 0
        has_row &= ~has_null_row

    return ClipTable(
        buttons=_pool_flags(table, table.buttons, assignment),
        state=None if table.state is None else table.state[state_rows],
        table_rows=assignment.table_rows,
        episodes=np.where(assignment.is_complete, episodes, -1),
        has_row=has_row,
        axes=None if table.axes is None else _pool_axes(table, table.axes, assignment.axis_times, timeline),
    )


def _assign_rows_by_number(table: ActionTable, timeline: Timeline) -> RowAssignment:
    """Assign the rows of a per-frame table."""
    row_numbers, frame_numbers = _number_rows_and_frames(table, timeline.video)
    row_count = len(row_numbers)
    end_number = row_numbers[-1] + 1

    # Each kept frame spans the row numbers from first_numbers to last_numbers, inclusive.
    shown_numbers, start_numbers = _number_kept_frames(timeline, frame_numbers)
    first_numbers = start_numbers[:-1] - table.offset
    last_numbers = np.maximum(start_numbers[:-1], start_numbers[1:] - 1) - table.offset

    # The last frame's row may be missing, so `_pool_flags` appends a copy of the last row, with `end_number`.
    padded_numbers = np.append(row_numbers, end_number)
    start_rows = np.searchsorted(padded_numbers, first_numbers)
    stop_rows = np.searchsorted(padded_numbers, last_numbers, "right")
    expected_row_counts = np.clip(last_numbers + 1, 0, end_number) - np.clip(first_numbers, 0, end_number)
    actual_row_counts = np.minimum(stop_rows, row_count) - np.minimum(start_rows, row_count)
    return RowAssignment(
        start_rows=start_rows,
        stop_rows=stop_rows,
        state_rows=np.searchsorted(padded_numbers, shown_numbers[:-1] - table.offset),
        is_in_table=(last_numbers >= 0) & (first_numbers <= end_number),
        is_complete=actual_row_counts == expected_row_counts,
        table_rows=int((first_numbers < end_number).sum()),
        axis_times=_convert_numbers_to_seconds(row_numbers + table.offset, frame_numbers, timeline.video),
    )


def _assign_rows_by_time(table: ActionTable, log_times: np.ndarray, timeline: Timeline) -> RowAssignment:
    """Assign the rows of a log. Each row holds until the next one."""
    offset_seconds = table.offset / timeline.video.rate
    row_times = log_times + offset_seconds
    frame_times = timeline.start_times[:-1] + LOG_ROUNDING
    current_rows = np.searchsorted(row_times, frame_times, "right") - 1  # in effect when each frame starts
    earlier_row_counts = np.searchsorted(row_times, timeline.start_times - LOG_ROUNDING, "left")

    # The range includes all rows at the frame's start time: a press that is released at once is still a tap.
    start_rows = np.maximum(0, np.minimum(current_rows, earlier_row_counts[:-1]))
    stop_rows = np.maximum(current_rows + 1, earlier_row_counts[1:])

    log_start = min(row_times[0], offset_seconds)
    log_end = max(row_times[-1], timeline.start_times[-1] + offset_seconds)
    return RowAssignment(
        start_rows=start_rows,
        stop_rows=stop_rows,
        state_rows=current_rows,
        is_in_table=(frame_times >= log_start) & (frame_times < log_end),
        is_complete=np.ones(len(timeline), bool),
        table_rows=len(timeline),
        axis_times=row_times if table.axis_times is None else table.axis_times + offset_seconds,
    )


def _pool_flags(table: ActionTable, flags: np.ndarray, assignment: RowAssignment) -> np.ndarray:
    """Pool binary `flags` [rows, K] to uint8 [N, K], by their maximum over each frame's rows."""
    if table.times is None:
        flags = np.vstack([flags, flags[-1:]])  # the last frame's row may be missing
    return table.actions.pool_buttons(flags, assignment.start_rows, assignment.stop_rows)


def _pool_axes(table: ActionTable, rows: np.ndarray, times: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Pool `rows` [T, A] at `times` [T] to float32 [N, A].

    A delta is assigned to the step in which the image changes, so a repeated frame has none.
    """
    video = timeline.video
    is_delta = table.actions.delta_mask
    tolerance = FLOAT_TOLERANCE
    if table.times is None:
        # The last row's levels hold for one more frame, whose row may be missing. Then all axes are at rest.
        repeated_row = np.where(is_delta, 0, rows[-1])
        rows = np.vstack([rows, repeated_row, table.actions.axis_rests])
        times = np.append(times, np.array([1, 2]) / video.rate + times[-1])
    else:
        motion_times = np.unique(times[rows[:, is_delta].any(axis=1)])
        if len(motion_times):
            # A fast mouse has real events just before a frame, which must not be taken for rounding errors.
            motion_interval = np.median(np.diff(motion_times, append=np.inf))
            tolerance = min(LOG_ROUNDING, motion_interval / 4)
    video_frame_times = np.append(video.times, video.times[-1] + 1 / video.rate)
    delta_edges = video_frame_times[timeline.frames] - tolerance
    return table.actions.pool_axes(rows, times, timeline.start_times, delta_edges)


def _number_kept_frames(timeline: Timeline, frame_numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two frame numbers [N + 1] for each kept frame: that of its image, and that at which it starts.

    The second is larger where the image is repeated to replace frames that the recorder dropped.
    """
    video = timeline.video
    padded_numbers = np.append(frame_numbers, frame_numbers[-1] + np.array([1, 2]))
    shown_numbers = padded_numbers[timeline.frames]
    dropped_counts = np.maximum(0, padded_numbers[timeline.frames + 1] - shown_numbers - 1)
    capture_times = video.scheduled_times[np.minimum(timeline.frames, len(video.times) - 1)]
    image_ages = timeline.start_times + video.rounding + FLOAT_TOLERANCE - capture_times
    elapsed_frames = (image_ages * video.rate).astype(np.int64)
    return shown_numbers, shown_numbers + np.clip(elapsed_frames, 0, dropped_counts)


def _convert_numbers_to_seconds(numbers: np.ndarray, frame_numbers: np.ndarray, video: Timing) -> np.ndarray:
    """Return the times of the frames with these numbers, extrapolated beyond the video's ends."""
    frames_outside = numbers - np.clip(numbers, 0, frame_numbers[-1])
    return np.interp(numbers, frame_numbers, video.times) + frames_outside / video.rate


def _number_rows_and_frames(table: ActionTable, video: Timing) -> Numbering:
    """Choose the numbering under which a per-frame table spans its video. Raise if there is none."""
    row_count = len(table.buttons)
    frame_count = len(video.times)
    frame_ids = _select_frame_ids(table, video)
    row_numbers = np.arange(row_count) if frame_ids is None else frame_ids
    row_span = int(row_numbers[-1]) + 1

    frame_numberings = [np.arange(frame_count)]
    if video.period_indices is not None:
        frame_numberings.append(video.period_indices)  # for a table that also has rows for the dropped frames

    # In order of preference: a row for every frame, none for the last frame, or one extra row.
    missing_row_counts = [0, 1]
    has_unlocated_drops = video.period_indices is None and np.diff(video.times, prepend=0).max() > 1.5 / video.rate
    if frame_ids is None and not has_unlocated_drops:
        missing_row_counts.append(-1)

    for missing_row_count in missing_row_counts:
        for table_end in (row_span, row_span + table.offset):  # a table that starts late may end with its video
            for frame_numbers in frame_numberings:
                if table_end + missing_row_count != frame_numbers[-1] + 1:
                    continue
                lacks_a_row = missing_row_count == 1 or row_count + table.offset == frame_count - 1
                if lacks_a_row and table.blank_lines and frame_ids is None:
                    raise UserError(
                        f"{table.name}: line {table.blank_lines[0]} is empty, and could be the row that the table "
                        f"lacks ({row_count} rows for {frame_count} frames). Fill it in or delete it."
                    )
                return Numbering(row_numbers, frame_numbers)

    if row_count > frame_count and table.extra_rows_fps and abs(video.rate / table.extra_rows_fps - 1) < RATE_TOLERANCE:
        return Numbering(row_numbers, frame_numberings[-1])
    if frame_ids is not None:
        raise UserError(
            f"{table.name}: the frame numbers skip after row {int(np.diff(frame_ids).argmax())} and span {row_span} "
            f"frames, but the video has {frame_count}. Delete that column if the table has exactly one row per frame."
        )
    raise UserError(
        f"{table.name} has {row_count} rows, but the video has {frame_count} frames. "
        "A table needs a row per frame; for an input log, pass --time_column."
    )


def _select_frame_ids(table: ActionTable, video: Timing) -> np.ndarray | None:
    """Return `table.frame_ids`, or None if they skip exactly where the video does, so that rows and frames pair up."""
    ids = table.frame_ids
    frame_count = len(video.times)
    if ids is None or len(ids) not in (frame_count - 1, frame_count):
        return ids
    times = video.times[: len(ids)]
    seconds_per_id = times[-1] / ids[-1]
    max_interval_error = np.abs(np.diff(ids) * seconds_per_id - np.diff(times)).max()
    return None if max_interval_error < 0.5 / video.rate else ids


def validate_table_fit(table: ActionTable, timeline: Timeline, is_video_truncated: bool = False) -> None:
    """Raise if the table's offset, or a log's times, cannot belong to this video.

    `is_video_truncated` means that the video file is truncated, so its log may be much longer.
    """
    frame_count = len(timeline.video.times)
    if abs(table.offset) > frame_count / 2:
        raise UserError(
            f"--action_offset {table.offset} moves most of {table.name} off its video of {frame_count} frames. "
            "The offset counts frames."
        )
    if table.times is not None:
        _validate_log_times(table, table.times, timeline.start_times[-1], is_video_truncated)


def _validate_log_times(table: ActionTable, times: np.ndarray, video_duration: float, is_video_truncated: bool) -> None:
    is_event_log = table.stated_gaps is not None
    if is_event_log and table.episodes is not None:
        # Rows after the end marker may belong to a later video.
        end_row = np.flatnonzero(table.episodes >= 0).max(initial=0) + 1
        times = times[: end_row + 1]
    mismatch = f"{table.name} runs from {times[0]:g} to {times[-1]:g}, but the video lasts {video_duration:.1f} s."
    unit_hint = "--time_column must give seconds since the first frame."

    max_overrun = _get_max_overrun(video_duration, is_video_truncated)
    if times[0] > video_duration or times[-1] > video_duration + max_overrun:
        hint = "It may be another video's log." if is_event_log else unit_hint
        raise UserError(f"{mismatch} {hint} If the logger kept running, delete the rows after the video's end.")
    if is_event_log:
        return

    has_axis_input = table.axes is not None and (table.axes != table.actions.axis_rests).any()
    has_input = table.buttons.any() or has_axis_input
    may_be_minutes = times[-1] < video_duration / 30  # times in minutes end within the first sixtieth
    if times[-1] < 0 or (has_input and may_be_minutes):
        raise UserError(f"{mismatch} {unit_hint} If the log is complete, add a last row at the video's end.")


def _get_max_overrun(video_duration: float, is_video_truncated: bool) -> float:
    """Return the seconds by which a log may outlast its video."""
    if is_video_truncated:
        return 9 * video_duration
    usual_overrun = max(6, 0.1 * video_duration)
    short_video_limit = max(3, 0.8 * video_duration)  # more could hide a clock that runs at twice the speed
    return min(usual_overrun, short_video_limit)
