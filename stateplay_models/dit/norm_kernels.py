"""The Triton kernels of `fused_norms`, and the custom operators that launch them.

A row is one token's WIDTH channels. BLOCK is WIDTH rounded up to a power of two. ROPE_PAIRS is the number of channel
pairs in a head, or 0 without RoPE. `rstd` is a row's reciprocal standard deviation or root mean square.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Enough programs to fill an H100's 132 multiprocessors, and few enough that their partial sums stay small.
BACKWARD_PROGRAM_COUNT = 4 * 132
MIN_ROWS_PER_PROGRAM = 4
THREADS_PER_WARP = 32
MAX_WARP_COUNT = 16
RMS_NORM_VALUES_PER_THREAD = 32
LAYER_NORM_VALUES_PER_THREAD = 8


@triton.jit
def _apply_rope(
    y: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    token: tl.tensor,
    SIGN: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Rotate the row's channel pairs by the token's angles. A SIGN of -1 gives the inverse rotation."""
    offsets = token * ROPE_PAIRS + tl.arange(0, BLOCK // 2) % ROPE_PAIRS
    cos = tl.load(cos_ptr + offsets)
    sin = tl.load(sin_ptr + offsets) * SIGN
    real, imaginary = tl.split(tl.reshape(y, (BLOCK // 2, 2)))
    rotated_real = real * cos - imaginary * sin
    rotated_imaginary = real * sin + imaginary * cos
    return tl.reshape(tl.join(rotated_real, rotated_imaginary), (BLOCK,))


@triton.jit
def _rms_forward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    token_count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program normalizes one row."""
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = row.to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    y = x * rstd * tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    if ROPE_PAIRS:
        y = _apply_rope(y, cos_ptr, sin_ptr, row % token_count, 1, ROPE_PAIRS, BLOCK)
    tl.store(y_ptr + offsets, y, mask)
    tl.store(rstd_ptr + row, rstd)


@triton.jit
def _norm_backward_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    rows_per_group: tl.tensor,
    rows_per_program: tl.tensor,
    IS_LAYER_NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes the gradients of some rows of one group, and sums their gradients of scale and shift.

    A group is the rows that share a scale.
    """
    group = tl.program_id(0)
    partition = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    scale = tl.load(scale_ptr + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    grad_scale = tl.zeros((BLOCK,), tl.float32)
    grad_shift = tl.zeros((BLOCK,), tl.float32)
    token = partition * rows_per_program
    while token < tl.minimum(rows_per_group, (partition + 1) * rows_per_program):
        row = group.to(tl.int64) * rows_per_group + token
        offsets = row * WIDTH + columns
        x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
        grad_y = tl.load(grad_y_ptr + offsets, mask, 0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row)
        if IS_LAYER_NORM:
            grad_residual = tl.load(grad_residual_ptr + offsets, mask, 0.0).to(tl.float32)
            x -= tl.load(mean_ptr + row)
        if ROPE_PAIRS:
            grad_y = _apply_rope(grad_y, cos_ptr, sin_ptr, token, -1, ROPE_PAIRS, BLOCK)
        x_hat = x * rstd
        grad_x_hat = grad_y * scale
        grad_scale += grad_y * x_hat
        grad_x = (grad_x_hat - x_hat * (tl.sum(grad_x_hat * x_hat) / WIDTH)) * rstd
        if IS_LAYER_NORM:
            grad_x += grad_residual - tl.sum(grad_x_hat) / WIDTH * rstd
            grad_shift += grad_y
        tl.store(grad_x_ptr + offsets, grad_x, mask)
        token += 1
    sum_ptrs = partial_sums_ptr + (group * tl.num_programs(1) + partition) * (1 + IS_LAYER_NORM) * WIDTH + columns
    tl.store(sum_ptrs, grad_scale, mask)
    if IS_LAYER_NORM:
        tl.store(sum_ptrs + WIDTH, grad_shift, mask)


def _get_launch_options(x: Tensor, cos: Tensor | None, values_per_thread: int) -> dict[str, int]:
    block_size = triton.next_power_of_2(x.shape[-1])
    warp_count = block_size // (THREADS_PER_WARP * values_per_thread)
    return {
        "WIDTH": x.shape[-1],
        "ROPE_PAIRS": 0 if cos is None else cos.shape[-1],
        "BLOCK": block_size,
        "num_warps": min(MAX_WARP_COUNT, max(1, warp_count)),
    }


@torch.library.custom_op("stateplay::compute_rms_norm", mutates_args=())
def compute_rms_norm(
    x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of x [B, L, C], with RoPE if `cos` and `sin` are given, and `rstd` [B, L]."""
    y, rstd = _allocate_forward_outputs(x)
    grid = (rstd.numel(),)
    options = _get_launch_options(x, cos, RMS_NORM_VALUES_PER_THREAD)
    _rms_forward_kernel[grid](x.contiguous(), weight, cos, sin, y, rstd, x.shape[1], eps, **options)
    return y, rstd


@compute_rms_norm.register_fake
def _allocate_forward_outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("stateplay::compute_norm_gradients", mutates_args=())
def compute_norm_gradients(
    x: Tensor,
    scale: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    grad_y: Tensor,
    grad_residual: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x [groups, rows, C], and partial sums of the gradients of scale [groups, C] and shift.

    With `mean` it is a layer norm: `grad_residual` is added to the gradient of x, and the sums are
    [groups, partitions, 2, C]. Otherwise it is an RMS norm, without a shift, and they are [groups, partitions, 1, C].
    """
    grad_x, partial_sums = _allocate_backward_outputs(x, scale, mean)
    inputs = (x, scale, mean, rstd, cos, sin, grad_y, grad_residual)
    contiguous_inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]
    group_count, rows_per_group, _ = x.shape
    partition_count = partial_sums.shape[1]
    rows_per_program = triton.cdiv(rows_per_group, partition_count)
    is_layer_norm = mean is not None
    values_per_thread = LAYER_NORM_VALUES_PER_THREAD if is_layer_norm else RMS_NORM_VALUES_PER_THREAD
    options = _get_launch_options(x, cos, values_per_thread)
    _norm_backward_kernel[group_count, partition_count](
        *contiguous_inputs, grad_x, partial_sums, rows_per_group, rows_per_program, int(is_layer_norm), **options
    )
    return grad_x, partial_sums


@compute_norm_gradients.register_fake
def _allocate_backward_outputs(x: Tensor, scale: Tensor, mean: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    group_count, rows_per_group, width = x.shape
    partition_count = max(1, min(BACKWARD_PROGRAM_COUNT // group_count, rows_per_group // MIN_ROWS_PER_PROGRAM))
    parameter_count = 1 if mean is None else 2
    grad_x = x.new_empty(x.shape)
    partial_sums = x.new_empty(group_count, partition_count, parameter_count, width, dtype=torch.float32)
    return grad_x, partial_sums
