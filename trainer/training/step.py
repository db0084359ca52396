"""One optimizer step on every rank: with the model replicated under DDP, or with its blocks sharded under FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainer.data.batches import Batch, Reader
from trainer.data.dataset import RunData
from trainer.data.order import derive_seed
from trainer.objectives.base import Objective
from trainer.objectives.metric_names import TOTAL_LOSS
from trainer.optimizer.adamw import AdamW
from trainer.optimizer.shards import is_sharded
from trainer.training.ema import MovingAverage
from trainer.training.settings import TrainingSettings
from trainer.training.step_timing import StepResult
from trainer.weights.parameters import get_dit_blocks, get_trainable_parameters


class Component(Protocol):
    """State that is updated after each optimizer step, and saved and resumed with the weights."""

    def update_after_step(self, step: int, applied: Tensor) -> None:
        """`applied` is false if the optimizer skipped the step."""

    def get_state_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return the tensors to save, by group and name. A group's name is the prefix of its files."""


class TrainStep:
    """A step is `accumulate_gradients`, which computes the gradients, and `update_weights`."""

    def __init__(self, objective: Objective, read_batch: Reader, data: RunData, settings: TrainingSettings) -> None:
        """The objective must be on its device. Afterwards no parameter may be replaced."""
        self.objective = objective
        self.read_batch = read_batch
        self.data = data
        self.settings = settings
        self.ranks = data.ranks
        self.is_sharded = settings.sharding == "fsdp"
        self._uses_ddp = self.ranks.is_distributed and not self.is_sharded
        self._accumulates = settings.gradient_accumulation_steps > 1

        self._wrapped_objective: nn.Module = objective
        if self._uses_ddp:
            self._wrapped_objective = self.ranks.accelerator.prepare_model(objective, device_placement=False)

        parameters = get_trainable_parameters(objective.model)
        self.optimizer = AdamW(parameters, settings.weight_decay, settings.max_grad_norm, settings.seed, self.ranks)
        self.ema = None
        if settings.ema_decay:
            self.ema = MovingAverage(parameters, settings.ema_decay, self.optimizer.update_count)
        self.components: Sequence[Component] = [self.ema] if self.ema else []

    def accumulate_gradients(self, step: int, batches: Iterator[Batch]) -> dict[str, Tensor]:
        """Run one step's micro-batches, and leave their mean gradients on every rank.

        Returns each loss and the total loss, averaged over micro-batches and ranks.
        """
        self._seed_dropout(step)
        micro_batch_count = self.settings.gradient_accumulation_steps
        micro_batch_losses = []
        for index in range(micro_batch_count):
            is_last = index == micro_batch_count - 1
            with self._set_gradient_sync(is_last):
                losses = self.compute_losses(next(batches))
                losses[TOTAL_LOSS] = self.compute_total_loss(losses)
                (losses[TOTAL_LOSS] / micro_batch_count).backward()
            micro_batch_losses.append(torch.stack(list(losses.values())).detach())
        if self.is_sharded:
            self._average_unsharded_gradients()

        local_means = torch.stack(micro_batch_losses).mean(0)
        global_means = self.ranks.all_reduce_sum(local_means) / self.ranks.count
        return dict(zip(losses, global_means, strict=True))

    def update_weights(self, step: int, losses: dict[str, Tensor]) -> StepResult:
        """Apply and clear the gradients. `losses` is the result of `accumulate_gradients`."""
        learning_rate = self.settings.compute_learning_rate(step, self.data.total_steps)
        grad_norm, applied = self.optimizer.step(step, learning_rate, losses[TOTAL_LOSS])
        self.zero_grad()
        for component in self.components:
            component.update_after_step(step, applied)
        return StepResult(step, learning_rate, losses | {"grad_norm": grad_norm, "applied": applied})

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the unweighted losses of one micro-batch, by name."""
        return self._wrapped_objective(batch)

    def compute_total_loss(self, losses: dict[str, Tensor]) -> Tensor:
        """Return the weighted sum of the result of `compute_losses`."""
        return self.objective.compute_total_loss(losses)

    def zero_grad(self) -> None:
        # While DDP accumulates, new gradients would take memory beside its buckets. Zeroed ones stay views of them.
        keeps_bucket_views = self._uses_ddp and self._accumulates
        self.objective.zero_grad(set_to_none=not keeps_bucket_views)

    @property
    def keeps_gradients(self) -> bool:
        """Whether gradients take up memory during a forward pass."""
        return self._uses_ddp or self._accumulates

    def use_exported_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the weights that a checkpoint would contain."""
        return self.ema.swap_into_model() if self.ema else nullcontext()

    def get_state_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return the tensors that a state holds besides the weights, by group and name."""
        groups = self.optimizer.get_state_tensors()
        for component in self.components:
            groups |= component.get_state_tensors()
        return groups

    def _seed_dropout(self, step: int) -> None:
        """Seed torch's global generators from the step, so that a state need not store them."""
        seed = derive_seed(self.settings.seed, "dropout", step, self.ranks.index)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _set_gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        """Only DDP defers its all-reduce. Under FSDP, that would keep unsharded gradients on each rank."""
        if self._uses_ddp and not enabled:
            return self.ranks.accelerator.no_sync(self._wrapped_objective)
        return nullcontext()

    def _average_unsharded_gradients(self) -> None:
        """Average over the ranks the gradients that FSDP ignores, with one all-reduce for each dtype."""
        unsharded_parameters = [parameter for parameter in self.objective.parameters() if not is_sharded(parameter)]
        all_gradients = [parameter.grad for parameter in unsharded_parameters if parameter.grad is not None]
        for dtype in (torch.float32, torch.bfloat16):
            gradients = [gradient for gradient in all_gradients if gradient.dtype == dtype]
            if not gradients:
                continue
            flat_gradients = torch.cat([gradient.flatten() for gradient in gradients]).float()
            flat_means = self.ranks.all_reduce_sum(flat_gradients) / self.ranks.count
            means = flat_means.split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view_as(gradient))


def shard_model(model: nn.Module, device: torch.device, rank_count: int, dtype: torch.dtype) -> None:
    """Shard the DiT's blocks, which hold 98% of the weights. The rest mixes dtypes and stays replicated."""
    mesh = init_device_mesh(device.type, (rank_count,))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for block in get_dit_blocks(model):
        # An FSDP parameter group must have one dtype.
        other_dtype_parameters = {parameter for parameter in block.parameters() if parameter.dtype != dtype}
        fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=other_dtype_parameters)

    # The root shards nothing, but prefetches the next block.
    replicated_parameters = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
    fully_shard(model, mesh=mesh, ignored_params=replicated_parameters)
