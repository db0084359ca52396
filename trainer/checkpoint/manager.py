"""Saving and restoring a run: its resumable states, and the weights files that are exported from them."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from torch import nn

from cache.report import format_bytes
from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError
from trainer.checkpoint import retention
from trainer.checkpoint.sharded_state import (
    KEPT_STATE_COUNT,
    StateWriter,
    TensorGroups,
    count_bytes,
    join_shards,
    load_state,
    read_shards,
)
from trainer.checkpoint.state_record import EMA_GROUP, WEIGHTS_GROUP, SavedState, StateRecord, list_states, read_state
from trainer.weights.export import WeightsExporter
from trainer.weights.parameters import get_backbone_names, get_named_tensors

MAX_SECONDS_BETWEEN_STATES = 25 * 60
_MIN_STEPS_FOR_TIMED_STATE = 100  # a shorter run is assumed to end within that time


class CheckpointManager:
    """Every rank must call `save`, `save_unsaved_steps`, `restore` and `wait`."""

    def __init__(
        self,
        *,
        model: nn.Module,
        loaded_names: set[str],
        optimizer_groups: TensorGroups,
        record: StateRecord,
        exports: WeightsExporter,
        keep_count: int | None,
        ranks: Ranks,
    ) -> None:
        """The backbone's frozen tensors are not saved, unless they are in `loaded_names` and so differ from it.

        The loop updates `record.progress` in place, and each save stores its current value.
        """
        self.directory = exports.directory
        self.progress = record.progress
        self._exports = exports
        self._keep_count = keep_count
        self._ranks = ranks

        backbone_only_names = get_backbone_names(model) - loaded_names
        self._weights = {
            name: tensor
            for name, tensor in get_named_tensors(model).items()
            if tensor.requires_grad or name not in backbone_only_names
        }
        self._groups = {WEIGHTS_GROUP: self._weights, **optimizer_groups}
        self.weights_bytes = count_bytes(self._weights)
        self.state_bytes = sum(count_bytes(tensors) for tensors in self._groups.values())

        self._record = replace(record, groups=list(self._groups), rank_count=ranks.count)
        self.writer = StateWriter(self.directory, self._groups, ranks, self._export_weights)
        self._saved_step = record.progress.step
        self.restart_timer()

    @property
    def is_state_overdue(self) -> bool:
        """By this rank's clock. The ranks must agree before they act on it."""
        return time.perf_counter() - self._save_time > MAX_SECONDS_BETWEEN_STATES

    def restart_timer(self) -> None:
        self._save_time = time.perf_counter()

    def save(self, export_weights: bool) -> None:
        """Start writing a state of the current step in the background."""
        start_time = time.perf_counter()
        self.writer.save(replace(self._record, is_save_step=export_weights))
        self._saved_step = self.progress.step
        self.restart_timer()
        stall_seconds = self._save_time - start_time
        self._ranks.print_main(f"Saving step {self._saved_step} in the background, after {stall_seconds:.2f} s.")

    def save_unsaved_steps(self) -> None:
        """Write a state if there are steps since the last one, and wait until it is on disk."""
        if self.progress.step > self._saved_step:
            self.save(export_weights=False)
        self.wait()

    def wait(self) -> None:
        self.writer.wait()

    def close(self) -> None:
        self.writer.close()

    def restore(self, state: SavedState, is_finished: bool) -> None:
        """Load the state's tensors, and export its weights if they are missing."""
        load_state(state, self._groups, self._ranks)
        # The run may have been killed between a state and its export, or been shortened to the step where it stopped.
        was_export_due = state.record.is_save_step and state.run_directory == self.directory
        is_exported = all(path.exists() for path in self._exports.list_paths(state.record.progress.step))
        if self._ranks.is_main and (is_finished or was_export_due) and not is_exported:
            self._export_weights(state.path)

    def estimate_disk_bytes(self, save_count: int, step_count: int) -> int:
        """Return the size of the tensors that `step_count` more steps, with `save_count` saves, add to the disk."""
        state_count = save_count if step_count < _MIN_STEPS_FOR_TIMED_STATE else KEPT_STATE_COUNT
        state_count = min(state_count, max(0, KEPT_STATE_COUNT - len(list_states(self.directory))))
        if self._keep_count:
            save_count = min(save_count, retention.count_additional_saves(self.directory, self._keep_count))
        if self._exports.metadata.tokenizer and not self._exports.metadata.dit_digest:
            save_count += 1  # Stage 1 also writes its weights as transition_tokenizer.pt
        return save_count * self.weights_bytes + state_count * self.state_bytes

    def check_disk_space(self, save_count: int, step_count: int) -> None:
        required_bytes = self.estimate_disk_bytes(save_count, step_count)
        free_bytes = self.get_free_disk_bytes()
        if required_bytes > free_bytes:
            raise UserError(
                f"This run will write {format_bytes(required_bytes)} of weights and resumable states, but "
                f"{self.directory} has {format_bytes(free_bytes)} free. Raise --save_steps, set --keep_checkpoints "
                "or choose another --output_path."
            )

    def get_free_disk_bytes(self) -> int:
        """A dry run does not create the directory, so its nearest existing ancestor is measured."""
        existing_directory = next(path for path in (self.directory, *self.directory.parents) if path.exists())
        return shutil.disk_usage(existing_directory).free

    def _export_weights(self, state_path: Path) -> None:
        """Export from the state's files, so that sharded tensors are joined without stalling the GPUs."""
        state = read_state(state_path)
        # Without verification, corrupt values would be exported with a valid digest.
        shards_by_name = read_shards(state, WEIGHTS_GROUP, verify=True)
        if EMA_GROUP in self._groups:
            shards_by_name |= read_shards(state, EMA_GROUP, verify=True)
        tensors = {}
        for name, shards in shards_by_name.items():
            weight = self._weights[name]
            tensors[name] = join_shards(shards, weight.shape).to(weight.dtype)

        progress = state.record.progress
        is_diverging = retention.is_diverging(progress)
        self._exports.write(tensors, progress.step, progress.validation_metrics, is_diverging)
        if self._keep_count and not is_diverging:
            retention.prune_checkpoints(self.directory, self._keep_count, progress.step)
