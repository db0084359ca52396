"""`stage2` and `joint`: the video loss, and predicting the tokenizer's codes from the latent state."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from stateplay_models.tokenizer.model import GameTransitionTokenizer, TokenizerOutput, compute_training_loss
from stateplay_models.world.latent_state import History, LatentState
from stateplay_models.world.latent_state_model import LatentStateWorldModel
from trainer.data.video_batches import VideoBatch
from trainer.objectives.base import LossTerm, Metrics
from trainer.objectives.metric_names import SHUFFLED_ACTIONS, SHUFFLED_STATE
from trainer.objectives.tokenizer import compute_code_usage, describe_uninformative_codes, score_tokenizer
from trainer.objectives.video import VideoObjective, VideoOutputs, compute_flow_target, compute_video_loss


@dataclass(frozen=True)
class LatentStateOutputs(VideoOutputs):
    """The logits and codes are None without a tokenizer, and those of the history also without earlier clips."""

    transition_logits: Tensor | None  # [B, f-1, M, V]
    history_logits: Tensor | None  # [B, N * (f-1), M, V]
    codes: Tensor | None = None  # [B, f-1, M], the targets of `transition_logits`
    history_codes: Tensor | None = None  # [B * N, f-1, M]
    tokenizer_output: TokenizerOutput | None = None  # only while the tokenizer is trained


def compute_tokenizer_loss(outputs: LatentStateOutputs, form: str) -> Tensor:
    assert outputs.tokenizer_output is not None
    return compute_training_loss(outputs.tokenizer_output, form)


def compute_transition_loss(outputs: LatentStateOutputs) -> Tensor:
    """Return each clip's cross-entropy of the codes, [B]. Its own steps and those of its history count equally."""
    assert outputs.transition_logits is not None and outputs.codes is not None
    batch = outputs.batch
    clip_losses = compute_code_cross_entropy(outputs.transition_logits, outputs.codes) * batch.has_actions
    if batch.history is None or outputs.history_logits is None or outputs.history_codes is None:
        return clip_losses

    step_logits = outputs.history_logits.flatten(0, 1)[:, None]  # each step as a clip of one step
    step_losses = compute_code_cross_entropy(step_logits, outputs.history_codes.flatten(0, 1))
    step_mask = batch.history.loss_mask.flatten(1)
    steps_per_clip = outputs.codes.shape[1]
    loss_sums = clip_losses * steps_per_clip + (step_losses.view_as(step_mask) * step_mask).sum(1)
    return loss_sums / (steps_per_clip + step_mask.sum(1))


def compute_code_cross_entropy(logits: Tensor, codes: Tensor) -> Tensor:
    """Return the mean cross-entropy [B] of `logits` [B, steps, M, V] against `codes` [B, steps, M]."""
    token_losses = F.cross_entropy(logits.float().flatten(0, 2), codes.flatten(), reduction="none")
    return token_losses.view(len(codes), -1).mean(1)


