"""The clips before and after a clip in its scene. A scene is a part of a recording without a boundary in it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cache.reader import ClipRecord
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME


class EarlierClip(NamedTuple):
    clip_index: int
    row_count: int  # how many of its action rows elapse before the next clip of the history starts


class LaterClip(NamedTuple):
    clip_index: int
    first_new_row: int  # its first action row that the previous clip does not cover


class Neighbours:
    def __init__(
        self, records: Sequence[ClipRecord], clip_indices: Iterable[int], num_frames: int, stride: int
    ) -> None:
        """Only the clips in `clip_indices` can be neighbours."""
        self._records = records
        self._rows_per_clip = num_frames - 1
        self._stride = stride
        self._clips_by_scene: dict[str, list[int]] = defaultdict(list)
        for clip_index in sorted(clip_indices, key=self._get_start_frame):
            self._clips_by_scene[records[clip_index].scene].append(clip_index)

    def find_earlier_clips(self, clip_index: int, max_clips: int) -> list[EarlierClip]:
        """Return up to `max_clips` clips that lead up to the clip, oldest first."""
        scene_clips = self._get_scene_clips(clip_index)
        next_start_frame = self._get_start_frame(clip_index)
        history: list[EarlierClip] = []
        while len(history) < max_clips:
            earlier_index = self._find_predecessor(scene_clips, next_start_frame)
            if earlier_index is None:
                break
            start_frame = self._get_start_frame(earlier_index)
            row_count = min(self._rows_per_clip, next_start_frame - start_frame)
            history.append(EarlierClip(earlier_index, row_count))
            next_start_frame = start_frame
        history.reverse()
        return history

    def iterate_later_clips(self, clip_index: int) -> Iterator[LaterClip]:
        """Yield the clip itself, then the clips that continue it without a gap."""
        scene_clips = self._get_scene_clips(clip_index)
        yield LaterClip(clip_index, 0)

        start_frame = self._get_start_frame(clip_index)
        while True:
            end_frame = start_frame + self._rows_per_clip
            last_position = bisect_right(scene_clips, end_frame, key=self._get_start_frame) - 1
            if last_position < 0:
                return
            next_index = scene_clips[last_position]
            next_start_frame = self._get_start_frame(next_index)
            if next_start_frame <= start_frame:
                return
            yield LaterClip(next_index, end_frame - next_start_frame)
            start_frame = next_start_frame

    def _find_predecessor(self, scene_clips: list[int], start_frame: int) -> int | None:
        """Return the earliest clip that reaches `start_frame`, preferring an offset of whole latent frames."""
        max_offset = max(self._rows_per_clip, self._stride)  # a longer stride leaves frames that no clip has
        first_position = bisect_left(scene_clips, start_frame - max_offset, key=self._get_start_frame)
        end_position = bisect_left(scene_clips, start_frame, key=self._get_start_frame)
        candidates = scene_clips[first_position:end_position]
        for candidate in candidates:
            offset = start_frame - self._get_start_frame(candidate)
            if offset % FRAMES_PER_LATENT_FRAME == 0:
                return candidate
        return candidates[0] if candidates else None

    def _get_scene_clips(self, clip_index: int) -> list[int]:
        """Return the possible neighbours in the clip's scene, sorted by start frame."""
        return self._clips_by_scene.get(self._records[clip_index].scene, [])

    def _get_start_frame(self, clip_index: int) -> int:
        return self._records[clip_index].start_frame
