"""Building DiffSynth's Wan modules, at full size or at the size that a state dict implies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

lazy import torch
lazy from accelerate import init_empty_weights
lazy from diffsynth.models.wan_video_dit import WanModel
lazy from diffsynth.models.wan_video_text_encoder import WanTextEncoder
lazy from diffsynth.models.wan_video_vae import VideoVAE38_, WanVideoVAE38

from stateplay_models.configs import LATENT_CHANNELS
from stateplay_models.errors import UserError

Shapes = Mapping[str, Sequence[int]]  # by tensor name

HEAD_WIDTH = 128
DECODER_FIRST_LAYER_MULTIPLIER = 4  # the VAE decoder's first layer is this many times `decoder_dim` wide


@dataclass(frozen=True)
class DiTSize:
    """The defaults are Wan2.2-TI2V-5B's."""

    dim: int = 3072
    ffn_dim: int = 14336
    num_heads: int = 24
    num_layers: int = 30
    text_dim: int = 4096


def build_dit(size: DiTSize) -> WanModel:
    return WanModel(
        **asdict(size),
        in_dim=LATENT_CHANNELS,
        out_dim=LATENT_CHANNELS,
        freq_dim=256,
        eps=1e-6,
        patch_size=(1, 2, 2),
        has_image_input=False,
        seperated_timestep=True,
        require_clip_embedding=False,
        require_vae_embedding=False,
        fuse_vae_embedding_in_latents=True,
    )


def build_vae(encoder_dim: int = 160, decoder_dim: int = 256) -> WanVideoVAE38:
    # The wrapper's latent mean and scale are not buffers, so they need real values even on the meta device.
    # The wrapper has no argument for the decoder's width, so its network is replaced.
    device = torch.get_default_device()
    with torch.device("cpu"), init_empty_weights():
        vae = WanVideoVAE38(dim=16)
    with device:
        vae.model = VideoVAE38_(dim=encoder_dim, dec_dim=decoder_dim)
    return vae


def build_text_encoder(shapes: Shapes | None = None) -> WanTextEncoder:
    if shapes is None:
        return WanTextEncoder()
    vocab, dim = shapes["token_embedding.weight"]
    num_buckets, num_heads = shapes["blocks.0.pos_embedding.embedding.weight"]
    return WanTextEncoder(
        vocab=vocab,
        dim=dim,
        dim_attn=shapes["blocks.0.attn.q.weight"][0],
        dim_ffn=shapes["blocks.0.ffn.fc1.weight"][0],
        num_heads=num_heads,
        num_layers=_count_blocks(shapes),
        num_buckets=num_buckets,
    )


def infer_dit_size(shapes: Shapes, config_path: Path) -> DiTSize:
    """Infer the DiT's size from its tensors, and from its config file if that exists."""
    dim, text_dim = shapes["text_embedding.0.weight"]
    try:
        config = json.loads(config_path.read_bytes()) if config_path.exists() else {}
    except ValueError as error:
        raise UserError(f"{config_path} is not valid JSON ({error}).") from error
    # At full width the depth is known, so a missing shard is an error rather than a shallower model.
    default_layer_count = DiTSize.num_layers if dim == DiTSize.dim else _count_blocks(shapes)
    return DiTSize(
        dim=dim,
        ffn_dim=shapes["blocks.0.ffn.0.weight"][0],
        num_heads=config.get("num_heads", max(1, dim // HEAD_WIDTH)),
        num_layers=config.get("num_layers", default_layer_count),
        text_dim=text_dim,
    )


def infer_vae_dims(shapes: Shapes) -> tuple[int, int]:
    """Return the arguments of `build_vae` for these tensors."""
    encoder_dim = shapes["model.encoder.conv1.bias"][0]
    decoder_dim = shapes["model.decoder.conv1.bias"][0] // DECODER_FIRST_LAYER_MULTIPLIER
    return encoder_dim, decoder_dim


def _count_blocks(shapes: Shapes) -> int:
    block_indices = {name.split(".")[1] for name in shapes if name.startswith("blocks.")}
    return len(block_indices)
