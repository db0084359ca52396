"""`baseline`: StatePlay's video loss, and its loss on the labelled game state."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from trainer.data.video_batches import BaselineBatch
from trainer.objectives.base import LossTerm
from trainer.objectives.metric_names import SHUFFLED_ACTIONS
from trainer.objectives.video import (
    VideoObjective,
    VideoOutputs,
    add_noise,
    compute_flow_target,
    compute_masked_mean,
    compute_video_loss,
)


@dataclass(frozen=True)
class ExplicitStateOutputs(VideoOutputs):
    batch: BaselineBatch
    predicted_state: Tensor  # [B, f, S], float32


def compute_state_loss(outputs: ExplicitStateOutputs) -> Tensor:
    """Return each clip's weighted smooth L1 error of the predicted game state, [B]."""
    errors = F.smooth_l1_loss(outputs.predicted_state, outputs.batch.clean_state, reduction="none")
    return compute_masked_mean(errors, outputs.batch)


class ExplicitStateObjective(VideoObjective):
    def __init__(self, model: nn.Module) -> None:
        terms = [LossTerm("video_loss", compute_video_loss), LossTerm("state_loss", compute_state_loss)]
        super().__init__(model, terms)

    def compute_outputs(self, batch: BaselineBatch) -> ExplicitStateOutputs:
        outputs = self._predict(batch, batch.action_binned)
        self.sizes["K"] = batch.action_binned.shape[2]
        self.record_shapes(action_binned=batch.action_binned)
        return outputs

    def evaluate(self, batch: BaselineBatch, other: BaselineBatch) -> dict[str, Tensor]:
        shuffled_outputs = self._predict(batch, other.action_binned)
        outputs = self._predict(batch, batch.action_binned)
        scores = {term.name: term.compute(outputs) for term in self.loss_terms}
        scores[f"video_loss{SHUFFLED_ACTIONS}"] = compute_video_loss(shuffled_outputs)
        scores[f"state_loss{SHUFFLED_ACTIONS}"] = compute_state_loss(shuffled_outputs)
        return scores

    def compute_video_losses(self, batch: BaselineBatch) -> Tensor:
        """Return each clip's video loss, [B]."""
        return compute_video_loss(self._predict(batch, batch.action_binned))

    def _predict(self, batch: BaselineBatch, action_binned: Tensor) -> ExplicitStateOutputs:
        noisy_state = add_noise(batch.clean_state, batch.state_noise, batch.sigma[:, :, None])
        noisy_latents = self.make_noisy_latents(batch)
        model_output = self.model(noisy_latents, batch.timestep, batch.context, action_binned, noisy_state)
        return ExplicitStateOutputs(
            batch=batch,
            prediction=model_output["pred_video"].float(),
            target=compute_flow_target(batch),
            latent_state=None,
            predicted_state=model_output["pred_state"].float(),
        )
