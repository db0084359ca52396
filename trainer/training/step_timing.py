"""A step's metrics and its end time, collected from the device without synchronizing with it."""

import time

import torch
from torch import Tensor

MILLISECONDS_PER_SECOND = 1000


class DeviceTimer:
    """The time at which the device finishes the work that was queued before this object was created."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """Block until the device has reached this time."""
        if self._event:
            self._event.synchronize()

    def measure_seconds_since(self, earlier: DeviceTimer) -> float:
        """Wait for this time, and return the seconds between `earlier` and it."""
        self.wait()
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / MILLISECONDS_PER_SECOND
        return self._host_seconds - earlier._host_seconds


class StepResult:
    """The scalar metrics of one step, whose copy to the host may still be in progress."""

    def __init__(self, step: int, lr: float, metrics: dict[str, Tensor]) -> None:
        self.step = step
        self.lr = lr
        self._names = list(metrics)
        device_values = torch.stack([value.float() for value in metrics.values()])
        self._host_values = device_values.to("cpu", non_blocking=True)
        self.end = DeviceTimer(device_values.device)

    def wait(self) -> dict[str, float]:
        """Block until the step has finished, and return its metrics."""
        self.end.wait()
        return dict(zip(self._names, self._host_values.tolist(), strict=True))
