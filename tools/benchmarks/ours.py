"""The measurements of this trainer. Each runs a real command with its default settings, and records its times."""

import shutil
import statistics
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

lazy import torch
lazy import torch.distributed as dist
lazy from torch.distributed.elastic.utils.distributed import get_free_port

from benchmarks import setup
from benchmarks.instrument import record_calls
from benchmarks.jobs import ENCODE, FORWARD
from benchmarks.measurement import (
    WARM_UP_STEPS,
    BenchmarkConfig,
    Measurement,
    compute_mean_interval,
    compute_median_interval,
    get_synchronized_time,
    read_and_reset_peak_gib,
)
from trainer import cli
lazy from benchmarks.interactive import measure_frames_per_second
lazy from trainer.training.metrics import read_metrics

SHORT_RUN_STEPS = WARM_UP_STEPS + 4
BYTES_PER_GIB = 2**30
CUDA_CONTEXT_GIB = 1


def measure_cache_build(bench: BenchmarkConfig) -> Measurement:
    """Measure the seconds per encoded clip."""
    shutil.rmtree(bench.cache, ignore_errors=True)
    with record_calls(ENCODE) as calls:
        setup.build_cache(bench)
    end_times = [call.end for call in calls]
    first_step_seconds = end_times[0] - bench.launch_time
    return Measurement(compute_mean_interval(end_times), read_and_reset_peak_gib(), first_step_seconds)


def measure_stage1(bench: BenchmarkConfig) -> Measurement:
    return _measure_small_model_training(bench, ["stage1"])


def measure_action_head(bench: BenchmarkConfig) -> Measurement:
    return _measure_small_model_training(bench, ["action_head", "--checkpoint", str(bench.checkpoint)])


def measure_stage2(bench: BenchmarkConfig, *flags: str, saves: bool = False) -> Measurement:
    return _measure_dit_training(bench, ["stage2", "--allow_random_tokenizer", *flags], saves)


def measure_causal_stage2(bench: BenchmarkConfig) -> Measurement:
    return measure_stage2(bench, "--chunk_frames", bench.chunk_frames)


def measure_stage2_with_history(bench: BenchmarkConfig) -> Measurement:
    """Each recording is one clip, so every history is padding. That has the same shapes, and saves only the reads."""
    with patch("trainer.setup.history.require_history"):
        return measure_stage2(bench, "--state_history_clips", "4")


def measure_stage2_with_lora(bench: BenchmarkConfig, gpu_memory_gib: int) -> Measurement:
    """Measure with memory limited to what a GPU of `gpu_memory_gib` has left after CUDA's context."""
    if torch.cuda.is_available():
        limit_bytes = (gpu_memory_gib - CUDA_CONTEXT_GIB) * BYTES_PER_GIB
        _, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes))
    return measure_stage2(bench, "--lora_rank", "32")


def measure_stage2_with_ddp(bench: BenchmarkConfig) -> Measurement:
    """Measure one DDP rank with gradient accumulation: the memory of a multi-GPU run, without its communication."""
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    with patch.dict("os.environ", environment, MASTER_PORT=str(get_free_port())):
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        return measure_stage2(replace(bench, steps=SHORT_RUN_STEPS), "--gradient_accumulation_steps", "2")


def measure_joint(bench: BenchmarkConfig) -> Measurement:
    return _measure_dit_training(bench, ["joint", "--allow_random_tokenizer"])


def measure_baseline(bench: BenchmarkConfig) -> Measurement:
    return _measure_dit_training(bench, ["baseline"])


def measure_save_stall(bench: BenchmarkConfig) -> Measurement:
    """Measure the seconds for which a save blocks training, in a Stage 2 run with validation and previews."""
    measurement = measure_stage2(bench, saves=True)
    stall_seconds = measurement.details.pop("save_stall_seconds")
    details = measurement.details | {"step_seconds": measurement.seconds}
    return replace(measurement, seconds=stall_seconds, details=details)


