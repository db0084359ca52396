"""Activation checkpointing of as few DiT blocks as the GPU's memory allows, measured on a real batch."""

from dataclasses import dataclass

import torch

from stateplay_models.devices import get_usable_memory
from trainer.data.batches import Batch
from trainer.training.step import TrainStep
from trainer.weights.parameters import get_dit_blocks

HEADROOM = 0.06  # the fraction of GPU memory left for fragmentation, prefetched batches and communication


@dataclass(frozen=True)
class MemoryUse:
    """Bytes, measured in a pass that recomputes every block but the last."""

    after_forward: int  # weights, optimizer state, persistent gradients and saved activations
    per_kept_block: int  # the activations of a block that is not recomputed
    backward_scratch: int  # temporary memory of the backward pass

    def count_blocks_to_recompute(self, block_count: int, usable_bytes: int) -> int:
        """Return how many blocks must be recomputed for a step to fit in `usable_bytes`."""
        spare_bytes = usable_bytes * (1 - HEADROOM) - self.after_forward - self.backward_scratch
        additional_kept_count = int(spare_bytes // max(1, self.per_kept_block))  # negative if the measured pass is over
        kept_count = 1 + additional_kept_count
        return max(0, min(block_count, block_count - kept_count))


def choose_checkpointing(step: TrainStep) -> int:
    """Enable checkpointing of the same blocks on every rank, and return their number."""
    blocks = get_dit_blocks(step.objective.model)
    choice = step.settings.use_gradient_checkpointing
    device = step.ranks.device

    recomputed_count = 0
    if choice == "true":
        recomputed_count = len(blocks)
    elif choice == "auto" and blocks and device.type == "cuda":
        first_batch = step.read_batch(next(step.data.iterate_micro_batches())).to(device)
        local_count = _measure_memory_use(step, first_batch).count_blocks_to_recompute(
            len(blocks), get_usable_memory(device)
        )
        (recomputed_count,) = step.ranks.all_reduce_max(local_count)

    # The last blocks keep their activations, because those are freed before most gradients exist.
    for index, block in enumerate(blocks):
        block.recompute = index < recomputed_count
    return recomputed_count


def _measure_memory_use(step: TrainStep, batch: Batch) -> MemoryUse:
    """Run two forward and backward passes without an update, and measure the second."""
    blocks = get_dit_blocks(step.objective.model)
    for block in blocks:
        block.recompute = True
    # The first pass compiles the blocks, and allocates the gradients that persist between steps.
    step.compute_total_loss(step.compute_losses(batch)).backward()
    step.objective.zero_grad(set_to_none=not step.keeps_gradients)

    last_block = blocks[-1]
    last_block.recompute = False
    allocated_bytes: list[int] = []  # before and after the last block's forward pass

    def record_allocated_bytes(*_: object) -> None:
        allocated_bytes.append(torch.cuda.memory_allocated())

    with (
        last_block.register_forward_pre_hook(record_allocated_bytes, prepend=True),
        last_block.register_forward_hook(record_allocated_bytes),
    ):
        loss = step.compute_total_loss(step.compute_losses(batch))
    after_forward = torch.cuda.memory_allocated()
    per_kept_block = allocated_bytes[1] - allocated_bytes[0]

    torch.cuda.reset_peak_memory_stats()
    loss.backward()
    after_backward = torch.cuda.memory_allocated()
    measured_scratch = torch.cuda.max_memory_allocated() - max(after_forward, after_backward)
    step.zero_grad()

    # If new gradients outgrow the activations, the peak comes late and hides the first block's scratch memory.
    return MemoryUse(after_forward, per_kept_block, backward_scratch=max(measured_scratch, per_kept_block))
