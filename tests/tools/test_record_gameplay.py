import runpy
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pandas as pd
import pytest
from recordings import make_numbered_frame, read_frame_number

from cache import open_cache
from cache.builder import cli as build_cli
from cache.io.input_file import InputFile
from cache.video.probe import probe_video
from cache.video.read import read_frames

main = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "record_gameplay.py"))["main"]


class Echo(gymnasium.Env):
    """Its screen shows the last action, as a number."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}
    observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, space, render_mode):
        self.action_space, self.render_mode = space, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.steps = 0
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.shown, self.steps = int(np.ravel(action) @ (1 << np.arange(np.size(action)))), self.steps + 1
        return 0, 0.0, self.steps == 120, False, {}

    def render(self):
        return make_numbered_frame(self.shown)


class AtariEcho(Echo):
    def get_action_meanings(self):
        return ["NOOP", "UP", "FIRE", "UPFIRE"]


def run_recorder(output, *flags):
    main(["--output", str(output), *map(str, flags)])


def read_first_episode(directory):
    file = InputFile.from_path(directory / "episode-00000.mp4")
    info = probe_video(file)
    return np.stack([*read_frames(file, info, range(info.frame_count))]), pd.read_csv(directory / "episode-00000.csv")


@pytest.mark.parametrize(
    ("kind", "space", "value_by_button"),
    [
        (Echo, gymnasium.spaces.Discrete(3, start=5), {"ACTION_0": 5, "ACTION_1": 6, "ACTION_2": 7}),
        (Echo, gymnasium.spaces.MultiBinary(3), {"BUTTON_0": 1, "BUTTON_1": 2, "BUTTON_2": 4}),
        (AtariEcho, gymnasium.spaces.Discrete(4), {"UP": 1, "FIRE": 2}),
    ],
)
def test_a_rows_buttons_lead_to_the_next_frame_and_are_held(tmp_path, monkeypatch, kind, space, value_by_button):
    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", kind, kwargs={"space": space})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    run_recorder(tmp_path, "--env", spec.id, "--episodes", 1)
    frames, table = read_first_episode(tmp_path)
    actions = (table @ pd.Series(value_by_button)).to_numpy()
    assert len(frames) == len(table) == 121
    assert [read_frame_number(frame) for frame in frames[1:]] == actions[:-1].tolist()
    changes = np.flatnonzero(np.diff(actions))
    assert len(changes) >= 3 and np.diff(changes).min() >= 4


def test_vizdoom_gives_a_directory_that_builds_with_no_flags_and_leaves_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_recorder("played", "--episodes", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["played"]
    frames, table = read_first_episode(tmp_path / "played")
    assert len(frames) == len(table) < 2100 and frames[-1].mean() > 10 and table.health.iloc[-1] > 0

    # Turning left moves the far wall to the right.
    wall = frames[:, 30:48].mean((1, 3))
    shifts = np.arange(-8, 9)
    errors = [np.abs(np.roll(wall[:-1], shift, 1) - wall[1:])[:, 50:110].mean(1) for shift in shifts]
    moved = shifts[np.argmin(errors, 0)]
    assert np.mean(np.sign(moved) == (table.TURN_LEFT - table.TURN_RIGHT)[:-1]) > 0.8

    build_cli.main(["--videos", "played", "--backbone", "tiny"])
    clips = open_cache("outputs/cache")
    assert clips.spec.game.buttons == ("TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD") and clips.spec.fps == 35
    health = clips.spec.game.denormalize_state(clips.read_state(1).numpy())
    assert health[:, 0] == pytest.approx(table.health[100:201].to_numpy(), abs=1e-3)


def test_the_seed_decides_the_recording_and_nothing_is_overwritten(tmp_path, capsys):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_recorder(tmp_path / name, "--episodes", 1, "--max_frames", 40, "--seed", seed)
    a, b, c = (read_first_episode(tmp_path / name)[0] for name in "abc")
    assert len(a) == 40 and np.array_equal(a, b) and not np.array_equal(a, c)
    with pytest.raises(SystemExit):
        run_recorder(tmp_path / "a", "--episodes", 1)
    assert "not an empty directory" in capsys.readouterr().err and np.array_equal(
        read_first_episode(tmp_path / "a")[0], a
    )


@pytest.mark.parametrize(
    ("env", "expected_message"), [("Words-v0", "binary and continuous actions"), ("Nothing-v0", "Cannot start")]
)
def test_an_unsuitable_environment_is_rejected(tmp_path, capsys, monkeypatch, env, expected_message):
    spec = gymnasium.envs.registration.EnvSpec("Words-v0", Echo, kwargs={"space": gymnasium.spaces.Text(5)})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(SystemExit):
        run_recorder(tmp_path / "x", "--env", env)
    assert expected_message in capsys.readouterr().err and not (tmp_path / "x").exists()


def test_shards_hold_the_same_recordings_as_files(tmp_path):
    caches = []
    for name, flags in (("files", []), ("100% shards", ["--shards", "2"])):
        main(["--output", str(tmp_path / name), "--episodes", "3", "--max_frames", "12", *flags])
        shape = ["--backbone", "tiny", "--num_frames", "9"]
        build_cli.main(["--videos", str(tmp_path / name), "--cache", str(tmp_path / f"{name}.cache"), *shape])
        caches.append([record.digest for record in open_cache(tmp_path / f"{name}.cache").records])
    assert sorted(path.name for path in (tmp_path / name).iterdir()) == [
        "game.json",
        "shard-000000.tar",
        "shard-000001.tar",
    ]
    assert caches[0] == caches[1] and len(caches[0]) == 3


def test_a_mixed_space_gives_buttons_levels_and_deltas_as_the_game_got_them(tmp_path, monkeypatch):
    spaces, received_actions = gymnasium.spaces, []
    box = spaces.Box(np.float32([0, -np.inf]), np.float32([0.3, np.inf]))
    space = spaces.Dict(keys=spaces.Tuple([spaces.MultiBinary(1), spaces.MultiDiscrete([2, 3])]), sticks=box)

    class Mixed(Echo):
        def step(self, action):
            assert space.contains(action)
            (fire,), (first, second) = action["keys"]
            received_actions.append([fire, *np.eye(2)[first], *np.eye(3)[second], *action["sticks"]])
            return 0, 0.0, len(received_actions) == 96, False, {}

    spec = gymnasium.envs.registration.EnvSpec("Mixed-v0", Mixed, kwargs={"space": space})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    run_recorder(tmp_path / "played", "--env", spec.id, "--episodes", 1)
    build_cli.main(["--videos", str(tmp_path / "played"), "--cache", str(tmp_path / "cache"), "--backbone", "tiny"])
    clips = open_cache(tmp_path / "cache")
    assert [axis.kind for axis in clips.spec.game.axes] == ["level", "delta"]
    assert clips.read_actions(0)[:-1].numpy() == pytest.approx(np.array(received_actions), rel=1e-6)


def test_mouse_look_moves_the_view_in_proportion(tmp_path):
    run_recorder(tmp_path, "--env", "VizdoomDefendLine-v1", "--mouse_look", "--episodes", 1, "--max_frames", 120)
    frames, table = read_first_episode(tmp_path)
    wall, shifts = frames[:, :55].mean(3), np.arange(-12, 13)
    wall /= wall.mean((1, 2), keepdims=True)  # a shot lights the room
    errors = [np.abs(np.roll(wall[:-1], shift, 2) - wall[1:])[..., 20:140].mean((1, 2)) for shift in shifts]
    assert list(table)[:2] == ["ATTACK", "TURN_LEFT_RIGHT_DELTA"]
    degrees = table.TURN_LEFT_RIGHT_DELTA[:-1]
    expected = -degrees * 80 * np.pi / 180  # in pixels, for a view of 90 degrees on 160
    assert np.median(np.abs(shifts[np.argmin(errors, 0)] - expected)[degrees.abs() > 0.8]) < 0.5
