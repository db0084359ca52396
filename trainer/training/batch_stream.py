"""The training batches of one rank, in a form that lets a failed read stop all ranks cleanly."""

import time

from stateplay_models.errors import UserError
from trainer.data.batches import Batch
from trainer.data.prefetch import prefetch_batches
from trainer.training.step import TrainStep


class BatchStream:
    """After a failed read it repeats the last batch, because the other ranks wait for this one inside the step.

    The loop must then discard that step's gradients.
    """

    def __init__(self, train_step: TrainStep, finished_step_count: int) -> None:
        draws = train_step.data.iterate_micro_batches(finished_step_count)
        worker_count = train_step.settings.dataset_num_workers
        self._batches = prefetch_batches(train_step.read_batch, draws, train_step.ranks.device, worker_count)
        self._last_batch: Batch | None = None
        self.error: Exception | None = None
        self.total_wait_seconds = 0.0

    def __iter__(self) -> BatchStream:
        return self

    def __next__(self) -> Batch:
        if self.error is None:
            self._read_batch()
        assert self._last_batch is not None
        return self._last_batch

    def close(self) -> None:
        self._batches.close()

    def _read_batch(self) -> None:
        start_time = time.perf_counter()
        try:
            self._last_batch = next(self._batches)
        except (UserError, OSError) as error:
            if self._last_batch is None:
                raise
            self.error = error
        self.total_wait_seconds += time.perf_counter() - start_time
