"""Reading an event log's markers: when its video starts, and when its inputs were being recorded."""

from typing import NamedTuple

import numpy as np

from cache.recordings.event_rows import Events
from stateplay_models.errors import UserError

DUPLICATE_SECONDS = 0.025  # a VIDEO_START this soon after another marks the same frame
MAX_DURATION_ERROR_SECONDS = 1.0
MIN_DURATION_MARGIN_SECONDS = 0.25  # by which one VIDEO_START must fit the video better than any other


class LogExtent(NamedTuple):
    """All times but `origin` are seconds since the video's first frame."""

    origin: float  # the Unix time of the video's first frame
    begin: float
    end: float
    gaps: np.ndarray  # [n, 2] the intervals in which inputs were not recorded
    resume_indices: list[int]  # the events that end those intervals
    notes: list[str]


def read_extent(events: Events, file_name: str, video_duration: float | None) -> LogExtent:
    """Return the time range that the log covers. `video_duration` chooses among several VIDEO_START rows."""
    origin, restart_time = _choose_video_start(events, file_name, video_duration)
    times = (events.times - origin).round(6)  # a Unix time in float64 is no finer
    notes = []
    if not len(events.find_indices("VIDEO_START")):
        notes.append("its log has no VIDEO_START row, so START is taken as the video's first frame.")

    # The frames are black until the hook starts, and have no labels before START.
    begin = 0.0
    for event_type in ("START", "HOOK_START"):
        indices = events.find_indices(event_type)
        if len(indices):
            begin = max(begin, times[indices[0]])

    last_start = events.find_indices("START").max(initial=0)
    end_indices = [index for index in events.find_indices("END") if index >= last_start]
    end_indices += [index for index in events.find_indices("VIDEO_END") if index >= last_start and times[index] > 0]
    end = times[end_indices[0]] if end_indices else times[-1]
    if restart_time - origin < end:
        end = round(restart_time - origin, 6)
        notes.append(f"its log has another VIDEO_START at {end:.2f} s, and later events are not this video's.")
    elif not end_indices:
        notes.append(f"its log has no END row, and its last event is at {end:.2f} s.")
    gaps, resume_indices = _find_interruptions(events, times)
    return LogExtent(origin, float(begin), float(end), gaps, resume_indices, notes)


def _choose_video_start(events: Events, file_name: str, video_duration: float | None) -> tuple[float, float]:
    """Return the Unix times of the video's first frame and of the next VIDEO_START, which is infinite if none."""
    starts = events.times[events.find_indices("VIDEO_START")]
    if not len(starts):
        starts = events.times[events.find_indices("START")[:1]]  # OWL Control writes no VIDEO_START before 1.1
    if not len(starts):
        raise UserError(f"{file_name} has no VIDEO_START row. Add one, with the time of the video's first frame.")
    starts = starts[np.diff(starts, prepend=-np.inf) > DUPLICATE_SECONDS]
    next_starts = np.append(starts[1:], np.inf)
    if len(starts) == 1 or video_duration is None:
        return starts[0], next_starts[0]

    # The video began at the VIDEO_START that precedes a possible end by the video's duration.
    end_times = np.concatenate([events.times[events.find_indices("VIDEO_END", "END")], starts, events.times[-1:]])
    errors = np.array([np.abs(end_times - start - video_duration).min() for start in starts])
    best, second_best = np.argsort(errors)[:2]
    if errors[best] > MAX_DURATION_ERROR_SECONDS or errors[second_best] - errors[best] < MIN_DURATION_MARGIN_SECONDS:
        raise UserError(
            f"{file_name} has {len(starts)} VIDEO_START rows, and the video's duration of {video_duration:.1f} s "
            "does not tell which marks its first frame. Delete the others."
        )
    return starts[best], next_starts[best]


def _find_interruptions(events: Events, times: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the intervals [n, 2] without focus or without a logger, and the indices of the events that end them."""
    gaps = []
    resume_indices = []
    gap_start = None
    is_started = False
    is_ended = False
    is_focused = True
    for index in events.find_indices("START", "END", "UNFOCUS", "FOCUS", "REFOCUS").tolist():
        event_type = events.get_type(index)
        if event_type == "START":
            if is_started and gap_start is None:  # the logger crashed after its previous event, and wrote no END
                gap_start = times[index - 1]
            is_started = True
            is_ended = False
            is_focused = True
        elif event_type == "END":
            is_ended = True
        else:
            is_focused = event_type != "UNFOCUS"

        is_recording = is_focused and not is_ended
        if not is_recording and gap_start is None:
            gap_start = times[index]
        elif is_recording and gap_start is not None:
            gaps.append((gap_start, times[index]))
            resume_indices.append(index)
            gap_start = None
    if gap_start is not None and not is_focused:
        gaps.append((gap_start, np.inf))
    return np.array([gap for gap in gaps if gap[0] < gap[1]]).reshape(-1, 2), resume_indices
