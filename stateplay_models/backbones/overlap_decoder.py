"""A StreamingDecoder built from a stateless decoding function."""

from collections.abc import Callable

import torch
from torch import Tensor

from stateplay_models.configs import FRAMES_PER_LATENT_FRAME


class OverlapDecoder:
    """Decodes the previous `overlap` latent frames again as context for the new ones, and discards their frames."""

    def __init__(self, decode: Callable[[Tensor], Tensor], overlap: int) -> None:
        self._decode = decode
        self._overlap = overlap
        self._context: Tensor | None = None

    def __call__(self, latents: Tensor) -> Tensor:
        new_frame_count = FRAMES_PER_LATENT_FRAME * latents.shape[1]
        if self._context is not None:
            latents = torch.cat([self._context, latents], 1)
        self._context = latents[:, -self._overlap :]
        return self._decode(latents)[-new_frame_count:]
