"""A run's data: its cache, its split, the order in which the ranks draw clips, and reading what a draw names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cache.format import Field
from cache.game import parse_axis
from cache.reader import ClipDataset, ClipRecord
from cache.runtime.ranks import Ranks
from cache.spec import ClipSpec
from trainer.data.neighbours import EarlierClip, Neighbours
from trainer.data.order import DataOrder, Draw
from trainer.data.settings import DataSettings
from trainer.data.split import Split


@dataclass(frozen=True)
class RunData:
    clips: ClipDataset
    split: Split
    settings: DataSettings
    ranks: Ranks

    @cached_property
    def spec(self) -> ClipSpec:
        """The cache's spec, with the axes that the run started with."""
        axes = tuple(parse_axis(text) for text in self.settings.axes)
        game = replace(self.clips.spec.game, axes=axes)
        return replace(self.clips.spec, game=game)

    @property
    def global_batch_size(self) -> int:
        """The number of clips in one optimizer step, over all ranks."""
        return self.settings.batch_size * self.settings.gradient_accumulation_steps * self.ranks.count

    @property
    def total_steps(self) -> int:
        """The run's length: the shorter of --max_train_steps and --num_epochs, of which at least one is set."""
        limits = []
        if self.settings.max_train_steps:
            limits.append(self.settings.max_train_steps)
        if self.settings.num_epochs:
            limits.append(math.ceil(self.settings.num_epochs * len(self.split.train) / self.global_batch_size))
        return min(limits)

    @cached_property
    def order(self) -> DataOrder:
        stratified = self.settings.timestep_sampling == "weighted"
        return DataOrder(self.split.train, self.settings.seed, self.split.weights, stratified)

    @cached_property
    def trains_with_history(self) -> bool:
        """Whether --state_history_clips gives any training clip an earlier clip."""
        if not self.settings.state_history_clips:
            return False
        return any(self._train_neighbours.find_earlier_clips(clip_index, 1) for clip_index in self.split.train)

    def iterate_micro_batches(self, completed_steps: int = 0) -> Iterator[list[Draw]]:
        """Yield this rank's micro-batches endlessly, from the step after `completed_steps`."""
        start_position = completed_steps * self.global_batch_size
        return self.order.iterate_micro_batches(
            start_position, self.settings.batch_size, self.ranks.index, self.ranks.count
        )

    def get_cache(self, cache_index: int) -> ClipDataset:
        """Return the cache that a draw names. Batch readers reach a cache only through this method."""
        if cache_index != 0:
            raise IndexError(f"cache_index is {cache_index}, but the run has one cache.")
        return self.clips

    def get_record(self, draw: Draw) -> ClipRecord:
        return self.get_cache(draw.cache_index).records[draw.clip_index]

    def find_earlier_clips(self, draw: Draw) -> list[EarlierClip]:
        """Return the clip's history, oldest first. It stays within the clip's own split."""
        is_validation_clip = draw.clip_index in self._validation_indices
        neighbours = self._validation_neighbours if is_validation_clip else self._train_neighbours
        return neighbours.find_earlier_clips(draw.clip_index, self.settings.state_history_clips)

    def read_field(self, field: Field, clip_indices: list[int], cache_index: int = 0) -> Tensor:
        """Return the clips' latents or stored tokens [B, ...] in float16, in pinned memory if the run has a GPU."""
        cache = self.get_cache(cache_index)
        is_pinned = self.ranks.device.type == "cuda"
        stacked = torch.empty(len(clip_indices), *cache.shapes[field], dtype=torch.float16, pin_memory=is_pinned)
        for row, clip_index in zip(stacked, clip_indices, strict=True):
            cache.read_into(clip_index, field, row)
        return stacked

    def read_drawn_field(self, field: Field, draws: list[Draw]) -> Tensor:
        """Return `read_field` of a micro-batch's clips."""
        return self.read_field(field, [draw.clip_index for draw in draws], get_cache_index(draws))

    def read_actions(self, draws: list[Draw]) -> Tensor:
        """Return the actions [B, num_frames, N] in the table's units."""
        cache = self.get_cache(get_cache_index(draws))
        return torch.stack([cache.read_actions(draw.clip_index, self.spec.game.axes) for draw in draws])

    @cached_property
    def _validation_indices(self) -> set[int]:
        return set(self.split.validation)

    @cached_property
    def _train_neighbours(self) -> Neighbours:
        return Neighbours(self.clips.records, self.split.train, self.spec.num_frames, self.clips.stride)

    @cached_property
    def _validation_neighbours(self) -> Neighbours:
        return Neighbours(self.clips.records, self.split.validation, self.spec.num_frames, self.clips.stride)


def get_cache_index(draws: list[Draw]) -> int:
    """Return the cache of a micro-batch. Its clips are stacked, so they must all come from the same one."""
    (cache_index,) = {draw.cache_index for draw in draws}
    return cache_index
