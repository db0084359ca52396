"""--dry_run: estimating a run's cost from a few real steps, a validation and a preview. Nothing is left on disk."""

import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from tqdm import tqdm

from cache.report import format_bytes
from cache.runtime.ranks import Ranks
from trainer.checkpoint.manager import CheckpointManager
from trainer.data.prefetch import prefetch_batches
from trainer.optimizer.shards import get_local_shard
from trainer.training.schedule import Schedule
from trainer.training.step import TrainStep
from trainer.training.validation import Previewer, compute_validation_metrics

WARMUP_STEP_COUNT = 2
MIN_TIMED_STEP_COUNT = 5
MIN_TIMED_SECONDS = 4.0
DISK_BYTES_PER_SECOND = 500e6  # assumed for the last save, the only one that a run waits for


@dataclass(frozen=True)
class StepTiming:
    startup_seconds: float  # from the start of the process to the first step, including compilation
    step_seconds: float


def report_run_cost(
    train_step: TrainStep, schedule: Schedule, checkpoints: CheckpointManager, previewer: Previewer | None
) -> None:
    """Print the memory, time and disk space that the remaining steps need. Every rank must call this."""
    ranks = train_step.ranks
    finished_step = checkpoints.progress.step
    step_count = schedule.last_step - finished_step
    timing = _time_steps(train_step, step_count)
    training_seconds = step_count * timing.step_seconds
    pause_seconds = _estimate_pause_seconds(train_step, schedule, checkpoints, previewer)
    total_seconds = timing.startup_seconds + training_seconds + pause_seconds

    on_gpu = ranks.device.type == "cuda"
    gpu_hours = total_seconds / 3600 * ranks.count if on_gpu else 0.0
    local_peak_bytes = torch.cuda.max_memory_reserved() if on_gpu else psutil.Process().memory_info().rss
    (peak_bytes,) = ranks.all_reduce_max(local_peak_bytes)
    host_bytes = _measure_host_memory(train_step, checkpoints)
    save_count = schedule.saves.count_after(finished_step)
    disk_bytes = checkpoints.estimate_disk_bytes(save_count, step_count)
    free_bytes = checkpoints.get_free_disk_bytes()

    lines = [
        "Dry run: nothing was written.",
        f"Peak memory: {peak_bytes / 2**30:.2f} GiB on a {'GPU' if on_gpu else 'CPU rank'}",
        f"Step:        {timing.step_seconds:.4f} seconds, for {train_step.data.global_batch_size} clips",
        f"Duration:    {total_seconds:.1f} seconds ({tqdm.format_interval(total_seconds)}) for {step_count:,} steps: "
        f"{timing.startup_seconds:.1f} to start, {training_seconds:.1f} to train, "
        f"{pause_seconds:.1f} to validate, preview and save",
        f"GPU hours:   {gpu_hours:.2f}",
        f"Disk:        {disk_bytes:,} bytes ({format_bytes(disk_bytes)}), with {format_bytes(free_bytes)} free",
        f"Host memory: {host_bytes / 2**30:.2f} GiB on a machine",
    ]
    ranks.print_main("\n".join(lines))
    if ranks.is_main:
        checkpoints.check_disk_space(save_count, step_count)


def _time_steps(train_step: TrainStep, max_step_count: int) -> StepTiming:
    ranks = train_step.ranks
    batches = prefetch_batches(
        train_step.read_batch,
        train_step.data.iterate_micro_batches(),
        ranks.device,
        train_step.settings.dataset_num_workers,
    )
    with closing(batches):
        for step in range(1, WARMUP_STEP_COUNT + 1):
            train_step.update_weights(step, train_step.accumulate_gradients(step, batches)).wait()
        process_seconds = time.time() - psutil.Process().create_time()

        start_time = time.perf_counter()
        timed_count = 0
        while _needs_more_steps(ranks, timed_count, max_step_count, time.perf_counter() - start_time):
            timed_count += 1
            step = WARMUP_STEP_COUNT + timed_count
            train_step.update_weights(step, train_step.accumulate_gradients(step, batches))
        _synchronize_ranks(ranks)
        step_seconds = (time.perf_counter() - start_time) / timed_count
    return StepTiming(process_seconds - WARMUP_STEP_COUNT * step_seconds, step_seconds)


def _needs_more_steps(ranks: Ranks, timed_count: int, max_step_count: int, elapsed_seconds: float) -> bool:
    """The ranks' clocks differ, so they must agree on the answer."""
    is_too_short = elapsed_seconds < MIN_TIMED_SECONDS and timed_count < max_step_count
    (needs_more,) = ranks.all_reduce_max(timed_count < MIN_TIMED_STEP_COUNT or is_too_short)
    return bool(needs_more)


def _estimate_pause_seconds(
    train_step: TrainStep, schedule: Schedule, checkpoints: CheckpointManager, previewer: Previewer | None
) -> float:
    """Return the total time of the remaining validations, previews and saves."""
    ranks = train_step.ranks
    finished_step = checkpoints.progress.step
    train_step.objective.eval()

    validation_count = schedule.validations.count_after(finished_step)
    if finished_step == 0:
        validation_count += 1  # step 1
    seconds = validation_count * _time_call(ranks, lambda: compute_validation_metrics(train_step))

    if previewer:
        preview_count = schedule.previews.count_after(finished_step)
        seconds += _time_call(ranks, lambda: previewer(None, lambda: None))  # the first step's memory check
        with TemporaryDirectory() as directory:
            preview_path = Path(directory, "preview.mp4")
            seconds += preview_count * _time_call(ranks, lambda: previewer(preview_path, lambda: None))

    seconds += schedule.saves.count_after(finished_step) * _time_call(ranks, checkpoints.writer.copy_to_host)
    last_save_bytes = checkpoints.state_bytes / ranks.count + checkpoints.weights_bytes
    return seconds + last_save_bytes / DISK_BYTES_PER_SECOND


def _measure_host_memory(train_step: TrainStep, checkpoints: CheckpointManager) -> int:
    """Return the peak bytes of RAM that the ranks of the fullest machine use together."""
    local_bytes = psutil.Process().memory_info().rss + checkpoints.writer.export_memory_bytes
    if train_step.ema:  # the weights are held in RAM while their moving average is validated
        local_bytes += sum(get_local_shard(parameter).nbytes for parameter in train_step.optimizer.parameters.values())
    bytes_by_host: Counter[str] = Counter()
    for host, rank_bytes in train_step.ranks.all_gather((socket.gethostname(), local_bytes)):
        bytes_by_host[host] += rank_bytes
    return max(bytes_by_host.values())


def _time_call(ranks: Ranks, function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    _synchronize_ranks(ranks)
    return time.perf_counter() - start_time


def _synchronize_ranks(ranks: Ranks) -> None:
    if ranks.device.type == "cuda":
        torch.cuda.synchronize()
    ranks.barrier()
