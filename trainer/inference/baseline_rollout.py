"""The rollout of a baseline, which generates state labels beside the video and carries them between windows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stateplay_models.backbones.base import VideoDecoder, VideoEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, StateSampling
from stateplay_models.world.denoiser import Denoiser
from trainer.inference.baseline_state import compute_label_positions, resample_state
from trainer.inference.rollout import Chunk, Rollout, Start, stack_as_float32
from trainer.inference.rollout_state import PassName
from trainer.inference.sampler import Sample
from trainer.inference.settings import SamplerSettings
from trainer.weights.build import Network


class BaselineRollout(Rollout):
    """A baseline is a whole-clip model, so each step fills one window. Every `Start` needs its `first_state`."""

    def __init__(
        self,
        model: Network,
        starts: Sequence[Start],
        clip_latent_frames: int,
        settings: SamplerSettings,
        encoder: VideoEncoder | None = None,
        decoder: VideoDecoder | None = None,
        before_step: Callable[[], None] = lambda: None,
        *,
        state_sampling: StateSampling,
    ) -> None:
        super().__init__(model, starts, clip_latent_frames, settings, encoder, decoder, before_step)
        self._row_counts = tuple(start.table_rows or 1 + self.config.chunk_rows for start in starts)
        self._label_positions = tuple(
            compute_label_positions(row_count, clip_latent_frames, state_sampling) for row_count in self._row_counts
        )
        first_labels: list[Any] = [start.first_state for start in starts]
        self.state.baseline_label = stack_as_float32(first_labels, self.config.device)

    def step(self, actions: Tensor) -> Chunk:
        """Generate a window, and resample its labels to the chunk's frames and to the next window's first label."""
        chunk = super().step(actions)
        assert chunk.state is not None
        frame_indices = FRAMES_PER_LATENT_FRAME * torch.arange(1, self.config.window_latent_frames)
        states = []
        next_labels = []
        for labels, positions in zip(chunk.state, self._label_positions, strict=True):
            states.append(resample_state(labels, positions, frame_indices))
            next_labels.append(resample_state(labels, positions, self.config.chunk_rows + positions[:1]))
        self.state.baseline_label = torch.cat(next_labels)
        return chunk._replace(state=torch.stack(states))

    def _create_noisy_sample(self, context_sigmas: list[float]) -> Sample:
        first_label = self.state.baseline_label
        assert first_label is not None
        sample = super()._create_noisy_sample(context_sigmas)
        noisy_state = self._draw_noise(self.config.window_latent_frames, first_label.shape[1])
        noisy_state[:, 0] = first_label
        return sample._replace(state=noisy_state)

    def _create_denoiser(self, actions: Tensor, pass_name: PassName) -> Denoiser:
        model: Any = self.config.model
        return model.create_denoiser(actions, self._row_counts)
