"""Finding the videos that must share a split: copies, members of one group, and cameras of one episode."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import xxhash

from cache.format import Boundary, Index, RecordingEntry, VideoSplit


@dataclass
class Video:
    """The recordings whose video files have the same bytes."""

    digest: str
    recordings: list[RecordingEntry] = field(default_factory=list)
    content_ids: dict[int, str] = field(default_factory=dict)  # of its clips, by start frame
    original_digest: str = ""  # of the video of which this one is a copy, or else its own

    @property
    def source(self) -> str:
        return self.recordings[0].source

    @property
    def stream_digest(self) -> str:
        return self.recordings[0].stream_digest

    @property
    def clip_count(self) -> int:
        return sum(len(recording.clips) for recording in self.recordings)

    @property
    def episode_names(self) -> set[str]:
        return {episode.name for recording in self.recordings for episode in recording.episodes}

    @property
    def groups(self) -> list[str]:
        return sorted({recording.group for recording in self.recordings if recording.group})

    def create_record(self, boundary: Boundary) -> VideoSplit:
        return VideoSplit(boundary, self.source, self.groups, self.stream_digest)


type Unit = list[Video]  # videos that go to one split together


def collect_videos(index: Index) -> dict[str, Video]:
    """Return the videos that have clips, by digest."""
    videos: dict[str, Video] = {}
    for recording in index.recordings:
        if not recording.clips:
            continue
        video = videos.setdefault(recording.digest, Video(recording.digest))
        video.recordings.append(recording)
        for clip in recording.clips:
            video.content_ids[clip.start_frame] = clip.content_id
    _identify_originals(videos)
    return videos


def _identify_originals(videos: Mapping[str, Video]) -> None:
    """Set each `original_digest`. A video is a copy if it has another's packets, or if most of its clips repeat."""
    original_by_content: dict[str, str] = {}
    original_by_stream: dict[str, str] = {}
    # The longest come first. Otherwise a video of only a loading screen could be the original of many others.
    for video in sorted(videos.values(), key=lambda video: -len(video.content_ids)):
        content_ids = set(video.content_ids.values())
        shared_counts = Counter(
            original_by_content[content_id] for content_id in content_ids if content_id in original_by_content
        )
        video.original_digest = video.digest
        for candidate_digest, shared_count in shared_counts.items():
            if shared_count > len(content_ids) / 2:
                video.original_digest = candidate_digest
        if video.stream_digest:  # a remux has other latents if another kind of GPU encoded it
            video.original_digest = original_by_stream.setdefault(video.stream_digest, video.original_digest)
        for content_id in content_ids:
            original_by_content.setdefault(content_id, video.original_digest)


def find_copies(index: Index) -> dict[str, str]:
    """Return the source of the original, by the source of each recording that is a copy."""
    videos = collect_videos(index)
    original_by_copy = {}
    for video in videos.values():
        original_source = videos[video.original_digest].source
        for recording in video.recordings:
            if recording.source != original_source:
                original_by_copy[recording.source] = original_source
    return original_by_copy


def group_into_units(videos: Mapping[str, Video]) -> list[Unit]:
    """Join copies and the members of each group. Return the units in the pseudorandom order of their labels."""
    # A single group that contains every video would leave nothing to split, so it is ignored.
    labels = {label for video in videos.values() for label in video.groups or [video.digest]}
    uses_groups = len(labels) > 1

    label_sets = _DisjointSets()
    for video in videos.values():
        label_sets.merge(video.digest, video.original_digest)
        if uses_groups:
            for group in video.groups:
                label_sets.merge(video.digest, format_group_label(group))

    unit_by_label = defaultdict(list)
    for video in videos.values():
        unit_by_label[label_sets.find_root(video.digest)].append(video)
    return [unit_by_label[label] for label in sorted(unit_by_label, key=hash_to_unit_interval)]


def select_primary_videos(videos: Mapping[str, Video]) -> dict[str, Video]:
    """Leave out each video that only shows the episodes of earlier ones, from another camera."""
    primary_videos = {}
    seen_episodes: set[str] = set()
    for video in sorted(videos.values(), key=lambda video: video.source):
        episode_names = video.episode_names
        if not episode_names or episode_names - seen_episodes:
            primary_videos[video.digest] = video
        seen_episodes |= episode_names
    return primary_videos


def format_group_label(group: str) -> str:
    return f"group {group}"


def hash_to_unit_interval(label: str) -> float:
    """Return a number in [0, 1) that depends only on `label`."""
    return xxhash.xxh3_64_intdigest(label.encode(errors="surrogatepass")) / 2**64


class _DisjointSets:
    """Union-find over strings. The root of a set is its largest label, whatever the order of the merges."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find_root(self, label: str) -> str:
        while label in self._parents:
            parent = self._parents[label]
            grandparent = self._parents.get(parent, parent)
            self._parents[label] = grandparent
            label = grandparent
        return label

    def merge(self, first_label: str, second_label: str) -> None:
        roots = {self.find_root(first_label), self.find_root(second_label)}
        if len(roots) == 2:
            self._parents[min(roots)] = max(roots)
