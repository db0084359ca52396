"""Heads that predict the next chunk of actions, in [-1, 1], from a condition vector.

Where one situation allows several good actions, regression returns their average. Diffusion samples one of them.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DIFFUSION_STEPS = 100
COSINE_OFFSET = 0.008
MIN_ALPHA = 1e-3  # keeps the last step's ᾱ above zero
STEP_EMBEDDING_WIDTH = 64
INPUT_GAIN = 4.0  # starts the first SiLU outside its linear range, in which a choice between modes cannot be learned


class ActionHead(nn.Module, ABC):
    """A model of action chunks [N, horizon, channels] given conditions [N, D].

    In both methods, the mask `valid` [N or 1, horizon, 1] is 0 at padded steps, which are neither read nor scored.
    """

    def __init__(self, horizon: int, channels: int) -> None:
        super().__init__()
        self.horizon = horizon
        self.chunk_shape = (horizon, channels)

    @abstractmethod
    def compute_loss(
        self, condition: Tensor, actions: Tensor, noise: Tensor, level: Tensor, valid: Tensor | float = 1.0
    ) -> Tensor:
        """Return the squared errors to train on, in the shape of `actions`.

        The caller draws the randomness: Gaussian `noise` in that shape, and a uniform noise `level` [N] in [0, 1).
        """

    @abstractmethod
    def sample(
        self, condition: Tensor, generator: torch.Generator | None = None, valid: Tensor | float = 1.0
    ) -> Tensor:
        """Return one action chunk for each condition. `generator` must be on the CPU."""


class RegressionActionHead(ActionHead):
    """An MLP that is trained with the squared error. It uses no randomness."""

    def __init__(self, condition_dim: int = 12, horizon: int = 8, channels: int = 4, hidden: int = 128) -> None:
        super().__init__(horizon, channels)
        self.net = nn.Sequential(nn.Linear(condition_dim, hidden), *_build_output_layers(hidden, horizon * channels))

    def forward(self, condition: Tensor) -> Tensor:
        return self.net(condition).unflatten(1, self.chunk_shape)

    def compute_loss(
        self, condition: Tensor, actions: Tensor, noise: Tensor, level: Tensor, valid: Tensor | float = 1.0
    ) -> Tensor:
        return (self(condition) - actions).square() * valid

    @torch.no_grad()
    def sample(
        self, condition: Tensor, generator: torch.Generator | None = None, valid: Tensor | float = 1.0
    ) -> Tensor:
        return self(condition)


def compute_cosine_schedule() -> Tensor:
    """Return ᾱ after each step (Nichol and Dhariwal 2021). A linear schedule this short ends far from pure noise."""
    times = torch.linspace(0, 1, DIFFUSION_STEPS + 1, dtype=torch.float64)
    curve = torch.cos((times + COSINE_OFFSET) / (1 + COSINE_OFFSET) * math.pi / 2) ** 2
    alphas = (curve[1:] / curve[:-1]).clamp(min=MIN_ALPHA)
    return alphas.cumprod(0).float()


class DiffusionActionHead(ActionHead):
    """A DDPM whose network predicts the clean actions rather than the noise.

    At the noisiest steps, a noise prediction says almost nothing about the actions, and its small errors are
    magnified into samples that miss every mode.
    """

    alpha_bar: Tensor  # [DIFFUSION_STEPS]

    def __init__(self, condition_dim: int = 12, horizon: int = 8, channels: int = 4, hidden: int = 256) -> None:
        super().__init__(horizon, channels)
        self.context = nn.Sequential(nn.Linear(condition_dim + STEP_EMBEDDING_WIDTH, hidden), nn.SiLU())
        self.gain_and_shift = nn.Linear(hidden, 2 * hidden)
        self.actions = nn.Linear(horizon * channels, hidden, bias=False)
        self.out = nn.Sequential(*_build_output_layers(hidden, horizon * channels))
        self.register_buffer("alpha_bar", compute_cosine_schedule(), persistent=False)

    def forward(self, condition: Tensor, noisy: Tensor, step: Tensor) -> Tensor:
        """Predict the clean actions from the `noisy` ones at the diffusion steps `step` [N]."""
        frequencies = torch.logspace(0, -3, STEP_EMBEDDING_WIDTH // 2, device=step.device)
        angles = step[:, None] * frequencies
        context = self.context(torch.cat([condition, angles.sin(), angles.cos()], 1))
        # The signal-to-noise ratio depends on the step, so the context scales the noisy actions besides shifting them.
        gain, shift = self.gain_and_shift(context).chunk(2, 1)
        features = self.actions(noisy.flatten(1)) * INPUT_GAIN * (1 + gain) + shift
        return self.out(features).view_as(noisy)

    def compute_loss(
        self, condition: Tensor, actions: Tensor, noise: Tensor, level: Tensor, valid: Tensor | float = 1.0
    ) -> Tensor:
        step = (level * DIFFUSION_STEPS).long()
        alpha_bar = self.alpha_bar[step][:, None, None]
        noisy = alpha_bar.sqrt() * actions + (1 - alpha_bar).sqrt() * noise
        predicted = self(condition, noisy * valid, step)
        return (predicted - actions).square() * valid

    @torch.no_grad()
    def sample(
        self, condition: Tensor, generator: torch.Generator | None = None, valid: Tensor | float = 1.0
    ) -> Tensor:
        actions = self._draw_noise(condition, generator)
        alpha_bars = F.pad(self.alpha_bar, (1, 0), value=1.0).tolist()
        for step in reversed(range(DIFFUSION_STEPS)):
            steps = torch.full((len(actions),), step, device=actions.device)
            clean = self(condition, actions * valid, steps).clamp(-1, 1)

            # Sample the posterior q(x_{t-1} | x_t, x_0): Ho et al. 2020, equations 6 and 7.
            previous_alpha_bar = alpha_bars[step]
            alpha_bar = alpha_bars[step + 1]
            beta = 1 - alpha_bar / previous_alpha_bar
            clean_weight = previous_alpha_bar**0.5 * beta
            noisy_weight = (1 - beta) ** 0.5 * (1 - previous_alpha_bar)
            mean = (clean_weight * clean + noisy_weight * actions) / (1 - alpha_bar)
            variance = beta * (1 - previous_alpha_bar) / (1 - alpha_bar)
            actions = mean + variance**0.5 * self._draw_noise(condition, generator)
        return actions

    def _draw_noise(self, condition: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.randn(len(condition), *self.chunk_shape, generator=generator).to(condition.device)


HEAD_TYPES: dict[str, type[DiffusionActionHead | RegressionActionHead]] = {
    "diffusion": DiffusionActionHead,
    "regression": RegressionActionHead,
}


def _build_output_layers(hidden_dim: int, output_dim: int) -> list[nn.Module]:
    return [nn.SiLU(), nn.Linear(hidden_dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, output_dim)]
