"""From a job to a training step that is ready to run: built, distributed over the ranks, and compiled."""

import pkgutil
from typing import Any

from stateplay_models.devices import can_compile
from trainer.objectives.base import Objective
from trainer.objectives.tokenizer import TokenizerObjective
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.speed.compile import compile_blocks, compile_tokenizer_pass
from trainer.speed.cuda_graph import capture_training_pass
from trainer.training.step import TrainStep, shard_model
from trainer.weights.parameters import apply_filters, get_dit_blocks


def build_task(job: Job) -> Task:
    """Call the mode's builder, and apply the flags that all modes share: loss weights and trainable filters."""
    builder = pkgutil.resolve_name(f"trainer.setup.{job.mode.builder}")
    task: Task = builder(job)
    task.objective.set_loss_weights(job.settings.loss_weights)
    task.objective.add_loss_terms(job.extra_losses.terms)
    task.objective.train()
    apply_filters(task.objective.model, job.settings.trainable_filter, job.settings.trainable_filter_exclude)
    return task


def create_train_step(job: Job, task: Task, is_finished: bool = False) -> TrainStep:
    """Move the model to its devices, and create the step. The blocks are compiled on first use."""
    objective = task.objective
    device = job.ranks.device
    compile_blocks(get_dit_blocks(objective.model), device, float8=job.settings.precision == "fp8")
    if job.settings.sharding == "fsdp":
        shard_model(objective.model, device, job.ranks.count, job.dtype)
    objective.to(device)
    if can_compile(device) and not is_finished:
        example_batch = task.read(next(job.data.iterate_micro_batches()))
        _compile_outside_blocks(objective, example_batch.to(device))
    return TrainStep(objective, task.read, job.data, job.settings)


def _compile_outside_blocks(objective: Objective, batch: Any) -> None:
    """Compile the tokenizer, or capture the latent state rollout as a CUDA graph, for batches of this shape."""
    model: Any = objective.model
    if isinstance(objective, TokenizerObjective):
        objective.training_pass = compile_tokenizer_pass(objective.training_pass, model, batch.clips, objective.dtype)
        return

    rollout = getattr(model, "latent_state_rollout", None)
    if rollout is not None:
        first_frame_tokens = model.frozen_patch_embedding(batch.input_latents[:, :, :1])
        history = batch.history.to_model_input(model.frozen_patch_embedding) if batch.history else ()
        capture_training_pass(rollout, first_frame_tokens, model.actions.pool_per_latent_frame(batch.actions), *history)
