"""`adamw.update_bfloat16_reference` as one Triton kernel, which reads and writes each value once."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 2048


@triton.jit
def _round_stochastically(values: tl.tensor, random_bits: tl.tensor) -> tl.tensor:
    perturbed_bits = values.to(tl.uint32, bitcast=True) + random_bits
    return (perturbed_bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["hash_key"])
def _update_block(
    weight_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    scalars_ptr: tl.tensor,  # the clipping scale, both bias corrections, and 1 to apply or 0 to skip
    element_count: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    hash_key: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    HASH_MULTIPLIER1: tl.constexpr,
    HASH_MULTIPLIER2: tl.constexpr,
) -> None:
    if tl.load(scalars_ptr + 3) > 0:
        offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask = offsets < element_count
        clipped = tl.load(gradient_ptr + offsets, mask).to(tl.float32) * tl.load(scalars_ptr)
        exp_avg = BETA1 * tl.load(exp_avg_ptr + offsets, mask).to(tl.float32) + (1 - BETA1) * clipped
        exp_avg_sq = BETA2 * tl.load(exp_avg_sq_ptr + offsets, mask).to(tl.float32) + (1 - BETA2) * clipped * clipped
        update = lr * (exp_avg / tl.load(scalars_ptr + 1)) / (tl.sqrt(exp_avg_sq / tl.load(scalars_ptr + 2)) + EPS)
        weight = tl.load(weight_ptr + offsets, mask).to(tl.float32) * (1 - lr * weight_decay) - update

        random_bits = (offsets + hash_key).to(tl.uint32)
        random_bits = (random_bits ^ (random_bits >> 16)) * HASH_MULTIPLIER1
        random_bits = (random_bits ^ (random_bits >> 15)) * HASH_MULTIPLIER2
        random_bits = random_bits ^ (random_bits >> 16)

        tl.store(weight_ptr + offsets, _round_stochastically(weight, random_bits & 0xFFFF), mask)
        tl.store(exp_avg_ptr + offsets, exp_avg.to(tl.bfloat16), mask)
        tl.store(exp_avg_sq_ptr + offsets, _round_stochastically(exp_avg_sq, random_bits >> 16), mask)


def update_bfloat16_fused(
    weight: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scalars: Tensor,
    lr: float,
    weight_decay: float,
    hash_key: int,
    constants: tuple[float, ...],
) -> None:
    """Launch the kernel on contiguous tensors. `constants` is `adamw.KERNEL_CONSTANTS`."""
    element_count = weight.numel()
    grid = (triton.cdiv(element_count, BLOCK_SIZE),)
    tensors = (weight, gradient, exp_avg, exp_avg_sq, scalars)
    _update_block[grid](*tensors, element_count, lr, weight_decay, hash_key, BLOCK_SIZE, *constants)
