"""Reading batches ahead of the training step, and copying them to the device.

Threads suffice: reading, hashing and generating noise all release the GIL, and a clip is read directly into pinned
memory instead of being sent from a worker process.
"""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import torch

from trainer.data.batches import Batch, Reader
from trainer.data.order import Draw


def prefetch_batches(
    read_batch: Reader, micro_batches: Iterable[list[Draw]], device: torch.device, worker_count: int
) -> Generator[Batch]:
    """Yield the batches in order, on the device. Each worker reads one batch ahead."""
    if not worker_count:
        for draws in micro_batches:
            yield read_batch(draws).to(device)
        return

    is_cuda = device.type == "cuda"
    load_batch = partial(_load_to_gpu, read_batch, device, torch.cuda.Stream(device)) if is_cuda else read_batch
    remaining = iter(micro_batches)
    pool = create_thread_pool(worker_count, "prefetch")
    try:
        pending = deque(pool.submit(load_batch, draws) for draws in islice(remaining, worker_count))
        while pending:
            batch = pending.popleft().result()
            next_draws = next(remaining, None)
            if next_draws is not None:
                pending.append(pool.submit(load_batch, next_draws))
            if is_cuda:
                # The copy stream allocated this memory, and must not reuse it while the compute stream reads it.
                for tensor in batch.collect_tensors().values():
                    tensor.record_stream(torch.cuda.current_stream(device))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


def _load_to_gpu(read_batch: Reader, device: torch.device, copy_stream: torch.cuda.Stream, draws: list[Draw]) -> Batch:
    """Read a batch, copy it on `copy_stream`, and wait for the copy without spinning."""
    torch.cuda.set_device(device)  # a new thread starts on GPU 0
    host_batch = read_batch(draws)
    with torch.cuda.stream(copy_stream):
        batch = host_batch.to(device)
    copy_stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
    return batch


def create_thread_pool(thread_count: int, name: str) -> ThreadPoolExecutor:
    """Return a pool whose threads each run torch on one core.

    With a second OpenMP team alive, the main thread's team stops spinning and runs at half its speed.
    """
    torch.get_num_threads()  # fixes the calling thread's own count before the workers change the default
    return ThreadPoolExecutor(thread_count, name, initializer=torch.set_num_threads, initargs=(1,))
