"""The ODE solver that turns noise into one chunk of latents, with classifier-free guidance."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stateplay_models.dit.model import Context
from stateplay_models.world.denoiser import Denoiser, DenoiserInput, DenoiserOutput
from trainer.data.timesteps import TRAINING_TIMESTEPS
from trainer.inference.settings import SamplerSettings

# Wan's shifted schedule ends in one long step, which holds most of a second-order solver's error. This shortens it.
MULTISTEP_SPACING_EXPONENT = 1.5


class Sample(NamedTuple):
    """The values that the solver integrates, or their derivatives with respect to sigma."""

    latents: Tensor  # [B, 48, n, H, W]
    state: Tensor | None = None  # [B, n, S], for a baseline only


class ModelPass(NamedTuple):
    """One forward pass of each solver step. The first has all conditions, and each later one omits a condition."""

    denoise: Denoiser
    text: Context
    guidance_weight: float = 0.0  # how far the prediction moves away from this pass


def solve_flow(
    passes: Sequence[ModelPass],
    sample: Sample,
    context_sigmas: Sequence[float],
    settings: SamplerSettings,
    caches_context: bool = False,
    before_step: Callable[[], None] = lambda: None,
) -> Sample:
    """Integrate `sample` from sigma 1 to 0, and return the clean result.

    Its first `len(context_sigmas)` latent frames are context: they are at those noise levels, and do not change.
    If `caches_context`, the denoisers keep the context's keys and values, so only the first step passes it in.
    """
    previous_flow: Sample | None = None
    previous_step_size = 0.0
    for sigma, next_sigma in pairwise(_compute_sigmas(settings)):
        before_step()
        skips_context = caches_context and previous_flow is not None
        flow = _predict_flow(passes, sample, context_sigmas, sigma, skips_context)
        step_size = next_sigma - sigma

        latent_slope = flow.latents
        state_slope = flow.state
        if settings.solver == "multistep" and previous_flow is not None and previous_step_size != 0:
            # Adams-Bashforth: extrapolate the last two flows to the middle of this step.
            weight = -step_size / (2 * previous_step_size)
            latent_slope = torch.lerp(latent_slope, previous_flow.latents, weight)
            # The state's last step is an Euler step, which ends exactly on its clamped prediction.
            if state_slope is not None and previous_flow.state is not None and next_sigma != 0:
                state_slope = torch.lerp(state_slope, previous_flow.state, weight)

        sample = sample._replace(latents=sample.latents + latent_slope * step_size)
        if sample.state is not None and state_slope is not None:
            sample = sample._replace(state=sample.state + state_slope * step_size)
        previous_flow = flow
        previous_step_size = step_size
    return sample


def _compute_sigmas(settings: SamplerSettings) -> list[float]:
    """Return the noise levels from 1 to 0, one more than there are steps."""
    exponent = MULTISTEP_SPACING_EXPONENT if settings.solver == "multistep" else 1
    unshifted = torch.linspace(1, 0, settings.step_count + 1) ** exponent
    shifted = settings.sigma_shift * unshifted / (1 + (settings.sigma_shift - 1) * unshifted)
    return shifted.tolist()


def _predict_flow(
    passes: Sequence[ModelPass], sample: Sample, context_sigmas: Sequence[float], sigma: float, skips_context: bool
) -> Sample:
    """Return the guided flow of `sample` at `sigma`. It is zero on the context."""
    batch_size, _, latent_frames, _, _ = sample.latents.shape
    context_count = len(context_sigmas)
    generated_count = latent_frames - context_count
    sigmas = torch.tensor([*context_sigmas, *[sigma] * generated_count], device=sample.latents.device)
    first_input_index = context_count if skips_context else 0
    latents = sample.latents[:, :, first_input_index:]
    timestep = (sigmas[first_input_index:] * TRAINING_TIMESTEPS).expand(batch_size, -1)

    outputs: list[DenoiserOutput] = []
    for model_pass in passes:
        inputs = DenoiserInput(latents=latents, timestep=timestep, text=model_pass.text, noisy_state=sample.state)
        outputs.append(model_pass.denoise(inputs))

    guided_flow = _apply_guidance(passes, [output.flow for output in outputs])
    latent_flow = torch.zeros_like(sample.latents)
    latent_flow[:, :, context_count:] = guided_flow[:, :, -generated_count:]
    if sample.state is None:
        return Sample(latent_flow)

    # A baseline predicts the clean state, from which its flow follows.
    clean_states = [output.clean_state for output in outputs if output.clean_state is not None]
    clean_state = _apply_guidance(passes, clean_states).clamp(-1, 1)
    state_flow = (sample.state - clean_state) / sigma
    state_flow[:, :context_count] = 0
    return Sample(latent_flow, state_flow)


def _apply_guidance(passes: Sequence[ModelPass], predictions: Sequence[Tensor]) -> Tensor:
    """Combine one prediction per pass, in float32."""
    conditional = predictions[0].float()
    guided = conditional
    for model_pass, unconditional in zip(passes[1:], predictions[1:], strict=True):
        guided = guided + model_pass.guidance_weight * (conditional - unconditional.float())
    return guided
