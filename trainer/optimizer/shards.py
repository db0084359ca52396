"""Tensors that FSDP2 may have sharded by rows over the ranks."""

import math

from torch import Tensor
from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return a detached view of the part of `tensor` that this rank holds."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def select_rank_rows(full_tensor: Tensor, rank: int, rank_count: int) -> Tensor:
    """Return the rows that FSDP2 assigns to `rank`. All shards are equal, but the last ones may be short or empty."""
    rows_per_rank = math.ceil(len(full_tensor) / rank_count)
    return full_tensor[rank * rows_per_rank : (rank + 1) * rows_per_rank]
