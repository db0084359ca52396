"""Faults to inject into a training run. Those that patch permanently are for child processes only."""

import atexit
import os
import signal
import sys
import time
import weakref
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist

from cache.runtime import ranks
from trainer import cli, run
from trainer.checkpoint import sharded_state
from trainer.checkpoint.manager import CheckpointManager
from trainer.training.loop import Loop

SHORT_NCCL_TIMEOUT_SECONDS = 3


def call_before_step(step, action, set_attribute=setattr):
    """In the test process, pass monkeypatch.setattr as `set_attribute`."""
    run_step = Loop._run_step

    def call_and_run_step(loop, current_step, batches):
        if current_step == step:
            action()
        return run_step(loop, current_step, batches)

    set_attribute(Loop, "_run_step", call_and_run_step)


def train_with_faults(command, *faults):
    for inject_fault in faults:
        inject_fault()
    cli.main(command)


def raise_from(target, error):
    """Make the function with the dotted name `target` raise `error`."""
    patch(target, side_effect=error).start()


def kill_while_saving(step):
    write_tensors = sharded_state.write_tensors

    def write_and_kill(tensors, path):
        write_tensors(tensors, path)
        if path.parent.name.endswith(f"state-{step}") and "updates" in tensors:
            os.kill(os.getpid(), signal.SIGKILL)

    sharded_state.write_tensors = write_and_kill


def shorten_nccl_timeout():
    ranks.NCCL_TIMEOUT = timedelta(seconds=SHORT_NCCL_TIMEOUT_SECONDS)


def delay_download_tracker_and_export():
    for owner, name in ((run, "build_task"), (run, "MetricsLog"), (CheckpointManager, "_export_weights")):
        setattr(owner, name, _add_delay(getattr(owner, name)))


def report_freed_groups_at_exit():
    group_references = []
    create_group = dist.new_group

    def create_and_record_group(**options):
        group = create_group(**options)
        group_references.append(weakref.ref(group))
        return group

    def print_report():
        print("freed:", [reference() is None for reference in group_references], file=sys.stderr, flush=True)

    dist.new_group = create_and_record_group
    atexit.register(print_report)


def _add_delay(function):
    def call_after_delay(*args):
        time.sleep(SHORT_NCCL_TIMEOUT_SECONDS + 1)
        return function(*args)

    return call_after_delay
