"""The encoding that a build has left to do, divided into tasks for its ranks and their threads."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cache.builder.scan import ProbedVideo
from cache.format import Index, RecordingEntry, Row
from cache.spec import ClipSpec

MIN_SEGMENT_CLIPS = 4
# A new segment decodes and discards the frames between a keyframe and its start. The segment before it must be at
# least this many times as long as those.
MIN_FRAMES_PER_DISCARDED_FRAME = 4

type EncodeFailures = dict[str, str]  # the cause, by the digest of each video that failed


class ClipFrames(NamedTuple):
    frames_id: str
    frame_indices: np.ndarray  # [num_frames] in the video, ascending; they repeat if its rate is below the clip's


class Segment(NamedTuple):
    """Clips of one video that one thread decodes in one pass."""

    video: ProbedVideo
    clips: list[ClipFrames]


@dataclass(frozen=True)
class EncodeWork:
    root: Path
    index: Index  # only its settings, without recordings
    prompts: list[str]
    segments: list[Segment]
    rows_without_tokens: list[list[Row]]  # stored latents, in a list per shard

    @property
    def clip_count(self) -> int:
        return sum(len(segment.clips) for segment in self.segments)

    @property
    def token_row_count(self) -> int:
        return sum(len(shard_rows) for shard_rows in self.rows_without_tokens)

    @property
    def is_empty(self) -> bool:
        return not (self.prompts or self.segments or self.rows_without_tokens)

    def select_for_rank(self, rank: int, rank_count: int) -> EncodeWork:
        return replace(
            self,
            prompts=self.prompts[rank::rank_count],
            segments=_select_tasks(self.segments, lambda segment: len(segment.clips), rank, rank_count),
            rows_without_tokens=_select_tasks(self.rows_without_tokens, len, rank, rank_count),
        )


def _select_tasks[Task](
    tasks: Sequence[Task], get_cost: Callable[[Task], int], rank: int, rank_count: int
) -> list[Task]:
    """Assign each task to the rank with the least load so far, and return those of `rank`."""
    loads = [0] * rank_count
    selected_tasks = []
    for task in tasks:
        least_loaded_rank = loads.index(min(loads))
        loads[least_loaded_rank] += get_cost(task)
        if least_loaded_rank == rank:
            selected_tasks.append(task)
    return selected_tasks


def list_missing_segments(
    recordings: Sequence[RecordingEntry],
    videos: Mapping[str, ProbedVideo],
    spec: ClipSpec,
    encoded_ids: Collection[str],
) -> list[Segment]:
    """Return segments that contain each `frames_id` outside `encoded_ids` once, in the order of `videos`."""
    seen_ids = set(encoded_ids)
    clips_by_source = {recording.source: recording.clips for recording in recordings}
    segments: list[Segment] = []
    for source, video in videos.items():
        planned_clips = clips_by_source.get(source, [])
        start_by_id = {clip.frames_id: clip.start_frame for clip in planned_clips if clip.frames_id not in seen_ids}
        if not start_by_id:
            continue
        seen_ids.update(start_by_id)
        frame_indices = video.compute_timeline(spec).frames
        clips = [
            ClipFrames(frames_id, frame_indices[start : start + spec.num_frames])
            for frames_id, start in start_by_id.items()
        ]
        segments += _divide_into_segments(video, clips)
    return segments


def group_rows_by_shard(rows: Iterable[Row]) -> list[list[Row]]:
    rows_by_array = defaultdict(list)
    for row in sorted(rows):
        rows_by_array[row.array_path].append(row)
    return list(rows_by_array.values())


def _divide_into_segments(video: ProbedVideo, clips: Sequence[ClipFrames]) -> Iterator[Segment]:
    """Start a new segment wherever seeking is cheap, so that threads and ranks can share one long file."""
    keyframes = video.info.unpack_keyframes()
    segment_clips = [clips[0]]
    for clip in clips[1:]:
        first_frame = clip.frame_indices[0]
        preceding_keyframe = keyframes[np.searchsorted(keyframes, first_frame, "right") - 1]
        seeking_skips_frames = preceding_keyframe > segment_clips[-1].frame_indices[-1]
        segment_length = first_frame - segment_clips[0].frame_indices[0]
        discarded_count = first_frame - preceding_keyframe
        is_long_enough = (
            len(segment_clips) >= MIN_SEGMENT_CLIPS
            and segment_length >= MIN_FRAMES_PER_DISCARDED_FRAME * discarded_count
        )
        if seeking_skips_frames or is_long_enough:
            yield Segment(video, segment_clips)
            segment_clips = []
        segment_clips.append(clip)
    yield Segment(video, segment_clips)
