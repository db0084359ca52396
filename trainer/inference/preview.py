"""Previews during training: generated video on the left, real video on the right, with the actions drawn on both."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache.video.drawing import draw_actions
from cache.video.write import write_video
from stateplay_models.backbones.base import Backbone, VideoDecoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer.data.dataset import RunData
from trainer.data.split import select_evenly_spaced
from trainer.inference.rollout import choose_batch_size
from trainer.inference.settings import SamplerSettings
from trainer.inference.starts import CachedStarts
from trainer.inference.world_model import create_rollout
from trainer.weights.build import Network
from trainer.weights.metadata import CheckpointMetadata

MIN_PREVIEW_FRAMES = 96  # short clips are concatenated to reach this length
MAX_CANDIDATE_CLIPS = 128
MIN_HEIGHT = 256  # smaller frames are enlarged, so that the drawn actions cover little of them
PEAK_MEMORY_LATENT_FRAMES = 3  # the decoder works one latent frame at a time, and reaches its peak memory by then


class PreviewClip(NamedTuple):
    generated_latents: Tensor  # [48, f, H, W]
    real_latents: Tensor
    actions: np.ndarray  # [num_frames, N]


@dataclass
class Preview:
    model: Network
    backbone: Backbone
    data: RunData
    metadata: CheckpointMetadata

    def __call__(self, path: Path | None, before_step: Callable[[], None]) -> None:
        """Write a preview to `path`. With None, only test that one fits in memory, with one batch and one step.

        Every rank must call this, because the blocks may be sharded.
        """
        batch_size = choose_batch_size(self.data.clips.spec, self.backbone.has_text_encoder)
        clip_indices = self._highest_motion_clips
        settings = SamplerSettings()
        if path is None:
            clip_indices = clip_indices[:batch_size]
            settings = SamplerSettings(num_inference_steps=1)
        cached_starts = CachedStarts(self.data.clips, self.metadata, self._candidate_clips)
        preview_clips = []
        for batch in batched(clip_indices, batch_size, strict=False):
            preview_clips += self._generate_clips(cached_starts, batch, settings, before_step)
        if not self.data.ranks.is_main:
            return

        # The key-value caches have been freed, which makes room for the decoder.
        decoder = self.backbone.load_decoder(self.data.ranks.device)
        if path is None:
            decoder.decode(preview_clips[0].generated_latents[:, :PEAK_MEMORY_LATENT_FRAMES])
            return
        frames = np.concatenate([self._render_side_by_side(clip, decoder) for clip in preview_clips])
        path.parent.mkdir(exist_ok=True)
        write_video(path, frames, self.data.clips.spec.fps)

    def _generate_clips(
        self,
        cached_starts: CachedStarts,
        clip_indices: Sequence[int],
        settings: SamplerSettings,
        before_step: Callable[[], None],
    ) -> list[PreviewClip]:
        """Generate one window from each clip's first frame and actions."""
        starts = [cached_starts.read_start(index) for index in clip_indices]
        rollout = create_rollout(self.model, self.metadata, starts, settings, before_step=before_step)
        latent_frames = rollout.config.window_latent_frames
        frame_count = 1 + FRAMES_PER_LATENT_FRAME * (latent_frames - 1)
        actions = torch.stack([cached_starts.read_actions(index, frame_count) for index in clip_indices])
        generated = rollout.generate_video(actions[:, :-1]).latents
        return [
            PreviewClip(latents, cached_starts.read_latents(index)[:, :latent_frames], clip_actions)
            for index, latents, clip_actions in zip(clip_indices, generated, actions.numpy(), strict=True)
        ]

    def _render_side_by_side(self, clip: PreviewClip, decoder: VideoDecoder) -> np.ndarray:
        zoom = math.ceil(MIN_HEIGHT / self.data.clips.spec.height)
        panels = []
        for latents in (clip.generated_latents, clip.real_latents):
            frames = decoder.decode(latents).numpy().repeat(zoom, 1).repeat(zoom, 2)
            panels.append(draw_actions(frames, clip.actions, self.model.actions))
        return np.concatenate(panels, axis=2)

    @property
    def _candidate_clips(self) -> list[int]:
        return self.data.split.validation or self.data.split.train

    @cached_property
    def _highest_motion_clips(self) -> list[int]:
        def measure_motion(clip: int) -> float:
            latents = self.data.read_field("input_latents", [clip])[0]
            return (latents[:, -1].float() - latents[:, 0]).square().mean().item()

        candidates = select_evenly_spaced(self._candidate_clips, MAX_CANDIDATE_CLIPS)
        clip_count = math.ceil(MIN_PREVIEW_FRAMES / self.data.clips.spec.num_frames)
        return sorted(candidates, key=measure_motion, reverse=True)[:clip_count]
