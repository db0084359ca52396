"""The functions of `norms` for a GPU, with backward passes that read each tensor once.

The backward pass that torch.compile generates reads its tensors again for every parameter's gradient, because those
sum over tokens while the input's gradient sums over channels. The layer norm's forward pass has no kernel here, so
that the compiler can fuse it with the adjacent operations.
"""

from typing import Any

import torch
from torch import Tensor

from stateplay_models.dit.norm_kernels import compute_norm_gradients, compute_rms_norm
from stateplay_models.dit.norms import Rope, compute_layer_norm


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        y, mean, rstd = compute_layer_norm(x, scale, shift, eps)
        ctx.save_for_backward(x, scale, mean, rstd)
        # x is an output too, so that `backward` receives both of its gradients. The compiler removes the copy.
        return x.clone(), y

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, scale, mean, rstd = ctx.saved_tensors
        width = x.shape[-1]
        grouped_scale = scale.reshape(-1, width)
        grouped_x = x.reshape(len(grouped_scale), -1, width)
        grad_x, partial_sums = compute_norm_gradients(
            grouped_x, grouped_scale, mean, rstd, None, None, grad_y, grad_residual
        )
        grad_scale, grad_shift = partial_sums.sum(1).to(scale.dtype).unbind(1)
        return grad_x.view(x.shape), grad_scale.reshape(scale.shape), grad_shift.reshape(scale.shape), None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
        y, rstd = compute_rms_norm(x, weight, cos, sin, eps)
        ctx.save_for_backward(x, weight, rstd, cos, sin)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        x, weight, rstd, cos, sin = ctx.saved_tensors
        grouped_weight = weight.expand(len(x), -1)  # each clip is a group
        grad_x, partial_sums = compute_norm_gradients(x, grouped_weight, None, rstd, cos, sin, grad_y, None)
        grad_weight = partial_sums.sum((0, 1, 2)).to(weight.dtype)
        return grad_x, grad_weight, None, None, None


# allow_in_graph leaves the autograd functions to AOTAutograd: torch 2.11's Dynamo silently drops their gradients.
@torch.compiler.allow_in_graph
def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _LayerNorm.apply(x, scale, shift, eps)


@torch.compiler.allow_in_graph
def rms_norm(x: Tensor, weight: Tensor, eps: float, rope: Rope | None = None) -> Tensor:
    cos, sin = (None, None) if rope is None else rope
    return _RMSNorm.apply(x, weight, eps, cos, sin)
