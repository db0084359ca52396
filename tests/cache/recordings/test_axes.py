"""Axes keep their sums and averages, in every layout. The oracles are plain loops."""

import json
import tarfile
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import (
    EVENT_ORIGIN,
    list_starts,
    make_vpt_row,
    write_events,
    write_json_lines,
    write_numbered_video,
    write_rows,
)

from cache import open_cache
from cache.inspection import cli as inspect_cli
from cache.recordings.action_tables import ActionTable
from cache.recordings.alignment import align_table
from cache.recordings.minecraft import VPT
from cache.video.timeline import select_frames
from cache.video.timing import measure_timing
from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import Axis

SPACE = ActionSpace((), (Axis("dx", "delta"), Axis("x", "level")))
RATES = st.sampled_from([10, 12, 20, 24, 25, 30, 35, 60, Fraction(30000, 1001)])
REPEATABLE = {"derandomize": True, "database": None, "deadline": None, "max_examples": 200}
AXES = ("--axes", "mouse_dx:delta,mouse_dy:delta")


def align_axes(rate, fps, shown, values, offset, times=None):
    timeline = select_frames(measure_timing(np.array(shown), 1 / float(rate), float(rate)), fps and float(fps))
    table = ActionTable("", SPACE, np.zeros((len(values), 0), np.uint8), axes=values, times=times, offset=offset)
    return align_table(table, timeline).axes, timeline


def compute_mean_level(times, levels, start, end):
    ends = [*times[1:], np.inf]
    areas = (level * max(0, min(b, end) - max(a, start)) for a, b, level in zip(times, ends, levels, strict=True))
    return sum(areas) / (end - start)


@settings(**REPEATABLE)
@given(st.integers(20, 60), RATES, st.none() | RATES, st.integers(-3, 3), st.sets(st.integers(3, 15), max_size=2))
def test_a_tables_deltas_sum_to_the_sources_and_its_levels_keep_their_average(count, rate, fps, offset, dropped):
    values = np.random.default_rng(count).uniform(-1, 1, (count, 2)) * [300, 1]
    shown = [frame for frame in range(count) if frame not in dropped]
    axes, timeline = align_axes(rate, fps, shown, values, offset)
    edges = np.append(shown, count)[timeline.frames]
    sums = [sum(values[r, 0] for r in range(count) if a <= r + offset < b) for a, b in pairwise(edges)]
    assert axes[:, 0] == pytest.approx(sums, abs=1e-3)
    assert axes[:, 0].sum() == pytest.approx(values[max(0, -offset) : count - offset, 0].sum(), abs=1e-2)
    times, levels = (np.arange(count + 2) + offset) / float(rate), [*values[:, 1], values[-1, 1], 0]
    spans = pairwise(timeline.start_times)
    assert axes[:, 1] == pytest.approx([compute_mean_level(times, levels, a, b) for a, b in spans], abs=1e-5)


@settings(**REPEATABLE)
@given(st.integers(20, 40), RATES, st.none() | RATES, st.integers(-3, 3), st.sets(st.integers(3, 15), max_size=2))
def test_a_logs_deltas_keep_their_sum_and_its_levels_their_average(count, rate, fps, offset, dropped):
    rng = np.random.default_rng(count)
    duration = count / float(rate)
    times = np.sort(rng.uniform(0, duration, 300))
    values = rng.uniform(-1, 1, (300, 2))
    axes, timeline = align_axes(rate, fps, [f for f in range(count) if f not in dropped], values, offset, times)
    times = times + offset / float(rate)
    values[:, 0] *= (times >= 0) & (times < duration)
    at_the_ends = (np.abs(times) < 0.002) | (np.abs(times - duration) < 0.002)  # where a millisecond decides
    assert abs(axes[:, 0].sum() - values[:, 0].sum()) <= at_the_ends.sum() + 1e-3
    average = np.average(axes[:, 1], weights=np.diff(timeline.start_times))
    assert average == pytest.approx(compute_mean_level(times, values[:, 1], 0, timeline.start_times[-1]), abs=1e-5)


def test_a_fast_mouses_events_stay_in_their_own_frames():
    values = np.random.default_rng(0).integers(-9, 9, (1000, 2)) * [1.0, 0]
    axes, _ = align_axes(20, None, range(20), values, 0, np.arange(1000) / 1000)
    assert axes[:, 0].tolist() == values[:, 0].reshape(20, 50).sum(1).tolist()


