"""The footage that weights were trained on, in a form that survives moves, rebuilds, copies and changes of stride."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cache.reader import ClipRecord
from cache.spec import ClipSpec
from stateplay_models.records import RecordFormat

DIGEST_LENGTH = 16  # the hexadecimal digits that are kept of a video's digest
TIME_DECIMALS = 4
TIME_TOLERANCE_SECONDS = 1e-4  # covers the rounding to TIME_DECIMALS


@dataclass(frozen=True)
class TrainingClips:
    contents: frozenset[str] = frozenset()  # the digests of the clips' contents
    # By the digest of a video's file or of its packets, the time in seconds up to which it was trained on.
    end_seconds_by_video: dict[str, float] = field(default_factory=dict)
    is_estimated: bool = False  # some clips were inferred from a cache that may have changed since

    @classmethod
    def from_records(cls, records: Iterable[ClipRecord], spec: ClipSpec) -> TrainingClips:
        """Describe the clips of these records."""
        contents = set()
        start_frames = []
        for record in records:
            contents.add(record.content_id)
            for video_digest in (record.video_digest, record.stream_digest):
                if video_digest:
                    start_frames.append((video_digest, record.start_frame))
        return cls(frozenset(contents), cls.from_start_frames(start_frames, spec).end_seconds_by_video)

    @classmethod
    def from_start_frames(cls, start_frames: Iterable[tuple[str, int]], spec: ClipSpec) -> TrainingClips:
        """Describe clips of which only the video's digest and the start frame are known."""
        end_times = []
        for video_digest, start_frame in start_frames:
            end_seconds = (start_frame + spec.num_frames - 1) / spec.fps
            end_times.append((video_digest[:DIGEST_LENGTH], round(end_seconds, TIME_DECIMALS)))
        return cls(end_seconds_by_video=_select_latest_times(end_times))

    def __or__(self, other: TrainingClips) -> TrainingClips:
        videos = _select_latest_times([*self.end_seconds_by_video.items(), *other.end_seconds_by_video.items()])
        return TrainingClips(self.contents | other.contents, videos, self.is_estimated or other.is_estimated)

    def overlaps(self, record: ClipRecord, spec: ClipSpec) -> bool:
        """Return whether the clip equals one of these clips, or shares a transition with one."""
        if record.content_id in self.contents:
            return True
        video_digests = (record.video_digest, record.stream_digest)
        trained_seconds = max(self.end_seconds_by_video.get(digest[:DIGEST_LENGTH], 0.0) for digest in video_digests)
        start_seconds = record.start_frame / spec.fps
        return start_seconds < trained_seconds - TIME_TOLERANCE_SECONDS

    def to_json(self) -> dict[str, Any]:
        """The collections are joined into strings, which keeps an indented JSON file short."""
        values = _FORMAT.serialize(self)
        values["contents"] = " ".join(sorted(self.contents))
        values["videos"] = " ".join(
            f"{digest}:{end_seconds}" for digest, end_seconds in self.end_seconds_by_video.items()
        )
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> TrainingClips:
        """Unknown keys are ignored, as they are in the metadata that holds this record."""
        videos = {}
        for entry in values["videos"].split():
            digest, end_seconds = entry.split(":")
            videos[digest] = float(end_seconds)
        known_values = {key: value for key, value in values.items() if key in _FORMAT.field_by_key}
        return _FORMAT.deserialize(known_values | {"contents": frozenset(values["contents"].split()), "videos": videos})


_FORMAT = RecordFormat(
    TrainingClips, {"contents": "contents", "videos": "end_seconds_by_video", "estimated": "is_estimated"}
)


def _select_latest_times(end_times: list[tuple[str, float]]) -> dict[str, float]:
    """Return the latest time of each video digest. In sorted order, it overwrites the earlier ones."""
    return dict(sorted(end_times))
