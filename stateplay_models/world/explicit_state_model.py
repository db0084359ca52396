"""The baseline: StatePlay's explicit-state model (arXiv 2607.26754), which denoises state labels beside the video.

The tensor names are StatePlay's, so each program loads the other's checkpoints.
"""

from collections.abc import Sequence
from typing import TypedDict

import torch
import torch.nn.functional as F
from diffsynth.models.wan_video_dit import DiTBlock, RMSNorm, WanModel
from torch import Tensor, nn

from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, StateSampling
from stateplay_models.dit.block import Conditioning, WanBlock
from stateplay_models.dit.model import Context, VideoDiT
from stateplay_models.world.denoiser import Denoiser, DenoiserInput, DenoiserOutput

ATTENTION_WIDTH = 512
FFN_WIDTH = 1024
STATE_MLP_WIDTH = 256


class ExplicitStateOutput(TypedDict):
    pred_video: Tensor  # [B, 48, f, H, W], the flow
    pred_state: Tensor  # [B, f, S], the clean state


class NarrowAttention(nn.Module):
    """The weights of an attention layer that is narrower than the DiT. `WanBlock` runs it."""

    num_heads = 8

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.q = nn.Linear(dim, ATTENTION_WIDTH)
        self.k = nn.Linear(dim, ATTENTION_WIDTH)
        self.v = nn.Linear(dim, ATTENTION_WIDTH)
        self.o = nn.Linear(ATTENTION_WIDTH, dim)
        self.norm_q = RMSNorm(ATTENTION_WIDTH, eps)
        self.norm_k = RMSNorm(ATTENTION_WIDTH, eps)


class StateFFN(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(dim, FFN_WIDTH), nn.GELU("tanh"), nn.Linear(FFN_WIDTH, dim))


