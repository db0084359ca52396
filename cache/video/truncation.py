"""Detecting a truncated video file. FFmpeg reads most containers up to a truncation without reporting it.

A file that is shorter than its header declares is an incomplete copy, and is rejected. A streaming container declares
no size, and ends wherever its recorder was killed: its complete frames are usable.
"""

from typing import IO

from stateplay_models.errors import UserError

HEADER_BYTES = 400  # covers the start of the third MPEG-TS packet
SCAN_BLOCK_BYTES = 2**16
MIN_UNWRITTEN_BYTES = 256  # fewer trailing zeros may be data

RIFF_UNKNOWN_SIZE = b"\xff" * 4
GIF_TRAILER = b";"
FLV_TAG_HEADER_BYTES = 11
FLV_TAG_FOOTER_BYTES = 4  # holds the size of the tag's header and data
TS_SYNC_BYTES = b"\x47" * 3  # of three consecutive packets
TS_SYNC_OFFSET_BY_PACKET_SIZE = {192: 4, 188: 0}  # Blu-ray's variant, and MPEG-TS

EBML_MAGIC = b"\x1a\x45\xdf\xa3"
EBML_MAX_ID_BYTES = 4
EBML_MAX_SIZE_BYTES = 8
MATROSKA_SEGMENT_ID = 0x18538067
MATROSKA_CLUSTER_ID = 0x1F43B675

MP4_BOX_HEADER_BYTES = 8  # a 32-bit size and a type
MP4_EXTENDED_SIZE = 1  # this size means that a 64-bit size follows the type
MP4_FRAGMENT_BOX = b"moof"


def find_truncation_offset(content: IO[bytes], file_size: int) -> int | None:
    """Return how many bytes to read of a truncated streaming container, or None if no truncation is detected."""
    if file_size == 0:
        raise UserError("it is empty")
    header = _read_bytes(content, 0, HEADER_BYTES)
    data_end = _find_data_end(content, file_size)

    if header.startswith(b"RIFF") and header[4:8] != RIFF_UNKNOWN_SIZE:
        _validate_declared_size(file_size, int.from_bytes(header[4:8], "little"))
    if header[4:8] == b"ftyp":
        return _find_mp4_truncation_offset(content, file_size, data_end)

    ts_packet_size = _detect_ts_packet_size(header)
    if header.startswith(EBML_MAGIC):
        is_complete = _is_matroska_complete(content, file_size, data_end)
    elif ts_packet_size is not None:
        is_complete = file_size % ts_packet_size == 0 and file_size - data_end < ts_packet_size
    elif header.startswith(b"GIF8"):
        is_complete = _read_bytes(content, max(0, data_end - 1), 1) == GIF_TRAILER
    elif header.startswith(b"FLV"):
        is_complete = _is_flv_complete(content, file_size)
    else:
        is_complete = True
    return None if is_complete else data_end


def _read_bytes(content: IO[bytes], offset: int, byte_count: int) -> bytes:
    content.seek(offset)
    return content.read(byte_count)


def _find_data_end(content: IO[bytes], file_size: int) -> int:
    """Return the file's size without the zero-filled blocks that a power failure can leave at its end."""
    data_end = file_size
    while data_end > 0:
        block_start = max(0, data_end - SCAN_BLOCK_BYTES)
        data = _read_bytes(content, block_start, data_end - block_start).rstrip(b"\0")
        data_end = block_start + len(data)
        if data:
            break
    trailing_zero_count = file_size - data_end
    return data_end if trailing_zero_count >= MIN_UNWRITTEN_BYTES else file_size


def _validate_declared_size(file_size: int, declared_size: int) -> None:
    if declared_size > file_size:
        raise UserError(f"it is truncated: {file_size:,} of {declared_size:,} bytes. Copy or download it again")


def _detect_ts_packet_size(header: bytes) -> int | None:
    for packet_size, sync_offset in TS_SYNC_OFFSET_BY_PACKET_SIZE.items():
        if header[sync_offset::packet_size].startswith(TS_SYNC_BYTES):
            return packet_size
    return None


def _is_flv_complete(content: IO[bytes], file_size: int) -> bool:
    """Return whether the file ends with a tag whose header and footer agree on its size."""
    footer_offset = max(0, file_size - FLV_TAG_FOOTER_BYTES)
    tag_size = int.from_bytes(_read_bytes(content, footer_offset, FLV_TAG_FOOTER_BYTES))
    tag_offset = file_size - FLV_TAG_FOOTER_BYTES - tag_size
    if tag_offset < 0:
        return False
    data_size = int.from_bytes(_read_bytes(content, tag_offset + 1, 3))  # 24 bits, after the tag's type
    return FLV_TAG_HEADER_BYTES + data_size == tag_size


def _is_matroska_complete(content: IO[bytes], file_size: int, data_end: int) -> bool:
    """Return whether the last EBML element ends exactly at the end of the file."""
    max_header_bytes = EBML_MAX_ID_BYTES + EBML_MAX_SIZE_BYTES
    offset = 0
    while offset < data_end:
        header = _read_bytes(content, offset, max_header_bytes).ljust(max_header_bytes, b"\0")
        id_bytes = _count_vint_bytes(header[0])
        size_bytes = _count_vint_bytes(header[id_bytes])
        if id_bytes > EBML_MAX_ID_BYTES or size_bytes > EBML_MAX_SIZE_BYTES:
            return False
        element_id = int.from_bytes(header[:id_bytes])
        size_mask = 2 ** (7 * size_bytes) - 1
        element_size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & size_mask
        is_size_unknown = element_size == size_mask
        offset += id_bytes + size_bytes

        if element_id == MATROSKA_SEGMENT_ID and element_size > 0 and not is_size_unknown:
            _validate_declared_size(file_size, offset + element_size)
            return True
        # An element without a size cannot be skipped, so the loop continues with its children.
        is_open_ended = element_id == MATROSKA_SEGMENT_ID or (element_id == MATROSKA_CLUSTER_ID and is_size_unknown)
        if not is_open_ended:
            offset += element_size
    return offset == data_end == file_size


def _count_vint_bytes(first_byte: int) -> int:
    """Return the length of an EBML variable-length integer: its leading zero bits, plus one."""
    return 9 - first_byte.bit_length()


def _find_mp4_truncation_offset(content: IO[bytes], file_size: int, data_end: int) -> int | None:
    """Return how many bytes to read of a truncated fragmented MP4. For any other MP4, return None."""
    offset = 0
    last_fragment_offset = None
    box_type = b""
    while offset < data_end:
        header = _read_bytes(content, offset, 2 * MP4_BOX_HEADER_BYTES)
        box_size = int.from_bytes(header[:4])
        box_type = header[4:8]
        if box_type == MP4_FRAGMENT_BOX:
            last_fragment_offset = offset
        if box_size == MP4_EXTENDED_SIZE:
            box_size = int.from_bytes(header[MP4_BOX_HEADER_BYTES:])
        if box_size < MP4_BOX_HEADER_BYTES or len(header) < MP4_BOX_HEADER_BYTES:
            return None if last_fragment_offset is None else offset
        offset += box_size

    if last_fragment_offset is None:
        return None
    if box_type == MP4_FRAGMENT_BOX:  # FFmpeg rejects the entire file if it ends in a fragment's header
        return last_fragment_offset
    is_complete = offset == data_end == file_size
    return None if is_complete else data_end
