"""Moving tensors to and from the GPU, and writing the results, without stalling the GPU."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

import numpy as np
import torch
from torch import Tensor

MAX_PENDING_CALLBACKS = 6


class AsyncCopier:
    """Copies run on separate CUDA streams. The calling thread waits only when the callbacks fall behind."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        is_cuda = device.type == "cuda"
        self._upload_stream = torch.cuda.Stream(device) if is_cuda else None
        self._download_stream = torch.cuda.Stream(device) if is_cuda else None
        self._pool = ThreadPoolExecutor(MAX_PENDING_CALLBACKS)
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._pool.shutdown()
        if error_type is None:
            for future in self._pending:
                future.result()  # raises the callback's error

    def upload(self, pinned: Tensor) -> Tensor:
        """Return a tensor in pinned memory on the device, ready for use on the current stream."""
        if self._upload_stream is None:
            return pinned
        compute_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._upload_stream):
            tensor = pinned.to(self._device, non_blocking=True)
        compute_stream.wait_stream(self._upload_stream)
        tensor.record_stream(compute_stream)
        return tensor

    def download(self, tensors: Sequence[Tensor], callback: Callable[[list[np.ndarray]], None]) -> None:
        """Call `callback` on another thread with the tensors' values, once they are computed and copied."""
        copy_event = None
        if self._download_stream is not None:
            stream = self._download_stream
            copy_event = torch.cuda.Event(blocking=True)
            stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(stream):
                for tensor in tensors:
                    tensor.record_stream(stream)
                tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
                copy_event.record(stream)

        def run_callback() -> None:
            if copy_event is not None:
                copy_event.synchronize()
            callback([tensor.numpy() for tensor in tensors])

        self._pending.append(self._pool.submit(run_callback))
        while len(self._pending) > MAX_PENDING_CALLBACKS:
            self._pending.popleft().result()

    def run_after_callbacks(self, function: Callable[[], None]) -> None:
        """Run `function` on another thread once all callbacks so far have ended, even with an error."""
        earlier_futures = list(self._pending)

        def wait_and_run() -> None:
            wait(earlier_futures)
            function()

        self._pending.append(self._pool.submit(wait_and_run))
