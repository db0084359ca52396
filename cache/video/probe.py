"""Reading a video's size, colour and frame timestamps from its header and packets.

Only a few frames are decoded, unless the packets' timestamps are unreliable or the video has an alpha channel.
"""

import hashlib
import io
from typing import Any, NamedTuple

import av
import numpy as np
import xxhash
from av.container import InputContainer
from av.video.reformatter import ColorTrc

from cache.io.input_file import InputFile
from cache.video.alpha import OPAQUE
from cache.video.container import decode_packets, has_webm_alpha, list_video_streams, open_video
from cache.video.info import VideoInfo, pack_integers
from cache.video.packets import are_timestamps_unique, scan_packets, trim_at_missing_frame
from cache.video.timing import measure_timing
from cache.video.truncation import find_truncation_offset
from cache.video.write import GENERATED_TAGS
from stateplay_models.errors import UserError

UNSPECIFIED_COLORSPACE = 2  # AVCOL_SPC_UNSPECIFIED, for which PyAV has no name
HDR_TRANSFER_FUNCTIONS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
MIN_HD_WIDTH = 1280
MAX_SD_HEIGHT = 576
SQUARE_PIXEL_TOLERANCE = 0.005  # scalers leave pixel aspect ratios such as 1280:1281


class Orientation(NamedTuple):
    """The steps that make a stored frame upright, in order."""

    transpose: bool = False
    flip_vertically: bool = False
    flip_horizontally: bool = False


def probe_video(file: InputFile) -> VideoInfo:
    """Return the video's properties, or raise a UserError if it is corrupt or an incomplete copy."""
    with file.open() as content:
        file_size = content.seek(0, io.SEEK_END)
        readable_bytes = find_truncation_offset(content, file_size)
        content.seek(0)
        digest = hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]

    is_truncated = bool(readable_bytes)
    with open_video(file, readable_bytes=readable_bytes) as (container, stream):
        if not is_truncated:
            _validate_mp4_index(container, stream, file_size)
        scan = scan_packets(container, stream, file_size, is_truncated)
        first_frame = scan.first_frame
        nominal_rate = float(stream.guessed_rate or stream.average_rate or 0)
        time_base = float(stream.time_base or 0)
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        has_b_frames = stream.codec_context.has_b_frames
        has_generated_tags = _has_generated_tags(container)
        video_stream_ids = [video_stream.index for video_stream in list_video_streams(container)]
        stream_index = video_stream_ids.index(stream.index)
        has_alpha_channel = has_webm_alpha(stream) or _has_alpha_channel(first_frame)
    has_alpha = has_alpha_channel and _has_transparent_pixel(file, readable_bytes, scan.complete_bytes)

    timestamps = scan.timestamps
    if timestamps is None:
        decoded_pts = _decode_timestamps(file, readable_bytes, scan.complete_bytes)
        if are_timestamps_unique(decoded_pts):
            timestamps = np.sort(np.array(decoded_pts, np.int64))
        elif nominal_rate:  # a raw stream, or concatenated files whose timestamps restart
            timestamps = np.arange(len(decoded_pts))
            time_base = 1 / nominal_rate
        else:
            raise UserError("it has neither timestamps nor a frame rate")
    if scan.complete_bytes is not None and has_b_frames:
        timestamps = trim_at_missing_frame(timestamps)
    timing = measure_timing(timestamps, time_base, nominal_rate)

    orientation = _read_orientation(first_frame)
    if orientation.transpose:
        pixel_aspect = 1 / pixel_aspect
    has_square_pixels = abs(pixel_aspect - 1) <= SQUARE_PIXEL_TOLERANCE
    return VideoInfo(
        digest=digest,
        height=first_frame.width if orientation.transpose else first_frame.height,
        width=first_frame.height if orientation.transpose else first_frame.width,
        pixel_aspect=1.0 if has_square_pixels else pixel_aspect,
        orientation=tuple(orientation),
        assumes_bt709=_is_untagged_hd(first_frame),
        hdr=first_frame.color_trc in HDR_TRANSFER_FUNCTIONS,
        generated=has_generated_tags,
        stream_digest=scan.digest,
        readable_bytes=readable_bytes,
        complete_bytes=scan.complete_bytes,
        frame_count=len(timestamps),
        rate=timing.rate,
        is_steady=timing.is_steady,
        nominal_rate=nominal_rate,
        time_base=time_base,
        packed_timestamps=pack_integers(timestamps),
        packed_keyframes="" if scan.keyframe_indices is None else pack_integers(scan.keyframe_indices),
        stream_index=stream_index,
        has_alpha=has_alpha,
    )


def is_generated(file: InputFile) -> bool:
    """Return whether this project wrote the file, as a preview or a sample."""
    try:
        with open_video(file) as (container, _):
            return _has_generated_tags(container)
    except UserError:
        return False


def _has_generated_tags(container: InputContainer) -> bool:
    return GENERATED_TAGS.items() <= container.metadata.items()


def _validate_mp4_index(container: InputContainer, stream: Any, file_size: int) -> None:
    is_mp4 = container.format.name.startswith("mov")
    if is_mp4 and any(entry.pos + entry.size > file_size for entry in stream.index_entries):
        raise UserError("it is truncated: its header lists frames beyond the end of the file. Copy it again")


def _decode_timestamps(file: InputFile, readable_bytes: int | None, complete_bytes: int | None) -> list[int | None]:
    """Decode the entire video, and return each frame's pts."""
    with open_video(file, readable_bytes=readable_bytes) as (container, stream):
        return [frame.pts for frame in decode_packets(stream, container.demux(stream), complete_bytes)]


def _has_transparent_pixel(file: InputFile, readable_bytes: int | None, complete_bytes: int | None) -> bool:
    """Decode the video up to its first pixel that is not opaque. An opaque video is read as if it had no alpha."""
    with open_video(file, readable_bytes=readable_bytes) as (container, stream):
        frames = decode_packets(stream, container.demux(stream), complete_bytes)
        return any(frame.to_ndarray(format="rgba")[..., 3].min() < OPAQUE for frame in frames)


def _has_alpha_channel(frame: av.VideoFrame) -> bool:
    """Return whether the pixel format can hold transparency. Each entry of a palette has an alpha value."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Return whether the frame is HD YUV with no colour space, for which players assume BT.709."""
    is_hd = frame.width >= MIN_HD_WIDTH or frame.height > MAX_SD_HEIGHT
    is_yuv = not frame.format.is_rgb and len(frame.format.components) >= 3
    return is_hd and is_yuv and frame.colorspace == UNSPECIFIED_COLORSPACE


def _read_orientation(frame: av.VideoFrame) -> Orientation:
    # `frame.rotation` cannot distinguish a mirror image from a rotation by 180 degrees.
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return Orientation()
    display_matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    (x_to_x, x_to_y), (y_to_x, y_to_y) = display_matrix[:2, :2].tolist()
    if abs(x_to_y) > abs(x_to_x):
        return Orientation(transpose=True, flip_vertically=x_to_y < 0, flip_horizontally=y_to_x < 0)
    return Orientation(flip_vertically=y_to_y < 0, flip_horizontally=x_to_x < 0)
