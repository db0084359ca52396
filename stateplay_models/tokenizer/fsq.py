"""Finite scalar quantization (Mentzer et al. 2023, arXiv 2309.15505)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FSQ(nn.Module):
    """Projects a vector to `len(levels)` bounded scalars, and rounds scalar i to one of `levels[i]` integers.

    These integers are the digits of the code's index, in a mixed-radix system. Quantization disables autocast,
    because bfloat16 is too coarse to reach every code.
    """

    levels: Tensor
    digit_strides: Tensor  # what one unit of each digit adds to the index

    def __init__(self, dim: int, levels: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.Linear(dim, len(levels))
        self.up = nn.Linear(len(levels), dim)
        digit_strides = [math.prod(levels[:index]) for index in range(len(levels))]
        self.register_buffer("levels", torch.tensor(levels))
        self.register_buffer("digit_strides", torch.tensor(digit_strides), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize [..., D], and return the code indices [...] and their embeddings [..., D]."""
        with torch.autocast(x.device.type, enabled=False):
            unit_interval = (self._project_down(x).tanh() + 1) / 2
            unrounded = unit_interval * (self.levels - 1)
            digits = unrounded.detach().round()
            indices = (digits.long() * self.digit_strides).sum(-1)
            # The straight-through estimator: the value of `digits` with the gradient of `unrounded`.
            straight_through = digits + (unrounded - unrounded.detach())
            return indices, self._embed_digits(straight_through)

    def compute_saturation(self, x: Tensor) -> Tensor:
        """Return a scalar penalty for inputs [..., D] in tanh's flat tails, where a code gets no gradient."""
        with torch.autocast(x.device.type, enabled=False):
            excess = (self._project_down(x).abs() - 1).relu()
            return excess.square().mean()

    def get_digits(self, indices: Tensor) -> Tensor:
        """Convert code indices [...] to digits [..., len(levels)]. Digit i is in `range(levels[i])`."""
        return indices[..., None] // self.digit_strides % self.levels

    def embed_indices(self, indices: Tensor) -> Tensor:
        """Return the embeddings [..., D] of code indices [...]."""
        with torch.autocast(indices.device.type, enabled=False):
            return self._embed_digits(self.get_digits(indices))

    def _project_down(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.down.weight.float(), self.down.bias.float())

    def _embed_digits(self, digits: Tensor) -> Tensor:
        centered = digits / (self.levels - 1) * 2 - 1  # in [-1, 1]
        return self.up(centered.to(self.up.weight.dtype))
