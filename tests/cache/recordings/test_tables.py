import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from recordings import BUTTONS, GAME, draw_random_buttons, write_numbered_video, write_rows, write_table

from cache import open_cache
from cache.game import SF3, Game
from cache.recordings.clip_tables import read_clip_table, write_clip_table
from cache.spec import ClipSpec
from stateplay_models.errors import UserError

SPEC = ClipSpec(32, 32, 5, 20.0, "crop", Game.from_json(GAME))
CLEAN = "LEFT,RIGHT,JUMP,clock,health\n1,0,0,0,99.5\n0,1,0,1,75\n0,0,1,2,50\n1,1,0,3,25\n0,0,0,4,0\n"
CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.swapcase(),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "TRUE and FALSE": CLEAN.replace("1,0,0,0", "TRUE,FALSE,false,0").replace("1,1,0,3", "True,1.0,0.0,3"),
    "empty rows": "\n" + CLEAN.replace("75\n", "75\n,,,,\n\n") + ",,,,\n,,,,\n",
    "title row": "Match 3, round 1,,,\n,,,,\n" + CLEAN,
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "reordered": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    "extra columns": "".join(f'{line},"note, with a comma"\n' for line in CLEAN.splitlines()),
}
INVALID_CSV_BY_MESSAGE = {
    "column RIGHT, row 1 (line 3) is empty": CLEAN.replace("0,1,0,1", "0,,0,1"),
    "column JUMP, row 2 (line 4) is '2'": CLEAN.replace("0,0,1,2", "0,0,2,2"),
    "column health, row 3 (line 5) is 'n/a'": CLEAN.replace("25", "n/a"),
    "'1.200', but must be written without": CLEAN.replace(",", ";").replace("99.5", "1.200"),
    "lacks the buttons JUMP": CLEAN.replace("JUMP", "FIRE"),
    "2 columns named LEFT": CLEAN.replace("clock", "LEFT"),
    "line 2: 6 cells under 5 column names": CLEAN.replace(".", ","),
    "line 4 is empty": CLEAN.replace("0,0,1,2,50", ",,,,"),
    "column frame_id goes backwards at row 1": CLEAN.replace("health", "frame_id"),
    "no rows": "",
}


def read_csv_text(tmp_path, text, spec=SPEC, encoding="utf-8"):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return read_clip_table(tmp_path / "table.csv", spec).slice_clip(0, spec.num_frames)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_a_csv_reads_the_same_however_a_spreadsheet_saved_it(tmp_path, variant):
    table = read_csv_text(tmp_path, CSV_VARIANTS[variant])
    assert table.buttons.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 0, 0]]
    assert table.state[:, 1] == pytest.approx([0.99, 0.5, 0, -0.5, -1])


@pytest.mark.parametrize("message", INVALID_CSV_BY_MESSAGE)
def test_an_error_in_a_table_is_named_with_its_location(tmp_path, message):
    with pytest.raises(UserError) as raised:
        read_csv_text(tmp_path, INVALID_CSV_BY_MESSAGE[message])
    assert message in str(raised.value) and "table.csv" in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_rejected_by_name(tmp_path, encoding):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_csv_text(tmp_path, "Café\n" + CLEAN, encoding=encoding)


def test_a_table_over_the_size_limit_is_rejected_unread(tmp_path):
    with (tmp_path / "table.csv").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(UserError, match="larger than 512 MiB"):
        read_clip_table(tmp_path / "table.csv", SPEC)


def write_sf3(directory, name="clip", frames=101, rows=100, buttons=SF3.buttons):
    """As StatePlay publishes it: a directory per clip, and a table with only every tenth row filled in."""
    write_numbered_video(directory / name / "video.mp4", frames, size=(56, 96))
    presses = np.zeros((rows, len(buttons)), np.int32)
    presses[::10] = np.random.default_rng(0).integers(2, size=presses[::10].shape)
    state = {"p1_hp": 200, "p2_hp": 40, "p1_meter": 52, "p2_meter": -5, "timer": np.arange(rows)}
    table = pd.DataFrame({"frame_id": range(rows)} | state | dict(zip(buttons, presses.T, strict=True)))
    table.to_parquet(directory / name / "actions.parquet")
    return presses


