"""Measurements that need no GPU: floating-point operations at full size, and the CPU time of one full-width block."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from diffsynth.pipelines.wan_video import model_fn_wan_video
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from cache.game import SF3
from stateplay_models import GameTransitionTokenizer, LatentStateConfig, LatentStateWorldModel
from stateplay_models.backbones.wan.modules import DiTSize, build_dit
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, LATENT_CHANNELS, TEXT_TOKENS, TokenizerConfig
from stateplay_models.dit.chunks import KeyValueCache
from stateplay_models.dit.text import TextCache
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.world.denoiser import DenoiserInput
from trainer.data.batches import HistoryBatch
from trainer.data.video_batches import VideoBatch
from trainer.inference.settings import DEFAULT_STEP_COUNTS
from trainer.objectives.latent_state import LatentStateObjective

TYPICAL_PROMPT_LENGTH = 100  # tokens
PROMPT_LENGTHS = (14, TYPICAL_PROMPT_LENGTH, TEXT_TOKENS)
LATENT_FRAMES = 26  # of 101 × 480 × 832, like the next two
LATENT_HEIGHT = 30
LATENT_WIDTH = 52
TIMED_LATENT_FRAMES = 3
TIMING_REPEATS = 2


class ModelPair:
    """DiffSynth's DiT and our Stage 2 model, with shared weights and inputs."""

    def __init__(self, size: DiTSize, latent_frames: int) -> None:
        self.size = size
        self.latent_frames = latent_frames
        self.wan = build_dit(size)
        grid = (LATENT_HEIGHT // 2, LATENT_WIDTH // 2)
        embed = PatchEmbedding(self.wan.patch_embedding.weight.detach(), self.wan.patch_embedding.bias.detach())
        state_config = LatentStateConfig(size.dim, grid=grid, carries_state=True)
        self.model = LatentStateWorldModel(self.wan, embed, SF3.actions, state_config)
        tokenizer = GameTransitionTokenizer(TokenizerConfig(size.dim, grid=grid))
        self.model.transition_tokenizer = tokenizer.requires_grad_(False)

        video_frames = FRAMES_PER_LATENT_FRAME * (latent_frames - 1) + 1
        self.latents = torch.randn(1, LATENT_CHANNELS, latent_frames, LATENT_HEIGHT, LATENT_WIDTH)
        self.timestep = torch.tensor([640.0])
        self.actions = torch.zeros(1, video_frames, SF3.actions.size)

    def draw_context(self, prompt_length: int) -> Tensor:
        return torch.randn(1, prompt_length, self.size.text_dim)

    def run_reference_forward(self, use_checkpointing: bool = False) -> Tensor:
        return model_fn_wan_video(
            self.wan,
            latents=self.latents,
            timestep=self.timestep,
            context=self.draw_context(TEXT_TOKENS),
            fuse_vae_embedding_in_latents=True,
            use_gradient_checkpointing=use_checkpointing,
        )

    def run_reference_step(self, use_checkpointing: bool) -> None:
        self.run_reference_forward(use_checkpointing).square().mean().backward()

    def run_stage2_step(self, prompt_length: int, chunk_frames: int = 0, history_clips: int = 0) -> None:
        self.model.chunk_frames = chunk_frames
        ones_per_frame = torch.ones(1, self.latent_frames)
        batch = VideoBatch(
            input_latents=self.latents,
            noise=self.latents,
            timestep=ones_per_frame,
            sigma=ones_per_frame,
            loss_mask=ones_per_frame,
            loss_weight=torch.ones(1),
            actions=self.actions,
            has_actions=torch.ones(1),
            context=self.draw_context(prompt_length),
            history=self._create_history(history_clips) if history_clips else None,
        )
        losses = LatentStateObjective(self.model)(batch)
        torch.stack(list(losses.values())).sum().backward()

    def get_training_steps(self) -> dict[str, Callable[[], None]]:
        """Return functions that each run one forward and backward pass, by their labels in the report."""
        steps: dict[str, Callable[[], None]] = {
            "DiffSynth step": partial(self.run_reference_step, use_checkpointing=True),
            "DiffSynth step, not checkpointed": partial(self.run_reference_step, use_checkpointing=False),
        }
        for prompt_length in PROMPT_LENGTHS:
            steps[f"stage2 step, {prompt_length}-token prompt"] = partial(self.run_stage2_step, prompt_length)
        return steps

    def _create_history(self, clip_count: int) -> HistoryBatch:
        latents = self.latents[:, None].expand(-1, clip_count, -1, -1, -1, -1)
        action_binned = torch.zeros(1, clip_count, self.latent_frames, SF3.actions.size)
        step_mask = torch.ones(1, clip_count, self.latent_frames - 1)
        return HistoryBatch(latents, action_binned, step_mask, step_mask)


def count_operations() -> dict[str, float]:
    """Count the TFLOP of matrix products and attention, on the meta device. It recomputes no attention weights."""
    with torch.device("meta"), patch("torch.autocast"):  # the meta device does not support autocast
        models = ModelPair(DiTSize(), LATENT_FRAMES)
        training_counts = _count_training_tflop(models)
        sampling_counts = _count_sampling_tflop(models)
    return training_counts | sampling_counts


def time_block() -> dict[str, float]:
    """Return the minimum seconds of each training step, in float32, for a model with one block."""
    models = ModelPair(replace(DiTSize(), num_layers=1), TIMED_LATENT_FRAMES)
    durations = defaultdict(list)
    for _ in range(TIMING_REPEATS):
        for label, run_step in models.get_training_steps().items():
            models.model.zero_grad()
            start_time = time.perf_counter()
            run_step()
            durations[label].append(time.perf_counter() - start_time)
    return {label: min(seconds) for label, seconds in durations.items()}


def _count_training_tflop(models: ModelPair) -> dict[str, float]:
    steps = models.get_training_steps()
    label = f"the {TYPICAL_PROMPT_LENGTH}-token step"
    run_typical_step = partial(models.run_stage2_step, TYPICAL_PROMPT_LENGTH)
    steps[f"{label}, --chunk_frames 5"] = partial(run_typical_step, chunk_frames=5)
    steps[f"{label}, --chunk_frames 1"] = partial(run_typical_step, chunk_frames=1)
    steps[f"{label}, --state_history_clips 4"] = partial(run_typical_step, history_clips=4)
    return {name: _count_tflop(run_step) for name, run_step in steps.items()}


def _count_sampling_tflop(models: ModelPair) -> dict[str, float]:
    models.model.requires_grad_(False)
    state = models.model.compute_latent_state(models.latents, models.actions)
    denoise = models.model.create_denoiser(models.actions, state, KeyValueCache())
    text_cache = TextCache(models.draw_context(TYPICAL_PROMPT_LENGTH))
    run_forward = partial(denoise, DenoiserInput(models.latents, models.timestep, text_cache))

    first_pass_tflop = _count_tflop(run_forward)  # this pass also fills the caches
    later_pass_tflop = _count_tflop(run_forward)
    unguided_tflop = first_pass_tflop + (DEFAULT_STEP_COUNTS["multistep"] - 1) * later_pass_tflop
    return {
        "DiffSynth sample, guided": 2 * DEFAULT_STEP_COUNTS["euler"] * _count_tflop(models.run_reference_forward),
        "sample, guided": 2 * unguided_tflop,
        "sample, unguided": unguided_tflop,
    }


def _count_tflop(function: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() / 1e12
