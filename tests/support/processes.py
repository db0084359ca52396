"""Running functions in real processes that are forked from a server which has already imported torch."""

import multiprocessing
import os
import runpy
import socket
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

lazy from accelerate.commands import launch

PRELOADED_MODULES = [
    "trainer.cli",
    "trainer.run",
    "trainer.setup.small_models",
    "cache.builder.run",
    "cache.builder.encode",
    "stateplay_models.backbones.tiny",
    "accelerate.commands.launch",
    "torch._dynamo",
    "trainer.setup.world_models",
    "zarr",
]
TIMEOUT_SECONDS = 240


class ProcessResult(NamedTuple):
    exit_code: int | None  # None after a timeout, and negative after a fatal signal
    stdout: str
    stderr: str


class ForkedProcess:
    """`function` must be importable, or a partial of such a function. `environment` is added to this process's."""

    def __init__(self, function, environment, output_directory):
        if "forkserver" in multiprocessing.get_all_start_methods():
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(PRELOADED_MODULES)
        else:
            context = multiprocessing.get_context("spawn")
        self._output_paths = [output_directory / "stdout", output_directory / "stderr"]
        for path in self._output_paths:
            path.touch()
        arguments = (function, os.environ | environment, self._output_paths)
        self.process = context.Process(target=_run_in_child, args=arguments)
        self.process.start()

    def wait(self, timeout=TIMEOUT_SECONDS):
        self.process.join(timeout)
        stdout, stderr = (path.read_text(encoding="utf-8") for path in self._output_paths)
        return ProcessResult(self.process.exitcode, stdout, stderr)


@contextmanager
def start_process(function, environment=None):
    with TemporaryDirectory() as directory:
        child = ForkedProcess(function, environment or {}, Path(directory))
        try:
            yield child
        finally:
            child.process.kill()
            child.process.join()


def run_two_ranks(first_function, second_function):
    """Start two ranks as srun does, with no launcher to kill a survivor, and return their results."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(find_free_port())}
    with (
        start_process(first_function, step | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}) as first,
        start_process(second_function, step | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}) as second,
    ):
        return [first.wait(), second.wait()]


def run_accelerate_launch(arguments):
    sys.argv = ["accelerate", *arguments]
    launch.main()


def run_python(*arguments, log_path=None):
    """Run `python SCRIPT ...` or `python -m MODULE ...` without a cold start, and require that it succeeds."""
    with start_process(partial(_run_as_main, [str(argument) for argument in arguments])) as child:
        result = child.wait()
    assert result.exit_code == 0, result.stderr[-4000:]
    if log_path:
        log_path.write_text(result.stdout + result.stderr)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)


def _run_as_main(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _run_in_child(function, environment, output_paths):
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), output_paths, strict=True):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    with patch("trainer.training.loop.draw_curves"):  # it takes longer than a short run
        function()
