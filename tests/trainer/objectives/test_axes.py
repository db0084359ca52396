"""Axes through training, sampling and policies."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from recordings import write_frames, write_recordings, write_rows
from runs import (
    CONSTANT,
    World,
    assert_identical,
    build_cache,
    expect_failure,
    load_weights,
    read_log_lines,
    run_sample,
)

from cache import open_cache
from trainer.weights.build import load_model
from trainer.weights.metadata import require_metadata
from trainer.weights.policy import load_policy

AXES = "dx:delta,x:level"


def add_axes(recordings, speed=30):
    for seed, path in enumerate(sorted(recordings.glob("recording*.csv"))):
        table = pd.read_csv(path)
        random = np.random.default_rng(seed)
        table["dx"] = random.normal(0, speed, len(table))
        table["x"] = random.uniform(-1, 1, len(table))
        table.to_csv(path, index=False)
    return recordings


@pytest.fixture(scope="module")
def axes_world(wan_directory, tmp_path_factory):
    """A cache with buttons and axes, and its tokenizer."""
    directory = tmp_path_factory.mktemp("axes")
    recordings = add_axes(write_recordings(directory / "x", 6, 9, (32, 64)))
    world = World(build_cache(recordings, directory / "cache", wan_directory, axes=AXES))
    world.tokenizer = world.train("stage1", directory / "stage1") / "transition_tokenizer.pt"
    return world


@pytest.mark.parametrize("mode", ["stage2", "joint", "baseline"])
def test_every_mode_reads_the_axes_and_samples_from_them(axes_world, mode, tmp_path):
    checkpoint = (
        axes_world.train(mode, tmp_path / "run", action_dropout_prob=0.3, preview_steps=3) / "step-3.safetensors"
    )
    assert require_metadata(checkpoint).spec.game.axes == open_cache(axes_world.cache).spec.game.axes
    videos = []
    for index, (dx, x) in enumerate([(0, 0), (50, 0), (0, 1)]):
        header = ["LEFT", "RIGHT", "JUMP", "dx", "x", "clock", "health"]
        table = write_rows(tmp_path / "x.csv", header, [[0, 0, 0, dx, x, 1, 1]] * 9)
        output = tmp_path / f"{index}.mp4"
        run_sample(checkpoint=checkpoint, clip=0, actions=table, output=output, draw_buttons=False, action_cfg_scale=2)
        videos.append(output.read_bytes())
    assert len(set(videos)) == 3


def test_a_run_from_before_the_axes_resumes_and_a_warm_start_adds_them(wan_directory, tmp_path, capsys):
    recordings = add_axes(write_recordings(tmp_path / "x", 6, 9, (32, 64)))
    world = World(build_cache(recordings, tmp_path / "cache", wan_directory))
    flags = {"cache": world.cache, "use_transition_loss": "false", **CONSTANT}
    uninterrupted = world.train("stage2", tmp_path / "uninterrupted", max_train_steps=4, **flags)
    old_checkpoint = world.train("stage2", tmp_path / "half", max_train_steps=2, **flags) / "step-2.safetensors"
    build_cache(recordings, world.cache, wan_directory, axes=AXES)
    assert_identical(
        load_weights(world.train("stage2", old_checkpoint.parent, max_train_steps=4, **flags), 4),
        load_weights(uninterrupted, 4),
    )
    run_sample(checkpoint=old_checkpoint, clip=0, output=tmp_path / "x.mp4")

    no_update_flags = {"learning_rate": 1e-30, "max_train_steps": 1, **flags}
    new_checkpoint = (
        world.train("stage2", tmp_path / "new_checkpoint", resume_from_ckpt=old_checkpoint, **no_update_flags)
        / "step-1.safetensors"
    )
    clips = open_cache(world.cache)
    flows = []
    for path in (old_checkpoint, new_checkpoint):
        model = load_model(path, torch.device("cpu"), torch.float32)
        inputs = clips[0]["input_latents"][None].float(), torch.tensor([500.0]), None
        flows.append(model(*inputs, clips.read_actions(0, model.actions.axes)[None])["pred_video"])
    assert model.actions.size == 5
    torch.testing.assert_close(*flows)

    faster_cache = build_cache(
        add_axes(shutil.copytree(recordings, tmp_path / "y"), 900), tmp_path / "faster_cache", wan_directory, axes=AXES
    )
    assert open_cache(faster_cache).spec.game.axes[0].scale > 10 * clips.spec.game.axes[0].scale
    tuned = world.train(
        "stage2", tmp_path / "tuned", resume_from_ckpt=new_checkpoint, **no_update_flags | {"cache": faster_cache}
    )
    assert require_metadata(tuned / "step-1.safetensors").spec.game.axes == clips.spec.game.axes
    build_cache(tmp_path / "y", faster_cache, wan_directory, axes="dx:delta:100000,x:level")
    flags = no_update_flags | {"cache": faster_cache, "resume_from_ckpt": new_checkpoint}
    assert "would saturate" in expect_failure(capsys, world.train, "stage2", tmp_path / "saturated", **flags)
    build_cache(recordings, world.cache, wan_directory, axes="dx:delta,x:delta")
    assert "the axis x:level:-1:1:0" in expect_failure(
        capsys, run_sample, checkpoint=new_checkpoint, clip=0, output=tmp_path / "y.mp4"
    )
    assert "the axis x:level" in expect_failure(
        capsys, world.train, "stage2", new_checkpoint.parent, resume_from_ckpt=old_checkpoint, **no_update_flags
    )


def test_a_diffusion_head_flicks_left_or_right_and_never_takes_their_mean(tmp_path):
    """The game has one axis and no button. Run with `pytest -s` to see the counts."""
    random = np.random.default_rng(0)
    directory = tmp_path / "x"
    for index in range(4):
        write_frames(directory / f"{index}.mp4", [np.full((32, 32, 3), 60 + 4 * index, np.uint8)] * 1601)
        flicks = (random.choice([-30, 30], 400) + random.normal(0, 2, 400)).repeat(4)
        write_rows(directory / f"{index}.csv", ["dx"], flicks[:, None].tolist())
    game = World(build_cache(directory, tmp_path / "cache", "tiny", num_frames=17, width=32, axes="dx:delta"))
    flags = {"cache": game.cache, "use_transition_loss": "false", "action_dropout_prob": 0.5}
    game.checkpoint = game.train("stage2", tmp_path / "stage2", **flags) / "step-3.safetensors"
    assert np.isfinite(read_log_lines(game.checkpoint.parent)[-1]["total_loss"])
    run = game.train("action_head", tmp_path / "head", max_train_steps=2000, batch_size=32, log_steps=500)
    policy = load_policy(run / "step-2000.safetensors", game.checkpoint)
    condition = policy.compute_conditions(open_cache(game.cache)[0]["input_latents"][None], torch.zeros(1, 2, 1))[:, 0]
    signed = policy.head.sample(condition.repeat(1000, 1), valid=(torch.arange(8) < 4)[:, None])[:, 0]
    dx = policy.actions.from_signed(signed)
    print(json.dumps({"left": int((dx < -15).sum()), "right": int((dx > 15).sum()), "smallest": dx.abs().min().item()}))
    assert 350 < (dx < 0).sum() < 650
    assert dx.abs().min() > 15