def test_stateplays_own_layout_needs_no_flags(build, video_directory):
    presses = write_sf3(video_directory)
    build.run("--videos", video_directory, "--backbone", "tiny")
    (clip,) = clips = open_cache(build.path)
    assert clips.spec.game == SF3 and clip["prompt"] == "SF3 Game." and clip["table_rows"] == 100
    assert clip["keyboard_action"].tolist() == [presses[min(row, 99) // 10 * 10].tolist() for row in range(101)]
    assert clip["state"][0].tolist() == [-1, 1, -0.5, 0, -1]
    assert clip["state"][99:, 0].tolist() == [1, 1]
    assert clips.spec.game.denormalize_state(clip["state"][33].numpy()) == pytest.approx([33, 160, 40, 52, 0], 1e-5)


def test_recordings_of_100_frames_give_clips_of_97(build, video_directory):
    write_sf3(video_directory, frames=100)
    build.run("--videos", video_directory, "--backbone", "tiny")
    (clip,) = open_cache(build.path)
    assert len(clip["keyboard_action"]) == clip["table_rows"] == 97


def test_an_unknown_game_lists_its_columns_and_sparse_presses_ask_for_the_window(build, video_directory):
    presses = write_sf3(video_directory, buttons=SF3.buttons[:-1])
    message = build.expect_failure(video_directory)
    assert all(word in message for word in ("UP, DOWN", "--buttons", "--game", "game.json"))
    buttons = ("--buttons", ",".join(SF3.buttons[:-1]))
    assert "--action_hold_window 10" in build.expect_failure(video_directory, *buttons)
    assert (
        build(video_directory, *buttons, "--action_hold_window", 10)[0]["keyboard_action"][7].tolist()
        == presses[0].tolist()
    )
    assert build(video_directory)[0]["keyboard_action"][7].tolist() == presses[0].tolist()
    assert not build(video_directory, "--action_hold_window", 1)[0]["keyboard_action"][7].any()


def test_sparse_presses_are_noticed_across_tables_with_few_each(build, recordings):
    buttons = np.zeros((17, 3), int)
    buttons[::5, 0] = 1
    for table in recordings.glob("recording-*.csv"):
        write_table(table, buttons)
    assert "--action_hold_window 5" in build.expect_failure(recordings)


def test_a_window_that_would_discard_a_press_is_an_error(build, recordings):
    assert "--action_hold_window 4 would discard the press" in build.expect_failure(
        recordings, "--action_hold_window", 4
    )


@pytest.mark.parametrize("rows", [15, 19])
def test_a_row_count_off_by_two_fails_that_recording_with_both_counts(build, recordings, rows):
    write_table(recordings / "recording-001.csv", draw_random_buttons(rows, 0))
    assert f"has {rows} rows, but the video has 17 frames" in build.expect_failure(recordings)
    assert len(open_cache(build.path)) == 4


def test_a_table_that_starts_late_and_ends_with_its_video_is_accepted_with_the_offset(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 9)
    write_table(video_directory / "x.csv", buttons := draw_random_buttons(6, 0))
    flags = ("--buttons", ",".join(BUTTONS), "--action_offset")
    assert build(video_directory, *flags, 3).read_actions(0).tolist() == [[0, 0, 0]] * 3 + buttons.tolist()
    assert "off its video" in build.expect_failure(video_directory, *flags, 9)


def test_a_bad_button_fails_that_recording_with_its_column_and_row(build, video_directory):
    write_sf3(video_directory, "good")
    write_sf3(video_directory, "bad")
    table = pd.read_parquet(video_directory / "bad/actions.parquet").astype({"B": float})
    table.loc[40, "B"] = np.nan
    table.to_parquet(video_directory / "bad/actions.parquet")
    assert "column B, row 40 is empty" in build.expect_failure(video_directory)
    assert all("good" in record.source for record in open_cache(build.path).records)


def test_recordings_without_state_or_without_a_table_are_cached_and_say_so(build, recordings):
    (recordings / "metadata.csv").unlink()
    write_rows(recordings / "recording-001.csv", [*BUTTONS, "clock"], [[0, 1, 1, 5]] * 17)
    (recordings / "recording-002.csv").unlink()
    clips = build(recordings)
    actual = [(r.has_actions, r.has_state, r.missing_state_columns) for r in clips.records[::2]]
    assert actual == [(True, True, ()), (True, False, ("health",)), (False, False, ("clock", "health"))]
    assert [sorted({"keyboard_action", "state"} & clips[i].keys()) for i in (2, 4)] == [["keyboard_action"], []]
    with pytest.raises(UserError, match=r"recording-002\.mp4 at frame 0 has no keyboard_action"):
        clips.read_actions(4)


def test_tables_can_be_added_to_a_cache_that_had_none(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 9)
    assert build(video_directory).spec.game.buttons == ()
    write_table(video_directory / "x.csv", draw_random_buttons(9, 0))
    clips = build(video_directory, "--buttons", "JUMP,LEFT", "--state_columns", "clock", "--state_norm_max", "4")
    assert build.encoded_count == 0 and clips.read_actions(0).tolist() == draw_random_buttons(9, 0)[:, [2, 0]].tolist()
    assert clips.read_state(0)[:, 0].tolist() == [-1, -0.5, 0, 0.5, 1, 1, 1, 1, 1]


def test_an_input_log_is_aligned_with_the_frames_by_time(build, recordings):
    log = [[0.1, 1, 0, 0], [0.2, 0, 0, 0], [0.31, 0, 0, 1], [0.32, 0, 0, 0], [0.399, 0, 1, 0]]
    for table in recordings.glob("recording-*.csv"):
        write_rows(table, ["t", *BUTTONS], log)
    assert "--time_column" in build.expect_failure(recordings)
    held = [[2, 0], [3, 0], [6, 2], [8, 1]]
    assert build(recordings, "--time_column", "t").read_actions(0).nonzero().tolist() == held
    assert build(recordings, "--action_offset", -2).read_actions(0).nonzero().tolist()[:3] == [[0, 0], [1, 0], [4, 2]]
    write_rows(recordings / "recording-000.csv", ["t", *BUTTONS], [[1000 * t, *rest] for t, *rest in log])
    assert "must give seconds since the first frame" in build.expect_failure(recordings)


@pytest.mark.parametrize("flags", [(), ("--action_offset", 2), ("--action_offset", -3), ("--time_column", "t")])
def test_a_table_read_for_sampling_equals_the_recordings_first_clip(build, video_directory, flags):
    write_numbered_video(video_directory / "x.mp4", 12)
    rows = [[row * 0.037, *held, row, row] for row, held in enumerate(draw_random_buttons(11, 1).tolist())]
    write_rows(video_directory / "x.csv", ["t", *BUTTONS, "clock", "health"], rows)
    (video_directory / "game.json").write_text(json.dumps(GAME))
    clips = build(video_directory, *flags)
    table = read_clip_table(video_directory / "x.csv", ClipSpec.from_json(json.loads(json.dumps(clips.spec.to_json()))))
    table = table.slice_clip(0, 9)
    assert np.array_equal(table.actions, clips.read_actions(0)) and table.actions.dtype == np.float32
    assert np.array_equal(table.state, clips.read_state(0)) and table.table_rows == clips.get_table_rows(0)


def test_a_long_table_is_ambiguous_where_frames_were_chosen_by_time(tmp_path):
    spec = replace(SPEC, resampled=True)
    assert len(read_csv_text(tmp_path, CLEAN, spec).buttons) == 5
    with pytest.raises(UserError, match="--actions_fps"):
        read_csv_text(tmp_path, CLEAN + "0,0,0,0,0\n" * 10, spec)
    fast = write_rows(tmp_path / "fast.csv", BUTTONS, np.eye(3, dtype=int).repeat(12, 0).tolist())
    assert read_clip_table(fast, spec, rate=3 * spec.fps).buttons[:-1].tolist() == np.eye(3).repeat(4, 0).tolist()


@pytest.mark.parametrize("changes", [{"game": SF3}, {"action_offset": 3}, {"time_column": "t"}])
def test_a_written_clip_table_reads_back_unchanged(tmp_path, changes):
    spec = replace(SPEC, num_frames=21, **changes)
    buttons = np.random.default_rng(0).integers(2, size=(21, len(spec.game.buttons))).astype(np.float32)
    write_clip_table(tmp_path / "x.csv", buttons, spec)
    assert np.array_equal(read_clip_table(tmp_path / "x.csv", spec).buttons[:-1], buttons)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ('{"buttons": ["A"],}', "not valid JSON"),
        ('{"button": ["A"]}', "Unknown key 'button'"),
        ('{"buttons": "A,B"}', "buttons must be a list"),
        ('{"buttons": ["A", "A"]}', "distinct"),
        ('{"buttons": ["A"], "action_hold_window": 2.5}', "whole number"),
        ('{"buttons": ["A"], "state": [{"name": "hp"}]}', "'max' is missing"),
        ('{"buttons": ["A"], "state": [{"name": "hp", "max": 0}]}', "min below its max"),
    ],
)
def test_an_error_in_game_json_is_named(build, recordings, game, message):
    (recordings / "game.json").write_text(game)
    assert message in build.expect_failure(recordings) and "game.json" in build.output


