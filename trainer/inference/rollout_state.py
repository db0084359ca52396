"""The two halves of a rollout: `RolloutConfig` never changes, and `RolloutState` holds everything that does."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from stateplay_models.backbones.base import StreamingDecoder, VideoDecoder, VideoEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.dit.chunks import KeyValueCache
from stateplay_models.dit.text import TextCache
from stateplay_models.world.latent_state import LatentStateRollout
from trainer.inference.settings import SamplerSettings
from trainer.weights.build import Network

PassName = Literal["conditional", "negative_prompt", "null_action"]


@dataclass(frozen=True)
class RolloutConfig:
    """The constants of a rollout. Its copies share them."""

    model: Network
    settings: SamplerSettings
    clip_latent_frames: int  # the length of a training clip
    encoder: VideoEncoder | None
    decoder: VideoDecoder | None
    prompt: TextCache
    negative_prompt: TextCache | None  # None if text guidance is off
    before_step: Callable[[], None]  # called before each solver step, and may raise to abort

    @property
    def device(self) -> torch.device:
        return self.model.patch_embedding.weight.device

    @property
    def latent_state_rollout(self) -> LatentStateRollout | None:
        return getattr(self.model, "latent_state_rollout", None)

    @property
    def is_causal(self) -> bool:
        return self.model.chunk_frames > 0

    @property
    def has_action_guidance(self) -> bool:
        return self.settings.action_cfg_scale != 1

    @property
    def chunk_latent_frames(self) -> int:
        return self.model.chunk_frames if self.is_causal else self.clip_latent_frames - 1

    @property
    def chunk_rows(self) -> int:
        """The number of action rows that one step takes, and of frames that it returns."""
        return FRAMES_PER_LATENT_FRAME * self.chunk_latent_frames

    @property
    def chunks_per_window(self) -> int:
        return (self.clip_latent_frames - 1) // self.chunk_latent_frames

    @property
    def window_latent_frames(self) -> int:
        return 1 + self.chunks_per_window * self.chunk_latent_frames

    @property
    def carried_latent_frames(self) -> int:
        """The number of latent frames that the next window inherits, after its first. It is 0 for a single chunk."""
        return self.chunks_per_window // 2 * self.chunk_latent_frames


@dataclass
class Window:
    """The part of the videos that the model still attends to."""

    latents: Tensor  # [B, 48, n, H, W], generated so far
    actions: Tensor  # [B, 4(n-1), N], the rows that led to them
    initial_latent_state: Tensor | None  # G_0 [B, M, C_s], if the model has a latent state
    key_value_caches: dict[PassName, KeyValueCache] = field(default_factory=dict)
    cached_latent_frames: int = 0  # how many of the first latent frames the caches hold as context

    @property
    def latent_frames(self) -> int:
        return self.latents.shape[2]


@dataclass
class RolloutState:
    """The past of a batch of videos. With the config and the next actions, it determines the next frames."""

    window: Window
    noise_generators: list[torch.Generator]  # one per video
    recent_frames: deque[Tensor]  # the last frame [B, H, W, 3] of each latent frame that the next window inherits
    decoder_streams: list[StreamingDecoder] = field(default_factory=list)  # one per video
    baseline_label: Tensor | None = None  # [B, S], the state label of the next window's first latent frame

    def copy(self, config: RolloutConfig) -> RolloutState:
        """Return an independent copy. The caches and streams refer to weights of `config`, which stay shared."""
        shared_objects: list[object] = list(config.model.modules())
        if config.decoder is not None:
            shared_objects += [config.decoder, *vars(config.decoder).values()]
        return copy.deepcopy(self, memo={id(shared): shared for shared in shared_objects})
