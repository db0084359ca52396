"""--ema_decay: an exponential moving average of the trainable weights, in float32 and sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.optimizer.shards import get_local_shard

STATE_GROUP = "ema"  # serialized in the names of a state's files


class MovingAverage:
    """The average is bias-corrected like Adam's moments, so the initial weights have no share in it."""

    def __init__(self, parameters: dict[str, Tensor], decay: float, update_count: Tensor) -> None:
        """`update_count` is the optimizer's own tensor, which does not count skipped steps."""
        self.decay = decay
        self.update_count = update_count
        self.averages = {name: weight.detach().to(torch.float32, copy=True) for name, weight in parameters.items()}
        self._local_weights = [get_local_shard(weight) for weight in parameters.values()]
        self._local_averages = [get_local_shard(average) for average in self.averages.values()]

    def update_after_step(self, step: int, applied: Tensor) -> None:
        bias_correction = 1 - self.decay ** self.update_count.clamp(min=1)
        # A skipped step gets the rate 0 on the device, since a branch would make the host wait.
        rate = ((1 - self.decay) / bias_correction * applied).float()
        for weight, average in zip(self._local_weights, self._local_averages, strict=True):
            average.lerp_(weight.float(), rate)

    def get_state_tensors(self) -> dict[str, dict[str, Tensor]]:
        return {STATE_GROUP: self.averages}

    @contextmanager
    def swap_into_model(self) -> Iterator[None]:
        """Replace the model's weights with their averages. Meanwhile the originals are kept in host memory."""
        originals = [weight.to("cpu", copy=True) for weight in self._local_weights]
        try:
            self._overwrite_weights(self._local_averages)
            yield
        finally:
            self._overwrite_weights(originals)

    def _overwrite_weights(self, sources: list[Tensor]) -> None:
        for weight, source in zip(self._local_weights, sources, strict=True):
            weight.copy_(source)