def measure_sampling(bench: BenchmarkConfig) -> Measurement:
    """Measure the seconds per solver step, which is two forward passes: with the prompt and with the negative one."""
    path_flags = ["--checkpoint", str(bench.checkpoint), "--output", str(bench.directory / "sample.mp4")]
    sampler_flags = ["--cfg_scale", "5", "--num_inference_steps", str(SHORT_RUN_STEPS)]
    with record_calls(FORWARD, get_synchronized_time) as calls:
        cli.main(["sample", "--clip", "0", *path_flags, *sampler_flags])
    end_times = [second_pass.end for second_pass in calls[1::2]]
    first_step_seconds = end_times[0] - bench.launch_time
    return Measurement(compute_median_interval(end_times), read_and_reset_peak_gib(), first_step_seconds)


def measure_interactive(bench: BenchmarkConfig) -> Measurement:
    """Measure the seconds per decoded frame."""
    frame_rate = measure_frames_per_second(bench.checkpoint)
    return Measurement(1 / frame_rate, read_and_reset_peak_gib(), details={"frames_per_second": frame_rate})


def _measure_small_model_training(bench: BenchmarkConfig, flags: list[str]) -> Measurement:
    """Without a DiT, a step is too short to time alone, so each logged interval covers several."""
    step_count = bench.steps * bench.steps_per_interval
    return _measure_training(bench, flags, step_count, log_steps=bench.steps_per_interval)


def _measure_dit_training(bench: BenchmarkConfig, flags: list[str], saves: bool = False) -> Measurement:
    """Validation and previews do not affect a step's time, so they run only with `saves`."""
    flags = [*flags, "--batch_size", str(bench.batch_size)]
    if not saves:
        flags += ["--val_fraction", "0", "--preview_steps", "0"]
    return _measure_training(bench, flags, bench.steps, saves=saves)


def _measure_training(
    bench: BenchmarkConfig, flags: list[str], step_count: int, log_steps: int = 1, saves: bool = False
) -> Measurement:
    """Run a training command, and return the median seconds per clip after the warm-up."""
    output_directory = bench.directory / "run"
    shutil.rmtree(output_directory, ignore_errors=True)
    path_flags = ["--cache", str(bench.cache), "--output_path", str(output_directory)]
    schedule_flags = ["--max_train_steps", str(step_count), "--log_steps", str(log_steps), "--val_max_clips", "1"]
    with ExitStack() as stack:
        if not saves:  # a save writes tens of gigabytes
            stack.enter_context(patch("trainer.checkpoint.manager.CheckpointManager.save"))
            stack.enter_context(patch("trainer.checkpoint.manager.CheckpointManager.check_disk_space"))
        save_calls = stack.enter_context(record_calls("trainer.checkpoint.manager:CheckpointManager.save"))
        write_calls = stack.enter_context(record_calls("trainer.checkpoint.sharded_state:StateWriter._write_state"))
        export_calls = stack.enter_context(record_calls("trainer.checkpoint.manager:CheckpointManager._export_weights"))
        step_waits = stack.enter_context(record_calls("trainer.training.step_timing:StepResult.wait"))
        cli.main([*flags, *path_flags, *schedule_flags])

    metric_rows: list[Any] = read_metrics(output_directory)[WARM_UP_STEPS:-1]
    shutil.rmtree(output_directory)
    details = {"data_wait": statistics.fmean(row["data_wait"] for row in metric_rows)}
    if saves:
        details["save_stall_seconds"] = save_calls[0].end - save_calls[0].start
        details["state_written_seconds"] = export_calls[0].start - write_calls[0].start
    seconds_per_clip = 1 / statistics.median(row["clips_per_second"] for row in metric_rows)
    first_step_seconds = step_waits[0].end - bench.launch_time
    return Measurement(seconds_per_clip, read_and_reset_peak_gib(), first_step_seconds, details=details)
