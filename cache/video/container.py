"""Opening a video file with PyAV, selecting its video stream, and decoding packets."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Disposition

from cache.io.input_file import InputFile
from stateplay_models.errors import UserError

DEFAULT_STREAM_BONUS = 5_000_000  # pixels that the ffmpeg command adds to the area of a stream flagged as default
# WebM stores alpha as side data of each packet, which FFmpeg's native decoders ignore.
WEBM_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@contextmanager
def open_video(
    file: InputFile, thread_count: int = 1, readable_bytes: int | None = None
) -> Iterator[tuple[InputContainer, Any]]:
    """Yield the container and its video stream. With `readable_bytes`, FFmpeg sees only that prefix of the file.

    An FFmpeg error inside the block becomes a UserError.
    """
    try:
        with file.open() as content:
            source: Any
            if readable_bytes:
                source = _FilePrefix(content, readable_bytes)
            elif file.member:
                source = content
            else:
                source = file.path
            with av.open(source, "r") as container:
                stream = _select_stream(container)
                stream.codec_context.thread_type = "AUTO"
                stream.codec_context.thread_count = thread_count
                yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"it is truncated, corrupt or not a video ({error.strerror})") from error


def decode_packets(stream: Any, packets: Iterable[av.Packet], end_offset: int | None = None) -> Iterator[av.VideoFrame]:
    """Yield the frames of the packets that start before byte `end_offset`, then flush the decoder."""
    decoder = _create_webm_alpha_decoder(stream) if has_webm_alpha(stream) else stream
    for packet in packets:
        packet_offset = packet.pos or 0
        if end_offset is not None and packet_offset >= end_offset:
            break
        if packet.size > 0:
            yield from decoder.decode(packet)
    yield from decoder.decode(None)


def has_webm_alpha(stream: av.VideoStream) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in WEBM_ALPHA_DECODERS


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that are not cover images."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def _create_webm_alpha_decoder(stream: av.VideoStream) -> Any:
    native_decoder = stream.codec_context
    decoder: Any = av.CodecContext.create(WEBM_ALPHA_DECODERS[native_decoder.name], "r")
    decoder.thread_count = native_decoder.thread_count
    decoder.colorspace = native_decoder.colorspace
    return decoder


def _select_stream(container: InputContainer) -> av.VideoStream:
    """Select as the ffmpeg command does: by area, with a bonus for the default flag, and the first in a tie."""

    def score_stream(stream: av.VideoStream) -> int:
        area = stream.codec_context.width * stream.codec_context.height if stream.codec_context else 0
        bonus = DEFAULT_STREAM_BONUS if stream.disposition & Disposition.default else 0
        return area + bonus

    stream = max(list_video_streams(container), key=score_stream, default=None)
    if stream is None or stream.codec_context is None:
        raise UserError("it has no video stream that can be decoded")
    return stream


class _FilePrefix:
    """A read-only file object over the first `size` bytes of `content`."""

    def __init__(self, content: IO[bytes], size: int) -> None:
        self._content = content
        self._size = size

    def tell(self) -> int:
        return self._content.tell()

    def read(self, byte_count: int) -> bytes:
        remaining_bytes = self._size - self.tell()
        return self._content.read(max(0, min(byte_count, remaining_bytes)))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return self._content.seek(self._size + offset)
        return self._content.seek(offset, whence)
