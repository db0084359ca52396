"""Decoding a video's frames by index, as a player displays them."""

import itertools
from collections.abc import Generator, Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from cache.io.input_file import InputFile
from cache.video.alpha import composite_on_black
from cache.video.container import decode_packets, open_video
from cache.video.info import VideoInfo
from stateplay_models.errors import UserError

SEEK_MARGIN_SECONDS = 10


def read_frames(
    file: InputFile, info: VideoInfo, frame_indices: Sequence[int], threads: int = 1
) -> Generator[np.ndarray]:
    """Yield the frames at ascending `frame_indices`, upright and composited on black, as uint8 RGB [H, W, 3]."""
    reformatter = VideoReformatter()
    remaining_indices = iter(frame_indices)
    first_index = next(remaining_indices)
    target_index: int | None = first_index
    for index, frame in enumerate(_decode_from_index(file, info, first_index, threads), first_index):
        if frame.is_corrupt:  # the decoder has concealed an error
            raise UserError(f"its frame {index} is corrupt")
        if target_index is not None and index < target_index:
            continue
        yield _convert_to_rgb(frame, info, reformatter)
        target_index = next(remaining_indices, None)
        if target_index is None:
            return
    raise UserError(f"it is truncated or corrupt: frame {target_index} of {info.frame_count} cannot be decoded")


def _convert_to_rgb(frame: av.VideoFrame, info: VideoInfo, reformatter: VideoReformatter) -> np.ndarray:
    colorspace = Colorspace.ITU709 if info.assumes_bt709 else None
    pixel_format = "rgba" if info.has_alpha else "rgb24"
    pixels = reformatter.reformat(frame, format=pixel_format, src_colorspace=colorspace, threads=1).to_ndarray()
    if info.has_alpha:
        pixels = composite_on_black(pixels)
    transpose, flip_vertically, flip_horizontally = info.orientation
    if transpose:
        pixels = pixels.transpose(1, 0, 2)
    if flip_vertically:
        pixels = pixels[::-1]
    if flip_horizontally:
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


def _decode_from_index(
    file: InputFile, info: VideoInfo, first_index: int, thread_count: int
) -> Iterator[av.VideoFrame]:
    """Yield consecutive frames from `first_index` on. A missing frame ends the iteration: none is skipped."""
    if not info.packed_keyframes:
        with open_video(file, thread_count, info.readable_bytes) as (container, stream):
            frames = decode_packets(stream, container.demux(stream), info.complete_bytes)
            yield from itertools.islice(frames, first_index, None)
        return

    timestamps = info.unpack_timestamps()[first_index:]
    first_pts = int(timestamps[0])
    # Seeking is inexact in some containers, and with intra refresh a keyframe gives no complete image at once.
    # So try the frame itself, then an earlier time, then the start of the file.
    seek_targets: list[int | None] = [None]
    if first_index > 0:
        earlier_pts = first_pts - round(SEEK_MARGIN_SECONDS / info.time_base)
        seek_targets = [first_pts, earlier_pts, None]

    for seek_pts in seek_targets:
        with open_video(file, thread_count, info.readable_bytes) as (container, stream):
            packets = container.demux(stream)
            if seek_pts is not None:
                try:
                    container.seek(seek_pts, stream=stream)
                except av.FFmpegError:
                    continue
                packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
            frames = decode_packets(stream, packets, info.complete_bytes)
            frames = itertools.dropwhile(lambda frame: frame.pts is None or frame.pts < first_pts, frames)
            has_found_first_frame = False
            for expected_pts, frame in zip(timestamps, frames, strict=False):
                if frame.pts != expected_pts:
                    break
                has_found_first_frame = True
                yield frame
            if has_found_first_frame:
                return
