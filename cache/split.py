"""Dividing a cache's clips into a training split and a validation ("held-out") split.

Each video gets a boundary: the frame at which its validation part starts. Usually that is ALL_TRAINING or
ALL_VALIDATION. `decide_split` takes these steps, of which a first build without a split column needs only the last two:

1. A video that the cache has had before, or a copy of one, keeps its boundary.
2. A metadata file's split column sets the boundaries that it states.
3. A new video follows the videos of its unit (cache/split_units.py) that have a boundary.
4. Of the remaining units, enough go to validation to reach the fraction.
5. The boundaries give each clip its split (cache/split_boundaries.py).
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cache.format import (
    ALL_TRAINING,
    ALL_VALIDATION,
    TRAIN,
    UNUSED,
    VALIDATION,
    Boundary,
    ClipSplit,
    Index,
    SplitRecord,
    VideoSplit,
)
from cache.split_boundaries import Boundaries, apply_boundaries, choose_tail_boundary, derive_view_boundary, is_partial
from cache.split_units import Unit, Video, collect_videos, group_into_units, select_primary_videos
from stateplay_models.errors import UserError

DEFAULT_FRACTION = 0.05
# With fewer videos, holding out a full one would cost too much training data, so the tail of each is held out.
MIN_VIDEOS_FOR_FULL_HOLDOUT = 4
RESPLIT_REMEDY = "Pass --resplit to decide the split again; models will then be scored on other clips than before."


def decide_split(index: Index, previous: Index | None, fraction: float) -> Index:
    """Return `index` with the split of each clip and a new split record. The decisions of `previous` are kept."""
    previous_record = previous.split if previous else SplitRecord(fraction, {}, {})
    known_clips = _collect_known_clips(previous) if previous else {}
    videos = collect_videos(index)
    units = group_into_units(videos)

    predecessors = _find_predecessors(videos, previous_record, known_clips)
    boundaries = _inherit_boundaries(videos, predecessors)
    for unit in units:
        _apply_split_column(unit, boundaries)
        _validate_new_groups(unit, boundaries, predecessors)
    removed_groups = _collect_removed_groups(previous_record, videos) if len(units) > 1 else {}
    _complete_boundaries(boundaries, videos, units, removed_groups, fraction, index.spec.num_frames)

    earlier_splits = {content_id: clip.split for content_id, clip in known_clips.items() if clip.split != UNUSED}
    index = apply_boundaries(index, boundaries, earlier_splits)
    # A camera's video that follows another's must keep its validation clips when that other is removed.
    for digest, video in collect_videos(index).items():
        if video.episode_names and boundaries[digest] == ALL_TRAINING:
            boundaries[digest] = derive_view_boundary(video)
    video_records = {digest: video.create_record(boundaries[digest]) for digest, video in videos.items()}
    record = SplitRecord(fraction, previous_record.videos | video_records, _select_retired_clips(index, known_clips))
    return replace(index, split=record)


def resize_split(index: Index, fraction: float) -> Index:
    """Split for a run with its own `fraction`. Its validation clips are a superset or a subset of the cache's."""
    if fraction == index.split.fraction:
        return index
    videos = collect_videos(index)
    if not fraction:
        return apply_boundaries(index, dict.fromkeys(videos, ALL_TRAINING), {})

    # A larger split keeps the validation videos and a smaller one the training videos. The rest are decided again.
    is_growing = fraction >= compute_validation_share(index)
    kept_boundary = ALL_VALIDATION if is_growing else ALL_TRAINING
    resizes_tails = _has_few_videos(select_primary_videos(videos))
    boundaries: Boundaries = {}
    for digest in videos:
        boundary = index.split.videos[digest].boundary
        if boundary == kept_boundary or (is_partial(boundary) and not resizes_tails):
            boundaries[digest] = boundary
    for recording in index.recordings:
        if recording.stated_split == VALIDATION:
            boundaries[recording.digest] = ALL_VALIDATION

    _complete_boundaries(boundaries, videos, group_into_units(videos), {}, fraction, index.spec.num_frames)
    return apply_boundaries(index, boundaries, {})


def compute_validation_share(index: Index) -> float:
    splits = [clip.split for _, clip in index.list_clips()]
    return splits.count(VALIDATION) / max(1, len(splits))


