"""The memory game, its scoring, and the command that compares models on it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from processes import run_python
lazy import compare_memory
lazy import memory_trials

from cache.runtime.flags import run_command
from cache.video.frames import fit_frames
from recorder.turret import FRAMES_PER_TICK, TurretMemory
from stateplay_models.backbones.tiny import PixelDecoder, PixelEncoder
from stateplay_models.errors import UserError


@pytest.mark.parametrize("forgets", [False, True])
def test_the_scoring_credits_the_real_game_and_not_one_that_forgets(forgets):
    cases = []
    encoder = PixelEncoder(torch.device("cpu"))
    decoder = PixelDecoder(torch.device("cpu"))
    random = np.random.default_rng(0)
    for number in range(24):
        game, buttons = TurretMemory(), memory_trials.create_trial(number).buttons
        frames = [game.reset(seed=number)[0]]
        for tick, button in enumerate(buttons):
            if forgets and tick % memory_trials.TICKS_PER_WINDOW == 0 and not game._remaining_comet_ticks:
                game._weapon, game._comet, game._meter = random.integers([2, 2, 4]).tolist()
            frames += [game.step(game.ACTION_NAMES.index(button))[0] for _ in range(FRAMES_PER_TICK)]
        video = decoder.decode(encoder.encode(fit_frames(torch.from_numpy(np.stack(frames)), 64, 64, "stretch")))
        cases += memory_trials.score_video(video[::FRAMES_PER_TICK].numpy(), buttons)
    for result in memory_trials.summarize_cases(cases).values():
        assert result["cases"] > 20 and (result["right"] < 0.72 if forgets else result["right"] == 1)


def test_no_frame_shows_the_state_until_a_button_uses_it():
    frames_by_state = {}
    for buttons in (("RED", "NOOP", "NOOP"), ("BLUE", "FIRE", "NOOP")):
        game = TurretMemory()
        game.reset(seed=0)
        *_, frame = (
            game.step(game.ACTION_NAMES.index(button))[0] for button in buttons for _ in range(FRAMES_PER_TICK)
        )
        frames_by_state[tuple(game.read_state())] = frame.tobytes()
    assert len(frames_by_state) == 2 and len(set(frames_by_state.values())) == 1


def test_the_command_trains_and_tests_every_model(tmp_path, monkeypatch):
    monkeypatch.setattr("compare_memory.run_python", run_python)
    flags = ["--output", str(tmp_path), "--episodes", "1", "--steps", "1", "--trials", "1"]
    run_command(compare_memory.Settings, compare_memory.main, flags)
    results = json.loads((tmp_path / "seed-0/memory.json").read_text())
    assert len(results) == 5 and all(tests["meter"]["cases"] for tests in results.values())
    assert list(pd.read_csv(tmp_path / "recordings/episode-00000.csv"))[-3:] == ["weapon", "meter", "comet"]
    assert compare_memory.is_results_file(tmp_path / "seed-0/memory.json")


def test_a_users_file_is_not_overwritten(tmp_path):
    (tmp_path / "seed-0").mkdir()
    (tmp_path / "seed-0/memory.json").write_text('{"gigabytes": 64}')
    with pytest.raises(UserError, match=r"memory\.json exists"):
        compare_memory.main(compare_memory.Settings(output=str(tmp_path)))
