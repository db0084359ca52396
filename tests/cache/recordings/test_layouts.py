"""Logs as their recorders write them: OWL Control, VPT, MineWorld and NitroGen."""

import json

import numpy as np
import pandas as pd
import pytest
from recordings import make_vpt_row, write_events, write_json_lines, write_numbered_video

UNESCAPED_LOG = """timestamp,event_type,event_args
99.9000,START,"{"inputs":{"keyboard":[],"mouse":[]}}"
100.0000,VIDEO_START,"[]"
100.2125,KEYBOARD,"[87,true]"
100.3875,KEYBOARD,"[87,false]"
100.5125,GAMEPAD_BUTTON,"[1,true,"XInput:0"]"
100.5875,GAMEPAD_BUTTON,"[1,false,""XInput:0""]"
100.6625,KEYBOARD,"[16,true]"
100.7375,KEYBOARD,"[16,false]"
100.9000,END,"{"inputs":{"keyboard":[],"gamepads":{"XInput:0":{"digital":[],"analog":{},"axis":{"1":0.0}}}}}"
"""
VIDEO_BOUNDS = [(0, "VIDEO_START", []), (0.85, "END", [])]
CLIP_FLAGS = ("--num_frames", 17)


@pytest.fixture
def video(video_directory):
    return write_numbered_video(video_directory / "x.mp4", 17)


def read_columns(clips):
    return dict(zip(clips.spec.game.action_names, clips.read_actions(0).T.tolist(), strict=True))


@pytest.mark.parametrize("variant", ["LF", "CRLF", "no VIDEO_START"])
def test_an_event_log_with_unescaped_quotes_is_read(build, video_directory, video, variant):
    text = UNESCAPED_LOG.replace("\n", "\r\n") if variant == "CRLF" else UNESCAPED_LOG
    if variant == "no VIDEO_START":
        text = text.replace('100.0000,VIDEO_START,"[]"\n', "").replace("99.9000", "100.0000")
    (video_directory / "inputs.csv").write_bytes(text.encode())
    columns = read_columns(build(video_directory, *CLIP_FLAGS))
    held_frames = {name: np.flatnonzero(values).tolist() for name, values in columns.items()}
    assert held_frames == {"W": [4, 5, 6, 7], "PAD_1": [10, 11], "SHIFT": [13, 14]}
    assert "logs LSHIFT as SHIFT" in build.expect_failure(video_directory, *CLIP_FLAGS, "--buttons", "W,LSHIFT")


def test_start_gives_sticks_and_triggers_their_values_from_the_first_frame(build, video_directory, video):
    pad = {"digital": [2], "analog": {"7": 0.75}, "axis": {"1": -0.5, "2": 0.0}}
    idle_pad = {"digital": [], "analog": {}, "axis": {"1": 0.01}}
    start = (-0.1, "START", {"inputs": {"gamepads": {"XInput:0": pad, "XInput:1": idle_pad}}})
    write_events(video_directory / "inputs.csv", [start, *VIDEO_BOUNDS, (0.4, "GAMEPAD_AXIS", [1, 0.25, "XInput:0"])])
    assert read_columns(build(video_directory, *CLIP_FLAGS)) == {
        "PAD_2": [1] * 17,
        "pad_axis_1": [-0.5] * 8 + [0.25] * 9,
        "pad_value_7": [0.75] * 17,
    }


@pytest.mark.parametrize(
    ("moves", "is_absolute"),
    [
        ([[32768 + 100 * step, 32768] for step in range(16)], True),
        ([[-3, 2]] * 12 + [[20000, 41000]] * 4, True),
        ([[960 + step, 540] for step in range(16)], True),
        ([[400 * (-1) ** step, 300] for step in range(16)], False),
        ([[400 + step, 0] for step in range(16)], False),
    ],
)
def test_mouse_positions_are_rejected_and_fast_motion_is_not(build, video_directory, video, moves, is_absolute):
    events = [(0.025 + step / 20, "MOUSE_MOVE", move) for step, move in enumerate(moves)]
    write_events(video_directory / "inputs.csv", [*VIDEO_BOUNDS, *events, (0, "KEYBOARD", [87, True])])
    if is_absolute:
        assert "MOUSE_MOVE holds absolute positions" in build.expect_failure(video_directory, *CLIP_FLAGS)
        assert read_columns(build(video_directory, *CLIP_FLAGS, "--axes", "")) == {"W": [1] * 17}
    else:
        assert read_columns(build(video_directory, *CLIP_FLAGS))["mouse_dx"][:16] == [dx for dx, _ in moves]


def test_typed_text_that_is_not_utf_8_is_ignored_in_a_log_but_not_in_a_prompt(build, video_directory, video):
    rows = [make_vpt_row("w" * (4 <= row <= 7)) for row in range(17)]
    rows[10]["keyboard"]["chars"] = "é"
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    video.with_suffix(".jsonl").write_text(text, encoding="cp1252")
    assert np.flatnonzero(read_columns(build(video_directory, *CLIP_FLAGS))["forward"]).tolist() == [4, 5, 6, 7]
    (video_directory / "list.jsonl").write_text('{"video": "x.mp4", "prompt": "Café"}', encoding="cp1252")
    assert "Save it as UTF-8" in build.expect_failure(video_directory / "list.jsonl", *CLIP_FLAGS)


@pytest.mark.parametrize(
    ("directory_name", "version", "menu_scale"),
    [("5.7", None, 0.5), ("6.9", None, 2), ("10.0", None, 1), ("data", "5.8", 0.5), ("data", None, 1)],
)
def test_vpts_mouse_in_a_menu_is_scaled_by_the_recorders_version(
    build, video_directory, directory_name, version, menu_scale
):
    video = write_numbered_video(video_directory / directory_name / "x.mp4", 9)
    rows = [make_vpt_row(dx=8, dy=-4) | {"isGuiOpen": row >= 5, "dataVersion": version} for row in range(9)]
    write_json_lines(video.with_suffix(".jsonl"), rows)
    assert build(video_directory)[0]["axis_action"].tolist() == [[8, -4]] * 5 + [[8 * menu_scale, -4 * menu_scale]] * 4


def test_mineworlds_python_literals_are_rejected_by_name(build, video_directory, video):
    video.with_suffix(".jsonl").write_text("{'forward': 0, 'camera': array([0, 0])}\n" * 17)
    assert "Python literals, as MineWorld's" in build.expect_failure(video_directory)
    assert "--buttons" not in build.output


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_the_values_of_a_list_column_are_named_axes(build, video_directory, video, suffix):
    stick = [[row / 8 - 1, 0.5] for row in range(17)]
    table = pd.DataFrame({"south": [True] * 17, "j_left": stick, "tags": [[1] * (1 + row % 2) for row in range(17)]})
    if suffix == ".parquet":
        table.to_parquet(video.with_suffix(suffix))
    else:
        table.to_json(video.with_suffix(suffix), orient="records", lines=True)
    build(video_directory, *CLIP_FLAGS, "--buttons", "south")
    assert "look like axes and are not read: j_left_x, j_left_y" in build.output
    clips = build(video_directory, *CLIP_FLAGS, "--axes", "j_left_x:level,j_left_y:level")
    assert clips[0]["axis_action"].tolist() == stick
