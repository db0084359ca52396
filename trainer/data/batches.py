"""Typed batches, and the readers of the modes without a DiT. A batch holds all the noise that its step needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cache.format import LATENTS, TOKENS
from cache.reader import ClipDataset
from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.world.latent_state import History
from trainer.data.dataset import RunData, get_cache_index
from trainer.data.neighbours import EarlierClip
from trainer.data.order import Draw

ACTION_HORIZON = 8  # the number of latent steps that an action head predicts


@dataclass(frozen=True)
class Batch:
    """Each field of a subclass is a tensor, another batch, or None."""

    def collect_tensors(self) -> dict[str, Tensor]:
        """Return all tensors by name, with those of nested batches under dotted names."""
        tensor_by_name: dict[str, Tensor] = {}
        for name, value in vars(self).items():
            if isinstance(value, Batch):
                for nested_name, tensor in value.collect_tensors().items():
                    tensor_by_name[f"{name}.{nested_name}"] = tensor
            elif value is not None:
                tensor_by_name[name] = value
        return tensor_by_name

    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        moved_fields = {}
        for name, value in vars(self).items():
            if value is not None:
                moved_fields[name] = value.to(device, non_blocking=non_blocking)
        return replace(self, **moved_fields)


Reader = Callable[[list[Draw]], Batch]  # it runs on the CPU, in the prefetching threads


@dataclass(frozen=True)
class TokenizerBatch(Batch):
    clips: Tensor  # stored tokens [B, f*P, C], or the latents [B, 48, f, H, W] to derive them from


@dataclass(frozen=True)
class HistoryBatch(Batch):
    """The N clips before each clip of a batch, oldest first. A shorter history is padded at the front."""

    latents: Tensor  # [B, N, 48, f, H, W]
    action_binned: Tensor  # [B, N, f, K]
    step_mask: Tensor  # [B, N, f-1], 1 for the steps that begin before the next clip starts
    loss_mask: Tensor  # [B, N, f-1], 1 for the steps that also end by then

    def to_model_input(self, patch_embedding: PatchEmbedding) -> History:
        """Return the latent state's input, which holds only each clip's first frame."""
        first_frame_tokens = patch_embedding(self.latents[:, :, :, :1])
        return History(first_frame_tokens, self.action_binned, self.step_mask)


@dataclass(frozen=True)
class ActionBatch(Batch):
    first_latent: Tensor  # [B, 48, 1, H, W]
    action_binned: Tensor  # [B, f, K]
    noise: Tensor  # [B, f-1, HORIZON, K]
    level: Tensor  # [B, f-1], the noise level, uniform in [0, 1)
    history: HistoryBatch | None = None


def read_tokenizer_batch(data: RunData, draws: list[Draw]) -> TokenizerBatch:
    cache = data.get_cache(get_cache_index(draws))
    field = TOKENS if cache.tokens_stored else LATENTS
    return TokenizerBatch(data.read_drawn_field(field, draws))


def read_action_batch(data: RunData, draws: list[Draw]) -> ActionBatch:
    action_binned = data.spec.game.actions.pool_per_latent_frame(data.read_actions(draws))
    _, frame_count, action_count = action_binned.shape
    step_count = frame_count - 1

    noises = []
    levels = []
    for draw in draws:
        generator = draw.create_generator()
        noises.append(torch.randn(step_count, ACTION_HORIZON, action_count, generator=generator))
        levels.append(torch.rand(step_count, generator=generator))

    latents = data.read_drawn_field(LATENTS, draws)
    return ActionBatch(
        first_latent=latents[:, :, :1].contiguous(),
        action_binned=action_binned,
        noise=torch.stack(noises),
        level=torch.stack(levels),
        history=read_history(data, draws),
    )


def read_history(data: RunData, draws: list[Draw]) -> HistoryBatch | None:
    """Return the clips before each drawn clip, or None without --state_history_clips."""
    max_clips = data.settings.state_history_clips
    if not max_clips:
        return None
    cache = data.get_cache(get_cache_index(draws))
    histories = [data.find_earlier_clips(draw) for draw in draws]
    return read_earlier_clips(cache, data.spec.game.actions, histories, max_clips)


def read_earlier_clips(
    cache: ClipDataset, action_space: ActionSpace, histories: Sequence[Sequence[EarlierClip]], max_clips: int
) -> HistoryBatch:
    """Read the clips of each history, and pad it at the front to `max_clips`."""
    spec = cache.spec
    batch_shape = (len(histories), max_clips)
    latents = torch.zeros(*batch_shape, *spec.latent_shape, dtype=torch.float16)
    actions = action_space.rest.repeat(*batch_shape, spec.num_frames, 1)
    row_counts = torch.zeros(*batch_shape, 1)
    for batch_index, history in enumerate(histories):
        padding_count = max_clips - len(history)
        for position, (clip_index, row_count) in enumerate(history, start=padding_count):
            cache.read_into(clip_index, LATENTS, latents[batch_index, position])
            clip_actions = cache.read_actions(clip_index, action_space.axes)
            actions[batch_index, position, :row_count] = clip_actions[:row_count]
            row_counts[batch_index, position] = row_count

    step_start_rows = FRAMES_PER_LATENT_FRAME * torch.arange(spec.latent_frames - 1)
    step_end_rows = step_start_rows + FRAMES_PER_LATENT_FRAME
    action_binned = action_space.pool_per_latent_frame(actions.flatten(0, 1)).unflatten(0, batch_shape)
    has_step_begun = step_start_rows < row_counts
    has_step_ended = step_end_rows <= row_counts
    return HistoryBatch(latents, action_binned, has_step_begun.float(), has_step_ended.float())
