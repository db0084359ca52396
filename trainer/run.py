"""A training run from start to end: validate the inputs, build the model, restore a state, and train."""

import atexit
import os
import signal
from contextlib import closing, nullcontext
from dataclasses import asdict
from typing import NamedTuple

import torch

from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError
from trainer.checkpoint.manager import CheckpointManager
from trainer.checkpoint.run_directory import RunDirectory, find_run_directory
from trainer.checkpoint.sharded_state import read_shards
from trainer.checkpoint.state_record import WEIGHTS_GROUP, SavedState, StateRecord
from trainer.config.inputs import open_run_inputs
from trainer.config.request import RunRequest
from trainer.data.split import describe_split
from trainer.setup import history, identity, resume, warm_start
from trainer.setup.job import Job, create_job
from trainer.setup.prepare import build_task, create_train_step
from trainer.setup.task import Task
from trainer.training.activation_checkpointing import choose_checkpointing
from trainer.training.dry_run import report_run_cost
from trainer.training.loop import Loop
from trainer.training.metrics import CURVES_FILENAME, MetricsLog
from trainer.training.schedule import Schedule
from trainer.training.step import TrainStep
from trainer.weights.export import WeightsExporter, mark_needed
from trainer.weights.parameters import get_dit_blocks, get_trainable_parameters


class _StartingPoint(NamedTuple):
    record: StateRecord
    loaded_names: set[str]  # of the tensors that come from a state or from --resume_from_ckpt


def run_training(request: RunRequest) -> None:
    """Start or resume a run. After a stop signal, exit with 128 plus its number."""
    if os.name == "posix":  # lets a nearly full GPU reuse freed memory of any size
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.set_flush_denormal(True)  # sharp attention produces many denormals, which slow a CPU by a third
    ranks = Ranks(request.device)
    try:
        signal_number = _open_and_train(request, ranks)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UserError(
            "Out of memory. Lower --batch_size (and raise --gradient_accumulation_steps) or the model's sizes, or use "
            f"--use_gradient_checkpointing true, --lora_rank or --sharding fsdp.\n{error}"
        ) from error
    atexit.register(ranks.close)  # not after an error, when it could hang
    if signal_number:
        raise SystemExit(128 + signal_number)


def _open_and_train(request: RunRequest, ranks: Ranks) -> int:
    """Return the number of the signal that stopped the run, or 0."""
    inputs = open_run_inputs(request)
    directory = find_run_directory(request.output_path, request.has_output_path, request.get_path("resume_state"))
    ranks.barrier()  # every rank has read the directory before rank 0 changes it
    lock = directory.hold_lock() if ranks.is_main and not request.is_dry_run else nullcontext()

    if directory.state_paths:
        with lock:
            state = directory.find_valid_state(ranks)
            job = resume.restore_job(create_job(request, inputs, ranks, state), state)
            return _build_and_train(job, directory, state)

    job = create_job(request, inputs, ranks)
    warm_start.check_tokenizer_cache(job, request)
    warm_start.check_start_weights(job)
    history.require_history(job)
    with lock:  # after the checks, so that a rejected command creates no directory
        return _build_and_train(job, directory, state=None)


