"""The order of clips and the seed of each one's noise. Both depend only on the run's seed and the global position.

The global position counts the clips that all ranks together have drawn since the start of the run.
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from trainer.data.split import Split, select_evenly_spaced

# The multiples of this number, modulo 1, cover [0, 1) evenly over any range of consecutive factors.
GOLDEN_RATIO = (5**0.5 - 1) / 2

SEED_BITS = 63
UNIFORM_BITS = 24  # exact in float32, so that no uniform value is rounded up to 1
VALIDATION_LEVEL_SCALE = 1 - 2**-20  # keeps validation levels below 1


class Draw(NamedTuple):
    """One use of one clip: which clip of which cache, and all the randomness that goes with it."""

    clip_index: int  # the index in its cache
    seed: int
    level: float  # uniform in [0, 1); it selects the timestep
    is_training: bool  # whether the prompt and the actions may be dropped
    cache_index: int = 0  # the argument of `RunData.get_cache`

    def create_generator(self) -> torch.Generator:
        """Return a new generator for this draw's noise."""
        return torch.Generator().manual_seed(self.seed)

    def derive_chunk_level(self, chunk_index: int) -> float:
        """Chunk 1, the first noisy one, has the draw's level. Each later chunk has an independent level."""
        if chunk_index <= 1:
            return self.level
        return _derive_uniform(self.seed, "level", chunk_index)

    def is_dropped(self, condition: str, probability: float) -> bool:
        """Return whether dropout removes the conditioning input of that name. Never outside training."""
        return self.is_training and _derive_uniform(self.seed, condition) < probability


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to a seed of SEED_BITS bits. The strings among them must never change, or runs resume inexactly."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> (64 - SEED_BITS)


def _derive_uniform(*parts: int | str) -> float:
    """Hash `parts` to a number in [0, 1)."""
    return (derive_seed(*parts) >> (SEED_BITS - UNIFORM_BITS)) / 2**UNIFORM_BITS


class DataOrder:
    """An endless sequence of draws. Epochs follow each other without a gap, so every batch is full."""

    def __init__(
        self, clip_indices: list[int], seed: int, weights: list[float] | None = None, stratified: bool = False
    ) -> None:
        """With `stratified`, the levels of any consecutive positions cover [0, 1) evenly."""
        self.clip_indices = clip_indices
        self.seed = seed
        self.weights = weights
        self.stratified = stratified
        self._get_epoch_order = lru_cache(maxsize=2)(self._shuffle_epoch)  # a batch may span two epochs

    def get_draw(self, position: int) -> Draw:
        """Return the draw at a global position."""
        epoch, offset = divmod(position, len(self.clip_indices))
        clip_index = self.clip_indices[self._get_epoch_order(epoch)[offset]]
        if self.stratified:
            level = (_derive_uniform(self.seed, "level") + position * GOLDEN_RATIO) % 1
        else:
            level = _derive_uniform(self.seed, "level", position)
        return Draw(clip_index, derive_seed(self.seed, "noise", position), level, is_training=True)

    def iterate_micro_batches(
        self, start_position: int, batch_size: int, rank: int, rank_count: int
    ) -> Iterator[list[Draw]]:
        """Yield one rank's micro-batches endlessly. The ranks take turns, from `start_position` on."""
        first_position = start_position + rank * batch_size
        for batch_position in itertools.count(first_position, rank_count * batch_size):
            yield [self.get_draw(batch_position + offset) for offset in range(batch_size)]

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return the epoch's order, as indices into `clip_indices`."""
        random_state = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
        permutation = random_state.permutation(len(self.clip_indices))
        if self.weights is None:
            return permutation

        # Systematic sampling: in an epoch, each clip occurs its expected number of times, rounded up or down.
        cumulative_weights = np.cumsum(self.weights)
        phase = _derive_uniform(self.seed, "weights", epoch)
        sample_points = (permutation + phase) / len(permutation) * cumulative_weights[-1]
        return np.searchsorted(cumulative_weights, sample_points, side="right")


class ValidationPair(NamedTuple):
    scored: Draw
    control: Draw  # another clip, which supplies the shuffled actions, state and codes


def create_validation_draws(split: Split, max_clips: int) -> list[ValidationPair]:
    """Return draws of evenly spaced validation clips. They are the same in every run, whatever its seed."""
    clip_count = len(split.validation)
    pairs = []
    for pair_index, position in enumerate(select_evenly_spaced(list(range(clip_count)), max_clips)):
        level = (0.5 + pair_index * GOLDEN_RATIO) % 1 * VALIDATION_LEVEL_SCALE
        scored = Draw(split.validation[position], derive_seed("held out", pair_index), level, is_training=False)
        opposite_position = (position - clip_count // 2) % clip_count
        control_clip = split.validation[opposite_position] if clip_count > 1 else split.train[0]
        pairs.append(ValidationPair(scored, scored._replace(clip_index=control_clip)))
    return pairs
