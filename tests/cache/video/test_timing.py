"""Recordings from capture programs: remuxed, with dropped frames and gaps, or truncated by a crash."""

import math
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from recordings import (
    BUTTONS,
    make_numbered_frame,
    read_frame_number,
    remux_video,
    write_frames,
    write_numbered_video,
    write_rows,
    write_table,
)

from cache.io.input_file import InputFile
from cache.video.probe import probe_video
from cache.video.read import read_frames

BUTTON_FLAGS = ("--buttons", ",".join(BUTTONS))
RATES = [Fraction(rate) for rate in (15, 20, 24, 25, 30, 35, 50, 60, 120, "24000/1001", "30000/1001", "60000/1001")]


def create_counter_buttons(row_count):
    """Return three button columns that encode the row index in binary, modulo 8."""
    return (np.arange(row_count)[:, None] >> np.arange(3)) & 1


@settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    rate=st.sampled_from(RATES),
    fps=st.sampled_from(RATES[:8]),
    containers=st.sampled_from(["mp4", "mkv", "ts", "flv", "mkv mp4", "flv mp4", "mkv ts", "ts mp4", "mp4 mkv mov"]),
    start_offset=st.integers(0, 2),
    dropped=st.sets(st.integers(2, 25), max_size=3),
    is_log=st.booleans(),
    seed=st.integers(0, 99),
)
@example(Fraction(30), Fraction(30), "mkv mp4", 0, set(), False, 0).via("OBS's remux")
@example(Fraction(60), Fraction(30), "mkv mp4", 1, set(), False, 0).via("OBS's remux")
def test_each_kept_frame_and_each_tap_is_aligned_by_its_time(
    build, video_directory, decode_frame_numbers, rate, fps, containers, start_offset, dropped, is_log, seed
):
    for path in (build.path, video_directory):
        shutil.rmtree(path, ignore_errors=True)
    count = max(30, round(rate))
    first_container, *remux_containers = containers.split()
    captured = [number for number in range(count) if number not in dropped]
    video = write_frames(
        video_directory / f"x.{first_container}",
        map(make_numbered_frame, captured),
        rate,
        periods=np.add(captured, start_offset),
    )
    for container in remux_containers:
        video = remux_video(video, video.with_suffix(f".{container}"), keep=False)
    taps = (np.random.default_rng(seed).random((count, 3)) < 0.15).astype(int)
    if is_log:
        write_rows(
            video_directory / "x.csv", ["t", *BUTTONS], [[round(float(n / rate), 3), *x] for n, x in enumerate(taps)]
        )
    else:
        write_table(video_directory / "x.csv", taps, state=False)
    table = ("--time_column", "t") if is_log else ("--action_hold_window", 1)
    clips = build(
        video_directory,
        *BUTTON_FLAGS,
        *table,
        "--fps",
        fps,
        "--num_frames",
        5,
        "--stride",
        1,
        "--visual_tokens",
        "derived",
    )

    kept_count = math.ceil(count / rate * fps)
    source_indices = []
    start_periods = []  # a frame starts at its capture time, and a repetition of it at its sample time
    for sample_index in range(kept_count + 1):
        sample_time = sample_index / fps
        source_index = max(index for index in [*captured, count] if index / rate <= sample_time)
        is_repeated = sample_index > 0 and source_index == source_indices[-1]
        start_periods.append(sample_time * rate if is_repeated else source_index)
        source_indices.append(source_index)

    assert len(clips) == kept_count - 4
    for clip_index, clip in enumerate(clips):
        assert decode_frame_numbers(clip) == [source_indices[clip_index], source_indices[clip_index + 4]]
        start = start_periods[clip_index]
        end = start_periods[clip_index + 1]
        actual = clip["keyboard_action"][0].numpy()
        if not is_log or (start % 1 == 0 and end % 1 == 0):
            stop_row = max(int(start) + 1, int(end))
            assert actual.tolist() == taps[int(start) : stop_row].max(0).tolist()
        else:  # a log's row has a duration, and its time is known only to a millisecond
            tolerance = rate / 500
            lower_bound = taps[max(0, int(start + tolerance)) : math.ceil(end - tolerance)].any(0)
            upper_bound = taps[max(0, int(start - tolerance)) : math.ceil(end + tolerance)].any(0)
            assert (lower_bound <= actual).all()
            assert (actual <= upper_bound).all()


