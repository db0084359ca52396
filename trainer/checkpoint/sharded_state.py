"""The tensors of a resumable state: written to `state-N/` in the background, verified and loaded.

Each rank writes its rows of every tensor, also under DDP. So more ranks save faster, and any number can resume.
"""

import math
import shutil
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from cache.io.atomic import write_atomically, write_text
from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError
from stateplay_models.weight_files import NewerFormatError, read_trained_weights, read_weights, write_tensors
from trainer.checkpoint.host_memory import allocate_host_buffers
from trainer.checkpoint.state_record import (
    RECORD_FILE,
    REQUIRED_GROUPS,
    STATE_PREFIX,
    WEIGHTS_GROUP,
    SavedState,
    StateRecord,
    list_states,
    read_state,
)
from trainer.data.prefetch import create_thread_pool
from trainer.optimizer.shards import get_local_shard, is_sharded, select_rank_rows

TensorGroups = dict[str, dict[str, Tensor]]  # by group, then by tensor name
KEPT_STATE_COUNT = 2
PARTIAL_STATE_PREFIX = ".partial-state-"
CLOSE_TIMEOUT_SECONDS = 20  # for the other ranks' files, after this rank has failed
_POLL_SECONDS = 0.02


class TensorKey(NamedTuple):
    group: str
    name: str


def find_corruption(state_path: Path, ranks: Ranks) -> str | None:
    """Return the error message if the state is corrupt. The ranks share the reading, so all must call this."""
    message = None
    try:
        record = read_state(state_path).record
        paths = [path for group in record.groups for path in _list_shard_paths(state_path, group, record.rank_count)]
        with create_thread_pool(len(REQUIRED_GROUPS), "verify") as pool:
            list(pool.map(read_trained_weights, paths[ranks.index :: ranks.count]))
    except NewerFormatError:
        raise
    except UserError as error:
        message = str(error)
    return next(filter(None, ranks.all_gather(message)), None)


def read_shards(state: SavedState, group: str, verify: bool = False) -> dict[str, list[Tensor]]:
    """Return the memory-mapped shards of each tensor in `group`, in rank order."""
    read_file = read_trained_weights if verify else read_weights
    files = [read_file(path) for path in _list_shard_paths(state.path, group, state.record.rank_count)]
    return {name: [file[name] for file in files] for name in files[0]}


def join_shards(shards: list[Tensor], shape: torch.Size) -> Tensor:
    rows = shards[0] if len(shards) == 1 else torch.cat(shards)
    return rows.view(shape)


@torch.no_grad()
def load_state(state: SavedState, groups: TensorGroups, ranks: Ranks) -> None:
    """Copy the state's values into the tensors of `groups`."""
    for group, tensors in groups.items():
        shards_by_name = read_shards(state, group)
        mismatched_names = shards_by_name.keys() ^ tensors.keys()
        if mismatched_names:
            raise UserError(f"The state {state.path} has the missing or unexpected key {min(mismatched_names)}.")
        for name, tensor in tensors.items():
            values = join_shards(shards_by_name[name], tensor.shape)
            if is_sharded(tensor):
                values = select_rank_rows(values, ranks.index, ranks.count)
            get_local_shard(tensor).copy_(values)