def draw_action_rows(seed=0, frames=33):
    """Return rows of forward, attack, mouse_dx and mouse_dy."""
    rng = np.random.default_rng(seed)
    return np.hstack([rng.integers(2, size=(frames, 2)), rng.integers(-40, 40, (frames, 2))])


def write_layout(directory, layout, rows):
    """Write a recording of `rows` in `layout`, and return its --buttons."""
    directory.mkdir(parents=True)
    video = directory / "x.mp4"
    names = ["forward", "attack", "mouse_dx", "mouse_dy"]
    values = rows.tolist()
    if layout == "csv":
        write_rows(directory / "x.csv", names, values)
    elif layout == "npy":
        np.save(directory / "x.npy", rows.astype(np.float32))
    elif layout == "vpt":
        write_json_lines(
            directory / "x.jsonl", [make_vpt_row("w" * w, [0] * a, [], x, y) for w, a, x, y in values + values[:3]]
        )
    elif layout == "flat":
        write_json_lines(
            directory / "x.jsonl",
            [{"forward": w, "attack": a, "camera": [y * 0.15, x * 0.15]} for w, a, x, y in values],
        )
    elif layout == "lerobot":
        video = directory / "videos/observation.images.screen/chunk-000/file-000.mp4"
        (directory / "data/chunk-000").mkdir(parents=True)
        columns = {"action": list(rows.astype(np.float32)), "frame_index": range(len(rows)), "episode_index": 0}
        pd.DataFrame(columns).to_parquet(directory / "data/chunk-000/file-000.parquet")
    else:
        video = directory / "recording.mp4"
        events = [(-0.4, "START", []), (0, "VIDEO_START", []), (len(rows) / 20, "END", [])]
        for frame, (w, a, x, y) in enumerate(values):
            events += [(frame / 20, "KEYBOARD", [87, bool(w)]), (frame / 20, "MOUSE_BUTTON", [1, bool(a)])]
            events += [(frame / 20 + 0.01, "MOUSE_MOVE", [x - 3, 0]), (frame / 20 + 0.04, "MOUSE_MOVE", [3, y])]
        write_events(directory / "inputs.csv", [events[i] for i in np.random.default_rng(0).permutation(len(events))])
        (directory / "metadata.json").write_text(json.dumps({"game_exe": "game.exe"}))
    write_numbered_video(video, len(rows))
    return "W,MOUSE_1" if layout == "events" else "forward,attack"


@pytest.mark.parametrize("layout", ["npy", "vpt", "flat", "lerobot", "events"])
@pytest.mark.parametrize("flags", [(), ("--fps", 8, "--action_offset", -1), ("--fps", 30)])
def test_the_same_play_gives_the_same_cache_in_every_layout_in_a_directory_or_a_shard(build, tmp_path, layout, flags):
    rows = draw_action_rows()
    reference_buttons = write_layout(tmp_path / "reference", "csv", rows)
    expected = build.with_name("expected")(tmp_path / "reference", "--buttons", reference_buttons, *AXES, *flags)
    assert flags or expected.read_actions(1).tolist() == rows[8:17].tolist()
    buttons = write_layout(tmp_path / "other", layout, rows)
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(tmp_path / "other", "session")
    for source in ("other", "shard.tar"):
        clips = build.with_name(f"{source}.cache")(tmp_path / source, "--buttons", buttons, *AXES, *flags)
        assert "not read" not in build.output and len(clips) == len(expected)
        assert clips.spec.game.axes == expected.spec.game.axes
        for index in range(len(clips)):
            torch.testing.assert_close(clips.read_actions(index)[:-1], expected.read_actions(index)[:-1])


@pytest.mark.parametrize(
    ("layout", "buttons", "axes", "order", "scale"),
    [
        ("vpt", VPT.buttons, ("mouse_dx", "mouse_dy"), [2, 3], 1),
        ("flat", ("forward", "attack"), ("camera_pitch", "camera_yaw"), [3, 2], 0.15),
        ("events", ("MOUSE_1", "W"), ("mouse_dx", "mouse_dy"), [2, 3], 1),
    ],
)
def test_layouts_that_name_their_actions_need_no_flag(build, tmp_path, layout, buttons, axes, order, scale):
    rows = draw_action_rows()
    write_layout(tmp_path / "x", layout, rows)
    clips = build(tmp_path / "x")
    assert clips.spec.game.action_names == (*buttons, *axes)
    assert clips[0]["axis_action"].numpy() == pytest.approx(rows[:9, order] * scale)


