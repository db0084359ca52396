"""Finding the frames that a table has no labels for. Such a frame is in no clip, and no scene spans a gap.

A gap is a half-open interval of seconds. An event log states its gaps. Those of a log with a time column are the
intervals without a row that exceed a timeout, which is inferred from how its logger writes: on a timer (polled), or
only when an input changes.
"""

from typing import NamedTuple

import numpy as np

from cache.recordings.action_tables import ActionTable
from cache.recordings.alignment import LOG_ROUNDING, ClipTable
from cache.video.timeline import Timeline

MIN_POLL_COUNT = 10  # fewer rows do not establish a polling period
PERIOD_QUANTILE = 0.9  # of the intervals between rows
MAX_MISSED_POLLS = 3.5
MIN_STALL_SECONDS = 0.25  # a shorter interval is scheduling jitter at any polling rate
MAX_STALL_FRACTION = 0.1  # of a polled log's intervals
MAX_STREAM_PERIOD_SECONDS = 0.25
MIN_STREAM_SECONDS = 2.0  # on average, a player moves a mouse or a stick for less than this without a pause
IDLE_TIMEOUT_SECONDS = 10.0
HOLD_TIMEOUT_SECONDS = 5.0
MAX_RANGES_REPORTED = 5


class Coverage(NamedTuple):
    labels: np.ndarray  # [frames] equal within a covered range, and -1 where a frame is not covered
    note: str  # names the gaps; empty if there is none


class Timeouts(NamedTuple):
    """The longest intervals without a row that a log covers, in seconds."""

    before_first_row: float
    between_rows: float
    after_last_row: float


def measure_coverage(table: ActionTable, aligned: ClipTable, timeline: Timeline, max_log_gap: float | None) -> Coverage:
    """Label the covered ranges of frames. `max_log_gap`, in seconds, overrides the timeouts inferred from a log."""
    is_covered = aligned.has_row & (aligned.episodes >= 0)
    gap_counts = np.zeros(len(timeline), np.int64)
    remedy = ""
    if table.times is not None:
        offset_seconds = table.offset / timeline.video.rate
        if table.stated_gaps is None:
            last_frame_time = timeline.start_times[-2] - max(0, offset_seconds)
            gaps = _find_log_gaps(table, table.times, last_frame_time, max_log_gap) + offset_seconds
            remedy = " If its logger was running then, pass --max_log_gap with the longest time between rows."
        else:
            # A stated gap affects the video at its own time, and the labels at the shifted time.
            gaps = np.vstack([table.stated_gaps, table.stated_gaps + offset_seconds])
        frame_times = timeline.start_times[:-1] + LOG_ROUNDING
        # A frame is inside a gap if more gaps have started than ended by its time.
        started_counts = np.searchsorted(np.sort(gaps[:, 0]), frame_times, "right")
        gap_counts = np.searchsorted(np.sort(gaps[:, 1]), frame_times, "right")
        is_covered &= started_counts == gap_counts
    labels = np.where(is_covered, gap_counts, -1)
    if is_covered.all():
        return Coverage(labels, "")
    ranges = _describe_ranges(~is_covered, timeline)
    uncovered_count = np.count_nonzero(~is_covered)
    note = f"its actions do not cover {ranges}, so {uncovered_count:,} of its {len(timeline):,} frames give no clip."
    return Coverage(labels, note + remedy)


def _find_log_gaps(
    table: ActionTable, times: np.ndarray, last_frame_time: float, max_log_gap: float | None
) -> np.ndarray:
    """Return the gaps [n, 2] of a log with a time column, before any offset."""
    timeout = max_log_gap or _infer_polling_timeout(table, times)
    if timeout is None:
        timeouts = _infer_change_log_timeouts(table, times, last_frame_time)
    else:
        timeouts = Timeouts(timeout, timeout, timeout)

    # Row i opens the interval that row i + 1 closes. The last interval has no end.
    next_times = np.append(times[1:], np.inf)
    is_stall = next_times - times > timeouts.between_rows
    if not max_log_gap:
        is_stall[:-1] |= _find_level_jumps(table, np.diff(times))
    is_stall[-1] = last_frame_time - times[-1] > timeouts.after_last_row + LOG_ROUNDING
    row_margin = 2 * LOG_ROUNDING  # so that a frame at a row's own time stays covered
    # The first row after a stall may hold the sum of all motion during it.
    resumes_with_motion = np.append(_find_motion_rows(table)[1:], False)
    stall_ends = np.where(resumes_with_motion, next_times + row_margin, next_times)
    gaps = [np.column_stack([times + row_margin, stall_ends])[is_stall]]
    if times[0] > timeouts.before_first_row:
        gaps.append(np.array([[-np.inf, times[0]]]))
    if table.null_rows is not None:
        gaps.append(np.column_stack([times, next_times])[table.null_rows])
    return np.vstack(gaps)


