"""Instrumenting a running command: the times of a method's calls, and a profile of the kernels between them."""

import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

lazy import torch
lazy from torch.autograd import DeviceType

from benchmarks.measurement import WARM_UP_STEPS, get_synchronized_time

PROFILED_CALL_COUNT = 2
MICROSECONDS_PER_SECOND = 1e6


class CallTimes(NamedTuple):
    start: float
    end: float


@contextmanager
def record_calls(
    method_name: str, clock: Callable[[], float] = time.time, before_call: Callable[[], None] | None = None
) -> Iterator[list[CallTimes]]:
    """Patch `module:Class.method`, and yield a list that receives the times of each call."""
    class_name, _, attribute_name = method_name.rpartition(".")
    owner = pkgutil.resolve_name(class_name)
    original_method = getattr(owner, attribute_name)
    calls = []

    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        if before_call:
            before_call()
        start_time = clock()
        result = original_method(*args, **kwargs)
        calls.append(CallTimes(start_time, clock()))
        return result

    with patch.object(owner, attribute_name, call_and_record):
        yield calls


def profile_kernels(method_name: str, function_name: str, *arguments: Any) -> dict[str, float]:
    """Run a function, and return each kernel's fraction of the time between warm calls of a method, largest first.

    On a CPU, the kernels are torch's operators. The rest of the time was spent waiting, or in Python. Copies that
    overlap with kernels can take the sum above 1.
    """
    profiler = torch.profiler.profile()
    call_indices = count()
    boundary_times = []

    def toggle_profiler() -> None:
        call_index = next(call_indices)
        if call_index == WARM_UP_STEPS:
            get_synchronized_time()
            profiler.start()
            boundary_times.append(get_synchronized_time())
        elif call_index == WARM_UP_STEPS + PROFILED_CALL_COUNT:
            boundary_times.append(get_synchronized_time())
            profiler.stop()

    with record_calls(method_name, before_call=toggle_profiler):
        pkgutil.resolve_name(function_name)(*arguments)
    start_time, end_time = boundary_times

    has_gpu = torch.cuda.is_available()
    device_type = DeviceType.CUDA if has_gpu else DeviceType.CPU
    time_fractions = {}
    for event in profiler.key_averages():
        if event.device_type == device_type and not event.is_user_annotation:
            microseconds = event.self_device_time_total if has_gpu else event.self_cpu_time_total
            time_fractions[event.key] = microseconds / MICROSECONDS_PER_SECOND / (end_time - start_time)
    return dict(sorted(time_fractions.items(), key=lambda item: item[1], reverse=True))
