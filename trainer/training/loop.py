"""The training loop of every mode: step, log, validate, save.

Reading a step's metrics waits for the GPU. So they are normally read only after the next step has been queued.
"""

from contextlib import closing

from cache.io.progress import create_progress_bar
from stateplay_models.errors import UserError
from trainer.checkpoint.manager import CheckpointManager
from trainer.checkpoint.retention import describe_restart, is_diverging
from trainer.checkpoint.state_record import VALIDATION_STEP_KEY
from trainer.objectives.base import Metrics
from trainer.training.batch_stream import BatchStream
from trainer.training.metrics import MetricsLog, draw_curves
from trainer.training.schedule import Schedule
from trainer.training.step import TrainStep
from trainer.training.step_recorder import StepRecorder
from trainer.training.step_timing import StepResult
from trainer.training.stopping import ShutdownCoordinator
from trainer.training.validation import Previewer, Validator

MAX_CONSECUTIVE_SKIPS = 5


class Loop:
    def __init__(
        self,
        train_step: TrainStep,
        schedule: Schedule,
        checkpoints: CheckpointManager,
        metrics_log: MetricsLog,
        previewer: Previewer | None,
    ) -> None:
        self.train_step = train_step
        self.objective = train_step.objective
        self.ranks = train_step.ranks
        self.schedule = schedule
        self.checkpoints = checkpoints
        self.metrics_log = metrics_log
        self.shutdown = ShutdownCoordinator(self.ranks, train_step.is_sharded, train_step.data.clips.stop_retrying)
        self.validator = Validator(train_step, previewer, self.shutdown, checkpoints.directory)
        self.progress = checkpoints.progress
        self.first_step = self.progress.step + 1
        self._is_state_overdue = False  # on any rank, as of the last vote

    def run(self, label: str) -> int:
        """Train to the last step, and return 0.

        After a signal, save a state and return the signal's number. After a failure, save a state and raise.
        """
        batches = BatchStream(self.train_step, self.progress.step)
        bar = create_progress_bar(label, None, self.schedule.last_step, "step", self.progress.step, self.ranks.is_main)
        self.recorder = StepRecorder(self.train_step, self.progress, batches, bar)
        self.checkpoints.restart_timer()
        with closing(batches), bar, self.shutdown.handle_signals():
            self._run_steps(batches)
            self.checkpoints.save_unsaved_steps()
            self._check_final_loss()
            self.shutdown.vote()  # also a barrier: a launcher kills the other ranks as soon as one exits
        if not self.shutdown.signal_number:
            self.shutdown.raise_failure()
        return self.shutdown.signal_number

    def _run_steps(self, batches: BatchStream) -> None:
        deferred_result = None
        for step in range(self.first_step, self.schedule.last_step + 1):
            result = self._run_step(step, batches)

            if deferred_result:  # the previous step's, now that the GPU has this step to work on
                self._record_step(deferred_result)
                self._log_step(deferred_result.step, {})
                deferred_result = None
            if result is None:
                return
            if not self._should_pause_after(step):
                deferred_result = result
                continue

            self._record_step(result)
            validation_metrics = self._validate_step(step)
            self._log_step(step, validation_metrics)
            self._save_step(step)
            self._visualize_step(step)
            if self.shutdown.is_requested:
                return
            self.recorder.restart_timer()

    def _run_step(self, step: int, batches: BatchStream) -> StepResult | None:
        """Queue an optimizer step. Return None, with the weights unchanged, if any rank could not read its batch."""
        losses = self.train_step.accumulate_gradients(step, batches)
        for error in (batches.error, self.checkpoints.writer.error):
            if error:
                self.shutdown.report_failure(error)
        has_read_failed, self._is_state_overdue = self.shutdown.vote(
            batches.error is not None, self.checkpoints.is_state_overdue
        )
        if has_read_failed:
            return None
        return self.train_step.update_weights(step, losses)

    def _should_pause_after(self, step: int) -> bool:
        """Whether something needs this step's weights or metrics before the next step begins."""
        return (
            step == self.first_step
            or self.schedule.is_validation_step(step)
            or step in self.schedule.saves
            or step in self.schedule.previews
            or self._is_state_overdue
            or self.shutdown.is_requested
        )

    def _record_step(self, result: StepResult) -> None:
        self.recorder.record_step(result)
        if result.step == self.first_step:
            self.ranks.print_main(self.objective.format_shape_report(self.metrics_log.mode))

        skip_count = self.progress.consecutive_skip_count
        if skip_count >= MAX_CONSECUTIVE_SKIPS:
            self.checkpoints.wait()  # the weights to restart from may still be in the export thread
            advice = describe_restart(self.checkpoints.directory, last_finite_step=result.step - skip_count)
            cause = f"{MAX_CONSECUTIVE_SKIPS} steps in a row were not finite, so the run stops."
            self.shutdown.report_failure(UserError(f"{cause} {advice}"))

    def _check_final_loss(self) -> None:
        """Fail a run that diverged too near its end to reach `MAX_CONSECUTIVE_SKIPS`."""
        step = self.progress.step
        if step < self.schedule.last_step or not is_diverging(self.progress):
            return
        self.checkpoints.wait()
        last_finite_step = step - self.progress.consecutive_skip_count
        advice = describe_restart(self.checkpoints.directory, last_finite_step)
        self.shutdown.report_failure(UserError(f"The run ended with a loss that is not finite. {advice}"))

    def _validate_step(self, step: int) -> Metrics:
        if not self.schedule.is_validation_step(step):
            return {}
        metrics = self.validator.validate(step)
        if metrics:
            self.progress.validation_metrics = {VALIDATION_STEP_KEY: step, **metrics}
        return metrics

    def _log_step(self, step: int, validation_metrics: Metrics) -> None:
        if step not in self.schedule.logs and not self.schedule.is_validation_step(step):
            return
        metrics = self.recorder.collect_metrics() | validation_metrics
        sizes = {name: self.objective.sizes[name] for name in self.objective.loss_line_sizes}
        try:
            self.metrics_log.write(step, metrics, sizes)
        except OSError as error:
            self.shutdown.report_failure(error)

    def _save_step(self, step: int) -> None:
        is_save_step = step in self.schedule.saves
        if is_save_step or self._is_state_overdue:
            self.checkpoints.save(export_weights=is_save_step)

    def _visualize_step(self, step: int) -> None:
        """Write a preview and the curves, if they are due."""
        if self.shutdown.is_requested:
            return
        if step in self.schedule.previews:
            self.validator.write_preview(step)
        elif step == self.first_step:
            self.validator.check_preview_memory()
        if step in self.schedule.validations:
            with self.shutdown.allow_interruption():
                if self.ranks.is_main:
                    draw_curves(self.checkpoints.directory)
