"""Turning the results of finished steps into the run's progress and the lines of its log."""

import math
from statistics import fmean

import torch
from tqdm import tqdm

from trainer.checkpoint.state_record import TrainingProgress
from trainer.objectives.base import Metrics
from trainer.training.batch_stream import BatchStream
from trainer.training.step import TrainStep
from trainer.training.step_timing import DeviceTimer, StepResult


class StepRecorder:
    def __init__(
        self, train_step: TrainStep, progress: TrainingProgress, batches: BatchStream, progress_bar: tqdm
    ) -> None:
        self._ranks = train_step.ranks
        self._global_batch_size = train_step.data.global_batch_size
        self._progress = progress
        self._batches = batches
        self._progress_bar = progress_bar
        self._metric_names: list[str] = []
        self._learning_rate = 0.0
        self._step_seconds: list[float] = []  # of each step since the last log line
        self._logged_wait_seconds = 0.0
        self.restart_timer()

    def restart_timer(self) -> None:
        """Exclude the time since the last recorded step from the throughput."""
        self._timer = DeviceTimer(self._ranks.device)

    def record_step(self, result: StepResult) -> None:
        """Wait until the device has finished the step, and add it to the progress."""
        metrics = result.wait()
        was_applied = metrics.pop("applied")
        self._metric_names = list(metrics)
        self._learning_rate = result.lr
        self._step_seconds.append(result.end.measure_seconds_since(self._timer))
        self._timer = result.end
        self._progress_bar.update()

        self._progress.step = result.step
        if was_applied:
            self._progress.consecutive_skip_count = 0
            self._progress.unlogged_metrics.append(metrics)
        else:
            self._progress.consecutive_skip_count += 1
            self._ranks.print_main(
                f"Step {result.step} was skipped on every rank: its loss ({metrics['total_loss']}) or "
                f"gradient norm ({metrics['grad_norm']}) is not finite."
            )

    def collect_metrics(self) -> Metrics:
        """Return the mean metrics and the throughput of the steps since the last call."""
        applied_steps = self._progress.unlogged_metrics
        self._progress.unlogged_metrics = []
        if applied_steps:
            means = {name: fmean(metrics[name] for metrics in applied_steps) for name in self._metric_names}
        else:
            means = dict.fromkeys(self._metric_names, math.nan)
        return means | {"lr": self._learning_rate} | self._collect_throughput()

    def _collect_throughput(self) -> Metrics:
        seconds = sum(self._step_seconds)
        clips_per_second = len(self._step_seconds) * self._global_batch_size / seconds
        wait_seconds = self._batches.total_wait_seconds - self._logged_wait_seconds
        self._step_seconds = []
        self._logged_wait_seconds = self._batches.total_wait_seconds
        self._progress_bar.set_postfix_str(f"{clips_per_second:.2f} clips/s", refresh=False)

        throughput = {"clips_per_second": clips_per_second, "data_wait": min(1.0, wait_seconds / seconds)}
        if self._ranks.device.type == "cuda":
            throughput["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return throughput
