"""--precision fp8: the blocks' large matrix multiplications in float8. Weights and all other operations are unchanged.

Each tensor is scaled by its largest magnitude. Inputs and weights use e4m3, and gradients use e5m2 for its range.
"""

from typing import Any

import torch
from torch import Tensor, nn

from stateplay_models.errors import UserError
from trainer.speed.float8_kernel import cast_to_float8

# The layers that act on video tokens. For the few text tokens, casting would cost more than it saves.
FLOAT8_LAYER_NAMES = (
    "self_attn.q",
    "self_attn.k",
    "self_attn.v",
    "self_attn.o",
    "cross_attn.q",
    "cross_attn.o",
    "ffn.0",
    "ffn.2",
)
MIN_MAGNITUDE = 1e-20  # gives an all-zero tensor a positive scale


def quantize_tensor(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantize bfloat16 x [..., N], flattened to [M, N].

    Returns x / scale in float8, its transpose [N, M padded], the scale, and the sum of x's rows [N].
    """
    # Reducing each row first lets the compiler fuse the maximum into the kernel that computes x.
    max_magnitude = x.abs().amax(-1).amax().float().clamp(min=MIN_MAGNITUDE)
    scale = max_magnitude / torch.finfo(dtype).max
    quantized, transposed, partial_sums = cast_to_float8(x.flatten(0, -2), scale, dtype)
    return quantized, transposed, scale, partial_sums.sum(0)


class _Float8LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x_fp8, x_transposed, x_scale, _ = quantize_tensor(x, torch.float8_e4m3fn)
        weight_fp8, weight_transposed, weight_scale, _ = quantize_tensor(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x_transposed, x_scale, weight_transposed, weight_scale)
        y = torch._scaled_mm(x_fp8, weight_fp8.T, x_scale, weight_scale, bias, out_dtype=x.dtype, use_fast_accum=True)
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        x_transposed, x_scale, weight_transposed, weight_scale = ctx.saved_tensors
        grad_fp8, grad_transposed, grad_scale, grad_bias = quantize_tensor(grad_y, torch.float8_e5m2)
        grad_x = torch._scaled_mm(grad_fp8, weight_transposed.T, grad_scale, weight_scale, out_dtype=grad_y.dtype)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch._scaled_mm(grad_transposed, x_transposed.T, grad_scale, x_scale, out_dtype=grad_y.dtype)
        return grad_x.view(*grad_y.shape[:-1], -1), grad_weight, grad_bias.to(grad_y.dtype)


@torch.compiler.allow_in_graph  # for the reason given in stateplay_models/dit/fused_norms.py
def apply_float8_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Float8LinearFunction.apply(x, weight, bias)


class Float8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """Use float8 only in training. Validation and previews use bfloat16, as inference from the checkpoint does."""
        if torch.is_grad_enabled():
            return apply_float8_linear(input, self.weight, self.bias)
        return super().forward(input)


def check_float8_casts(device: torch.device) -> None:
    """Raise a UserError if the kernel's transpose is wrong, as it is under Triton 3.6 for float32 input."""
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        x = torch.randn(300, 256, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
        quantized, transposed, _, _ = quantize_tensor(x, dtype)
        unpadded_transpose = transposed.float()[:, : len(x)]
        if not unpadded_transpose.T.equal(quantized.float()):
            raise UserError("This version of Triton compiles the float8 cast incorrectly. Use --precision bf16.")


def convert_to_float8(block: nn.Module) -> None:
    """Turn the block's FLOAT8_LAYER_NAMES into Float8Linear, in place. LoRA adapters keep their precision."""
    for name, module in block.named_modules():
        if type(module) is nn.Linear and name.removesuffix(".base_layer") in FLOAT8_LAYER_NAMES:
            module.__class__ = Float8Linear