def _collect_known_clips(previous: Index) -> dict[str, ClipSplit]:
    """Return the split of every clip that the cache has ever had, by content id."""
    known_clips = dict(previous.split.retired_clips)
    for recording, clip in previous.list_clips():
        if clip.split != UNUSED or clip.content_id not in known_clips:
            video_boundary = previous.split.videos[recording.digest].boundary
            known_clips[clip.content_id] = ClipSplit(clip.split, video_boundary)
    return known_clips


def _select_retired_clips(index: Index, known_clips: Mapping[str, ClipSplit]) -> dict[str, ClipSplit]:
    """Return the known clips whose split a later build could not read from the clips of `index`."""
    current_clips = {(clip.content_id, clip.split) for _, clip in index.list_clips()}
    return {
        content_id: clip
        for content_id, clip in sorted(known_clips.items())
        if (content_id, clip.split) not in current_clips
    }


def _collect_removed_groups(record: SplitRecord, videos: Mapping[str, Video]) -> dict[str, Boundary]:
    """Return the boundary of each group that has lost a video."""
    removed_videos = [video for digest, video in record.videos.items() if digest not in videos]
    return {group: video.boundary for video in removed_videos for group in video.groups}


def _find_predecessors(
    videos: Mapping[str, Video], record: SplitRecord, known_clips: Mapping[str, ClipSplit]
) -> dict[str, VideoSplit]:
    """Return the earlier record of each video that the cache has had before in any form, by its current digest."""
    record_by_stream = {video.stream_digest: video for video in record.videos.values() if video.stream_digest}
    record_by_source = {video.source: video for video in record.videos.values() if not is_partial(video.boundary)}

    predecessors = {}
    for digest, video in videos.items():
        content_ids = video.content_ids.values()
        clip_boundaries = [known_clips[key].video_boundary for key in content_ids if key in known_clips]
        has_stated_split = any(recording.stated_split for recording in video.recordings)
        if digest in record.videos:
            predecessors[digest] = record.videos[digest]
        elif video.stream_digest in record_by_stream:  # a remux
            predecessors[digest] = record_by_stream[video.stream_digest]
        elif len(clip_boundaries) > len(content_ids) / 2:  # a copy, since most of its clips are known
            predecessors[digest] = video.create_record(statistics.mode(clip_boundaries))
        elif video.source in record_by_source and not has_stated_split:  # an overwritten file, as by re-encoding
            predecessors[digest] = record_by_source[video.source]
    return predecessors


def _inherit_boundaries(videos: Mapping[str, Video], predecessors: Mapping[str, VideoSplit]) -> Boundaries:
    boundaries = {digest: predecessor.boundary for digest, predecessor in predecessors.items()}
    # Another camera's view of decided episodes holds out nothing itself. Its clips follow the episodes' boundaries.
    decided_episodes = {name for digest in boundaries for name in videos[digest].episode_names}
    for digest, video in videos.items():
        if video.episode_names & decided_episodes:
            boundaries.setdefault(digest, ALL_TRAINING)
    return boundaries


def _apply_split_column(unit: Unit, boundaries: Boundaries) -> None:
    """Give the unit the split that a metadata file states, if any. Raise if that would move one of its videos."""
    recordings = [recording for video in unit for recording in video.recordings]
    source_by_split = {recording.stated_split: recording.source for recording in recordings if recording.stated_split}
    if len(source_by_split) > 1:
        raise UserError(
            f"The split column trains on {source_by_split[TRAIN]} and holds out {source_by_split[VALIDATION]}, "
            "but they are copies or in one group. Give them the same split."
        )
    for split, source in source_by_split.items():
        stated_boundary = ALL_TRAINING if split == TRAIN else ALL_VALIDATION
        for video in unit:
            boundary = boundaries.setdefault(video.digest, stated_boundary)
            if boundary != stated_boundary:
                raise UserError(
                    f"The split column puts {source} in {split}, but the cache has already given {video.source} "
                    f"another split, and models may have trained on it. {RESPLIT_REMEDY}"
                )