def count_bytes(tensors: dict[str, Tensor]) -> int:
    """Return the size of the full tensors, also if they are sharded."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def _get_shard_path(state_path: Path, group: str, rank: int) -> Path:
    return state_path / f"{group}-{rank}.safetensors"


def _list_shard_paths(state_path: Path, group: str, rank_count: int) -> list[Path]:
    return [_get_shard_path(state_path, group, rank) for rank in range(rank_count)]


class StateWriter:
    """Copies a state to host memory, writes it in a background thread, and publishes it by one rename."""

    def __init__(self, directory: Path, groups: TensorGroups, ranks: Ranks, export: Callable[[Path], None]) -> None:
        """`export` is called with each published state of a save step, on rank 0 in the background thread."""
        self._directory = directory
        self._groups = groups
        self._ranks = ranks
        self._export = export
        self._deadline = math.inf  # for the other ranks' files, in time.monotonic()
        # These are views, which stay valid because no tensor is replaced during a run.
        self._local_shards = {
            TensorKey(group, name): self._get_local_shard(tensor)
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
        joins_shards = ranks.is_main and ranks.count > 1
        self.export_memory_bytes = count_bytes(groups[WEIGHTS_GROUP]) if joins_shards else 0

        # Allocate now, so that no save waits for memory, and a run that lacks it fails at the start.
        self._pool = create_thread_pool(1, "save")
        self._host_buffers = self._pool.submit(
            allocate_host_buffers, self._local_shards, ranks.device, self.export_memory_bytes
        )
        self._current_task: Future[Any] = self._host_buffers

    @property
    def error(self) -> Exception | None:
        """The exception of this rank's last background task, if it has failed."""
        if not self._current_task.done():
            return None
        return cast(Exception | None, self._current_task.exception())

    def save(self, record: StateRecord) -> None:
        """Return as soon as the tensors are in host memory. Every rank must call this."""
        self.wait()
        snapshot = replace(record, progress=deepcopy(record.progress))
        self._current_task = self._pool.submit(self._write_state, self.copy_to_host(), snapshot)

    def copy_to_host(self) -> dict[TensorKey, Tensor]:
        buffers = self._host_buffers.result()
        for key, shard in self._local_shards.items():
            buffers[key].copy_(shard, non_blocking=True)
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return buffers

    def wait(self) -> None:
        """Block until all ranks have written, or raise if one has failed. Every rank must call this."""
        while True:
            is_pending = bool(futures.wait([self._current_task], _POLL_SECONDS).not_done)
            any_pending, any_failed = self._ranks.all_reduce_max(is_pending, self.error is not None)
            if any_failed:
                self._raise_failure()
            if not any_pending:
                return

    def close(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + CLOSE_TIMEOUT_SECONDS)
        self._pool.shutdown()

    def _raise_failure(self) -> None:
        local_error = self.error
        self._deadline = 0.0
        messages = self._ranks.all_gather(str(local_error) if local_error else None)
        first_message = next(filter(None, messages), "")
        raise local_error or UserError(f"Another rank could not save: {first_message}")

    def _get_local_shard(self, tensor: Tensor) -> Tensor:
        if is_sharded(tensor):
            return get_local_shard(tensor)
        return select_rank_rows(torch.atleast_1d(tensor.detach()), self._ranks.index, self._ranks.count)

    def _write_state(self, buffers: dict[TensorKey, Tensor], record: StateRecord) -> None:
        step = record.progress.step
        partial_directory = self._directory / f"{PARTIAL_STATE_PREFIX}{step}"
        if self._ranks.is_main:
            self._delete_old_states()  # first, so that the disk never holds more than KEPT_STATE_COUNT
        partial_directory.mkdir(exist_ok=True)
        self._write_shards(buffers, partial_directory)
        if not self._ranks.is_main:
            return

        self._wait_for_all_shards(partial_directory)
        write_text(partial_directory / RECORD_FILE, record.to_text())
        state_path = partial_directory.rename(self._directory / f"{STATE_PREFIX}{step}")
        if record.is_save_step:
            self._export(state_path)

    def _delete_old_states(self) -> None:
        newest_first = list_states(self._directory)[::-1]
        for state_path in newest_first[KEPT_STATE_COUNT - 1 :]:
            # Rename first, so that a kill leaves no incomplete directory with a state's name.
            shutil.rmtree(state_path.rename(self._directory / f"{PARTIAL_STATE_PREFIX}old"))

    def _write_shards(self, buffers: dict[TensorKey, Tensor], directory: Path) -> None:
        def write_group(group: str) -> None:
            tensors = {name: buffers[TensorKey(group, name)] for name in self._groups[group]}
            with write_atomically(_get_shard_path(directory, group, self._ranks.index)) as partial_path:
                write_tensors(tensors, partial_path)

        with create_thread_pool(len(self._groups), "write") as pool:
            list(pool.map(write_group, self._groups))

    def _wait_for_all_shards(self, directory: Path) -> None:
        expected = {path for group in self._groups for path in _list_shard_paths(directory, group, self._ranks.count)}
        while True:
            missing = expected.difference(directory.iterdir())
            if not missing:
                return
            if time.monotonic() > self._deadline:
                raise UserError(f"Another rank did not write {min(missing)}.")
            time.sleep(_POLL_SECONDS)
