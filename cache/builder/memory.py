"""Errors for clip shapes that are too large for the machine, raised before or during encoding."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from cache.builder.decode import count_frame_buffers
from cache.report import format_bytes
from cache.spec import ClipSpec
from stateplay_models.errors import UserError

MAX_FRAME_PIXELS = 4096 * 4096  # twice the area of 4K UHD
RGB_BYTES_PER_PIXEL = 3
# Torch's CPU allocator and CUDA's pinned allocator raise a plain RuntimeError.
ALLOCATION_FAILURE_PHRASES = ("allocate memory", "not enough memory", "out of memory")


def validate_frame_area(spec: ClipSpec) -> None:
    pixel_count = spec.height * spec.width
    if pixel_count > MAX_FRAME_PIXELS:
        raise UserError(
            f"A frame of --height {spec.height} --width {spec.width} has {pixel_count:,} pixels, and the limit is "
            f"{MAX_FRAME_PIXELS:,}. Pass a smaller --height and --width."
        )


def validate_decoding_memory(spec: ClipSpec, clip_count: int, core_count: int) -> None:
    """Raise if this machine cannot hold the frame buffers of its ranks, each of which has `core_count` cores."""
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    buffer_count = min(clip_count, local_rank_count * count_frame_buffers(core_count))
    buffer_bytes = spec.num_frames * spec.height * spec.width * RGB_BYTES_PER_PIXEL
    required_bytes = buffer_count * buffer_bytes
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise UserError(
            f"Decoding clips of {_format_shape_flags(spec)} needs {format_bytes(required_bytes)} of memory, and this "
            f"machine has {format_bytes(total_bytes)}. Pass smaller values."
        )


@contextmanager
def translate_out_of_memory(spec: ClipSpec) -> Iterator[None]:
    """Turn a failed allocation, on the CPU or the GPU, into a UserError that names the clip shape's flags."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_failure_phrase = any(phrase in str(error) for phrase in ALLOCATION_FAILURE_PHRASES)
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not has_failure_phrase:
            raise
        raise UserError(
            f"Encoding clips of {_format_shape_flags(spec)} ran out of memory ({error!s:.200}). Free some memory "
            "and run the build again, or pass smaller values. If clips were already encoded, those need a new --cache."
        ) from error


def _format_shape_flags(spec: ClipSpec) -> str:
    return f"--height {spec.height} --width {spec.width} --num_frames {spec.num_frames}"
