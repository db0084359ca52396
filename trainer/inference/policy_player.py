"""A policy that chooses the actions of a rollout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.inference.rollout import Rollout
from trainer.weights.policy import Policy


class PolicyPlayer:
    """Each video has its own generator, separate from its noise, so that replaying the actions gives the same video."""

    def __init__(self, policy: Policy, seeds: Sequence[int]) -> None:
        self._policy = policy
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    @torch.no_grad()
    def choose_actions(self, rollout: Rollout) -> Tensor:
        """Return the actions [B, chunk_rows, N] for the next step of `rollout`."""
        rollout.slide_window_if_full()
        latent_states = rollout.compute_latent_states()
        assert latent_states is not None
        remaining_steps = rollout.config.clip_latent_frames - rollout.state.window.latent_frames
        actions = [
            self._policy.choose_actions(current_state, rollout.config.chunk_latent_frames, remaining_steps, generator)
            for current_state, generator in zip(latent_states[:, -1], self._generators, strict=True)
        ]
        return torch.stack(actions)
