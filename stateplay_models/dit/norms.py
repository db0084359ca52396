"""The reference implementation of the Wan block's norms. `fused_norms` has a faster `layer_norm` and `rms_norm`."""

import torch
from torch import Tensor

Rope = tuple[Tensor, Tensor]  # the rotary position embedding's cosines and sines, float32 [L, head width / 2]


def compute_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer norm, computed in float32, and each token's mean and reciprocal standard deviation."""
    standardized, mean, rstd = torch.native_layer_norm(x.float(), x.shape[-1:], None, None, eps)
    return torch.addcmul(shift, standardized, scale).to(x.dtype), mean, rstd


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return x [B, f, P, C], for the residual path, and its norm. `scale` and `shift` are [B, f, 1, C] or [C]."""
    normalized, _, _ = compute_layer_norm(x, scale, shift, eps)
    return x, normalized


def rms_norm(x: Tensor, weight: Tensor, eps: float, rope: Rope | None = None) -> Tensor:
    """Normalize x [B, L, C] over all heads. With `rope`, then rotate each head's adjacent channel pairs."""
    y = torch.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    if rope is not None:
        rotations = torch.complex(*rope)[:, None]  # [L, 1, pairs]
        pairs = torch.view_as_complex(y.unflatten(-1, (-1, rotations.shape[-1], 2)))  # [B, L, heads, pairs]
        y = torch.view_as_real(pairs * rotations).flatten(2)
    return y.to(x.dtype)
