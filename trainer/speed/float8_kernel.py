"""Casting a matrix and its transpose to float8 in one pass.

Float8 matrix multiplication accepts only one memory layout, and the backward pass needs the other.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 64
TILE_COLUMNS = 128
INNER_SIZE_ALIGNMENT = 16  # float8 matrix multiplication needs an inner size that is a multiple of this


@triton.jit
def _cast_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    quantized_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    height: tl.tensor,
    padded_height: tl.tensor,
    width: tl.tensor,
    MAX_VALUE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Each program casts one tile."""
    rows = tl.program_id(1).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(0).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    mask = (rows < height)[:, None] & (columns < width)[None, :]
    offsets = rows[:, None] * width + columns[None, :]
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(partial_sums_ptr + tl.program_id(1) * width + columns, tl.sum(x, 0), columns < width)
    scaled = x * (1 / tl.load(scale_ptr))
    quantized = tl.clamp(scaled, -MAX_VALUE, MAX_VALUE).to(quantized_ptr.dtype.element_ty)
    tl.store(quantized_ptr + offsets, quantized, mask)
    transposed_ptrs = transposed_ptr + columns[:, None] * padded_height + rows[None, :]
    transposed = tl.trans(quantized)
    transposed_mask = (columns < width)[:, None] & (rows < padded_height)[None, :]
    tl.store(transposed_ptrs, transposed, transposed_mask)


@torch.library.custom_op("stateplay::cast_to_float8", mutates_args=())
def cast_to_float8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return x / scale as [M, N] and as [N, M padded with zeros], and the sum of x's rows in each tile [tiles, N]."""
    quantized, transposed, partial_sums = _allocate_outputs(x, scale, dtype)
    height, width = x.shape
    padded_height = transposed.shape[1]
    grid = (triton.cdiv(width, TILE_COLUMNS), len(partial_sums))
    _cast_kernel[grid](
        x.contiguous(),
        scale,
        quantized,
        transposed,
        partial_sums,
        height,
        padded_height,
        width,
        torch.finfo(dtype).max,
        TILE_ROWS,
        TILE_COLUMNS,
    )
    return quantized, transposed, partial_sums


@cast_to_float8.register_fake
def _allocate_outputs(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    height, width = x.shape
    padded_height = math.ceil(height / INNER_SIZE_ALIGNMENT) * INNER_SIZE_ALIGNMENT
    row_tile_count = math.ceil(height / TILE_ROWS)
    quantized = x.new_empty(height, width, dtype=dtype)
    transposed = x.new_empty(width, padded_height, dtype=dtype)
    partial_sums = x.new_empty(row_tile_count, width, dtype=torch.float32)
    return quantized, transposed, partial_sums
