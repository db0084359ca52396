"""`action_head`: predicting the next actions from the frozen latent state."""

import torch
from torch import Tensor, nn

from trainer.data.batches import ACTION_HORIZON, ActionBatch
from trainer.objectives.base import LossTerm, Objective
from trainer.objectives.metric_names import SHUFFLED_STATE
from trainer.weights.policy import Policy


class ActionObjective(Objective):
    """An action head defines its own loss, so the outputs are already one loss per clip."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(nn.ModuleDict({"action_head": policy.head}), [LossTerm("action_loss", torch.mean, weight=1.0)])
        self.policy = policy

    def compute_outputs(self, batch: ActionBatch) -> Tensor:
        _, frame_count, action_count = batch.action_binned.shape
        self.sizes = {"f": frame_count, "K": action_count}
        self.record_shapes(action_binned=batch.action_binned)
        return self._compute_clip_losses(batch, batch)

    def evaluate(self, batch: ActionBatch, other: ActionBatch) -> dict[str, Tensor]:
        return {
            "action_loss": self._compute_clip_losses(batch, batch),
            f"action_loss{SHUFFLED_STATE}": self._compute_clip_losses(batch, other),
        }

    def _compute_clip_losses(self, batch: ActionBatch, state_batch: ActionBatch) -> Tensor:
        """Return the losses [B] of predicting the actions of `batch` from the latent states of `state_batch`."""
        conditions = self.policy.compute_conditions(
            state_batch.first_latent, state_batch.action_binned, state_batch.history
        )
        targets, is_inside_clip = slice_action_chunks(self.policy.actions.to_signed(batch.action_binned))
        mask = is_inside_clip[None, :, :, None].expand(len(targets), -1, -1, -1)

        # The head sees each step of each clip as one example.
        head_inputs = [tensor.flatten(0, 1) for tensor in (conditions, targets, batch.noise, batch.level, mask)]
        element_losses = self.policy.head.compute_loss(*head_inputs).view_as(targets)
        return element_losses.mean(-1).sum((1, 2)) / is_inside_clip.sum()


def slice_action_chunks(action_binned: Tensor) -> tuple[Tensor, Tensor]:
    """From actions [B, f, K], return each step's next HORIZON actions [B, f-1, HORIZON, K].

    The second result [f-1, HORIZON] is true where such an action lies inside the clip.
    """
    step_count = action_binned.shape[1] - 1
    first_steps = torch.arange(step_count, device=action_binned.device)
    offsets = torch.arange(ACTION_HORIZON, device=action_binned.device)
    step_indices = first_steps[:, None] + offsets
    chunks = action_binned[:, step_indices.clamp(max=step_count - 1)]
    return chunks, step_indices < step_count
