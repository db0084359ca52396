"""DiffSynth's Wan schedule for training: from a draw's level to a timestep, a sigma and a loss weight."""

from typing import NamedTuple

import torch
from diffsynth.diffusion.flow_match import FlowMatchScheduler
from torch import Tensor

TRAINING_TIMESTEPS = 1000


class NoiseLevels(NamedTuple):
    """Three tensors of one shape, with an element for each level."""

    timestep: Tensor
    sigma: Tensor
    loss_weight: Tensor


class Timesteps:
    def __init__(self, min_boundary: float = 0.0, max_boundary: float = 1.0) -> None:
        """The boundaries are fractions of the schedule, which runs from pure noise at 0 to clean latents at 1."""
        scheduler = FlowMatchScheduler("Wan")
        scheduler.set_timesteps(TRAINING_TIMESTEPS, training=True)
        index_range = slice(int(min_boundary * TRAINING_TIMESTEPS), int(max_boundary * TRAINING_TIMESTEPS))
        self.timesteps: Tensor = scheduler.timesteps[index_range]
        self.sigmas: Tensor = scheduler.sigmas[index_range]
        self.weights: Tensor = scheduler.linear_timesteps_weights[index_range]

    def sample_uniform(self, levels: list[float]) -> NoiseLevels:
        """Map levels in [0, 1) to equally likely timesteps, each with its own loss weight."""
        indices = [int(level * len(self.weights)) for level in levels]
        return NoiseLevels(self.timesteps[indices], self.sigmas[indices], self.weights[indices])

    def sample_weighted(self, levels: list[float]) -> NoiseLevels:
        """Map levels in [0, 1) to timesteps in proportion to their loss weights, each with the mean weight.

        This importance sampling has the same expected loss as uniform sampling, with less variance.
        """
        cumulative_weights = self.weights.double().cumsum(0)
        sample_points = torch.tensor(levels, dtype=torch.float64) * cumulative_weights[-1]
        indices = torch.searchsorted(cumulative_weights[:-1], sample_points, right=True)
        mean_weights = self.weights.mean().repeat(len(levels))
        return NoiseLevels(self.timesteps[indices], self.sigmas[indices], mean_weights)
