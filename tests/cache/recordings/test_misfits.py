"""Tables that do not fit their video are rejected, and the ordinary ones next to them are not."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from recordings import BUTTONS, GAME, draw_random_buttons, write_numbered_video, write_rows, write_table

from cache import open_cache

BUTTON_FLAGS = ("--buttons", ",".join(BUTTONS))


def make_change_log(start, end, scale=1.0, ends_down=False):
    """Return a log of changes: LEFT goes down and up about twice a second."""
    times = np.linspace(start, end, 2 * max(1, round(end - start)) + ends_down)
    return [[time * scale, 1 - row % 2, 0, 0] for row, time in enumerate(times)]


def make_polled_log(start, end):
    return [[tick / 50, tick // 25 % 2, 0, 0] for tick in range(start * 50, end * 50 + 10)]


INVALID_LOGS = {
    "twice as long": (make_change_log(0, 20), "must give seconds"),
    "all zero": (make_change_log(0, 10, scale=0), "must give seconds"),
    "all negative": (make_change_log(-10, -0.1), "must give seconds"),
    "in minutes": (make_change_log(0, 10, scale=1 / 60), "must give seconds"),
}
VALID_LOGS = {
    "an idle end": make_change_log(0, 1),
    "an idle start": make_change_log(8, 10),
    "runs on for five seconds": make_change_log(0, 15),
    "starts early": make_change_log(-3, 10),
    "holds a button through the last three seconds": make_change_log(0, 7, ends_down=True),
    "closes a long hold with a last row": [[0, 1, 0, 0], [10, 1, 0, 0]],
    "nothing happens": [[0, 0, 0, 0]],
    "polled": make_polled_log(0, 10),
}


@pytest.fixture
def ten_second_recording(video_directory):
    write_numbered_video(video_directory / "x.mp4", 201)
    return video_directory


@pytest.mark.parametrize("name", INVALID_LOGS)
def test_a_log_whose_times_are_not_seconds_of_its_video_fails(build, ten_second_recording, name):
    rows, expected_message = INVALID_LOGS[name]
    write_rows(ten_second_recording / "x.csv", ["t", *BUTTONS], rows)
    assert (
        expected_message in build.expect_failure(ten_second_recording, *BUTTON_FLAGS, "--time_column", "t")
        and "x.csv" in build.output
    )


@pytest.mark.parametrize("name", VALID_LOGS)
def test_a_valid_log_builds(build, ten_second_recording, name):
    rows = VALID_LOGS[name]
    write_rows(ten_second_recording / "x.csv", ["t", *BUTTONS], rows)
    clips = build(ten_second_recording, *BUTTON_FLAGS, "--time_column", "t")
    assert len(clips) == 25
    for frame in range(200):
        during = [row[1] for row in rows if row[0] <= frame / 20 + 1e-3][-1:]
        during += [row[1] for row in rows if frame / 20 < row[0] < (frame + 1) / 20 - 1e-3]
        assert clips.read_actions(frame // 8)[frame % 8, 0] == any(during)


def test_an_offset_may_not_leave_most_frames_or_a_whole_clip_without_rows(build, ten_second_recording):
    write_table(ten_second_recording / "x.csv", np.ones((201, 3), int))
    assert "--action_offset 195 moves most" in build.expect_failure(
        ten_second_recording, *BUTTON_FLAGS, "--action_offset", 195
    )
    for offset, starts in ((40, range(40, 193, 8)), (-40, range(0, 153, 8))):
        clips = build(ten_second_recording, *BUTTON_FLAGS, "--action_offset", offset)
        assert [clip["start_frame"] for clip in clips] == [*starts]
        assert all(clip["keyboard_action"].all() for clip in clips)


@pytest.mark.parametrize(
    ("health", "is_rejected"), [(range(500, 509), True), ([5000] * 9, True), (range(96, 105), False)]
)
def test_state_wholly_outside_its_range_fails(build, video_directory, health, is_rejected):
    write_numbered_video(video_directory / "x.mp4", 9)
    write_rows(video_directory / "x.csv", [*BUTTONS, "clock", "health"], [[0, 1, 0, 0, value] for value in health])
    (video_directory / "game.json").write_text(json.dumps(GAME))
    if is_rejected:
        assert "wholly outside its range of 0 to 100" in build.expect_failure(video_directory)
    flags = ["--state_norm_max", "9,9000"] if is_rejected else []
    assert len(build(video_directory, *flags)) == 1


@pytest.mark.parametrize("skipped", [1, 50])
def test_rows_are_aligned_by_their_ids_and_no_clip_lacks_one(build, video_directory, decode_frame_numbers, skipped):
    write_numbered_video(video_directory / "x.mp4", 120)
    table = pd.DataFrame(buttons := draw_random_buttons(120, 0), columns=list(BUTTONS)).assign(frame_id=range(700, 820))
    table.drop(range(20, 20 + skipped)).to_csv(video_directory / "x.csv", index=False)
    clips = build(video_directory, *BUTTON_FLAGS)
    assert [clip["start_frame"] for clip in clips] == [0, 8, *range(20 + skipped, 112, 8)]
    assert all(clip["keyboard_action"][::4].tolist() == buttons[decode_frame_numbers(clip)].tolist() for clip in clips)

    table.assign(frame_id=np.arange(120) + skipped * (np.arange(120) >= 20)).to_csv(
        video_directory / "x.csv", index=False
    )
    assert "skip after row 19" in build.expect_failure(video_directory)
    table.assign(frame_id=np.arange(120) * 3).to_csv(video_directory / "x.csv", index=False)  # the game's ticks
    assert len(build(video_directory)) == 14


@pytest.mark.parametrize("fps", [(), ("--fps", 10)])
@pytest.mark.parametrize("boundary_columns", [["episode_index"], ["frame_index"], ["episode_index", "frame_index"]])
def test_clips_stay_inside_their_episodes(build, video_directory, decode_frame_numbers, boundary_columns, fps):
    lengths = [22, 5, 41]
    write_numbered_video(video_directory / "x.mp4", sum(lengths))
    episodes, indices = np.repeat([7, 8, 9], lengths), np.concatenate([*map(np.arange, lengths)])
    table = pd.DataFrame(buttons := draw_random_buttons(68, 0), columns=list(BUTTONS))
    table.assign(episode_index=episodes, frame_index=indices)[[*BUTTONS, *boundary_columns]].rename(
        columns={"episode_index": "Episode Index"}
    ).to_parquet(video_directory / "x.parquet")
    clips = build(video_directory, *BUTTON_FLAGS, *fps)
    assert [decode_frame_numbers(clip)[0] for clip in clips] == ([0, 28, 44] if fps else [0, 8, 27, 35, 43, 51, 59])
    assert all(len(set(episodes[decode_frame_numbers(clip)])) == 1 for clip in clips)
    assert fps or clips.read_actions(2).tolist() == buttons[27:36].tolist()


@pytest.mark.parametrize("suffix", ["jsonl", "tsv"])
def test_other_tables_pair_and_an_unread_file_with_the_same_stem_is_named(build, video_directory, suffix):
    write_numbered_video(video_directory / "a.mp4", 9)
    np.savez(video_directory / "a.npz", buttons := draw_random_buttons(9, 0))
    assert (
        "no recording has an action table" in build.expect_failure(video_directory, *BUTTON_FLAGS)
        and "a.npz is not read" in build.output
    )
    table = pd.DataFrame(buttons, columns=list(BUTTONS))
    text = table.to_json(orient="records", lines=True) if suffix == "jsonl" else table.to_csv(sep="\t")
    (video_directory / f"a.{suffix}").write_text(text)
    assert build(video_directory, *BUTTON_FLAGS).read_actions(0).tolist() == buttons.tolist()
    assert "a.npz is not read" in build.output and f"a.{suffix} is not" not in build.output


def test_a_table_that_a_metadata_file_overlooks_is_named(build, video_directory):
    write_numbered_video(video_directory / "a.mp4", 9)
    write_table(video_directory / "a.csv", draw_random_buttons(9, 0))
    build(write_rows(video_directory / "list.csv", ["video"], [["a.mp4"]]))
    assert "a.csv is not read" in build.output


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.npy", b"\x93NUMPY\x01\x00", "NumPy array"),
        ("a.mcap", b"\x89MCAP0", "unsupported format .mcap"),
        ("a.log", b"\xff\x01" + bytes(40), "not UTF-8 text"),
        ("a.csv", b"LEFT,RIGHT,JUMP\n0,0,1\n" + bytes(4096), "contains NUL bytes"),
        (
            "a.json",
            json.dumps({"actions": {"0": {"LEFT": 1}}}, indent=2).encode(),
            "GameFactory",
        ),
        ("a.json", b'{"LEFT": [0, 1]}', "must hold an object for each row"),
        ("a.json", b'{"LEFT": 0}\n{"LEFT": 1}', "needs the extension .jsonl"),
        ("a.jsonl", b'[{"LEFT": 0}, {"LEFT": 1}]', "must hold an object for each row"),
        ("a.jsonl", b'{"LEFT": 0}\n{\n"LEFT": 1}', "line 2 is not valid JSON"),
    ],
)
def test_a_table_that_cannot_be_read_gets_an_error_with_the_cause(
    build, video_directory, name, content, expected_message
):
    write_numbered_video(video_directory / "a.mp4", 9)
    (video_directory / name).write_bytes(content)
    message = build.expect_failure(
        write_rows(video_directory / "list.csv", ["video", "action"], [["a.mp4", name]]), *BUTTON_FLAGS
    )
    assert expected_message in message and name in message


@pytest.mark.parametrize(
    "row",
    [
        {"video_path": "a.mp4", "caption": "A cave"},
        {"path": "a.mp4", "cap": ["A cave"]},
        {"file_name": "a.mp4", "text": "A cave"},
    ],
)
def test_other_data_sets_column_names_are_read(build, video_directory, row):
    write_numbered_video(video_directory / "a.mp4", 9)
    (video_directory / "list.json").write_text(json.dumps([row], indent=2))
    assert build(video_directory / "list.json").records[0].prompt == "A cave"


READ_WITH_LITTLE_MEMORY = """
import resource, sys
from cache.io.input_file import InputFile
from cache.game import Game
from cache.spec import ClipSpec
from cache.recordings.layouts import read_table
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
print(len(read_table(InputFile.from_path(sys.argv[1]), ClipSpec(32, 32, 9, 20, "crop", Game("", ("A", "B")))).buttons))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize(("millions", "printed"), [(60, "60,000,000 rows, over the limit"), (4, "4000000")])
def test_a_small_parquet_file_of_very_many_rows_is_rejected_or_read_in_little_memory(
    video_directory, millions, printed
):
    zeros = np.zeros(10**6, np.int8)
    part = pyarrow.table({"A": zeros, "B": zeros, "note": pyarrow.DictionaryArray.from_arrays(zeros, ["x" * 10**4])})
    with pyarrow.parquet.ParquetWriter(video_directory / "x.parquet", part.schema, store_schema=False) as writer:
        for _ in range(millions):
            writer.write_table(part)
    command = [sys.executable, "-c", READ_WITH_LITTLE_MEMORY, video_directory / "x.parquet"]
    assert printed in subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def test_an_input_named_twice_is_rejected(build, recordings):
    with pytest.raises(SystemExit):
        build(recordings, "--buttons", "LEFT", "--buttons", "JUMP")
    assert "--buttons is given twice" in build.output
    with pytest.raises(SystemExit):
        build(recordings, "--cache", build.path.with_name("other"))
    assert "--cache is given twice" in build.output
    assert not build.path.exists()


def test_clips_that_earlier_rules_took_from_a_mismatched_table_are_left_out(build, ten_second_recording, monkeypatch):
    write_numbered_video(ten_second_recording / "good.mp4", 9, tag=1)
    write_rows(ten_second_recording / "x.csv", ["t", *BUTTONS], make_change_log(0, 20))
    with monkeypatch.context() as earlier:
        earlier.setattr("cache.builder.plan.RULES_VERSION", 1)
        earlier.setattr("cache.builder.plan.validate_table_fit", lambda *_: None)
        assert len(build(ten_second_recording, *BUTTON_FLAGS, "--time_column", "t")) == 26
    assert (
        "x.mp4: its 25 cached clips were wrong" in build.expect_failure(ten_second_recording)
        and len(open_cache(build.path)) == 1
    )
    write_rows(ten_second_recording / "x.csv", ["t", *BUTTONS], make_change_log(0, 10))
    assert len(build(ten_second_recording)) == 26 and build.encoded_count == 0
