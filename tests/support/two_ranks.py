"""What each of two ranks runs. One pair of processes serves many commands."""

from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from trainer import cli
from trainer.data.video_batches import VideoReader
from trainer.optimizer.shards import get_local_shard
from trainer.training.loop import Loop
from trainer.weights.parameters import get_named_tensors


def train(command_by_name):
    """Run each command, and save each rank's final tensors and its noise as rank-N.pt in the run's directory.

    A list of two commands gives each rank its own. They must fail, and their errors go to NAME-RANK.txt.
    """
    for name, command in command_by_name.items():
        if isinstance(command[0], list):
            run_failing_command(name, command[dist.get_rank()])
        elif command[0] == "evaluate":
            cli.main(command)
        else:
            with record_run(injects_nan=name == "nan") as recorded:
                cli.main(command)
            torch.save(recorded, get_output_directory(command) / f"rank-{dist.get_rank()}.pt")


def get_output_directory(command):
    return Path(command[command.index("--output_path") + 1])


def run_failing_command(name, command):
    error_path = get_output_directory(command).with_name(f"{name}-{dist.get_rank()}.txt")
    with error_path.open("w") as file, redirect_stderr(file), suppress(SystemExit):
        cli.main(command)


@contextmanager
def record_run(injects_nan):
    """With `injects_nan`, rank 1's second training batch has a NaN."""
    recorded = {"noise": []}
    run_loop = Loop.run
    read_batch = VideoReader.__call__

    def run_and_record(loop, label):
        result = run_loop(loop, label)
        tensors = get_named_tensors(loop.objective.model)
        recorded["tensors"] = {name: get_local_shard(tensor).clone() for name, tensor in tensors.items()}
        return result

    def read_and_record(reader, draws):
        batch = read_batch(reader, draws)
        if draws[0].is_training:
            recorded["noise"].append(batch.noise.clone())
            if injects_nan and dist.get_rank() == 1 and len(recorded["noise"]) == 2:
                batch.noise[0, 0, 1, 0, 0] = torch.nan
        return batch

    with patch.object(Loop, "run", run_and_record), patch.object(VideoReader, "__call__", read_and_record):
        yield recorded
