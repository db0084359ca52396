"""A module that its run did not train has no effect."""

import json

import pytest
import torch
from recordings import write_recordings
from runs import CONSTANT, World, build_cache, expect_failure, load_weights, run_sample
from small_models import CPU

from stateplay_models.weight_files import read_description, write_tensors
from trainer.weights.build import load_model
from trainer.weights.metadata import read_metadata
from trainer.weights.policy import Policy


@pytest.fixture(scope="module")
def long_world(tmp_path_factory):
    directory = tmp_path_factory.mktemp("long")
    return World(build_cache(write_recordings(directory / "recordings", 3, 33, (32, 64)), directory / "cache", "tiny"))


def train_without_tokenizer(world, output_directory, **flags):
    defaults = {"cache": world.cache, "use_transition_loss": False, "max_train_steps": 1}
    return world.train("stage2", output_directory, **defaults | flags)


@pytest.mark.parametrize("mode", ["stage2", "joint"])
def test_history_is_rejected_if_every_recording_is_one_clip(world, tmp_path, capsys, mode):
    message = expect_failure(capsys, world.train, mode, tmp_path / "run", state_history_clips=4)
    assert "no clip has history" in message
    assert "--state_history_clips 0" in message
    assert not (tmp_path / "run").exists()


def test_a_corrector_may_be_frozen_only_once_it_is_trained(world, long_world, wan_directory, tmp_path, capsys):
    flags = {"state_history_clips": 1, "trainable_filter": "ffn"}
    assert "freezes at random values" in expect_failure(
        capsys, train_without_tokenizer, long_world, tmp_path / "x", **flags
    )

    parent = train_without_tokenizer(long_world, tmp_path / "parent", state_history_clips=1) / "step-1.safetensors"
    child = train_without_tokenizer(long_world, tmp_path / "child", resume_from_ckpt=parent, **flags)
    assert load_model(child / "step-1.safetensors", CPU, torch.float32).latent_state_rollout.corrector is not None

    short_cache = build_cache(world.recordings, tmp_path / "short", "tiny")
    warm_start = {"cache": short_cache, "resume_from_ckpt": parent}
    assert "no clip has history" in expect_failure(
        capsys, train_without_tokenizer, long_world, tmp_path / "y", **warm_start
    )


def test_an_earlier_run_without_history_resumes_and_its_corrector_is_disabled(world, tmp_path, monkeypatch, capsys):
    flags = {"state_history_clips": 4, **CONSTANT}
    with monkeypatch.context() as patch:
        patch.setattr("trainer.setup.history.require_history", lambda job: None)
        run = world.train("stage2", tmp_path / "run", max_train_steps=1, **flags)
    earlier_checkpoint = tmp_path / "earlier.safetensors"
    description = read_description(run / "step-1.safetensors") | {"state_history_clips": 4}
    write_tensors(load_weights(run, 1), earlier_checkpoint, json.dumps(description))

    capsys.readouterr()
    world.train("stage2", run, max_train_steps=2, **flags)
    assert "no clip has history" in capsys.readouterr().out
    for checkpoint in (earlier_checkpoint, run / "step-2.safetensors"):
        assert read_metadata(checkpoint).state_history_clips == 0
        assert load_model(checkpoint, CPU, torch.float32).latent_state_rollout.corrector is None
        assert Policy(checkpoint, "regression").rollout.corrector is None

    child = world.train("stage2", tmp_path / "child", resume_from_ckpt=earlier_checkpoint, max_train_steps=1)
    assert not any("corrector" in name for name in load_weights(child, 1))


def test_action_guidance_is_rejected_with_a_frozen_null_action(world, tmp_path, capsys):
    run = world.train(
        "stage2", tmp_path / "run", action_dropout_prob=0.5, trainable_filter="button_", max_train_steps=1
    )
    assert not load_weights(run, 1)["null_action.weight"].any()
    flags = {"checkpoint": run / "step-1.safetensors", "clip": 0, "output": tmp_path / "video.mp4"}
    assert "needs a null action" in expect_failure(capsys, run_sample, action_cfg_scale=2, **flags)
    run_sample(**flags)
