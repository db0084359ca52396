"""Batches for the modes with a DiT: latents, actions, prompts, and noise on DiffSynth's Wan schedule."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cache.format import LATENTS
from cache.reader import ClipDataset
from stateplay_models.configs import StateSampling
from stateplay_models.dit.chunks import get_chunk_index
from stateplay_models.dit.text import pad_context
from stateplay_models.errors import UserError
from stateplay_models.world.explicit_state_model import sample_state
from trainer.data.batches import Batch, HistoryBatch, read_history
from trainer.data.dataset import RunData, get_cache_index
from trainer.data.order import Draw, derive_seed
from trainer.data.timesteps import NoiseLevels, Timesteps


@dataclass(frozen=True)
class VideoBatch(Batch):
    """These field names are public: the functions of --extra_loss read them."""

    input_latents: Tensor  # [B, 48, f, H, W], clean, in float16
    noise: Tensor  # the same shape, in float32
    timestep: Tensor  # [B, f]; a latent frame that stays clean has 0 here and in `sigma`
    sigma: Tensor  # [B, f]
    loss_mask: Tensor  # [B, f], 1 for the latent frames that the video loss covers
    loss_weight: Tensor  # the timestep's weight: [B], or [B, f] with --chunk_frames
    actions: Tensor  # [B, num_frames, N], in the table's units
    has_actions: Tensor  # [B], 0 where dropout replaced the actions
    context: Tensor | None  # [B, L, D], padded to the cache's longest prompt; None without a text encoder
    history: HistoryBatch | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class BaselineBatch(VideoBatch):
    action_binned: Tensor  # [B, f, K]
    clean_state: Tensor  # [B, f, S]
    state_noise: Tensor  # [B, f, S]


class VideoReader:
    """Turns the draws of a micro-batch into a `VideoBatch`."""

    def __init__(self, data: RunData) -> None:
        self.data = data
        self.settings = data.settings
        self.timesteps = Timesteps(data.settings.min_timestep_boundary, data.settings.max_timestep_boundary)

    def __call__(self, draws: list[Draw]) -> VideoBatch:
        latents = self.data.read_drawn_field(LATENTS, draws)
        noise = torch.stack([torch.randn(latents.shape[1:], generator=draw.create_generator()) for draw in draws])

        frame_count = latents.shape[2]
        noise_levels = self._select_noise_levels(draws, frame_count)
        is_noisy = torch.ones(len(draws), frame_count)
        is_noisy[:, 0] = 0  # the first frame is the condition, and stays clean

        drop_probability = self.settings.action_dropout_prob
        has_actions = torch.tensor([not draw.is_dropped("buttons", drop_probability) for draw in draws])
        dropped_value = self.data.spec.game.actions.null if self.settings.null_action else 0
        actions = self.data.read_actions(draws).where(has_actions[:, None, None], dropped_value)

        return VideoBatch(
            input_latents=latents,
            noise=noise,
            timestep=noise_levels.timestep * is_noisy,
            sigma=noise_levels.sigma * is_noisy,
            loss_mask=is_noisy,
            loss_weight=noise_levels.loss_weight.squeeze(1),
            actions=actions,
            has_actions=has_actions.float(),
            context=self._read_context(draws),
            history=read_history(self.data, draws),
        )

    def _select_noise_levels(self, draws: list[Draw], frame_count: int) -> NoiseLevels:
        """Return tensors of shape [B, 1], or [B, f] with --chunk_frames, where each chunk has its own level."""
        chunk_frames = self.settings.chunk_frames
        if chunk_frames:
            chunk_indices = [get_chunk_index(frame_index, chunk_frames) for frame_index in range(frame_count)]
            levels = [draw.derive_chunk_level(chunk_index) for draw in draws for chunk_index in chunk_indices]
        else:
            levels = [draw.level for draw in draws]

        # Validation always samples uniformly, so that its losses are comparable between recipes.
        is_weighted = draws[0].is_training and self.settings.timestep_sampling == "weighted"
        flat_levels = self.timesteps.sample_weighted(levels) if is_weighted else self.timesteps.sample_uniform(levels)
        return NoiseLevels._make(values.view(len(draws), -1) for values in flat_levels)

    def _read_context(self, draws: list[Draw]) -> Tensor | None:
        """Return the padded prompt embeddings [B, L, D], or None if the backbone has no text encoder."""
        cache = self.data.get_cache(get_cache_index(draws))
        embeddings = []
        for draw in draws:
            is_dropped = draw.is_dropped("prompt", self.settings.prompt_dropout_prob)
            prompt = "" if is_dropped else self.data.get_record(draw).prompt
            embedding = cache.read_prompt_embedding(prompt)
            if embedding is not None:
                embeddings.append(pad_context(embedding, cache.longest_prompt))
        return torch.stack(embeddings) if embeddings else None


class BaselineReader(VideoReader):
    """Adds the state labels, their noise, and the actions as StatePlay pools them."""

    def __call__(self, draws: list[Draw]) -> BaselineBatch:
        batch = super().__call__(draws)
        cache = self.data.get_cache(get_cache_index(draws))
        action_space = self.data.spec.game.actions

        pooled_actions = []
        states = []
        state_noises = []
        for draw, actions in zip(draws, batch.actions, strict=True):
            state = read_clip_state(cache, draw.clip_index, self.settings.state_sampling)
            table_actions = actions[: cache.get_table_rows(draw.clip_index)]
            generator = torch.Generator().manual_seed(derive_seed(draw.seed, "state"))
            pooled_actions.append(action_space.adaptive_pool(table_actions, len(state)))
            states.append(state)
            state_noises.append(torch.randn(state.shape, generator=generator))

        return BaselineBatch(
            **vars(batch),
            action_binned=torch.stack(pooled_actions),
            clean_state=torch.stack(states),
            state_noise=torch.stack(state_noises),
        )


def read_clip_state(cache: ClipDataset, clip_index: int, sampling: StateSampling) -> Tensor:
    """Return the clip's state labels [f, S], one row for each latent frame."""
    table_rows = cache.read_state(clip_index)[: cache.get_table_rows(clip_index)]
    return sample_state(table_rows, cache.spec.latent_frames, sampling)


def require_state(cache: ClipDataset, clip_indices: list[int]) -> None:
    """Raise UserError unless all these clips have state labels."""
    if not cache.spec.game.state_columns:
        raise UserError(
            "baseline needs state labels, but the cache's game names no state columns. "
            "Rebuild it with --state_columns and --state_norm_max, or train stage2, which needs none."
        )
    records = [cache.records[clip_index] for clip_index in clip_indices]
    unlabelled_records = [record for record in records if not record.has_state]
    if unlabelled_records:
        columns = dict.fromkeys(column for record in unlabelled_records for column in record.missing_state_columns)
        raise UserError(
            f"baseline needs the state columns {', '.join(columns)}, which the tables of {len(unlabelled_records)} "
            f"clip(s) lack, such as {unlabelled_records[0].source}. Add them and rebuild the cache, or train stage2, "
            "which needs none."
        )