@pytest.mark.parametrize("rows", ["every tick", "every captured frame", "captured, with ids"])
@pytest.mark.parametrize("frames", [42, 202])
def test_a_rare_dropped_frame_needs_no_flag_and_shifts_no_label(
    build, video_directory, decode_frame_numbers, rows, frames
):
    captured = np.delete(np.arange(frames), 13)
    write_frames(video_directory / "x.mp4", map(make_numbered_frame, captured), periods=captured)
    numbers = np.arange(frames) if rows == "every tick" else captured
    header = [*BUTTONS, "frame_id" if "ids" in rows else "note"]
    write_rows(
        video_directory / "x.csv", header, np.column_stack([create_counter_buttons(frames)[numbers], numbers]).tolist()
    )
    clips = build(video_directory, *BUTTON_FLAGS)
    assert len(clips) == (frames - 2) // 8 and clips.spec.fps == 20
    for clip in clips:
        expected = create_counter_buttons(frames)
        if rows == "every tick":  # the dropped frame's buttons are pooled onto the previous frame
            expected[12] |= expected[13]
        assert clip["keyboard_action"][::4].tolist() == expected[decode_frame_numbers(clip)].tolist()


@pytest.mark.parametrize("fps", [(), ("--fps", 20)])
def test_no_clip_spans_ten_minutes_without_frames(build, video_directory, decode_frame_numbers, fps):
    write_numbered_video(video_directory / "x.mkv", 200, periods=np.arange(200) + 12_000 * (np.arange(200) >= 100))
    starts = [*range(0, 92, 8), *range(100, 192, 8)]
    assert [decode_frame_numbers(clip) for clip in build(video_directory, *fps)] == [[s, s + 4, s + 8] for s in starts]
    assert "2 parts" in build.output


def test_a_capture_that_pauses_for_two_seconds_holds_its_frame(build, video_directory, decode_frame_numbers):
    write_numbered_video(video_directory / "x.mkv", 42, periods=np.arange(42) + 39 * (np.arange(42) > 20))
    source_indices = [
        number for clip in build(video_directory, "--fps", 20) for number in decode_frame_numbers(clip)[:2]
    ]
    assert source_indices == [0, 4, 8, 12, 16, *[20] * 10, 21, 25, 29, 33, 37]


