"""Selecting the frames to keep at the cache's frame rate, and grouping them into scenes and clips."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from cache.video.timing import EPSILON_SECONDS, MAX_PAUSE_SECONDS, Timing
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError

MAX_FRAMES = 20_000_000  # four days at 60 fps
NO_SCENE = -1


@dataclass(frozen=True)
class Timeline:
    """The N kept frames of a video. `frames` and `start_times` have one extra entry, for the end of the last frame."""

    frames: np.ndarray  # [N+1] frame indices in the video
    start_times: np.ndarray  # [N+1] start times, in seconds since the first frame
    scenes: np.ndarray  # [N] the number of gaps before each frame, or NO_SCENE inside a gap
    video: Timing

    def __len__(self) -> int:
        return len(self.frames) - 1


def select_frames(timing: Timing, fps: float | None) -> Timeline:
    """Keep every frame if `fps` is None. Otherwise keep, for each k, the frame that is on screen at time k / fps."""
    frame_boundaries = np.append(timing.times, timing.times[-1] + 1 / timing.rate)
    if fps is not None:
        return _resample_frames(timing, frame_boundaries, fps)
    # Without resampling no frame is repeated, so even a short pause would be a jump in the clip.
    max_interval = (FRAMES_PER_LATENT_FRAME + 0.5) / timing.rate
    precedes_gap = np.diff(frame_boundaries) > max_interval
    frame_indices = np.arange(len(frame_boundaries))
    return Timeline(frame_indices, frame_boundaries, _count_earlier_gaps(precedes_gap), timing)


def _resample_frames(timing: Timing, frame_boundaries: np.ndarray, fps: float) -> Timeline:
    period = 1 / timing.rate
    scheduled_times = np.append(timing.scheduled_times, timing.scheduled_times[-1] + period)
    tolerance = timing.rounding + EPSILON_SECONDS
    frame_count = math.ceil((scheduled_times[-1] - tolerance) * fps)
    if frame_count > MAX_FRAMES:
        raise UserError(f"its timestamps span {frame_boundaries[-1]:.0f} s, over the limit of {MAX_FRAMES:,} frames")

    sample_times = np.arange(frame_count + 1) / fps
    frame_indices = np.searchsorted(scheduled_times, sample_times + tolerance, "right") - 1

    # A frame starts at its capture time, and a repetition of it at its sample time.
    is_repeated = np.diff(frame_indices, prepend=-1) == 0
    start_times = np.where(is_repeated, sample_times, frame_boundaries[frame_indices])
    start_times = np.maximum.accumulate(start_times)

    kept_indices = frame_indices[:-1]
    precedes_gap = np.diff(frame_boundaries) > max(MAX_PAUSE_SECONDS, 2 * period)
    is_past_frame_end = sample_times[:-1] + tolerance >= scheduled_times[kept_indices] + period
    is_in_gap = precedes_gap[kept_indices] & is_past_frame_end
    scene_indices = np.where(is_in_gap, NO_SCENE, _count_earlier_gaps(precedes_gap)[kept_indices])
    return Timeline(frame_indices, start_times, scene_indices, timing)


def _count_earlier_gaps(precedes_gap: np.ndarray) -> np.ndarray:
    return precedes_gap.cumsum() - precedes_gap


def split_scenes(*labels: np.ndarray) -> list[range]:
    """Return the ranges of kept frames in which every array of `labels` [N] is constant and non-negative."""
    stacked_labels = np.stack(labels)
    has_changed = np.diff(stacked_labels).any(axis=0)
    change_indices = np.flatnonzero(has_changed) + 1
    boundaries = [0, *change_indices.tolist(), stacked_labels.shape[1]]
    scenes = []
    for start, stop in itertools.pairwise(boundaries):
        first_labels = stacked_labels[:, start : start + 1]
        if (first_labels >= 0).all():
            scenes.append(range(start, stop))
    return scenes


def list_clip_starts(scenes: list[range], num_frames: int, stride: int) -> list[tuple[int, int]]:
    """Return (the scene's first frame, the clip's first frame) for each clip of `num_frames` that fits in a scene."""
    starts = []
    for scene in scenes:
        last_start = scene.stop - num_frames
        for clip_start in range(scene.start, last_start + 1, stride):
            starts.append((scene.start, clip_start))
    return starts