def test_a_resampled_caches_offset_is_not_guessed_for_a_clip_table(tmp_path):
    spec = replace(SPEC, resampled=True, action_offset=2)
    buttons = np.eye(spec.num_frames, len(spec.game.buttons))
    unmarked = write_rows(tmp_path / "unmarked.csv", spec.game.buttons, buttons.astype(int).tolist())
    with pytest.raises(UserError, match="clip_frame"):
        read_clip_table(unmarked, spec)
    write_clip_table(tmp_path / "marked.csv", buttons, spec)
    assert read_clip_table(tmp_path / "marked.csv", spec).buttons[:-1].tolist() == buttons.tolist()


def test_a_button_named_like_a_formula_is_written_as_text_and_reads_back(tmp_path):
    spec = replace(SPEC, game=Game("sums", ("=1+1", "-", "@A")))
    write_clip_table(tmp_path / "x.csv", buttons := np.eye(5, 3), spec)
    assert (tmp_path / "x.csv").read_text().startswith("clip_frame,'=1+1,'-,'@A\n")
    assert np.array_equal(read_clip_table(tmp_path / "x.csv", spec).buttons[:-1], buttons)


def test_a_csv_of_many_rows_is_read_unchanged(tmp_path):
    buttons = draw_random_buttons(40_000, 0)
    table = read_clip_table(write_rows(tmp_path / "x.csv", BUTTONS, buttons.tolist()), SPEC)
    assert np.array_equal(table.buttons[:-1], buttons)
