"""The result of probing a video file."""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cache.video.timeline import Timeline, select_frames
from cache.video.timing import measure_timing
from stateplay_models.errors import UserError


class VideoInfo(NamedTuple):
    """A video's properties. A build stores them as a JSON list, in this order, to avoid probing the file again."""

    digest: str  # of the file's bytes
    height: int  # upright, in stored pixels
    width: int
    pixel_aspect: float  # an upright pixel's displayed width divided by its height
    orientation: Sequence[bool]  # the steps that make a frame upright: transpose, flip vertically, flip horizontally
    assumes_bt709: bool  # the stream has no colour tag, and a size at which players assume BT.709
    hdr: bool
    generated: bool  # this project wrote the file, as a preview or a sample
    stream_digest: str  # of the packets, which a remux preserves
    readable_bytes: int | None  # of a truncated recording: the size of the prefix that the demuxer may read
    complete_bytes: int | None  # of a truncated recording: the offset at which its complete frames end
    frame_count: int
    rate: float  # measured frames per second
    is_steady: bool  # as in Timing
    nominal_rate: float  # the header's frames per second, or 0
    time_base: float  # seconds per timestamp unit
    packed_timestamps: str
    packed_keyframes: str  # frame indices; empty if a frame can be found only by decoding from the start
    stream_index: int  # among the file's video streams, not counting cover images
    has_alpha: bool

    @property
    def displayed_size(self) -> tuple[int, int]:
        """Height and width in square pixels."""
        return self.height, round(self.width * self.pixel_aspect)

    def unpack_timestamps(self) -> np.ndarray:
        return _unpack_integers(self.packed_timestamps)

    def unpack_keyframes(self) -> np.ndarray:
        """Return the indices of the frames at which decoding can start."""
        if not self.packed_keyframes:
            return np.zeros(1, np.int64)
        return _unpack_integers(self.packed_keyframes)

    def count_frames_at(self, fps: float) -> int:
        """Return the number of frames after resampling to `fps`, or 0 if the video cannot be resampled."""
        try:
            return len(self.build_timeline(fps))
        except UserError:  # reported when the recording's clips are planned
            return 0

    def build_timeline(self, fps: float | None) -> Timeline:
        """Return the frames to keep at `fps`, or all frames if it is None."""
        timing = measure_timing(self.unpack_timestamps(), self.time_base, self.nominal_rate)
        return select_frames(timing, fps)


def pack_integers(values: np.ndarray) -> str:
    """Encode ascending integers as a short string: their differences, compressed, in base64."""
    differences = np.diff(values, prepend=0).astype("<i8")
    compressed = zlib.compress(differences.tobytes())
    return base64.b64encode(compressed).decode()


def _unpack_integers(packed: str) -> np.ndarray:
    compressed = base64.b64decode(packed)
    differences = np.frombuffer(zlib.decompress(compressed), "<i8")
    return differences.cumsum()
