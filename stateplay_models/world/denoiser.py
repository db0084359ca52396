"""The interface through which the sampler calls a world model."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stateplay_models.dit.model import Context


class DenoiserInput(NamedTuple):
    latents: Tensor  # [B, 48, n, H, W], the last n latent frames of a window
    timestep: Tensor  # [B, n]
    text: Context
    noisy_state: Tensor | None = None  # [B, n, S], for a baseline only


class DenoiserOutput(NamedTuple):
    flow: Tensor  # [B, 48, n, H, W]
    clean_state: Tensor | None = None  # [B, n, S], from a baseline only


# A model with the actions of one window bound to it. Each model's `create_denoiser` returns one.
Denoiser = Callable[[DenoiserInput], DenoiserOutput]