class ExplicitStateBlock(WanBlock):
    """A Wan block with a second stream, of one state token per latent frame. The streams attend to each other."""

    def __init__(self, block: DiTBlock) -> None:
        super().__init__(block)
        self.state_self_attn = NarrowAttention(block.dim, self.eps)
        self.state_ffn = StateFFN(block.dim)
        self.video_to_state_attn = NarrowAttention(block.dim, self.eps)
        self.state_to_video_attn = NarrowAttention(block.dim, self.eps)
        self.norm_video_to_state_q = nn.LayerNorm(block.dim, self.eps)
        self.norm_video_to_state_kv = nn.LayerNorm(block.dim, self.eps)
        self.norm_state_to_video_q = nn.LayerNorm(block.dim, self.eps)
        self.norm_state_to_video_kv = nn.LayerNorm(block.dim, self.eps)
        self.to(block.modulation.dtype)

    def compute(
        self, video: Tensor, conditioning: Conditioning, action_embedding: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `video` tokens [B, f, P, C] and `state` tokens [B, f, 1, C].

        `action_embedding` [B, f, C] is added to both.
        """
        attention_modulation, ffn_modulation = self.compute_modulations(conditioning)
        video = self.apply_attention_layers(video + action_embedding[:, :, None], attention_modulation, conditioning)
        state = self.apply_self_attention(
            self.state_self_attn, state + action_embedding[:, :, None], attention_modulation
        )

        # Both cross-attentions read the streams as they are at this point.
        video, video_queries = self.apply_layer_norm(self.norm_video_to_state_q, video)
        video, video_keys = self.apply_layer_norm(self.norm_state_to_video_kv, video)
        state_keys = _run_in_module_dtype(self.norm_video_to_state_kv, state).to(video.dtype)
        video = video + self.compute_attention(self.video_to_state_attn, video_queries, state_keys)
        state_queries = _run_in_module_dtype(self.norm_state_to_video_q, state).to(video.dtype)
        state = state + self.compute_attention(self.state_to_video_attn, state_queries, video_keys)

        video = self.apply_feed_forward(self.ffn, video, ffn_modulation)
        state = self.apply_feed_forward(self.state_ffn.net, state, ffn_modulation)
        return video, state


class ExplicitStateModel(VideoDiT):
    def __init__(self, wan: WanModel, actions: ActionSpace, state_dim: int) -> None:
        super().__init__(wan, actions, ExplicitStateBlock)
        self.action_embedders = nn.ModuleList()
        for _ in self.blocks:
            embedder = nn.Linear(actions.size, self.dim, bias=False)
            nn.init.xavier_normal_(embedder.weight)
            self.action_embedders.append(embedder)
        self.state_encoder = nn.Sequential(*_build_mlp_layers(state_dim, self.dim), nn.LayerNorm(self.dim))
        self.state_decoder = nn.Sequential(*_build_mlp_layers(self.dim, state_dim))
        self.to(self.dtype)

    def forward(
        self, latents: Tensor, timestep: Tensor, context: Context, action_binned: Tensor, noisy_state: Tensor
    ) -> ExplicitStateOutput:
        """Predict the flow of `latents` [B, 48, f, H, W] and the clean values of `noisy_state` [B, f, S].

        The first latent frame of both is clean. `action_binned` [B, f, K] holds the pooled actions.
        """
        video, time_embedding, conditioning = self.embed_inputs(latents, timestep, context)
        state = _run_in_module_dtype(self.state_encoder, noisy_state).to(self.dtype)[:, :, None]
        action_embeddings = self.embed_actions(self.action_embedders, action_binned)
        for block, action_embedding in zip(self.blocks, action_embeddings, strict=True):
            video, state = block(video, conditioning, action_embedding, state)
        return {
            "pred_video": self.predict_flow(video, time_embedding, latents.shape[3]),
            "pred_state": _run_in_module_dtype(self.state_decoder, state[:, :, 0]),
        }

    def create_denoiser(self, actions: Tensor, row_counts: Sequence[int]) -> Denoiser:
        """Bind a window's `actions` [B, num_frames, N]. Only the first `row_counts[i]` rows of video i are pooled."""
        latent_frames = actions.shape[1] // FRAMES_PER_LATENT_FRAME + 1
        tables = [table[:row_count] for table, row_count in zip(actions, row_counts, strict=True)]
        action_binned = torch.stack([self.actions.adaptive_pool(table, latent_frames) for table in tables])

        def denoise(inputs: DenoiserInput) -> DenoiserOutput:
            output = self(inputs.latents, inputs.timestep, inputs.text, action_binned, inputs.noisy_state)
            return DenoiserOutput(flow=output["pred_video"], clean_state=output["pred_state"])

        return denoise


def sample_state(rows: Tensor, latent_frames: int, sampling: StateSampling) -> Tensor:
    """Reduce a state table `rows` [T, S] to one label per latent frame, [f, S], as StatePlay does."""
    if sampling == "end":
        scaled_bin_ends = torch.arange(1, latent_frames + 1) * len(rows)
        bin_ends = (scaled_bin_ends + latent_frames - 1) // latent_frames  # rounded up
        return rows[bin_ends - 1]
    if sampling == "avg":
        return F.adaptive_avg_pool1d(rows.T, latent_frames).T
    return F.interpolate(rows.T[None], latent_frames, mode="linear", align_corners=True)[0].T


def _run_in_module_dtype(module: nn.Module, inputs: Tensor) -> Tensor:
    """Cast `inputs` to the dtype of `module`, which may be float32 inside a bfloat16 model, and run it."""
    return module(inputs.to(next(module.parameters()).dtype))


def _build_mlp_layers(input_dim: int, output_dim: int) -> list[nn.Module]:
    return [
        nn.LayerNorm(input_dim),
        nn.Linear(input_dim, STATE_MLP_WIDTH),
        nn.GELU(),
        nn.Linear(STATE_MLP_WIDTH, output_dim),
    ]
