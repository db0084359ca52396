"""The ranks of a cache build or a training run, and their collective operations outside the model."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
lazy from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState

from cache.io.progress import print_line
from cache.runtime.launch import configure_distributed_environment
from stateplay_models.devices import select_device
from stateplay_models.errors import UserError

# While one rank works alone, the others wait in gloo, which leaves the GPU idle and fails at once if a rank dies.
GLOO_TIMEOUT = timedelta(days=20)
NCCL_TIMEOUT = timedelta(hours=1)  # used only inside a step, where a rank lags by at most one compilation
_SUPPORTED_DISTRIBUTED_TYPES = ("NO", "MULTI_GPU", "MULTI_CPU")
_CONNECTION_FAILURE = "The ranks could not connect. Check MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME."
_PEER_FAILURE = "Another rank has exited. See its output for the cause."


class Ranks:
    """This process's rank and device. Every rank must call each collective method, in the same order."""

    def __init__(self, device: str = "auto") -> None:
        self.index = 0
        self.count = 1
        self.core_count = os.process_cpu_count() or 1  # this rank's share of the machine's CPU cores
        self._on_cpu = select_device(device).type == "cpu"
        self._gloo_group: Any = None
        self.is_distributed = configure_distributed_environment()
        if self.is_distributed:
            self._connect()
        self.device = select_device(device)  # after accelerate has selected this rank's GPU
        self.is_main = self.index == 0

    def _connect(self) -> None:
        with _report_communication_errors(_CONNECTION_FAILURE):
            self._state = PartialState(cpu=self._on_cpu, timeout=NCCL_TIMEOUT)
            self._gloo_group = dist.new_group(backend="gloo", timeout=GLOO_TIMEOUT)
        atexit.register(self._destroy_gloo_group)
        self.index = self._state.process_index
        self.count = self._state.num_processes
        local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.core_count = max(1, self.core_count // local_rank_count)

    @cached_property
    def accelerator(self) -> Accelerator:
        # Without bucket views, DDP keeps a second copy of every gradient.
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False, bucket_cap_mb=200)
        return Accelerator(cpu=self._on_cpu, mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp])

    def check_accelerate_config(self) -> None:
        distributed_type = self.accelerator.distributed_type.value
        if distributed_type not in _SUPPORTED_DISTRIBUTED_TYPES:
            raise UserError(
                f"accelerate is configured for {distributed_type}. "
                "Launch with --multi_gpu, and pass --sharding fsdp to the trainer if the model must be sharded."
            )

    def print_main(self, text: str) -> None:
        if self.is_main:
            print_line(text)

    def broadcast[Value](self, value: Value) -> Value:
        """Return rank 0's value on every rank."""
        values = [value]
        if self.is_distributed:
            with _report_communication_errors():
                dist.broadcast_object_list(values, 0, self._gloo_group)
        return values[0]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        values = [value] * self.count
        if self.is_distributed:
            with _report_communication_errors():
                dist.all_gather_object(values, value, self._gloo_group)
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return each value's maximum over the ranks. This runs on the CPU, so it never waits for a GPU."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.is_distributed:
            with _report_communication_errors():
                dist.all_reduce(tensor, dist.ReduceOp.MAX, self._gloo_group)
        return tensor.tolist()

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over the ranks in place, on the training device."""
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def close(self) -> None:
        if self.is_distributed:
            self._state.destroy_process_group()

    def _destroy_gloo_group(self) -> None:
        """Join gloo's threads. One that frees a tensor during interpreter shutdown aborts the process."""
        if dist.is_initialized():
            dist.destroy_process_group(self._gloo_group)
        self._gloo_group = None


@contextmanager
def _report_communication_errors(
    cause: str = _PEER_FAILURE,
) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(f"{cause} ({str(error).splitlines()[0]:.300})") from error