def test_vpts_stuck_attack_and_its_wheel(build, video_directory):
    rows = [make_vpt_row(buttons=[0], new=[0] * (row in (0, 5)), hotbar=3 + 2 * (row > 2)) for row in range(9)]
    write_json_lines(write_numbered_video(video_directory / "x.mp4", 9).with_suffix(".jsonl"), rows)
    held = dict(zip(VPT.buttons, build(video_directory)[0]["keyboard_action"].T.tolist(), strict=True))
    assert held.pop("attack") == [0] * 5 + [1] * 4 and held.pop("hotbar.6") == [0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert not any(map(any, held.values()))


def test_vpt_buttons_stored_as_text_are_not_read_as_unpressed(build, video_directory):
    write_json_lines(
        write_numbered_video(video_directory / "x.mp4", 9).with_suffix(".jsonl"), [make_vpt_row(buttons=["0"])] * 9
    )
    assert "mouse.buttons, row 0 is ['0'], but must be a list of whole numbers" in build.expect_failure(video_directory)


def test_extra_vpt_lines_are_rejected_beside_a_video_of_another_rate(build, video_directory):
    write_json_lines(
        write_numbered_video(video_directory / "x.mp4", 9, fps=10).with_suffix(".jsonl"), [make_vpt_row()] * 18
    )
    assert "18 rows, but the video has 9" in build.expect_failure(video_directory)


def test_an_event_log_starts_with_what_is_held_and_leaves_out_frames_without_labels(build, video_directory):
    write_numbered_video(video_directory / "recording.mp4", 40)
    held = {"inputs": {"keyboard": [32], "mouse": [], "gamepads": {"0": {"digital": [4]}}}}
    events = [(-1, "START", held), (-0.5, "MOUSE_MOVE", [99, 99]), (0, "VIDEO_START", []), (0.25, "HOOK_START", [])]
    events += [(0.375, "GAMEPAD_AXIS", [1, -0.5, 0]), (0.4, "KEYBOARD", [32, False]), (0.41, "SCROLL", [120])]
    write_events(video_directory / "inputs.csv", [*events, (1.2, "END", [])])
    clips = build(video_directory)
    assert [record.start_frame for record in clips.records] == [5, 13]
    actual = dict(zip(clips.spec.game.action_names, clips.read_actions(0)[:5].T.tolist(), strict=True))
    assert actual == {
        **{"PAD_4": [1] * 5, "SPACE": [1, 1, 1, 0, 0], "mouse_dx": [0] * 5, "mouse_dy": [0] * 5},
        **{"scroll": [0, 0, 0, 120, 0], "pad_axis_1": [0, 0, -0.25, -0.5, -0.5]},
    }
    build(video_directory, "--buttons", "space")
    assert "inputs PAD_4, mouse_dx, mouse_dy, pad_axis_1, scroll are not among" in build.output
    assert "has no JUMP" in build.expect_failure(video_directory, "--buttons", "JUMP")


@pytest.mark.parametrize(
    ("events", "expected_message"),
    [
        ([(0.1, "MOUSE_MOVE", [1, "x"])], "event_args, row 0 (line 2)"),
        ([(0.1, "MOUSE_MOVE", [1, float("nan")])], "event_args, row 0 (line 2)"),
        ([(0.1, "GAMEPAD_AXIS", [1, 1.5])], "row 0 (line 2) sets pad_axis_1 to 1.5"),
        ([(0.1, "GAMEPAD_AXIS", [1, 1, 0]), (0.2, "GAMEPAD_AXIS", [1, 1, 1])], "the gamepads 0 and 1"),
        ([(0, "FOCUS", []), (0.1, "KEY_BOARD", [87, True])], "event_type, row 1 (line 3) is 'KEY_BOARD'"),
        ([(999 * EVENT_ORIGIN, "KEYBOARD", [87, True])], "must be in seconds"),
    ],
)
def test_a_bad_event_fails_its_recording(build, video_directory, events, expected_message):
    write_numbered_video(video_directory / "recording.mp4", 9)
    write_events(video_directory / "inputs.csv", [*events, (0, "VIDEO_START", []), (0.45, "END", [])])
    assert expected_message in build.expect_failure(video_directory)


@pytest.mark.parametrize(
    ("cell", "expected_message"), [("nan", "'nan'"), ("left", "'left'"), ("", "empty"), (1.2, "from -1 to 1")]
)
def test_a_bad_cell_fails_its_recording_alone_and_is_named(build, video_directory, cell, expected_message):
    for tag, name in enumerate(("good", "bad")):
        write_numbered_video(video_directory / f"{name}.mp4", 9, tag)
        write_rows(
            video_directory / f"{name}.csv", ["dx", "x"], [[2, cell if tag and row == 4 else 0.5] for row in range(9)]
        )
    message = build.expect_failure(video_directory, "--axes", "dx:delta,x:level")
    assert "bad.csv: column x, row 4" in message and expected_message in message
    (clip,) = open_cache(build.path)
    assert clip["axis_action"].tolist() == [[2, 0.5]] * 9 and "keyboard_action" not in clip


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("x.npy", "a pickle"),
        ("x.actions.pt", "unsupported format .pt"),
        ("x.mcap", "unsupported format .mcap"),
        ("x.bk2", "unsupported format .bk2"),
        ("x.json", "GameFactory"),
    ],
)
def test_other_layouts_beside_a_video_are_rejected_by_name(build, video_directory, name, expected_message):
    write_numbered_video(video_directory / "x.mp4", 9)
    (video_directory / name).write_text(json.dumps({"actions": {"0": {"ws": 2}}}))
    if name == "x.npy":
        np.save(video_directory / name, {"keyboard": np.zeros((9, 2))})
    assert expected_message in build.expect_failure(video_directory) and expected_message in build.expect_failure(
        video_directory, "--buttons", "A"
    )