def _build_and_train(job: Job, directory: RunDirectory, state: SavedState | None) -> int:
    ranks = job.ranks
    settings = job.settings
    identity.check_ranks_agree(job)
    if ranks.is_main and not state and not settings.dry_run:
        for parent_path in settings.parent_files:
            mark_needed(parent_path, directory.path)

    task = build_task(job)
    start = _prepare_starting_point(job, task, state)
    schedule = Schedule(settings, job.data.total_steps, has_preview=task.previewer is not None)
    finished_step = start.record.progress.step
    is_finished = finished_step >= schedule.last_step
    ranks.barrier()  # a rank may have been downloading for longer than NCCL's timeout
    train_step = create_train_step(job, task, is_finished)
    with closing(_create_checkpoint_manager(job, task, train_step, directory, start)) as checkpoints:
        if not settings.dry_run:
            if ranks.is_main and not is_finished:
                save_count = schedule.saves.count_after(finished_step)
                checkpoints.check_disk_space(save_count, schedule.last_step - finished_step)
            _prepare_directory(job, task, directory, state, is_finished)
            if state:
                checkpoints.restore(state, is_finished)
                ranks.print_main(f"Resuming from {state.path}.")
        checkpoints.wait()  # for the host buffers, whose pinning would stall the first steps
        if is_finished:
            ranks.print_main(f"The run is already at step {finished_step}. Raise --max_train_steps to continue it.")
            return 0

        checkpointed_block_count = choose_checkpointing(train_step)
        ranks.print_main(_describe_run(job, task, checkpointed_block_count))
        if settings.dry_run:
            report_run_cost(train_step, schedule, checkpoints, task.previewer)
            return 0

        log_source = state.run_directory if state else directory.path
        with closing(MetricsLog(settings, ranks, job.mode.name, directory.path, log_source, finished_step)) as log:
            ranks.barrier()  # a tracker may take long to start
            loop = Loop(train_step, schedule, checkpoints, log, task.previewer)
            signal_number = loop.run(job.mode.command)
    ranks.print_main(_describe_result(loop, signal_number))
    return signal_number


def _prepare_starting_point(job: Job, task: Task, state: SavedState | None) -> _StartingPoint:
    """Load a new run's starting weights. A state's tensors are loaded later, once the optimizer exists."""
    if state:
        record = resume.continue_record(job, task, state)
        loaded_names = set(read_shards(state, WEIGHTS_GROUP))
        notes = resume.describe_changes(job, state, record)
    else:
        history.require_trained_corrector(job, task)
        record = identity.create_record(job, task)
        loaded_names = warm_start.load_start_weights(job, task)
        notes = describe_split(job.clips, job.split, job.settings.val_fraction, job.inherited_clips)
    for note in notes:
        job.ranks.print_main(note)
    return _StartingPoint(record, loaded_names)


def _create_checkpoint_manager(
    job: Job, task: Task, train_step: TrainStep, directory: RunDirectory, start: _StartingPoint
) -> CheckpointManager:
    last_step = max(start.record.progress.step, job.data.total_steps)
    return CheckpointManager(
        model=task.objective.model,
        loaded_names=start.loaded_names,
        optimizer_groups=train_step.get_state_tensors(),
        record=start.record,
        exports=WeightsExporter(directory.path, task.metadata, last_step),
        keep_count=job.settings.keep_checkpoints,
        ranks=job.ranks,
    )


def _prepare_directory(
    job: Job, task: Task, directory: RunDirectory, state: SavedState | None, is_finished: bool
) -> None:
    if is_finished and state and state.run_directory == directory.path:
        return  # a finished run's files stay unchanged
    if job.ranks.is_main:
        if state:
            directory.rename_corrupt_states(state)
        fingerprints = task.fingerprints.to_run_config(job.clips_digest)
        cache_difference = warm_start.describe_cache_difference(job)
        directory.write_description(asdict(job.settings), job.data, fingerprints, cache_difference)
    directory.check_shared(job.ranks)


def _describe_run(job: Job, task: Task, checkpointed_block_count: int) -> str:
    model = task.objective.model
    parameter_count = sum(parameter.numel() for parameter in get_trainable_parameters(model).values())
    description = (
        f"{job.mode.command}: {parameter_count:,} trainable parameters in {job.settings.precision} on "
        f"{job.ranks.count} × {job.ranks.device.type}, {len(job.split.train)} clips to train on and "
        f"{len(job.split.validation)} held out, {job.data.global_batch_size} per step"
    )
    block_count = len(get_dit_blocks(model))
    if block_count:
        description += f", {checkpointed_block_count} of {block_count} blocks checkpointed"
    return f"{description}."


def _describe_result(loop: Loop, signal_number: int) -> str:
    step = loop.progress.step
    if signal_number:
        return f"Stopped by {signal.Signals(signal_number).name} at step {step}. The same command resumes."
    directory = loop.checkpoints.directory
    lines = [f"Finished at step {step}. The weights are in {directory}", f"Curves: {directory / CURVES_FILENAME}"]
    if loop.validator.last_preview_path:
        lines.append(f"Preview: {loop.validator.last_preview_path}")
    return "\n".join(lines)
