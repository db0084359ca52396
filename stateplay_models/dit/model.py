"""The layers before and after Wan's blocks: the embeddings of latents, timesteps, text and actions, and the head.

A world model's forward pass calls `embed_inputs`, then each of `blocks`, then `predict_flow`.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from diffsynth.models.wan_video_dit import DiTBlock, WanModel, precompute_freqs_cis_3d, sinusoidal_embedding_1d
from einops import rearrange
from torch import Tensor, nn

from stateplay_models.action_space import ActionSpace, NullActionEmbedding
from stateplay_models.dit.block import Conditioning, WanBlock
from stateplay_models.dit.chunks import KeyValueCache, count_frames_per_chunk
from stateplay_models.dit.text import TextCache, merge_padding
from stateplay_models.patch_embedding import PATCH_SIZE, patchify

# The prompt's embedding [B, L, D], whose zero padding to 512 tokens may be omitted. None without a text encoder.
Context = Tensor | TextCache | None

MODULATION_VECTOR_COUNT = 6  # shift, scale and gate, for the self-attention and for the FFN
CONSTANT_TEXT_TOKEN_COUNT = 2  # replace the prompt if the backbone has no text encoder


@lru_cache(maxsize=64)
def compute_rope(
    head_width: int, frame_count: int, row_count: int, column_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the rotary position embedding's cosines and sines for a grid of tokens, each [tokens, head_width / 2]."""
    grid_shape = (frame_count, row_count, column_count)
    frame_rotations, row_rotations, column_rotations = precompute_freqs_cis_3d(head_width, end=max(grid_shape))
    rotations_by_axis = [
        frame_rotations[:frame_count, None, None].expand(*grid_shape, -1),
        row_rotations[None, :row_count, None].expand(*grid_shape, -1),
        column_rotations[None, None, :column_count].expand(*grid_shape, -1),
    ]
    rotations = torch.cat(rotations_by_axis, -1).flatten(0, 2)  # complex numbers of magnitude 1
    cos = rotations.real.float().contiguous().to(device)
    sin = rotations.imag.float().contiguous().to(device)
    return cos, sin


