"""Causal attention by chunks of latent frames: a token attends to its own chunk and to all earlier ones."""

import math
from collections import Counter

import torch
from torch import Tensor, nn

from stateplay_models.layers import compute_multihead_attention


def get_chunk_index(latent_frame: int, chunk_frames: int) -> int:
    """Return the index of a latent frame's chunk. Latent frame 0 is alone in chunk 0."""
    return math.ceil(latent_frame / chunk_frames)


def count_frames_per_chunk(latent_frames: range, chunk_frames: int) -> list[int]:
    """Return how many of `latent_frames` are in each chunk that they overlap, in order."""
    frame_counts = Counter(get_chunk_index(latent_frame, chunk_frames) for latent_frame in latent_frames)
    return list(frame_counts.values())


def attend_by_chunk(
    queries: Tensor, keys: Tensor, values: Tensor, head_count: int, chunk_token_counts: tuple[int, ...]
) -> Tensor:
    """Attend causally, with one dense, unmasked call per chunk.

    `queries` [B, L, C] belong to the last L of the tokens that `keys` and `values` cover.
    """
    visible_count = keys.shape[1] - queries.shape[1]
    outputs = []
    for chunk_queries in queries.split(list(chunk_token_counts), 1):
        visible_count += chunk_queries.shape[1]
        outputs.append(
            compute_multihead_attention(chunk_queries, keys[:, :visible_count], values[:, :visible_count], head_count)
        )
    return torch.cat(outputs, 1)


class KeyValueCache:
    """Each block's self-attention keys and values for the latent frames of one window."""

    def __init__(self) -> None:
        self._entries: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, block: nn.Module, first_token: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Replace the block's keys and values from `first_token` on, and return those of all tokens."""
        if first_token > 0:
            cached_keys, cached_values = self._entries[block]
            keys = torch.cat([cached_keys[:, :first_token], keys], 1)
            values = torch.cat([cached_values[:, :first_token], values], 1)
        self._entries[block] = (keys, values)
        return keys, values
