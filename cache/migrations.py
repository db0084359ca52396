"""Turning the index of a format version 1 cache into today's records.

Version 1 stores no split: each run derived one from its own fraction. The other keys that it lacks take the defaults of
their fields in cache/format.py.
"""

from collections.abc import Mapping
from dataclasses import replace

import xxhash

from cache.format import (
    ALL_TRAINING,
    ALL_VALIDATION,
    BUTTONS,
    LATENTS,
    STATE,
    ClipEntry,
    Index,
    RecordingEntry,
    SplitRecord,
)
from cache.split import DEFAULT_FRACTION, MIN_VIDEOS_FOR_FULL_HOLDOUT
from cache.split_boundaries import Boundaries, apply_boundaries, leaves_training_clip, list_tail_starts
from cache.split_units import Video, collect_videos, format_group_label, hash_to_unit_interval


def migrate_index(index: Index, val_fraction: float | None = None) -> Index:
    """Give a version 1 index the split of its runs with `val_fraction`. Return any other index unchanged."""
    if index.format_version != 1:
        return index
    return derive_version_1_split(index, DEFAULT_FRACTION if val_fraction is None else val_fraction)


def derive_version_1_split(index: Index, fraction: float) -> Index:
    """Return `index` with the split that a version 1 run derived from `fraction`."""
    videos = collect_videos(index)
    boundaries: Boundaries = dict.fromkeys(videos, ALL_TRAINING)
    if fraction:
        tail_boundaries = _find_tail_boundaries(videos, fraction, index.spec.num_frames)
        boundaries |= tail_boundaries or dict.fromkeys(_select_validation_videos(index, fraction), ALL_VALIDATION)
    video_records = {digest: video.create_record(boundaries[digest]) for digest, video in videos.items()}
    index = apply_boundaries(index, boundaries, {})
    return replace(index, split=SplitRecord(fraction, video_records, {}))


def compute_version_1_digest(recording: RecordingEntry, clip: ClipEntry) -> str:
    """Return the digest by which the states of version 1 runs identify a clip's values."""
    field_digests = [clip.get_digest(name) for name in (LATENTS, BUTTONS, STATE)]
    text = ":".join([*field_digests, str(clip.table_rows), recording.prompt])
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def _find_tail_boundaries(videos: Mapping[str, Video], fraction: float, num_frames: int) -> Boundaries:
    """With few videos, hold out exactly the last `fraction` of each one in which that leaves a training clip."""
    boundaries: Boundaries = {}
    if len(videos) < MIN_VIDEOS_FOR_FULL_HOLDOUT:
        for digest, video in videos.items():
            boundary = list_tail_starts(video, fraction)[0]
            if leaves_training_clip(video, boundary, num_frames):
                boundaries[digest] = boundary
    return boundaries


def _select_validation_videos(index: Index, fraction: float) -> list[str]:
    """Return the digests of the groups or videos whose hash is below `fraction`: at least one, and never all."""
    recordings = [recording for recording in index.recordings if recording.clips]
    labels = [format_group_label(recording.group) if recording.group else recording.digest for recording in recordings]
    if len(set(labels)) == 1:
        labels = [recording.digest for recording in recordings]

    ordered_labels = sorted(set(labels), key=hash_to_unit_interval)
    candidates = ordered_labels[:-1]
    validation_labels = {label for label in candidates if hash_to_unit_interval(label) < fraction}
    validation_labels.update(candidates[:1])
    return [recording.digest for recording, label in zip(recordings, labels, strict=True) if label in validation_labels]
