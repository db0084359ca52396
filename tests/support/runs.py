"""Running the real commands on a miniature Wan backbone."""

import csv
import json
from functools import partial

import torch
import two_ranks
from processes import run_two_ranks
from safetensors.torch import load_file

from cache import open_cache
from cache.builder import cli as build_cli
from cache.clip_names import resolve_clips
from cache.runtime.ranks import Ranks
from trainer import cli
from trainer.config.inputs import open_run_inputs
from trainer.setup.job import create_job
from trainer.setup.prepare import build_task

PROMPTS = ["A duel.", "NA", ""]
SMALL_TOKENIZER = {"transition_tokenizer_dim": 32, "transition_tokenizer_heads": 4, "transition_tokenizer_layers": 1}
SMALL_STATE = {"latent_state_dim": 32, "latent_state_num_heads": 4, "latent_state_transition_layers": 1}
CONSTANT = {"lr_schedule": "constant"}  # so that a step does not depend on the length of its run
TRAINING_MODES = ["stage1", "stage2", "baseline", "joint"]


def format_arguments(**flags):
    return [text for name, value in flags.items() if value is not None for text in (f"--{name}", str(value))]


def build_cache(videos, cache, backbone, **flags):
    shape = {"num_frames": 9, "height": 32, "width": 64}
    build_cli.main(format_arguments(videos=videos, cache=cache, backbone=backbone, **shape | flags))
    return cache


class World:
    """A cache, with the tokenizer and the checkpoint that later stages read."""

    def __init__(self, cache, tokenizer=None, checkpoint=None):
        self.cache = cache
        self.tokenizer = tokenizer
        self.checkpoint = checkpoint

    def command(self, mode, output, **flags):
        latent_flags = {"tokenizer": self.tokenizer, "preview_steps": 0, **SMALL_STATE}
        flags_by_mode = {
            "stage1": {"cache": self.cache, **SMALL_TOKENIZER},
            "stage2": latent_flags,
            "joint": latent_flags,
            "baseline": {"cache": self.cache, "preview_steps": 0},
            "action_head": {"checkpoint": self.checkpoint},
        }
        short_run = {"max_train_steps": 3, "batch_size": 2, "learning_rate": 1e-3, "warmup_steps": 2, "log_steps": 1}
        return [mode, *format_arguments(output_path=output, **short_run | flags_by_mode[mode] | flags)]

    def train(self, mode, output, **flags):
        cli.main(self.command(mode, output, **flags))
        return output


def create_test_job(command):
    request = cli.parse_request(command)
    return create_job(request, open_run_inputs(request), Ranks())


def create_test_task(command):
    return build_task(create_test_job(command))


def run_sample(**flags):
    cli.main(["sample", *format_arguments(**{"num_inference_steps": 3} | flags)])


def expect_failure(capsys, action, *args, **kwargs):
    """Run a command that must stop with a message, and return the message."""
    try:
        action(*args, **kwargs)
    except SystemExit as exit_error:
        assert exit_error.code
        return capsys.readouterr().err
    raise AssertionError("the command succeeded")


def read_log_lines(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def read_validation_indices(run_directory):
    """The current cache indices of the clips that held_out.csv names."""
    clips = open_cache(json.loads((run_directory / "config.json").read_text())["cache"])
    with (run_directory / "held_out.csv").open(newline="") as file:
        return resolve_clips(clips, [row["clip"] for row in csv.DictReader(file)])


def read_reproducible_metrics(run_directory):
    """Return the logged metrics that a rerun must reproduce, which exclude timing and validation."""
    names = ("step", "total_loss", "video_loss", "transition_loss", "tokenizer_loss", "state_loss", "grad_norm", "lr")
    return [{name: line[name] for name in names} for line in read_log_lines(run_directory)]


def load_weights(run_directory, step):
    checkpoint = run_directory / f"step-{step}.safetensors"
    return (
        load_file(checkpoint)
        if checkpoint.exists()
        else torch.load(run_directory / f"transition_tokenizer-step-{step}.pt")
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def run_on_two_ranks(function_name, *args):
    """Run a function of two_ranks.py in two real processes, over gloo, and return what they printed."""
    function = partial(getattr(two_ranks, function_name), *args)
    results = run_two_ranks(function, function)
    assert [result.exit_code for result in results] == [0, 0], [result.stderr[-4000:] for result in results]
    return "".join(result.stdout for result in results)
