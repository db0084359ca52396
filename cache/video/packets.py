"""Finding a video's frames from its packets, which is much faster than decoding them."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import av
import numpy as np
import xxhash
from av.container import InputContainer

from cache.video.container import decode_packets
from stateplay_models.errors import UserError

VERIFIED_FRAME_COUNT = 4  # frames that are decoded to verify that each packet is one frame
MAX_REORDERED_FRAMES = 16  # the most that H.264 and HEVC store out of order
MAX_GOP_PACKETS = 1000  # packets since the last keyframe that are kept to verify the end of a stream
MISSING_FRAME_INTERVAL = 1.5  # median intervals; a longer interval means that a frame is missing
# These containers store each packet's size, so the demuxer flags a partial packet as corrupt.
SIZED_PACKET_CONTAINERS = ("mov", "matroska", "avi", "flv")


class PacketScan(NamedTuple):
    first_frame: av.VideoFrame
    digest: str
    complete_bytes: int | None  # of a truncated recording: the offset at which its complete frames end
    timestamps: np.ndarray | None = None  # ascending; None if packets and frames do not correspond one to one
    keyframe_indices: np.ndarray | None = None


class _DemuxedStream(NamedTuple):
    first_frames: list[av.VideoFrame]
    packet_pts: list[int | None]  # in decoding order
    keyframe_pts: list[int]
    last_packets: list[av.Packet]  # since the last keyframe, or only the last one if packets are sized
    digest: str


def scan_packets(container: InputContainer, stream: Any, file_size: int, is_truncated: bool) -> PacketScan:
    """Read all packets of `stream`, and return the timestamps of its complete frames."""
    has_sized_packets = container.format.name.startswith(SIZED_PACKET_CONTAINERS)
    demuxed = _demux_stream(container, stream, 1 if has_sized_packets else MAX_GOP_PACKETS)
    packet_pts = demuxed.packet_pts
    keyframe_pts = demuxed.keyframe_pts
    last_packet = demuxed.last_packets[-1]
    complete_bytes = file_size if is_truncated else None

    is_last_packet_partial = last_packet.is_corrupt
    if not is_last_packet_partial and not has_sized_packets:
        is_last_packet_partial = is_truncated or _is_only_last_packet_corrupt(stream, demuxed.last_packets)
    if is_last_packet_partial:
        if last_packet.pos is None or len(packet_pts) == 1:
            raise UserError(f"it is truncated or corrupt after {len(packet_pts) - 1} frames")
        complete_bytes = last_packet.pos
        dropped_pts = packet_pts.pop()
        keyframe_pts = [pts for pts in keyframe_pts if pts != dropped_pts]

    first_frame = demuxed.first_frames[0]
    if _has_unreliable_packets(container, stream) or not are_timestamps_unique(packet_pts):
        return PacketScan(first_frame, demuxed.digest, complete_bytes)
    timestamps = np.sort(np.array(packet_pts, np.int64))
    decoded_pts = [frame.pts for frame in demuxed.first_frames]
    if decoded_pts != timestamps[: len(decoded_pts)].tolist():
        return PacketScan(first_frame, demuxed.digest, complete_bytes)

    is_streaming_container = not has_sized_packets or container.format.name == "flv"
    if is_streaming_container and _is_missing_final_frames(timestamps, last_packet.dts):
        complete_bytes = complete_bytes or file_size
    keyframe_indices = np.union1d([0], np.searchsorted(timestamps, keyframe_pts))
    return PacketScan(first_frame, demuxed.digest, complete_bytes, timestamps, keyframe_indices)


def are_timestamps_unique(timestamps: Sequence[int | None]) -> bool:
    """Return whether every frame has a timestamp, and no two have the same."""
    return None not in timestamps and len(set(timestamps)) == len(timestamps)


def trim_at_missing_frame(timestamps: np.ndarray) -> np.ndarray:
    """Drop the last timestamps, from the first missing frame among them on.

    A B-frame is stored after the frame that follows it, so truncation can remove frames before the last one.
    """
    intervals = np.diff(timestamps)
    if len(intervals) == 0:
        return timestamps
    gap_indices = np.flatnonzero(intervals > MISSING_FRAME_INTERVAL * np.median(intervals))
    final_gap_indices = gap_indices[gap_indices >= len(intervals) - MAX_REORDERED_FRAMES]
    if len(final_gap_indices) == 0:
        return timestamps
    return timestamps[: final_gap_indices[0] + 1]


def _demux_stream(container: InputContainer, stream: Any, max_last_packets: int) -> _DemuxedStream:
    first_frames: list[av.VideoFrame] = []
    packet_pts: list[int | None] = []
    keyframe_pts: list[int] = []
    last_packets: deque[av.Packet] = deque(maxlen=max_last_packets)
    digest = xxhash.xxh3_64()
    for packet in container.demux(stream):
        has_data = packet.size > 0  # the demuxer ends with an empty packet, which flushes the decoder
        if has_data and last_packets and last_packets[-1].is_corrupt:
            raise UserError(f"it is corrupt after {len(packet_pts) - 1} frames")
        if len(first_frames) < VERIFIED_FRAME_COUNT and not packet.is_corrupt:
            first_frames += packet.decode()
        if not has_data or packet.is_discard:
            continue
        packet_pts.append(packet.pts)
        digest.update(memoryview(packet))
        if packet.is_keyframe:
            last_packets.clear()
            if packet.pts is not None:
                keyframe_pts.append(packet.pts)
        last_packets.append(packet)
    if not first_frames or not last_packets:
        raise UserError("it has no frame that can be decoded")
    return _DemuxedStream(first_frames, packet_pts, keyframe_pts, list(last_packets), digest.hexdigest())


def _has_unreliable_packets(container: InputContainer, stream: Any) -> bool:
    """VP8 has packets that display no frame, and AVI's timestamps are in decoding order, not display order."""
    codec = stream.codec_context
    return codec.name == "vp8" or (container.format.name == "avi" and codec.has_b_frames)


def _is_missing_final_frames(timestamps: np.ndarray, last_dts: int | None) -> bool:
    """Return whether a frame is missing that would have been stored after the last packet, which shows truncation."""
    if last_dts is None:
        return False
    last_consecutive_pts = trim_at_missing_frame(timestamps)[-1]
    return bool(last_dts <= last_consecutive_pts < timestamps[-1])


def _is_only_last_packet_corrupt(stream: Any, packets: Sequence[av.Packet]) -> bool:
    return not _can_decode_packets(stream, packets) and _can_decode_packets(stream, packets[:-1])


def _can_decode_packets(stream: Any, packets: Sequence[av.Packet]) -> bool:
    stream.codec_context.flush_buffers()
    try:
        return not any(frame.is_corrupt for frame in decode_packets(stream, packets))
    except av.FFmpegError:
        return False
