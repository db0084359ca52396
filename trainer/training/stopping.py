"""Stopping all ranks at the same point after a signal, the launcher's death, or a failure on any rank."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]

# A launcher forwards only some signals. The others kill it, and its ranks then get another parent process.
_HAS_LAUNCHER = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
_INITIAL_PARENT_PID = os.getppid()


class ShutdownRequested(Exception):
    """Aborts validation or a preview after a stop request."""


class ShutdownCoordinator:
    """Each rank records its signals and failures locally. All ranks learn of them at the next `vote`."""

    def __init__(self, ranks: Ranks, is_model_sharded: bool, on_request: Callable[[], None]) -> None:
        """`on_request` is called as soon as this rank knows of a stop request, to end operations that block."""
        self._ranks = ranks
        self._is_model_sharded = is_model_sharded
        self._on_request = on_request
        self._local_signal = 0
        self._local_error: Exception | None = None
        # The result of the last vote, which is the same on every rank.
        self.signal_number = 0
        self._has_failed = False

    @property
    def is_requested(self) -> bool:
        return self.signal_number != 0 or self._has_failed

    def report_failure(self, error: Exception) -> None:
        if self._local_error is None:
            self._local_error = error

    def vote(self, *conditions: bool) -> list[bool]:
        """Exchange stop requests. Every rank must call this. It runs on the CPU, and never waits for a GPU.

        Returns, for each of `conditions`, whether it holds on any rank. They share the one all-reduce.
        """
        local_signal = self._local_signal
        if not local_signal and _HAS_LAUNCHER and os.getppid() != _INITIAL_PARENT_PID:
            local_signal = signal.SIGTERM
        has_failed_locally = self._local_error is not None
        signal_number, has_failed, *results = self._ranks.all_reduce_max(local_signal, has_failed_locally, *conditions)
        self.signal_number = signal_number
        self._has_failed = bool(has_failed)
        if self.is_requested:
            self._on_request()
        return [bool(result) for result in results]

    def abort_if_requested(self) -> None:
        """Vote, and exit `allow_interruption` on a stop request. A launcher kills ranks 30 s after a signal."""
        self.vote()
        if self.is_requested:
            raise ShutdownRequested

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Turn an exception on any rank into a stop request. The closing vote also waits for the slowest rank."""
        try:
            yield
        except ShutdownRequested:
            return  # all ranks have just voted
        except Exception as error:
            if self._is_model_sharded and not isinstance(error, UserError | OSError):
                raise  # the other ranks may be waiting for this rank's shards, and would never vote
            self.report_failure(error)
        self.vote()

    def raise_failure(self) -> None:
        """If any rank has failed, raise on every rank. Every rank must call this."""
        if not self._has_failed:
            return
        messages = self._ranks.all_gather(str(self._local_error) if self._local_error else None)
        failed_rank = next(rank for rank, message in enumerate(messages) if message is not None)
        raise self._local_error or UserError(f"Rank {failed_rank} failed: {messages[failed_rank]}")

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Record stop signals instead of terminating."""

        def record_signal(signal_number: int, frame: object) -> None:
            self._local_signal = signal_number
            self._on_request()

        previous_handlers = {}
        for stop_signal in STOP_SIGNALS:
            is_ignored_by_nohup = stop_signal.name == "SIGHUP" and signal.getsignal(stop_signal) == signal.SIG_IGN
            if not is_ignored_by_nohup:
                previous_handlers[stop_signal] = signal.signal(stop_signal, record_signal)
        try:
            yield
        finally:
            if self.signal_number and self._ranks.is_distributed:
                # srun --kill-on-bad-exit sends SIGTERM to the other ranks as soon as one exits. Its status, 143,
                # would replace 128 + signal_number, from which the batch script decides whether to requeue.
                previous_handlers[signal.SIGTERM] = signal.SIG_IGN
            for stop_signal, handler in previous_handlers.items():
                signal.signal(stop_signal, handler)
