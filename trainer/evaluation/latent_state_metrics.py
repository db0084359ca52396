"""The metrics of a world model's latent state: what a linear probe reads from it, and a policy's loss on it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError
from stateplay_models.weight_files import read_description
from trainer.data.batches import ActionBatch, read_action_batch
from trainer.data.split import select_evenly_spaced
from trainer.evaluation.probes import predict_with_ridge_regression
from trainer.evaluation.scoring import SMALL_MODEL_BATCH_SIZE, Scorer, Scores
from trainer.evaluation.statistics import compute_mean, compute_r_squared
from trainer.objectives.action_head import ActionObjective
from trainer.weights.metadata import CheckpointMetadata, require_metadata
from trainer.weights.policy import Policy, load_policy

MAX_STATE_PROBE_CLIPS = 1000
POOLED_FRAME_SIZE = (3, 4)


class StateProbeData(NamedTuple):
    """Each is [clips, f-1, features]."""

    latent_states: Tensor
    reference_features: Tensor  # the first frame and the actions so far, from which the latent state is computed
    labels: Tensor


def score_latent_state(scorer: Scorer, scores: Scores) -> None:
    """Regress each state column on the latent state. No gradient of the labels reaches a model."""
    clips = scorer.clips
    records = clips.dataset.records
    state_columns = clips.dataset.spec.game.state_columns
    labelled_clips = [index for index in clips.probe_training if records[index].has_state]
    if not labelled_clips or not all(records[index].has_state for index in clips.scored):
        if state_columns:
            clips.add_note(
                "The state probe is left out: it needs state labels in training clips and in all scored ones."
            )
        return

    policy = Policy(scores.path, "regression").to(scorer.ranks.device)  # for its latent modules; the head is unused
    training_clips = select_evenly_spaced(labelled_clips, MAX_STATE_PROBE_CLIPS)
    training = _read_probe_data(scorer, scores.metadata, policy, training_clips)
    scored = _read_probe_data(scorer, scores.metadata, policy, clips.scored)
    from_state = predict_with_ridge_regression(training.latent_states, training.labels, scored.latent_states)
    from_frame = predict_with_ridge_regression(training.reference_features, training.labels, scored.reference_features)
    for index, name in enumerate(state_columns):
        column = slice(index, index + 1)
        targets = scored.labels[..., column].numpy()
        scores.metrics[f"state_r2_{name}"] = compute_r_squared(from_state[..., column], targets)
        scores.references[f"state_r2_{name}_from_frame"] = compute_r_squared(from_frame[..., column], targets).value


def score_policy(scorer: Scorer, scores: Scores, world_model_paths: list[Path]) -> None:
    policy, world_model_path = _load_policy_with_world_model(scores.path, world_model_paths)
    objective = ActionObjective(policy).to(scorer.ranks.device)
    batches = _read_action_batches(scorer, require_metadata(world_model_path), scorer.clips.scored)
    losses = [objective.evaluate(batch, batch)["action_loss"].cpu() for batch in batches]
    scores.metrics["action_loss"] = compute_mean(torch.cat(losses).numpy())


def _load_policy_with_world_model(policy_path: Path, world_model_paths: list[Path]) -> tuple[Policy, Path]:
    """Load a policy on the world model that its run's config names, or else on one of `world_model_paths`."""
    candidates = list(world_model_paths)
    config_path = policy_path.with_name("config.json")
    configured_path = read_description(config_path).get("checkpoint") if config_path.is_file() else None
    if configured_path:
        candidates.insert(0, Path(configured_path))
    for path in candidates:
        if path.is_file():
            with suppress(UserError):
                return load_policy(policy_path, path), path
    raise UserError(f"{policy_path} is a policy, and its world model cannot be found. Add that to --checkpoint.")


def _read_action_batches(scorer: Scorer, metadata: CheckpointMetadata, indices: list[int]) -> Iterator[ActionBatch]:
    """Yield the clips with the history that the world model of `metadata` reads."""
    data = scorer.create_run_data(metadata)
    for batch_indices in batched(indices, SMALL_MODEL_BATCH_SIZE, strict=False):
        draws = [scorer.create_draw(index) for index in batch_indices]
        yield read_action_batch(data, draws).to(scorer.ranks.device)


def _read_probe_data(
    scorer: Scorer, metadata: CheckpointMetadata, policy: Policy, indices: list[int]
) -> StateProbeData:
    latent_states = []
    reference_features = []
    for batch in _read_action_batches(scorer, metadata, indices):
        latent_states.append(policy.compute_conditions(batch.first_latent, batch.action_binned, batch.history).cpu())
        previous_actions = F.pad(batch.action_binned[:, :-2], (0, 0, 1, 0))
        pooled_frame = F.adaptive_avg_pool2d(batch.first_latent[:, :, 0].float(), POOLED_FRAME_SIZE).flatten(1)
        repeated_frame = pooled_frame[:, None].expand(-1, previous_actions.shape[1], -1)
        reference_features.append(torch.cat([repeated_frame, previous_actions, previous_actions.cumsum(1)], 2).cpu())
    labels = [scorer.clips.dataset.read_state(index)[:-1:FRAMES_PER_LATENT_FRAME] for index in indices]
    return StateProbeData(torch.cat(latent_states), torch.cat(reference_features), torch.stack(labels))
