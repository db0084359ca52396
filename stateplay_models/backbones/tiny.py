"""The `tiny` backbone: a small seeded Wan DiT to train from scratch, with an encoder and a decoder without weights."""

import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from numpy.random import RandomState
from torch import Tensor
lazy from diffsynth.models.wan_video_dit import WanModel

from stateplay_models.backbones.base import Part, StreamingDecoder, TextEncoder
from stateplay_models.backbones.overlap_decoder import OverlapDecoder
from stateplay_models.backbones.wan.modules import DiTSize, build_dit
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, LATENT_CHANNELS, TINY
from stateplay_models.errors import UserError
from stateplay_models.patch_embedding import PATCH_SIZE, PatchEmbedding

TINY_DIT_SIZE = DiTSize(dim=256, ffn_dim=512, num_heads=8, num_layers=3, text_dim=32)
VALUES_PER_PATCH = PATCH_SIZE**2 * LATENT_CHANNELS
DOWNSCALE_FACTOR = 4
UNSHUFFLE_FACTOR = 4  # 4 × 4 RGB pixels become the 48 latent channels
LATENT_LIMIT = 2  # pixel values from 0 to 255 map to latents from -2 to 2
BIAS_INIT_LIMIT = 0.02


class PixelEncoder:
    """Keeps every fourth frame at a quarter of its size, and rearranges its pixels into the shape of Wan's latents."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def encode(self, frames: Tensor) -> Tensor:
        images = frames[::FRAMES_PER_LATENT_FRAME].to(self.device).permute(0, 3, 1, 2).float()
        images = F.avg_pool2d(images, DOWNSCALE_FACTOR)
        images = images * (2 * LATENT_LIMIT / 255) - LATENT_LIMIT
        return F.pixel_unshuffle(images, UNSHUFFLE_FACTOR).transpose(0, 1).contiguous()

    def encode_first_frame(self, latent: Tensor, frame: Tensor) -> Tensor:
        # Every latent frame already encodes one frame, and encoding `frame` again would blur it.
        return latent.clamp(-LATENT_LIMIT, LATENT_LIMIT)


class PixelDecoder:
    """Inverts PixelEncoder by upscaling each image, and repeating it until the next."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def decode(self, latents: Tensor) -> Tensor:
        images = F.pixel_shuffle(latents.to(self.device).float().transpose(0, 1), UNSHUFFLE_FACTOR)
        images = F.interpolate(images, scale_factor=DOWNSCALE_FACTOR, mode="bilinear")
        images = (images + LATENT_LIMIT) * (255 / (2 * LATENT_LIMIT))
        images = images.round().clamp(0, 255).byte()
        frame_count = 1 + FRAMES_PER_LATENT_FRAME * (len(images) - 1)
        frames = images.repeat_interleave(FRAMES_PER_LATENT_FRAME, 0)[:frame_count]
        return frames.permute(0, 2, 3, 1).cpu().contiguous()

    def open_stream(self, reserved_bytes: int = 0) -> StreamingDecoder:
        return OverlapDecoder(self.decode, overlap=1)


class TinyBackbone:
    name = TINY
    location = TINY
    default_area = 128 * 192
    has_text_encoder = False

    def find_files(self, part: Part) -> list[Path]:
        return []

    def compute_digest(self, part: Part) -> str:
        if part == "patch_embedding":
            return self.load_patch_embedding().compute_digest()
        return TINY

    def load_patch_embedding(self) -> PatchEmbedding:
        # Columns of a Hadamard matrix are orthogonal, so the embedding is lossless, and are exact on every machine.
        width = TINY_DIT_SIZE.dim
        columns = _build_hadamard_matrix(width)[:, 1 : 1 + VALUES_PER_PATCH]
        random_signs = _draw_uniform("patch_embedding", (VALUES_PER_PATCH,)).sign()
        weight = columns * random_signs / width**0.5
        return PatchEmbedding(weight.view(width, LATENT_CHANNELS, 1, PATCH_SIZE, PATCH_SIZE), torch.zeros(width))

    def load_encoder(self, device: torch.device) -> PixelEncoder:
        return PixelEncoder(device)

    def load_decoder(self, device: torch.device) -> PixelDecoder:
        return PixelDecoder(device)

    def load_text_encoder(self, device: torch.device) -> TextEncoder:
        raise UserError("The tiny backbone has no text encoder, so it takes no prompt.")

    def open_dit(self) -> WanModel:
        with torch.random.fork_rng(devices=[]):
            dit = build_dit(TINY_DIT_SIZE)
        for name, tensor in dit.state_dict().items():
            if tensor.dim() == 2:
                fan_in = tensor.shape[1]
                tensor.copy_(_draw_uniform(name, tensor.shape) / fan_in**0.5)
            elif not name.endswith("weight"):  # biases and modulations; the norms' weights stay at 1
                tensor.copy_(_draw_uniform(name, tensor.shape) * BIAS_INIT_LIMIT)
        embedding = self.load_patch_embedding()
        dit.patch_embedding.load_state_dict(embedding.state_dict())
        # Most of the flow is the input's noise, so the head starts as the inverse of the patch embedding.
        inverse_embedding = embedding.weight[:, :, 0].permute(2, 3, 1, 0).flatten(0, 2)
        dit.head.head.weight.data.copy_(inverse_embedding)
        return dit


def _build_hadamard_matrix(size: int) -> Tensor:
    """Return Sylvester's matrix of ±1 with `size` rows, which must be a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def _draw_uniform(name: str, shape: tuple[int, ...]) -> Tensor:
    """Draw values in [-1, 1), seeded by `name`. NumPy's legacy generator gives the same values in every release."""
    generator = RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.uniform(-1, 1, shape)).float()