def test_an_arrays_columns_are_named_in_order(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 9)
    np.save(video_directory / "x.npy", np.array([[7, 0.5, 1]] * 9))
    assert "3 values in each row, but the game names 1" in build.expect_failure(video_directory, "--buttons", "A")
    game = {"buttons": ["A"], "axes": [{"name": "x", "kind": "level"}], "array_columns": ["clock", "x", "A"]}
    (video_directory / "game.json").write_text(json.dumps(game))
    assert build(video_directory).read_actions(0).tolist() == [[1, 0.5]] * 9


def test_levels_hold_for_a_window_and_deltas_do_not(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 9)
    write_rows(video_directory / "x.csv", ["dx", "x"], rows := [[5, 1], [0, 0], [1, 0]] * 3)
    flags = "--axes", "dx:delta,x:level", "--action_hold_window", 3
    assert build(video_directory, *flags).read_actions(0).tolist() == [[5, 1], [0, 1], [1, 1]] * 3
    write_rows(video_directory / "x.csv", ["dx", "x"], [*rows[:-1], [0, -1]])
    assert "would discard the press of x in row 8" in build.expect_failure(video_directory, *flags)


def test_unnamed_axes_are_pointed_out_then_added_without_encoding_at_a_scale_that_stays(build, tmp_path, capsys):
    rows = draw_action_rows()
    buttons = write_layout(tmp_path / "x", "csv", rows)
    build(tmp_path / "x", "--buttons", buttons)
    assert "look like axes and are not read: mouse_dx, mouse_dy" in build.output
    first = build(tmp_path / "x", *AXES).spec.game.axes
    assert build.encoded_count == 0 and "look like" not in build.output and 30 < first[0].scale <= 40
    write_numbered_video(tmp_path / "x/y.mp4", 33, 1)
    write_rows(tmp_path / "x/y.csv", ["forward", "attack", "mouse_dx", "mouse_dy"], (rows * [1, 1, 50, 50]).tolist())
    assert build(tmp_path / "x").spec.game.axes == first
    before = build.take_snapshot()
    assert len(build(tmp_path / "x")) == 8 and build.take_snapshot() == before
    inspect_cli.main(["--cache", str(build.path), "--json", "--contact_sheet", str(tmp_path / "sheet.png")])
    assert json.loads(capsys.readouterr().out)["axis_statistics"]["mouse_dx"]["max"] == 50 * rows[:, 2].max()