STREAMING_CONTAINERS = {
    "x.ts": {},
    "x.m2ts": {},
    "x.flv": {},
    "live.mkv": {"container_options": {"live": "1"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
}


@pytest.mark.parametrize("name", STREAMING_CONTAINERS)
def test_a_stream_truncated_anywhere_gives_its_complete_frames(video_directory, name):
    noise = np.random.default_rng(0).integers(24, size=(60, 64, 64, 3), dtype=np.uint8)
    frames = [make_numbered_frame(number, size=(64, 64)) // 4 * 3 + noise[number] for number in range(60)]
    options = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0", "crf": "10"}
    path = write_frames(video_directory / name, frames, options=options, **STREAMING_CONTAINERS[name])
    content = path.read_bytes()
    file = InputFile.from_path(path)
    complete_info = probe_video(file)
    images = list(read_frames(file, complete_info, range(60)))
    assert complete_info.complete_bytes is None
    assert [read_frame_number(image) for image in images] == [*range(60)]
    with av.open(path) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
    for count in range(30, 43):
        position, size = packets[count]
        unit = 188 if name == "x.ts" and count % 2 else 1  # a writer may also stop between the container's packets
        path.write_bytes(content[: (position + size // 2) // unit * unit])
        info = probe_video(file)
        assert info.complete_bytes is not None and count - 4 <= info.frame_count <= count
        for first in (0, info.frame_count - 2):
            actual = list(read_frames(file, info, range(first, info.frame_count)))
            assert np.array_equal(actual, images[first : info.frame_count])


@pytest.mark.parametrize("name", [*STREAMING_CONTAINERS, "x.gif"])
def test_a_build_uses_a_crashed_recording_with_its_log_and_reports_it(
    build, video_directory, decode_frame_numbers, name
):
    encoding = STREAMING_CONTAINERS.get(name, {"codec": "gif", "pix_fmt": "rgb8"}) | {"options": {"g": "10"}}
    path = write_numbered_video(video_directory / name, 400, **encoding)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 5 | 1])
    write_rows(
        path.with_suffix(".csv"), ["t", *BUTTONS], [[n / 20, *row] for n, row in enumerate(create_counter_buttons(400))]
    )
    clips = build(video_directory, *BUTTON_FLAGS, "--time_column", "t")
    assert "cut short" in build.output and 15 <= len(clips) <= 21
    assert all(
        clip["keyboard_action"][::4].tolist() == create_counter_buttons(400)[decode_frame_numbers(clip)].tolist()
        for clip in clips
    )
    assert len(build(video_directory)) == len(clips) and "cut short" in build.output
    write_rows(
        path.with_suffix(".csv"), ["t", *BUTTONS], [[n, *row] for n, row in enumerate(create_counter_buttons(400))]
    )
    assert "must give seconds" in build.expect_failure(video_directory)


@pytest.mark.parametrize("name", STREAMING_CONTAINERS)
@pytest.mark.parametrize("zero_count", [0, 5000])
def test_a_stream_may_end_at_any_byte_or_in_unwritten_blocks(video_directory, name, zero_count):
    path = write_numbered_video(video_directory / name, 200, options={"g": "10"}, **STREAMING_CONTAINERS[name])
    content = path.read_bytes()
    file = InputFile.from_path(path)
    start = content.find(b"moof", len(content) // 2) - 10 if name.endswith("mp4") else len(content) // 2
    for end in range(start, start + 1200, 47):
        path.write_bytes(content[:end] + bytes(zero_count))
        info = probe_video(file)
        assert 70 < info.frame_count < 135
        last_indices = list(range(info.frame_count - 20, info.frame_count))
        assert [read_frame_number(frame) for frame in read_frames(file, info, last_indices)] == last_indices


@pytest.mark.parametrize(("rate", "jitter"), [(30, 0.001), (30, 0.005), (60, 0.002), (29.9, 0.004)])
@pytest.mark.parametrize("seed", range(3))
def test_jitter_repeats_no_frame_and_hides_no_dropped_one(
    build, video_directory, decode_frame_numbers, rate, jitter, seed
):
    captured = np.delete(np.arange(300), 101)
    times = 0.01 + captured / rate + np.random.default_rng(seed).uniform(-jitter, jitter, 299)
    write_frames(video_directory / "x.mkv", map(make_numbered_frame, captured), round(rate), times=times)
    write_table(video_directory / "x.csv", create_counter_buttons(300), state=False)
    clips = build(
        video_directory, *BUTTON_FLAGS, "--fps", 30, "--stride", 1, "--num_frames", 5, "--visual_tokens", "derived"
    )
    source_indices = [decode_frame_numbers(clip)[0] for clip in clips]
    assert (np.diff(source_indices) != round(rate / 30)).sum() <= 4
    for number, clip in zip(source_indices, clips, strict=True):
        expected = create_counter_buttons(300)[number : number + round(rate / 30)].max(0)
        assert number in range(99, 103) or clip["keyboard_action"][0].tolist() == expected.tolist()