def _find_level_jumps(table: ActionTable, intervals: np.ndarray) -> np.ndarray:
    """Return [rows - 1]: whether a level jumps across a pause. A running logger would have written the motion."""
    is_pause = intervals > MIN_STALL_SECONDS
    is_jump = np.zeros(len(intervals), bool)
    for column, axis in enumerate(table.actions.axes):
        if table.axes is None or axis.is_delta:
            continue
        changes = np.abs(np.diff(table.axes[:, column]))
        changes_in_motion = changes[~is_pause & (changes > 0)]
        if len(changes_in_motion) >= MIN_POLL_COUNT:
            is_jump |= changes > MAX_MISSED_POLLS * changes_in_motion.max()
    return is_jump


def _infer_polling_timeout(table: ActionTable, times: np.ndarray) -> float | None:
    """Return the longest interval of a logger that writes on a timer, or None for one that writes on change."""
    intervals = np.diff(times)
    poll_intervals = _select_repeat_intervals(table, intervals)
    if len(poll_intervals) < MIN_POLL_COUNT:
        poll_intervals = _select_stream_intervals(table, intervals)
    if len(poll_intervals) < MIN_POLL_COUNT:
        return None
    period = np.quantile(poll_intervals, PERIOD_QUANTILE)
    timeout = max(MIN_STALL_SECONDS, MAX_MISSED_POLLS * period)
    is_periodic = timeout == MIN_STALL_SECONDS or period <= 2 * np.median(poll_intervals)
    stalls_are_rare = np.mean(intervals > timeout) <= MAX_STALL_FRACTION
    return float(timeout) if is_periodic and stalls_are_rare else None


def _select_repeat_intervals(table: ActionTable, intervals: np.ndarray) -> np.ndarray:
    """Return the intervals before the rows that report nothing new, which only a timer writes."""
    if table.repeated_rows is None:
        return intervals[:0]
    is_repeat = table.repeated_rows[1:] & (intervals > 0)
    # The last row is left out, since a log of changes may close with a repeat.
    is_at_rest = ~_find_held_rows(table)[1:-1]
    # The keyboard's auto-repeat also writes identical rows, but only while a key is held.
    is_key_repeat = np.count_nonzero(is_at_rest) > 1 and not (is_repeat[:-1] & is_at_rest).any()
    return intervals[:0] if is_key_repeat else intervals[is_repeat]


def _select_stream_intervals(table: ActionTable, intervals: np.ndarray) -> np.ndarray:
    """Return all intervals if an axis changes in every row for longer than a player moves it, as a noisy one does."""
    positive_intervals = intervals[intervals > 0]
    changes_button = np.diff(table.buttons, axis=0).any(axis=1)
    if not len(positive_intervals) or changes_button.mean() > 0.5:
        return intervals[:0]
    period = np.quantile(positive_intervals, PERIOD_QUANTILE)
    is_pause = positive_intervals > MAX_MISSED_POLLS * period
    mean_stream_seconds = positive_intervals[~is_pause].sum() / (np.count_nonzero(is_pause) + 1)
    is_stream = period <= MAX_STREAM_PERIOD_SECONDS and mean_stream_seconds >= MIN_STREAM_SECONDS
    return positive_intervals if is_stream else intervals[:0]


def _infer_change_log_timeouts(table: ActionTable, times: np.ndarray, last_frame_time: float) -> Timeouts:
    """Return the timeouts of a log written on change.

    Between rows there is none, since the later row proves that the logger was running. At either end, the timeout
    follows the longest pauses within the log.
    """
    intervals = np.diff(times.clip(min=0))
    is_held = _find_held_rows(table)
    longest_idle = intervals[~is_held[:-1]].max(initial=0)
    longest_hold = intervals[is_held[:-1]].max(initial=0)
    idle_timeout = max(IDLE_TIMEOUT_SECONDS, 2 * longest_idle)
    min_hold_timeout = np.clip(0.6 * last_frame_time, 1, HOLD_TIMEOUT_SECONDS)  # shorter in a short video
    hold_timeout = max(min_hold_timeout, 2 * longest_hold)
    ends_in_action = is_held[-1] or _find_motion_rows(table)[-1]
    return Timeouts(idle_timeout, np.inf, hold_timeout if ends_in_action else idle_timeout)


def _find_held_rows(table: ActionTable) -> np.ndarray:
    """Return [rows]: whether a button is down or a level is off its rest."""
    is_held = table.buttons.any(axis=1)
    for column, axis in enumerate(table.actions.axes):
        if table.axes is not None and not axis.is_delta:
            is_held |= table.axes[:, column] != axis.rest
    return is_held


def _find_motion_rows(table: ActionTable) -> np.ndarray:
    """Return [rows]: whether a delta is not zero."""
    if table.axes is None:
        return np.zeros(len(table.buttons), bool)
    return table.axes[:, table.actions.delta_mask].any(axis=1)


def _describe_ranges(is_selected: np.ndarray, timeline: Timeline) -> str:
    """Format the runs of True in `is_selected` [frames] as time ranges."""
    boundaries = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
    ranges = timeline.start_times[boundaries].reshape(-1, 2)
    text = ", ".join(f"{start:.2f} to {end:.2f} s" for start, end in ranges[:MAX_RANGES_REPORTED])
    if len(ranges) > MAX_RANGES_REPORTED:
        text += f" and {len(ranges) - MAX_RANGES_REPORTED:,} more ranges"
    return text