def _validate_new_groups(unit: Unit, boundaries: Boundaries, predecessors: Mapping[str, VideoSplit]) -> None:
    """Raise if a group that a known video has joined links a training video with a validation video."""
    if all(recording.episodes for video in unit for recording in video.recordings):
        return  # `apply_boundaries` reconciles the cameras of an episode
    known_videos = [video for video in unit if video.digest in predecessors]
    known_boundaries = {boundaries[video.digest] for video in known_videos}
    if not {ALL_TRAINING, ALL_VALIDATION} <= known_boundaries:
        return
    for video in known_videos:
        new_groups = set(video.groups) - set(predecessors[video.digest].groups)
        if new_groups:
            raise UserError(f"The group {min(new_groups)} now joins training and held-out recordings. {RESPLIT_REMEDY}")


def _complete_boundaries(
    boundaries: Boundaries,
    videos: Mapping[str, Video],
    units: Sequence[Unit],
    removed_groups: Mapping[str, Boundary],
    fraction: float,
    num_frames: int,
) -> None:
    """Add the missing `boundaries`, so that the validation share is as close to `fraction` as full units allow."""
    primary_videos = select_primary_videos(videos)
    for digest in videos.keys() - primary_videos.keys():
        boundaries.setdefault(digest, ALL_TRAINING)

    undecided_units = []
    for unit in units:
        primary_unit = [video for video in unit if video.digest in primary_videos]
        undecided_videos = _follow_unit(primary_unit, boundaries, removed_groups)
        for video in undecided_videos:
            boundaries[video.digest] = ALL_TRAINING
        if undecided_videos:
            undecided_units.append(undecided_videos)
    if not fraction:
        return

    if _has_few_videos(primary_videos):
        for video in itertools.chain.from_iterable(undecided_units):
            original = videos[video.original_digest]
            boundaries[video.digest] = choose_tail_boundary(original, fraction, num_frames)
        if any(is_partial(boundary) for boundary in boundaries.values()):
            return

    total_count = sum(video.clip_count for video in primary_videos.values())
    validation_count = sum(
        _count_validation_clips(video, boundaries[video.digest]) for video in primary_videos.values()
    )
    for unit in _select_validation_units(undecided_units, validation_count, total_count, fraction):
        for video in unit:
            boundaries[video.digest] = ALL_VALIDATION


def _follow_unit(unit: Unit, boundaries: Boundaries, removed_groups: Mapping[str, Boundary]) -> Unit:
    """Set the boundaries that the unit's decided videos imply, and return the videos that remain undecided."""
    boundary_by_original = {
        video.original_digest: boundaries[video.digest] for video in unit if video.digest in boundaries
    }
    for video in unit:
        if video.original_digest in boundary_by_original:
            boundaries.setdefault(video.digest, boundary_by_original[video.original_digest])

    unit_boundaries = {boundaries[video.digest] for video in unit if video.digest in boundaries}
    unit_boundaries |= {removed_groups[group] for video in unit for group in video.groups if group in removed_groups}
    undecided_videos = [video for video in unit if video.digest not in boundaries]
    for boundary in (ALL_TRAINING, ALL_VALIDATION):  # a unit that has both is extended in training
        if boundary in unit_boundaries:
            boundaries.update({video.digest: boundary for video in undecided_videos})
            return []
    return undecided_videos


def _select_validation_units(
    units: Sequence[Unit], validation_count: int, total_count: int, fraction: float
) -> list[Unit]:
    """Take, in order, each unit that brings `validation_count` closer to the target and leaves a training clip."""
    target_count = fraction * total_count
    selected_units = []
    for unit in units:
        clip_count = _count_clips(unit)
        moves_closer = validation_count + clip_count / 2 <= target_count
        if moves_closer and validation_count + clip_count < total_count:
            selected_units.append(unit)
            validation_count += clip_count

    if validation_count == 0 and units:  # a validation split above the fraction is better than none
        smallest_unit = min(units, key=_count_clips)
        if _count_clips(smallest_unit) < total_count:
            return [smallest_unit]
    return selected_units


def _has_few_videos(videos: Mapping[str, Video]) -> bool:
    original_digests = {video.original_digest for video in videos.values()}
    return len(original_digests) < MIN_VIDEOS_FOR_FULL_HOLDOUT


def _count_clips(unit: Unit) -> int:
    return sum(video.clip_count for video in unit)


def _count_validation_clips(video: Video, boundary: Boundary) -> int:
    if boundary is None:
        return 0
    return sum(clip.start_frame >= boundary for recording in video.recordings for clip in recording.clips)