def test_a_crashed_logger_gives_no_axis_values_after_its_last_row(build, video_directory):
    write_numbered_video(video_directory / "recording.mp4", 300)
    moves = [(tick / 100, "MOUSE_MOVE", [1, 1]) for tick in range(100)]
    write_events(video_directory / "inputs.csv", [(0, "VIDEO_START", []), (0.5, "GAMEPAD_AXIS", [1, 0.9]), *moves])
    assert list_starts(build(video_directory)) == [0, 8] and "no END row" in build.output
    (video_directory / "inputs.csv").unlink()
    write_rows(
        video_directory / "recording.csv", ["t", "dx", "x"], [[row / 20, 1 + row % 7, row / 99] for row in range(60)]
    )
    for axes in ("dx:delta", "x:level"):
        assert list_starts(build(video_directory, "--time_column", "t", "--axes", axes)) == list(range(0, 49, 8))
        assert "do not cover 3.00 to 15.00 s" in build.output


@pytest.mark.parametrize("layout", ["events", "lerobot"])
def test_an_offset_moves_the_labels_and_not_the_videos_boundaries(build, video_directory, layout):
    write_numbered_video(video_directory / "x.mp4", 40)
    if layout == "events":
        events = [(0, "VIDEO_START", []), (1, "HOOK_START", []), (1.2, "MOUSE_MOVE", [5, 0]), (2, "END", [])]
        write_events(video_directory / "inputs.csv", events)
    else:
        episodes = {"frame_index": [*range(20)] * 2, "episode_index": [0] * 20 + [1] * 20}
        pd.DataFrame({"action": [[5.0 * (row == 24)] for row in range(40)], **episodes}).to_parquet(
            video_directory / "x.parquet"
        )
    for offset in (0, -3, 2):
        clips = build(video_directory, "--axes", "mouse_dx:delta", "--action_offset", offset)
        assert list_starts(clips) == [0, 8] * (layout == "lerobot") + [20, 28]
        assert clips[len(clips) - 2]["axis_action"].argmax() == 4 + offset


def test_naming_buttons_keeps_the_axes_and_an_arrays_order(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 9)
    np.save(video_directory / "x.npy", [[0.5, 0, 1]] * 9)
    (video_directory / "game.json").write_text(json.dumps({"buttons": ["A", "B"], "array_columns": ["gas", "B", "A"]}))
    assert build(video_directory, "--buttons", "A", "--axes", "gas:level").read_actions(0)[0].tolist() == [1, 0.5]
    assert build(video_directory, "--buttons", "A,B").read_actions(0)[0].tolist() == [1, 0, 0.5]


def test_buttons_that_no_flag_left_out_are_read_or_named(build, video_directory):
    for tag, extra in enumerate([{}, {"jump": 1}]):
        rows = [{"forward": 1, "crouch": 1.0, "fire": True, "camera": [0, 1], **extra}] * 9
        write_json_lines(write_numbered_video(video_directory / f"{tag}.mp4", 9, tag).with_suffix(".jsonl"), rows)
    assert build(video_directory).spec.game.buttons == ("forward", "crouch", "fire")
    assert "columns jump look like buttons" in build.output
    build(video_directory, "--buttons", "", "--axes", "camera_yaw:delta")
    assert "columns forward, crouch, fire look like buttons" in build.output


def test_list_columns_that_the_game_does_not_read_are_ignored_and_an_empty_table_is_named(build, video_directory):
    table = pd.DataFrame({"x": [0.5] * 9, **{name: [[1.0, 2, 3]] * 9 for name in ("camera", "keyboard", "mouse")}})
    table.to_parquet(path := write_numbered_video(video_directory / "x.mp4", 9).with_suffix(".parquet"))
    pq.write_table(pq.read_table(path).slice(0, 0), video_directory / "a.parquet")
    write_numbered_video(video_directory / "a.mp4", 9, 1)
    assert "a.parquet has no rows" in build.expect_failure(video_directory, "--axes", "x:level")
    assert open_cache(build.path).read_actions(0).tolist() == [[0.5]] * 9
