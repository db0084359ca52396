"""`vae_encoder.apply_epilogue` as one Triton kernel, which builds in a second where torch.compile takes a minute."""

import triton
import triton.language as tl
from torch import Tensor

VALUES_PER_PROGRAM = 4096


@triton.jit
def _epilogue_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixel_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS_PER_PROGRAM: tl.constexpr,
) -> None:
    """A pixel has WIDTH channels, and BLOCK is WIDTH rounded up to a power of two."""
    pixels = tl.program_id(0).to(tl.int64) * PIXELS_PER_PROGRAM + tl.arange(0, PIXELS_PER_PROGRAM)[:, None]
    channels = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (PIXELS_PER_PROGRAM, BLOCK))
    mask = (pixels < pixel_count) & (channels < WIDTH)
    offsets = pixels * WIDTH + channels
    y = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channels, mask, 0.0)
    if skip_ptr is not None:
        y += tl.load(skip_ptr + offsets, mask, 0.0)
    if gamma_ptr is not None:
        squared_norm = tl.maximum(tl.sum(y * y, 1), 1e-24)  # the square of F.normalize's epsilon
        inverse_rms = tl.rsqrt(squared_norm / WIDTH)[:, None]
        y *= inverse_rms * tl.load(gamma_ptr + channels, mask, 0.0)
        y *= tl.sigmoid(y)
    tl.store(out_ptr + offsets, y, mask)


def apply_epilogue(x: Tensor, bias: Tensor | None, skip: Tensor | None, gamma: Tensor | None, out: Tensor) -> None:
    """All tensors must be contiguous."""
    width = x.shape[-1]
    pixel_count = x.numel() // width
    block_size = triton.next_power_of_2(width)
    pixels_per_program = VALUES_PER_PROGRAM // block_size
    grid = (triton.cdiv(pixel_count, pixels_per_program),)
    _epilogue_kernel[grid](x, bias, skip, gamma, out, pixel_count, width, block_size, pixels_per_program)
