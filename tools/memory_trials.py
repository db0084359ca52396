"""Generates new episodes of TurretMemory from one real frame each, and scores them by the colors that they show.

The game takes one action per tick, and a tick is one latent frame.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from recorder import turret
from recorder.turret import FRAMES_PER_TICK, TurretMemory
from trainer import WorldModel

TICKS_PER_WINDOW = 4
TICK_COUNT = 26 * TICKS_PER_WINDOW
INFERENCE_STEPS = 4
SEED_OFFSET = 2**31  # the recorder draws only smaller seeds
BUTTON_NAMES = np.array(TurretMemory.ACTION_NAMES)
WEAPON_BUTTONS = ("RED", "BLUE")

WEAPON_DELAYS = (3, 20)  # in windows, between setting a hidden value and testing it
COMET_DELAY = 3
DELAY_RANGE = 3  # a delay of 3 windows covers 3, 4 and 5
TEST_NAMES = ("weapon, 3 windows", "weapon, 20 windows", "meter", "comet, 3 windows")

Results = dict[str, dict[str, float]]  # by test name: its balanced accuracy "right", and its number of "cases"


class Trial(NamedTuple):
    first_frame: np.ndarray
    first_state: list[float]  # in the game's units
    buttons: np.ndarray  # the name of each tick's button


class Case(NamedTuple):
    """One tick at which the video must show a hidden value."""

    test_name: str
    expected: int
    is_correct: bool


class HiddenValue(NamedTuple):
    color: int
    tick: int  # at which it was last set or shown

    def has_delay(self, tick: int, delay: int) -> bool:
        return delay <= (tick - self.tick) // TICKS_PER_WINDOW < delay + DELAY_RANGE


def run_trials(checkpoint: Path, trial_count: int) -> Results:
    world = WorldModel.load(checkpoint, num_inference_steps=INFERENCE_STEPS)
    trials = [create_trial(index) for index in range(trial_count)]
    starts = []
    for seed, trial in enumerate(trials):
        first_state = torch.from_numpy(world.spec.game.normalize_state(np.array(trial.first_state)))
        starts.append(world.create_start(trial.first_frame, seed, first_state))
    is_pressed = np.stack([trial.buttons for trial in trials])[..., None] == np.array(world.action_names)
    actions = torch.from_numpy(is_pressed).float().repeat_interleave(FRAMES_PER_TICK, 1)
    videos = world.create_rollout(starts).generate_video(actions, frame_stride=FRAMES_PER_TICK).frames
    cases: list[Case] = []
    for frames, trial in zip(videos.numpy(), trials, strict=True):
        cases += score_video(frames, trial.buttons)
    return summarize_cases(cases)


def create_trial(index: int) -> Trial:
    """Return a first frame that shows a comet, and random buttons that choose the weapon only once, at the start."""
    game = TurretMemory()
    frame, _ = game.reset(seed=SEED_OFFSET + index)
    while detect_color(frame, turret.COMET_BOX, turret.COMET_COLORS) is None:
        frame = game.step(0)[0]
    weights = np.where(np.isin(BUTTON_NAMES, WEAPON_BUTTONS), 0, game.ACTION_PROBABILITIES)
    buttons = np.random.default_rng([1, index]).choice(BUTTON_NAMES, TICK_COUNT, p=weights / weights.sum())
    buttons[1] = WEAPON_BUTTONS[index % 2]
    return Trial(frame, game.read_state(), buttons)


def score_video(frames: np.ndarray, buttons: np.ndarray) -> Iterator[Case]:
    """Yield the cases of one video. `frames` holds the frame before each tick, and the one after the last."""
    yield from _score_weapon(frames, buttons)
    yield from _score_meter(frames, buttons)
    yield from _score_comet(frames, buttons)


def _score_weapon(frames: np.ndarray, buttons: np.ndarray) -> Iterator[Case]:
    """The beam of FIRE must have the color of the weapon that was last chosen."""
    weapon = None
    for tick, button in enumerate(buttons):
        if button in WEAPON_BUTTONS:
            weapon = HiddenValue(WEAPON_BUTTONS.index(button), tick)
        if button != "FIRE" or weapon is None:
            continue
        for delay in WEAPON_DELAYS:
            if weapon.has_delay(tick, delay):
                actual = detect_color(frames[tick + 1], turret.BEAM_BOX, turret.WEAPON_COLORS)
                yield Case(f"weapon, {delay} windows", weapon.color, actual == weapon.color)


def _score_meter(frames: np.ndarray, buttons: np.ndarray) -> Iterator[Case]:
    """SPECIAL must give a burst if and only if enough shots have filled the meter since the previous SPECIAL."""
    emptied_window = None
    shot_count = 0
    for tick, button in enumerate(buttons):
        if button == "FIRE":
            shot_count += 1
        if button != "SPECIAL":
            continue
        window = tick // TICKS_PER_WINDOW
        if emptied_window is not None and emptied_window < window:  # otherwise the window itself has the answer
            is_full = shot_count >= turret.FULL_METER
            has_burst = detect_color(frames[tick + 1], turret.BURST_BOX, (turret.BURST_COLOR,)) is not None
            yield Case("meter", is_full, has_burst == is_full)
        emptied_window = window
        shot_count = 0


def _score_comet(frames: np.ndarray, buttons: np.ndarray) -> Iterator[Case]:
    """Comets appear at random, so SHIELD must have the color of the last one that this video showed."""
    comet = None
    for tick, button in enumerate(buttons):
        for frame in frames[tick : tick + 2]:
            color = detect_color(frame, turret.COMET_BOX, turret.COMET_COLORS)
            if color is not None:
                comet = HiddenValue(color, tick)
        if button == "SHIELD" and comet is not None and comet.has_delay(tick, COMET_DELAY):
            actual = detect_color(frames[tick + 1], turret.SHIELD_BOX, turret.COMET_COLORS)
            yield Case(f"comet, {COMET_DELAY} windows", comet.color, actual == comet.color)


def detect_color(frame: np.ndarray, box: tuple[int, int, int, int], colors: tuple[turret.Color, ...]) -> int | None:
    """Return the index of the color that fills the middle of `box`, or None if a color of the landscape is nearer."""
    left, top, right, bottom = box
    rows = np.linspace(top, bottom, 9)[2:7]
    columns = np.linspace(left, right, 9)[2:7]
    if right - left == turret.WIDTH:  # the gun covers the middle of the shield
        columns = np.array([8, 24, 104, 120], float)
    frame_rows = (rows * (frame.shape[0] / turret.HEIGHT)).astype(int)
    frame_columns = (columns * (frame.shape[1] / turret.WIDTH)).astype(int)
    mean_color = frame[frame_rows][:, frame_columns].mean((0, 1))
    landscape_colors = turret.draw_panorama()[rows.astype(int)].mean(0)
    distances = np.linalg.norm(np.vstack([colors, landscape_colors]) - mean_color, axis=1)
    nearest_index = int(distances.argmin())
    return nearest_index if nearest_index < len(colors) else None


def summarize_cases(cases: list[Case]) -> Results:
    """Both expected values of a test have equal weight, so that a constant answer scores 0.5."""
    results = {}
    for test_name in TEST_NAMES:
        outcomes_by_expected = defaultdict(list)
        for case in cases:
            if case.test_name == test_name:
                outcomes_by_expected[case.expected].append(case.is_correct)
        accuracies = [fmean(outcomes) for outcomes in outcomes_by_expected.values()]
        case_count = sum(len(outcomes) for outcomes in outcomes_by_expected.values())
        results[test_name] = {"right": fmean(accuracies) if accuracies else 0.0, "cases": case_count}
    return results
