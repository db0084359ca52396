"""The trials of long rollouts, and their measure of turning."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import World, build_cache

from cache.io.output_images import require_replaceable_image
from recorder.record import record_gameplay
from recorder.turret import Turret
from stateplay_models.errors import UserError


@pytest.fixture(scope="module")
def trials():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools/rollout_trials.py"))


@pytest.mark.parametrize("speed", [-5, -1.25, 0, 2.5])
def test_turning_is_measured_exactly_on_the_real_game(trials, speed):
    game = Turret(mouse_look=True)
    frames = [game.reset(seed=0)[0], *(game.step((1, [speed]))[0] for _ in range(16))]
    assert trials["measure_turn_speed"](torch.from_numpy(np.stack(frames[::4]))) == speed


def test_the_trials_score_both_ends_and_each_speed(trials, tmp_path, capsys):
    record_gameplay(tmp_path / "x", "Turret-v0", 3, 65, 0, "", None, True)
    world = World(build_cache(tmp_path / "x", tmp_path / "cache", "tiny", val_fraction=0.3))
    run = world.train("stage2", tmp_path / "run", cache=world.cache, use_transition_loss="false")
    trials["main"](trials["Settings"](checkpoint=run / "step-3.safetensors", output=tmp_path, seconds=1, videos=2))
    printed = capsys.readouterr().out
    assert printed.count("axis_following") == 2 and printed.count(" px,") == 5
    with Image.open(tmp_path / "rollout.gif") as animation:
        assert animation.n_frames == 6
    require_replaceable_image(tmp_path / "rollout.gif")


def test_a_users_animation_is_not_overwritten(trials, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "rollout.gif")
    with pytest.raises(UserError, match=r"rollout\.gif exists"):
        trials["main"](trials["Settings"](checkpoint="unused", output=tmp_path))