class VideoDiT(nn.Module):
    """The base class of the world models. It shares the modules of `wan`, and wraps each block with `make_block`."""

    def __init__(self, wan: WanModel, actions: ActionSpace, make_block: Callable[[DiTBlock], WanBlock]) -> None:
        super().__init__()
        self.wan_parameter_names = frozenset(name for name, _ in wan.named_parameters())
        self.dim = wan.dim
        self.freq_dim = wan.freq_dim
        self.head_width: int = wan.blocks[0].self_attn.head_dim
        self.patch_embedding = wan.patch_embedding
        self.text_embedding = wan.text_embedding
        self.time_embedding = wan.time_embedding
        self.time_projection = wan.time_projection
        self.blocks = nn.ModuleList(make_block(block) for block in wan.blocks)
        self.head = wan.head
        self.actions = actions
        self.null_action: NullActionEmbedding | None = None
        self.chunk_frames = 0  # latent frames per causal chunk; with 0, attention is bidirectional

    @property
    def dtype(self) -> torch.dtype:
        return self.patch_embedding.weight.dtype

    def embed_inputs(
        self,
        latents: Tensor,
        timestep: Tensor,
        context: Context,
        first_latent_frame: int = 0,
        kv_cache: KeyValueCache | None = None,
    ) -> tuple[Tensor, Tensor, Conditioning]:
        """Return the video tokens [B, f, P, C], the time embedding [B, f, C], and the blocks' conditioning.

        Args:
            latents: [B, 48, f, H, W].
            timestep: Float32 [B, f], or [B] for all latent frames but the first, which is clean and gets 0.
            context: The prompt's embedding.
            first_latent_frame: The index in the window at which `latents` start.
            kv_cache: The keys and values of the earlier latent frames. Required if `first_latent_frame` > 0.
        """
        batch_size, _, frame_count, height, width = latents.shape
        patches = patchify(latents.to(self.dtype))
        tokens = F.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)
        time_embedding = self._embed_timesteps(timestep, frame_count)
        text, text_bias = self._embed_text(context, batch_size)

        latent_frames = range(first_latent_frame, first_latent_frame + frame_count)
        tokens_per_frame = tokens.shape[2]
        first_token = first_latent_frame * tokens_per_frame
        row_count = height // PATCH_SIZE
        column_count = width // PATCH_SIZE
        cos, sin = compute_rope(self.head_width, latent_frames.stop, row_count, column_count, tokens.device)
        conditioning = Conditioning(
            text=text,
            text_bias=text_bias,
            time_modulation=self.time_projection(time_embedding).unflatten(-1, (MODULATION_VECTOR_COUNT, -1)),
            rope_cos=cos[first_token:],
            rope_sin=sin[first_token:],
            text_cache=context if isinstance(context, TextCache) else None,
        )
        if self.chunk_frames > 0:
            chunk_frame_counts = count_frames_per_chunk(latent_frames, self.chunk_frames)
            conditioning = conditioning._replace(
                chunk_token_counts=tuple(count * tokens_per_frame for count in chunk_frame_counts),
                kv_cache=kv_cache,
                first_token=first_token,
            )
        if torch.is_grad_enabled() and not tokens.requires_grad:
            # With a frozen patch embedding, the first block would otherwise need a compiled graph of its own.
            tokens.requires_grad_()
        return tokens, time_embedding, conditioning

    def _embed_timesteps(self, timestep: Tensor, frame_count: int) -> Tensor:
        """Embed timesteps [B] or [B, f] as [B, f, C]."""
        if timestep.dim() == 1:
            noisy_frame_timesteps = timestep.float()[:, None].expand(-1, frame_count - 1)
            timestep = F.pad(noisy_frame_timesteps, (1, 0))
        sinusoids = sinusoidal_embedding_1d(self.freq_dim, timestep.flatten()).unflatten(0, (-1, frame_count))
        return self.time_embedding(sinusoids.to(self.time_embedding[0].weight.dtype))

    def _embed_text(self, context: Context, batch_size: int) -> tuple[Tensor, Tensor | None]:
        """Return the text tokens [B, L, C], and their logit bias if the padding is merged."""
        if isinstance(context, TextCache):
            return context.get_or_compute(self, partial(self._embed_text, context.context, batch_size))
        if context is None:
            weight = self.text_embedding[0].weight
            one_hot = torch.eye(CONSTANT_TEXT_TOKEN_COUNT, weight.shape[1], device=weight.device, dtype=self.dtype)
            return self.text_embedding(one_hot.repeat(batch_size, 1, 1)), None
        context, bias = merge_padding(context)
        text = self.text_embedding(context.to(self.dtype))
        if bias is not None:
            bias = bias.to(self.dtype)
        return text, bias

    def embed_actions(self, embedders: nn.ModuleList, encoded_actions: Tensor) -> list[Tensor]:
        """Embed actions [B, f, N] as [B, f, C] for each block. A dropped action gets the learned null embedding."""
        encoded_actions = encoded_actions.to(self.dtype)
        if self.null_action is None:
            return [embedder(encoded_actions) for embedder in embedders]
        is_dropped = self.actions.is_null(encoded_actions)
        null_embeddings = self.null_action.weight.to(self.dtype)
        return [
            torch.where(is_dropped, null_embedding, embedder(encoded_actions))
            for embedder, null_embedding in zip(embedders, null_embeddings, strict=True)
        ]

    def predict_flow(self, tokens: Tensor, time_embedding: Tensor, height: int) -> Tensor:
        """Apply the output head to tokens [B, f, P, C], and return the flow [B, 48, f, height, W]."""
        modulation = self.head.modulation + time_embedding[:, :, None]
        shift, scale = modulation.unsqueeze(2).unbind(3)
        normalized = self.head.norm(tokens) * (1 + scale) + shift
        patches = self.head.head(normalized.to(tokens.dtype))
        row_count = height // PATCH_SIZE
        return rearrange(patches, "b f (h w) (y x c) -> b c f (h y) (w x)", h=row_count, y=PATCH_SIZE, x=PATCH_SIZE)
