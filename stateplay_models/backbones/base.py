"""The interfaces of a backbone and its parts. Importing this loads no heavy library.

A video of 1+4k frames has 1+k latent frames: latent frame 0 encodes one frame, and each later one encodes four.
"""

from pathlib import Path
from typing import Literal, Protocol

lazy import torch
lazy from diffsynth.models.wan_video_dit import WanModel
lazy from torch import Tensor

lazy from stateplay_models.patch_embedding import PatchEmbedding

Part = Literal["vae", "text_encoder", "patch_embedding"]
CACHED_PARTS: tuple[Part, ...] = ("vae", "text_encoder", "patch_embedding")  # a cache holds their outputs


class VideoEncoder(Protocol):
    """Maps frames to latents. It defines the latent space, so it is always the backbone's."""

    def encode(self, frames: Tensor) -> Tensor:
        """Encode uint8 RGB [1+4k, H, W, 3], on any device, as latents [48, 1+k, H/16, W/16] on the encoder's device."""

    def encode_first_frame(self, latent: Tensor, frame: Tensor) -> Tensor:
        """Return latent frame 0 of a clip that starts at `frame` [H, W, 3].

        `latent` [48, 1, H/16, W/16] is the latent frame whose decoding ends with `frame`.
        """


class StreamingDecoder(Protocol):
    """Decodes one video incrementally, and keeps the state that it needs between calls."""

    def __call__(self, latents: Tensor) -> Tensor:
        """Decode the next latents [48, n, H/16, W/16] to uint8 RGB frames on the CPU.

        There are 4n frames, or 4n - 3 in the first call.
        """


class VideoDecoder(Protocol):
    """Maps latents to frames. Any implementation for the same latent space can replace the backbone's."""

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents [48, 1+k, H/16, W/16], on any device, to uint8 RGB [1+4k, H, W, 3] on the CPU."""

    def open_stream(self, reserved_bytes: int = 0) -> StreamingDecoder:
        """Start decoding a new video incrementally, leaving `reserved_bytes` of the device's memory free."""


class TextEncoder(Protocol):
    def __call__(self, prompt: str) -> Tensor:
        """Return the prompt's unpadded embedding, float32 [L, D] on the CPU."""


class Backbone(Protocol):
    name: str  # WAN or TINY
    location: str  # the argument with which `open_backbone` opens it again: the name, or an absolute directory
    default_area: int  # pixels per frame when no size is specified
    has_text_encoder: bool

    def find_files(self, part: Part) -> list[Path]:
        """Return the part's weight files, downloading them if necessary. A part without files gives []."""

    def compute_digest(self, part: Part) -> str:
        """Return a fingerprint of the part's weights. This reads all of them."""

    def load_patch_embedding(self) -> PatchEmbedding: ...

    def load_encoder(self, device: torch.device) -> VideoEncoder: ...

    def load_decoder(self, device: torch.device) -> VideoDecoder: ...

    def load_text_encoder(self, device: torch.device) -> TextEncoder: ...

    def open_dit(self) -> WanModel:
        """Return the DiT on the CPU, in its files' dtype. It is memory-mapped, so only used tensors are read."""