class LatentStateObjective(VideoObjective):
    model: LatentStateWorldModel

    def __init__(self, model: LatentStateWorldModel, tokenizer_loss_form: str | None = None) -> None:
        """The tokenizer is frozen unless `tokenizer_loss_form` is given."""
        terms = [LossTerm("video_loss", compute_video_loss)]
        if tokenizer_loss_form:
            terms.append(LossTerm("tokenizer_loss", partial(compute_tokenizer_loss, form=tokenizer_loss_form)))
        if model.transition_tokenizer:
            terms.append(LossTerm("transition_loss", compute_transition_loss))
        super().__init__(model, terms)
        self.trains_tokenizer = tokenizer_loss_form is not None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.model.transition_tokenizer and not self.trains_tokenizer:
            self.model.transition_tokenizer.eval()
        return self

    def compute_outputs(self, batch: VideoBatch) -> LatentStateOutputs:
        outputs = self._predict(batch, batch.actions)
        if self.model.transition_tokenizer:
            outputs = self._add_target_codes(outputs, self.model.transition_tokenizer)
        if outputs.latent_state is not None:
            self.record_shapes(action_binned=self.model.actions.pool_per_latent_frame(batch.actions))
        self.sizes["K"] = batch.actions.shape[2]
        return outputs

    def evaluate(self, batch: VideoBatch, other: VideoBatch) -> dict[str, Tensor]:
        """Score `batch` with its own actions and state, and as a control with those of the clips in `other`."""
        outputs = self._predict(batch, batch.actions)
        outputs_by_suffix = {"": outputs, SHUFFLED_ACTIONS: self._predict(batch, other.actions)}
        other_state = self.model.compute_latent_state(other.input_latents, other.actions, self._embed_history(other))
        if other_state:
            outputs_by_suffix[SHUFFLED_STATE] = self._predict(batch, batch.actions, other_state)

        scores = {}
        if self.model.transition_tokenizer:
            tokens = self.model.frozen_patch_embedding(batch.input_latents)
            other_tokens = self.model.frozen_patch_embedding(other.input_latents)
            frame_count = batch.input_latents.shape[2]
            scores = score_tokenizer(self.model.transition_tokenizer, tokens, other_tokens, frame_count)
            outputs = replace(outputs, codes=scores["codes"])

        # The transition loss leaves out the history's steps here, so that runs with and without history compare.
        for suffix, variant in outputs_by_suffix.items():
            scores[f"video_loss{suffix}"] = compute_video_loss(variant)
            logits = variant.transition_logits
            if logits is not None:
                scores[f"transition_loss{suffix}"] = compute_code_cross_entropy(logits, scores["codes"])
        for term in self.loss_terms:
            if term.name not in scores:
                scores[term.name] = term.compute(outputs)
        return scores

    def compute_video_losses(self, batch: VideoBatch) -> Tensor:
        """Return each clip's video loss, [B]."""
        return compute_video_loss(self._predict(batch, batch.actions))

    def summarize_scores(self, scores: dict[str, Tensor]) -> Metrics:
        metrics = super().summarize_scores(scores)
        if "codes" in scores:
            metrics |= compute_code_usage(scores["codes"])
        return metrics

    def list_warnings(self, metrics: Metrics, is_first_step: bool) -> list[str]:
        """A frozen tokenizer is checked from the first step on, and one in training only later."""
        if not self.model.transition_tokenizer or (is_first_step and self.trains_tokenizer):
            return []
        return describe_uninformative_codes(metrics)

    def _predict(self, batch: VideoBatch, actions: Tensor, state: LatentState | None = None) -> LatentStateOutputs:
        """Run the model. A given `state` replaces the one that it would roll out."""
        noisy_latents = self.make_noisy_latents(batch)
        history = self._embed_history(batch)
        model_output = self.model(noisy_latents, batch.timestep, batch.context, actions, state, history)

        state = model_output["latent_state"]
        if state:
            self.sizes |= {"M": state.G_seq_low.shape[2], "C_s": state.G_seq_low.shape[3]}
            self.record_shapes(**state._asdict(), transition_logits=model_output["transition_logits"])
        return LatentStateOutputs(
            batch=batch,
            prediction=model_output["pred_video"].float(),
            target=compute_flow_target(batch),
            latent_state=state.G_seq_low.float() if state else None,
            transition_logits=model_output["transition_logits"],
            history_logits=model_output["history_logits"],
        )

    def _add_target_codes(self, outputs: LatentStateOutputs, tokenizer: GameTransitionTokenizer) -> LatentStateOutputs:
        """Return `outputs` with the tokenizer's codes of the clean clips and of their history."""
        batch = outputs.batch
        tokens, frame_count, grid_height, grid_width = self.model.extract_clean_visual_tokens(batch.input_latents)
        tokenizer_output = None
        if self.trains_tokenizer:
            tokenizer_output = tokenizer(tokens, frame_count)
            codes = tokenizer_output["z_indices"]
        else:
            with torch.no_grad():
                codes = tokenizer.encode(tokens, frame_count)

        history_codes = None
        if batch.history and outputs.history_logits is not None:
            with torch.no_grad():
                history_tokens = self.model.frozen_patch_embedding(batch.history.latents.flatten(0, 1))
                history_codes = tokenizer.encode(history_tokens, frame_count)

        first_frame_tokens = tokens[:, : grid_height * grid_width]
        self.record_shapes(clean_visual_tokens=tokens, first_frame_tokens=first_frame_tokens, z_indices=codes)
        return replace(outputs, codes=codes, history_codes=history_codes, tokenizer_output=tokenizer_output)

    def _embed_history(self, batch: VideoBatch) -> History | None:
        if batch.history is None:
            return None
        return batch.history.to_model_input(self.model.frozen_patch_embedding)
