"""Boundaries, the frames at which videos' validation parts start, and the split that they give each clip."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace

from cache.format import (
    ALL_TRAINING,
    ALL_VALIDATION,
    TRAIN,
    UNUSED,
    VALIDATION,
    Boundary,
    EpisodeStart,
    Index,
    RecordingEntry,
    SplitName,
)
from cache.split_units import Video

type Boundaries = dict[str, Boundary]  # by video digest


def is_partial(boundary: Boundary) -> bool:
    """Return whether the boundary divides its video into a training part and a validation part."""
    return boundary is not None and boundary > 0


def classify_clip(start_frame: int, num_frames: int, boundary: Boundary) -> SplitName:
    """Return a clip's split. A training clip may end on the frame at which a validation clip starts."""
    last_frame = start_frame + num_frames - 1
    if boundary is None or last_frame <= boundary:
        return TRAIN
    return VALIDATION if start_frame >= boundary else UNUSED


def list_tail_starts(video: Video, fraction: float) -> list[int]:
    """Return the start frames of the last `fraction` of the video's clips, rounded up."""
    start_frames = sorted(video.content_ids)
    tail_count = math.ceil(len(start_frames) * fraction)
    return start_frames[-tail_count:]


def leaves_training_clip(video: Video, boundary: int, num_frames: int) -> bool:
    first_start = min(video.content_ids)
    return classify_clip(first_start, num_frames, boundary) == TRAIN


def choose_tail_boundary(video: Video, fraction: float, num_frames: int) -> Boundary:
    """Hold out the last `fraction` of the video's clips, or fewer if that would leave no training clip."""
    for start_frame in list_tail_starts(video, fraction):
        if leaves_training_clip(video, start_frame, num_frames):
            return start_frame
    return ALL_TRAINING


def apply_boundaries(index: Index, boundaries: Boundaries, earlier_splits: Mapping[str, SplitName]) -> Index:
    """Return `index` with the split of each clip set.

    Clips with equal content must not be in both splits. The content belongs to the split that it has in
    `earlier_splits`, by content id, or else to training. Its clips in the other split become unused.
    """
    episode_boundaries = _find_episode_boundaries(index, boundaries)

    def classify_by_boundary(recording: RecordingEntry, start_frame: int) -> SplitName:
        if recording.episodes:
            boundary = _get_shared_boundary(recording, start_frame, episode_boundaries)
        else:
            boundary = boundaries[recording.digest]
        return classify_clip(start_frame, index.spec.num_frames, boundary)

    split_by_content = dict(earlier_splits)
    for recording, clip in index.list_clips():
        if classify_by_boundary(recording, clip.start_frame) == TRAIN:
            split_by_content.setdefault(clip.content_id, TRAIN)

    recordings = []
    for recording in index.recordings:
        clips = []
        for clip in recording.clips:
            split = classify_by_boundary(recording, clip.start_frame)
            if split_by_content.get(clip.content_id, split) != split:
                split = UNUSED
            clips.append(clip._replace(split=split))
        recordings.append(recording._replace(clips=clips))
    return replace(index, recordings=recordings)


def derive_view_boundary(video: Video) -> Boundary:
    """Return the boundary that gives a camera's video the splits that its episodes gave it.

    The result is ALL_TRAINING if there is none, because a training clip follows a validation clip.
    """
    clips = [clip for recording in video.recordings for clip in recording.clips]
    validation_starts = [clip.start_frame for clip in clips if clip.split == VALIDATION]
    if not validation_starts:
        return ALL_TRAINING
    boundary = min(validation_starts)
    if any(clip.split == TRAIN and clip.start_frame > boundary for clip in clips):
        return ALL_TRAINING
    return ALL_VALIDATION if boundary == min(video.content_ids) else boundary


def _find_episode_boundaries(index: Index, boundaries: Boundaries) -> dict[str, int]:
    """Return, by episode name, the earliest frame of the episode from which any camera's video holds it out."""
    episode_boundaries: dict[str, int] = {}
    for recording, clip in index.list_clips():
        boundary = boundaries[recording.digest]
        if not recording.episodes or boundary is None or clip.start_frame < boundary:
            continue
        episode = _find_episode(recording, clip.start_frame)
        episode_boundary = max(0, boundary - episode.start_frame)
        earliest_boundary = episode_boundaries.get(episode.name, episode_boundary)
        episode_boundaries[episode.name] = min(episode_boundary, earliest_boundary)
    return episode_boundaries


def _get_shared_boundary(recording: RecordingEntry, frame: int, episode_boundaries: Mapping[str, int]) -> Boundary:
    """Return the boundary of the episode that contains `frame`, as a frame of the recording."""
    episode = _find_episode(recording, frame)
    if episode.name not in episode_boundaries:
        return ALL_TRAINING
    return episode.start_frame + episode_boundaries[episode.name]


def _find_episode(recording: RecordingEntry, frame: int) -> EpisodeStart:
    started_count = bisect_right(recording.episodes, frame, key=lambda episode: episode.start_frame)
    return recording.episodes[max(0, started_count - 1)]
