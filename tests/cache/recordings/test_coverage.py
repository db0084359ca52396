"""Frames that a table does not cover are in no clip, and all other frames keep their labels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recordings import (
    BUTTONS,
    draw_random_buttons,
    list_starts,
    make_vpt_row,
    write_events,
    write_json_lines,
    write_numbered_video,
    write_rows,
)

from cache.builder.clip_grid import choose_clip_starts
from cache.game import Game
from cache.io.input_file import InputFile
from cache.recordings.alignment import align_table
from cache.recordings.clip_tables import read_clip_table
from cache.recordings.coverage import measure_coverage
from cache.recordings.layouts import read_table
from cache.spec import ClipSpec
from cache.video.timeline import select_frames
from cache.video.timing import Timing
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
from trainer.data.neighbours import Neighbours

FPS = 20
SECONDS = 60
FRAME_TIMES = np.arange(SECONDS * FPS) / FPS
SEEDS = st.integers(0, 2**16)
PROPERTY = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
BUTTON_FLAGS = ("--buttons", ",".join(BUTTONS))


def measure_log(directory, columns, axes=(), offset=0, max_log_gap=None):
    """Return the coverage labels and the labels of the button A, for a log beside a 60-second video."""
    pd.DataFrame(columns).to_parquet(directory / "log.parquet")
    spec = ClipSpec(32, 32, 9, FPS, "crop", Game("game", ("A",), axes=axes), action_offset=offset, time_column="t")
    timeline = select_frames(Timing(FRAME_TIMES, FPS), None)
    table = read_table(InputFile.from_path(directory / "log.parquet"), spec)
    aligned = align_table(table, timeline)
    return measure_coverage(table, aligned, timeline, max_log_gap).labels, aligned.buttons[:, 0]


def draw_poll_times(rng, rate, jitter):
    count = SECONDS * rate
    return (np.arange(count) + rng.uniform(0, jitter, count)) / rate


def get_button(times):
    """A is down in every other second."""
    return np.floor(times).astype(int) % 2


@PROPERTY
@given(
    rate=st.sampled_from([10, 20, 60, 100]),
    jitter=st.sampled_from([0, 0.5, 0.95]),
    stall_start=st.floats(0, 10),
    stall_seconds=st.floats(0.6, 40),
    crash_time=st.floats(55, 59) | st.just(np.inf),
    has_noisy_stick=st.booleans(),
    offset=st.integers(-3, 3),
    seed=SEEDS,
)
def test_a_polled_log_covers_exactly_the_frames_at_which_it_was_written(
    tmp_path, rate, jitter, stall_start, stall_seconds, crash_time, has_noisy_stick, offset, seed
):
    rng = np.random.default_rng(seed)
    times = draw_poll_times(rng, rate, jitter)
    stall_end = stall_start + stall_seconds
    times = times[((times < stall_start) | (times > stall_end)) & (times < crash_time)]
    columns = {"t": times, "A": get_button(times), "x": rng.uniform(-1, 1, len(times)) * has_noisy_stick}
    labels, buttons = measure_log(tmp_path, columns, (Axis("x", "level"),), offset)

    log_times = FRAME_TIMES - offset / FPS
    margin = 2 / rate
    is_lost = ((log_times > stall_start + 0.01) & (log_times < stall_end - 0.01)) | (log_times > crash_time + 0.01)
    is_before = log_times.clip(min=0) < stall_start - margin
    is_after = (log_times > stall_end + margin) & (log_times < crash_time - margin)
    assert (labels[is_lost] == -1).all()
    assert (labels[is_before | is_after] >= 0).all()
    assert not set(labels[is_before]) & set(labels[is_after])
    is_mid_second = is_after & (np.abs(log_times % 1 - 0.5) < 0.2)
    assert buttons[is_mid_second].tolist() == get_button(log_times[is_mid_second]).tolist()


@PROPERTY
@given(rate=st.sampled_from([2, 10, 30, 100]), delay_fraction=st.floats(0, 0.02), seed=SEEDS)
def test_jitter_and_short_delays_cost_a_polled_log_no_frame(tmp_path, rate, delay_fraction, seed):
    rng = np.random.default_rng(seed)
    count = SECONDS * rate * 2
    intervals = rng.uniform(0.3, 1.7, count) / rate + 0.1 * (rng.random(count) < delay_fraction)
    times = intervals.cumsum()
    labels, _ = measure_log(tmp_path, {"t": times, "A": get_button(times / 4)})
    assert not labels.any()


@PROPERTY
@given(style=st.sampled_from(["keys", "unread keys", "key repeat", "mouse", "unread mouse", "heartbeat"]), seed=SEEDS)
def test_a_log_of_changes_covers_its_pauses_however_long(tmp_path, style, seed):
    rng = np.random.default_rng(seed)
    press_times = np.sort(rng.choice([*range(1, 20), *range(45, 58)], 25, replace=False))
    press_times = [*press_times.tolist(), 58]
    rows = []
    for press_time in press_times:
        rows += [(press_time, 1, 0, 0), (press_time + 0.5, 0, 0, 0)]
        if style == "unread keys":
            rows += [(press_time + 0.6 + tap / 20, 0, 1 - tap % 2, 0) for tap in range(6)]
        elif style == "key repeat":
            rows += [(press_time + repeat / 30, 1, 0, 0) for repeat in range(1, 15)]
        elif style.endswith("mouse"):
            rows += [(press_time + 0.51 + move / 125, 0, 0, 1) for move in range(50)]
    if style == "heartbeat":
        rows += [(second + 0.75, 0, 0, 0) for second in range(SECONDS)]
    columns = pd.DataFrame(sorted(rows), columns=["t", "A", "B", "mouse_dx"])
    labels, buttons = measure_log(tmp_path, columns, (Axis("mouse_dx", "delta"),) if style == "mouse" else ())
    assert not labels.any()
    assert np.flatnonzero(buttons).tolist() == [time * FPS + frame for time in press_times for frame in range(10)]


@pytest.mark.parametrize(
    ("first_time", "last_time", "ends_down", "expected_range"),
    [
        (0, 53, False, (0, 1199)),
        (0, 30, False, (0, 600)),
        (0, 57, True, (0, 1199)),
        (0, 53, True, (0, 1060)),
        (30, 59, False, (600, 1199)),
    ],
)
def test_a_log_of_changes_covers_only_a_usual_pause_at_either_end(
    tmp_path, first_time, last_time, ends_down, expected_range
):
    times = np.arange(first_time, last_time + 0.1, 0.5)
    columns = {"t": times, "A": (np.arange(len(times)) + ends_down) % 2}
    covered_frames = np.flatnonzero(measure_log(tmp_path, columns)[0] >= 0)
    assert (covered_frames[0], covered_frames[-1]) == expected_range
    assert not measure_log(tmp_path, columns, max_log_gap=SECONDS)[0].any()


def test_a_log_that_ends_in_motion_covers_no_more_than_one_that_ends_in_a_hold(tmp_path):
    times = [*range(52), *(52 + np.arange(100) / 100)]
    columns = {"t": times, "A": [0, 1] * 26 + [0] * 100, "dx": [0] * 52 + [3] * 100}
    labels, _ = measure_log(tmp_path, columns, (Axis("dx", "delta"),))
    assert np.flatnonzero(labels < 0).tolist() == list(range(1060, 1200))


def test_the_motion_that_a_stall_accumulated_is_in_no_frame(tmp_path):
    times = np.array([*range(1000), *range(1500, 6000)]) / 100
    columns = {"t": times, "A": 0, "dx": 500 * (times == 15)}
    labels, _ = measure_log(tmp_path, columns, (Axis("dx", "delta"),))
    assert np.flatnonzero(labels < 0).tolist() == list(range(200, 301))


def test_a_build_names_the_gaps_and_no_history_crosses_one(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 160)
    ticks = [*range(200), *range(235, 500)]
    write_rows(video_directory / "x.csv", ["t", *BUTTONS], [[tick / 100, tick // 50 % 2, 0, 0] for tick in ticks])
    clips = build(video_directory, *BUTTON_FLAGS, "--time_column", "t", "--stride", 24)
    assert list_starts(clips) == [0, 24, 48, 72]
    assert "do not cover 2.00 to 2.35 s, 5.00 to 8.00 s, so 67 of its 160 frames give no clip" in build.output
    neighbours = Neighbours(clips.records, range(len(clips)), 9, 24)
    assert [len(neighbours.find_earlier_clips(index, 4)) for index in range(4)] == [0, 1, 0, 1]

    assert list_starts(build(video_directory, "--max_log_gap", 0.5)) == [0, 24, 48, 72]
    assert len({record.scene for record in build(video_directory).records}) == 1


@pytest.mark.parametrize(
    ("markers", "expected_starts", "expected_range"),
    [
        ([(1, "UNFOCUS"), (2, "FOCUS")], [0, 8, 40, 48, 56, 64], "1.00 to 2.00 s"),
        ([(1, "UNFOCUS"), (2, "REFOCUS")], [0, 8, 40, 48, 56, 64], "1.00 to 2.00 s"),
        ([(1, "END"), (2, "START")], [0, 8, 40, 48, 56, 64], "1.00 to 2.00 s"),
        ([(1, "HOOK_START"), (2, "START")], [0, 8, 40, 48, 56, 64], "1.00 to 2.00 s"),
        ([(1, "END"), (1.5, "FOCUS"), (2, "START")], [0, 8, 40, 48, 56, 64], "1.00 to 2.00 s"),
        ([(1, "UNFOCUS")], [0, 8], "1.00 to 4.00 s"),
        ([(1, "VIDEO_START")], [0, 8], "1.00 to 4.00 s"),
    ],
)
def test_an_event_log_covers_no_frame_while_it_does_not_record(
    build, video_directory, markers, expected_starts, expected_range
):
    write_numbered_video(video_directory / "recording.mp4", 80)
    markers = [(-0.1, "START"), (0, "HOOK_START"), (0, "VIDEO_START"), *markers, (4, "END")]
    presses = [(0.2, "KEYBOARD", [87, True]), (0.3, "KEYBOARD", [87, False])]
    write_events(video_directory / "inputs.csv", [*presses, *((time, event_type, []) for time, event_type in markers)])
    clips = build(video_directory)
    assert list_starts(clips) == expected_starts
    assert f"do not cover {expected_range}" in build.output
    assert clips.read_actions(0)[:, 0].nonzero().flatten().tolist() == [4, 5]


def test_a_loss_of_focus_between_two_frames_ends_the_scene(build, video_directory):
    write_numbered_video(video_directory / "recording.mp4", 33)
    markers = [(0, "VIDEO_START", []), (0.61, "UNFOCUS", []), (0.64, "FOCUS", []), (1.65, "END", [])]
    write_events(video_directory / "inputs.csv", markers)
    clips = build(video_directory, "--buttons", "W")
    assert list_starts(clips) == [0, 16, 24]
    assert clips.records[0].scene != clips.records[1].scene


def test_a_release_that_was_lost_without_focus_leaves_no_stuck_input(build, video_directory):
    write_numbered_video(video_directory / "recording.mp4", 25)
    events = [(0, "VIDEO_START", []), (0.1, "UNFOCUS", []), (0.8, "FOCUS", []), (1.25, "END", [])]
    events += [(0, "KEYBOARD", [87, True]), (0, "GAMEPAD_AXIS", [1, 0.5])]
    events += [(0, "KEYBOARD", [65, True]), (1, "KEYBOARD", [65, False])]
    write_events(video_directory / "inputs.csv", events)
    clips = build(video_directory)
    assert clips.spec.game.action_names == ("A", "W", "pad_axis_1")
    assert clips.read_actions(0).tolist() == [[1, 0, 0]] * 4 + [[0, 0, 0]] * 5


def test_the_videos_duration_chooses_among_video_starts(build, video_directory):
    write_numbered_video(video_directory / "recording.mp4", 17)
    events = [(-30, "VIDEO_START", []), (0, "VIDEO_START", []), (0.85, "END", [])]
    events += [(-29.9, "KEYBOARD", [87, True]), (-29.8, "KEYBOARD", [87, False]), (0.4, "KEYBOARD", [87, True])]
    write_events(video_directory / "inputs.csv", events)
    assert build(video_directory).read_actions(0)[:, 0].tolist() == [0] * 8 + [1]
    write_events(video_directory / "inputs.csv", [*events, (-29.15, "VIDEO_END", [])])
    assert "2 VIDEO_START rows" in build.expect_failure(video_directory)


@pytest.mark.parametrize("layout", ["vpt", "null line", "csv", "parquet", "list column", "log"])
def test_a_null_row_is_in_no_clip(build, video_directory, layout):
    write_numbered_video(video_directory / "x.mp4", 41)
    pressed = [None if row in (0, 20) else row % 3 // 2 for row in range(41)]
    table = pd.DataFrame({"t": np.arange(41) / FPS, "forward": pressed, "hp": pressed})
    flags = ["--buttons", "forward", "--action_hold_window", 1, "--state_columns", "hp", "--state_norm_max", 1]
    if layout in ("vpt", "null line"):
        null_row = {"mouse": None, "keyboard": None, "hotbar": None} if layout == "vpt" else None
        write_json_lines(
            video_directory / "x.jsonl", [null_row if x is None else make_vpt_row("w" * x) for x in pressed]
        )
    elif layout == "parquet":
        table.to_parquet(video_directory / "x.parquet")
    elif layout == "list column":
        pd.DataFrame({"action": [None if x is None else [x] for x in pressed]}).to_parquet(
            video_directory / "x.parquet"
        )
    else:
        table.to_csv(video_directory / "x.csv", index=False)
        flags += ["--time_column", "t"] if layout == "log" else []
    clips = build(video_directory, *flags)
    assert list_starts(clips) == [1, 8, 24, 32]
    assert "do not cover 0.00 to 0.05 s, 1.00 to 1.05 s" in build.output
    for index, start in enumerate(list_starts(clips)):
        assert clips.read_actions(index)[:, 0].tolist() == pressed[start : start + 9]


def test_a_null_row_is_rejected_in_the_actions_of_a_sample(tmp_path):
    table = write_rows(tmp_path / "x.csv", ["frame_id", "A"], [[0, 1], [1, ""], [2, 0], [3, 0], [4, 0]])
    with pytest.raises(UserError, match="row 1 has no actions"):
        read_clip_table(table, ClipSpec(32, 32, 5, FPS, "crop", Game("game", ("A",))))


def test_frames_that_a_large_offset_leaves_without_rows_are_in_no_clip(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 49)
    write_rows(video_directory / "x.csv", ["A"], [[1]] * 49)
    clips = build(video_directory, "--buttons", "A", "--num_frames", 17, "--action_offset", 6)
    assert list_starts(clips) == [16, 32]
    assert "do not cover 0.00 to 0.30 s" in build.output


def test_a_new_offset_encodes_only_the_clips_that_a_missing_row_moves(
    build, video_directory, decode_frame_numbers, read_contents
):
    write_numbered_video(video_directory / "x.mp4", 120)
    buttons = draw_random_buttons(120, 0)
    table = pd.DataFrame(buttons, columns=list(BUTTONS)).assign(frame_id=range(120))
    table.drop([20, 65]).to_csv(video_directory / "x.csv", index=False)
    assert len(build(video_directory, *BUTTON_FLAGS)) == 13
    for offset in (2, -1):
        clips = build(video_directory, "--action_offset", offset)
        assert len(clips) == 13
        assert build.encoded_count == (2 if offset == 2 else 0)
        assert read_contents(clips) == read_contents(
            build.with_name(f"new{offset}")(video_directory, *BUTTON_FLAGS, "--action_offset", offset)
        )
        for clip in list(clips)[1:]:
            rows = np.array(decode_frame_numbers(clip)) - offset
            assert clip["keyboard_action"][::4].tolist() == buttons[rows].tolist()


@settings(PROPERTY, max_examples=200)
@given(st.integers(0, 50), st.integers(0, 100), st.integers(0, 50), st.sampled_from([5, 9, 17]), st.integers(1, 30))
def test_a_scene_has_as_many_clips_as_fit_and_all_but_one_lie_on_the_grid(start, length, origin, num_frames, stride):
    scene = range(start, start + length)
    grid_starts = range(origin % stride, 200, stride)
    starts = choose_clip_starts(scene, grid_starts, [], num_frames, stride)
    assert len(set(starts)) == len(starts) == len(range(scene.start, scene.stop - num_frames + 1, stride))
    assert all(first in scene and first + num_frames - 1 in scene for first in starts)
    assert len(set(starts) - set(grid_starts)) <= 1


@pytest.mark.parametrize(
    ("header", "blank_line", "blank_row"), [("A,B", ",", 0), ("A", '""', 0), ("A", '""', 4), ("A", "", 4)]
)
def test_a_blank_csv_row_does_not_shift_the_later_rows(build, video_directory, header, blank_line, blank_row):
    write_numbered_video(video_directory / "x.mp4", 9)
    lines = [header.replace("A", "1").replace("B", "0")] * 9
    lines[blank_row] = blank_line
    (video_directory / "x.csv").write_text("\n".join([header, *lines]))
    assert f"line {blank_row + 2} is empty" in build.expect_failure(video_directory, "--buttons", header)


@pytest.mark.parametrize("is_stall", [True, False])
def test_a_stick_that_jumps_across_a_pause_reveals_a_stall(tmp_path, is_stall):
    times = np.concatenate([np.arange(0, 1.9, 0.01), np.arange(58.2, SECONDS, 0.01)])
    angles = times if is_stall else 0.01 * np.arange(len(times))
    labels, _ = measure_log(tmp_path, {"t": times, "A": 0, "x": np.sin(angles / 2)}, axes=(Axis("x", "level"),))
    is_in_pause = (FRAME_TIMES > 1.89) & (FRAME_TIMES < 58.19)
    assert np.array_equal(labels < 0, is_in_pause & is_stall)


def test_an_unread_cursor_position_does_not_hide_a_stall(tmp_path):
    times = np.concatenate([np.arange(0, 1.9, 0.01), np.arange(58.2, SECONDS, 0.01)])
    labels, _ = measure_log(tmp_path, {"t": times, "A": get_button(times), "mouse_x": 640})
    assert np.array_equal(labels < 0, (FRAME_TIMES > 1.89) & (FRAME_TIMES < 58.19))
