"""Action heads on a world model's latent state."""

import json
import shutil

import numpy as np
import pytest
import torch
from recordings import GAME, write_frames, write_recordings, write_rows, write_table
from runs import World, build_cache, expect_failure, read_log_lines, read_validation_indices, run_sample

from cache import open_cache
from cache.recordings.clip_tables import read_clip_table
from stateplay_models.action_space import ActionSpace
from trainer.objectives.action_head import slice_action_chunks
from trainer.weights.policy import Policy, load_policy

GOOD_MOVES = {True: [(1, 0, 0), (0, 1, 0)], False: [(1, 0, 1), (0, 1, 1)]}  # by whether the image is bright


def test_targets_are_the_next_actions_as_signs_and_end_with_the_clip():
    targets, valid = slice_action_chunks(
        ActionSpace(("A",)).to_signed(torch.tensor([1.0, 0, 1, 0])[None, :, None])
    )  # the last latent frame has no action
    assert [chunk[inside].tolist() for chunk, inside in zip(targets[0, :, :, 0], valid, strict=True)] == [
        [1, -1, 1],
        [-1, 1],
        [1],
    ]


def test_a_condition_never_holds_the_actions_that_it_predicts(world):
    policy, latents, actions = Policy(world.checkpoint, "diffusion"), torch.randn(1, 48, 1, 2, 4), torch.zeros(1, 6, 3)
    before = policy.compute_conditions(latents, actions)
    actions[0, 2:] = 1
    assert (policy.compute_conditions(latents, actions) != before).any(2)[0].tolist() == [
        False,
        False,
        False,
        True,
        True,
    ]


def test_a_head_trains_without_the_backbone_and_its_table_replays(wan_directory, tmp_path, capsys):
    backbone = shutil.copytree(wan_directory, tmp_path / "wan")
    recordings = write_recordings(tmp_path / "recordings", 4, 21, (32, 64))
    for table in recordings.glob("recording*.csv"):
        write_table(table, np.eye(3, dtype=int).repeat(10, 0)[:21] * (np.arange(21) % 10 == 0)[:, None])
    local_world = World(build_cache(recordings, tmp_path / "cache", backbone, num_frames=21, action_hold_window=10))
    flags = {"cache": local_world.cache, "use_transition_loss": "false"}
    local_world.checkpoint = (
        local_world.train("stage2", tmp_path / "stage2", save_steps=2, **flags) / "step-3.safetensors"
    )
    shutil.rmtree(backbone)
    policy = local_world.train("action_head", tmp_path / "head", max_train_steps=200) / "step-200.safetensors"

    flags = {"checkpoint": local_world.checkpoint, "clip": 0, "backbone": wan_directory}
    run_sample(**flags, policy=policy, output=tmp_path / "played.mp4")
    run_sample(**flags, actions=tmp_path / "played.actions.csv", output=tmp_path / "replayed.mp4")
    assert (tmp_path / "played.mp4").read_bytes() == (tmp_path / "replayed.mp4").read_bytes()
    buttons = read_clip_table(tmp_path / "played.actions.csv", open_cache(local_world.cache).spec).buttons
    assert (buttons[1:10] != buttons[0]).any()  # a hold window of 10 could not express this

    flags["checkpoint"] = local_world.checkpoint.with_name("step-2.safetensors")
    assert "another checkpoint's latent state" in expect_failure(
        capsys, run_sample, **flags, policy=policy, output=tmp_path / "x.mp4"
    )


def test_a_checkpoint_without_a_latent_state_is_rejected(world, tmp_path, capsys):
    baseline = world.train("baseline", tmp_path / "baseline") / "step-3.safetensors"
    assert "no latent state" in expect_failure(
        capsys, world.train, "action_head", tmp_path / "head", checkpoint=baseline
    )


def write_scripted_recordings(directory):
    """It jumps in the dark and not in the light, and at each step goes left or right at random."""
    random, rows = np.random.default_rng(0), []
    for index in range(160):
        bright = index % 2 == 0
        image = random.integers(60, size=(32, 32, 3), dtype=np.uint8) + np.uint8(170 * bright)
        write_frames(directory / f"{index}.mp4", [image] * 17)
        moves = np.array(GOOD_MOVES[bright])[random.integers(2, size=4)]
        write_table(directory / f"{index}.csv", moves.repeat(4, 0), state=False)
        rows.append([f"{index}.mp4", f"{index}.csv"])
    write_rows(directory / "metadata.csv", ["video", "action"], rows)
    (directory / "game.json").write_text(json.dumps(GAME))
    return directory


def test_diffusion_takes_both_good_moves_where_regression_blends_them(tmp_path):
    """Run with `pytest -s` to see the figures."""
    game = World(
        build_cache(
            write_scripted_recordings(tmp_path / "recordings"),
            tmp_path / "cache",
            "tiny",
            num_frames=17,
            width=32,
            val_fraction=0.2,
        )
    )
    flags = {"cache": game.cache, "use_transition_loss": "false", "log_steps": 100}
    game.checkpoint = game.train("stage2", tmp_path / "stage2", max_train_steps=20, **flags) / "step-20.safetensors"
    clips, results = open_cache(game.cache), {}
    for head in ("diffusion", "regression"):
        run = game.train("action_head", tmp_path / head, head=head, max_train_steps=800, batch_size=16, log_steps=800)
        policy, last = load_policy(run / "step-800.safetensors", game.checkpoint), read_log_lines(run)[-1]
        first_latents = torch.stack([clips[i]["input_latents"] for i in read_validation_indices(run)])
        bright = first_latents.float().mean((1, 2, 3, 4)) > 0
        conditions = policy.compute_conditions(first_latents, torch.zeros(len(bright), 2, 3))[:, 0]
        left, right, jump = policy.head.sample(conditions.repeat(25, 1), valid=(torch.arange(8) < 4)[:, None])[:, 0].T
        results[head] = {
            "loss": last["val_action_loss"],
            "shuffled": last["val_action_loss_shuffled_state"],
            "follows the image": ((jump < 0) == bright.repeat(25)).float().mean().item(),
            "left": ((left > 0.5) & (right < -0.5)).float().mean().item(),
            "right": ((left < -0.5) & (right > 0.5)).float().mean().item(),
        }
        results[head]["blended"] = 1 - results[head]["left"] - results[head]["right"]
    print(json.dumps(results, indent=1))
    diffusion, regression = results.values()
    assert diffusion["shuffled"] > 1.3 * diffusion["loss"]
    assert diffusion["follows the image"] > 0.95
    assert diffusion["left"] == pytest.approx(0.5, abs=0.15) == diffusion["right"]
    assert diffusion["blended"] < 0.05
    assert regression["blended"] > 0.8
