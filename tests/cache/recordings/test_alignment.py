"""Each clip's frames, buttons and state come from the same times. The oracles use exact fractions and plain loops."""

import itertools
import json
import math
import shutil
from fractions import Fraction

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recordings import BUTTONS, GAME, write_numbered_video, write_rows, write_table

from cache.recordings.action_tables import ActionTable
from cache.recordings.alignment import align_table
from cache.video.timeline import select_frames
from cache.video.timing import Timing
from stateplay_models.action_space import ActionSpace

RATES = st.sampled_from([Fraction(rate) for rate in (10, 12, 20, 24, 25, 30, 35, 60, "30000/1001", "60000/1001")])
SEEDS = st.integers(0, 2**16)
REPEATABLE = {"derandomize": True, "database": None, "deadline": None}


def list_shown_frames(times, end, fps):
    """Return the frame on screen at each k/fps, and last the one at the first such moment after the video's end."""
    edges = [*times, end]
    return [max(f for f, time in enumerate(edges) if time <= k / fps) for k in range(math.ceil(end * fps) + 1)]


def pool_rows(rows, frames, offset):
    """Return, for each kept frame, whether a button is down in any row from its own to the next kept frame's."""
    spans = [range(a - offset, max(b, a + 1) - offset) for a, b in itertools.pairwise(frames)]
    return [[any(rows[r][k] for r in span if 0 <= r < len(rows)) for k in range(len(BUTTONS))] for span in spans]


def draw_taps(rows, seed):
    return (np.random.default_rng(seed).random((rows, len(BUTTONS))) < 0.2).astype(np.uint8)


def make_table(buttons, times=None, offset=0):
    return ActionTable(
        "", ActionSpace(BUTTONS), buttons, state=np.arange(len(buttons))[:, None], times=times, offset=offset
    )


@settings(max_examples=300, **REPEATABLE)
@given(st.lists(st.integers(1, 150), min_size=4, max_size=40), RATES, st.integers(-3, 3), SEEDS)
def test_rows_follow_their_frames_at_any_variable_rate(gaps, fps, offset, seed):
    *times, end = [Fraction(int(milliseconds), 1000) for milliseconds in np.cumsum([0, *gaps])]
    buttons = draw_taps(len(times), seed)
    timeline = select_frames(Timing(np.array(times, float), 1000 / gaps[-1]), float(fps))
    aligned = align_table(make_table(buttons, offset=offset), timeline)
    frames = list_shown_frames(times, end, fps)
    assert timeline.frames.tolist() == frames
    assert aligned.buttons.tolist() == pool_rows([*buttons, buttons[-1]], frames, offset)
    assert aligned.state[:, 0].tolist() == [min(max(frame - offset, 0), len(times) - 1) for frame in frames[:-1]]
    for row, button in np.argwhere(buttons):
        if 0 <= row + offset < len(times):
            assert aligned.buttons[max(k for k, frame in enumerate(frames) if frame <= row + offset), button]


@settings(max_examples=200, **REPEATABLE)
@given(st.integers(4, 60), RATES, RATES, st.integers(-3, 3), SEEDS)
def test_a_log_rounded_to_milliseconds_equals_the_table_that_it_describes(count, rate, fps, offset, seed):
    buttons = np.vstack([draw_taps(count, seed), np.zeros((1, len(BUTTONS)), np.uint8)])
    changes = [row for row in range(count + 1) if row == 0 or (buttons[row] != buttons[row - 1]).any()]
    timeline = select_frames(Timing(np.arange(count) / float(rate), float(rate)), float(min(fps, rate)))
    log = make_table(buttons[changes], np.round(np.array(changes) / float(rate), 3), offset)
    assert align_table(log, timeline).buttons.tolist() == pool_rows(buttons, timeline.frames.tolist(), offset)


@settings(max_examples=200, **REPEATABLE)
@given(RATES, RATES, st.integers(0, 1900), st.integers(0, 30))
def test_a_tap_in_a_log_is_kept_however_short(rate, fps, start, milliseconds):
    timeline = select_frames(Timing(np.arange(math.ceil(2 * rate)) / float(rate), float(rate)), float(fps))
    log = make_table(np.array([[1], [0]], np.uint8), np.array([start, start + milliseconds]) / 1000)
    rows = np.flatnonzero(align_table(log, timeline).buttons)
    assert len(rows) and timeline.start_times[rows[0]] - 0.0011 <= start / 1000 < timeline.start_times[rows[0] + 1]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture], **REPEATABLE)
@given(
    seconds=st.floats(1.4, 3),
    rate=RATES,
    fps=st.none() | RATES,
    container=st.sampled_from(["mp4", "mkv"]),
    num_frames=st.sampled_from([5, 9, 13]),
    stride=st.integers(2, 30),
    window=st.integers(1, 10),
    offset=st.integers(-2, 2),
    has_last_row=st.booleans(),
    seed=SEEDS,
)
def test_a_built_clips_frames_buttons_and_state_come_from_the_same_times(
    build,
    video_directory,
    decode_frame_numbers,
    seconds,
    rate,
    fps,
    container,
    num_frames,
    stride,
    window,
    offset,
    has_last_row,
    seed,
):
    shutil.rmtree(build.path, ignore_errors=True)
    count = round(seconds * rate)
    if fps is None and rate > 40:
        fps = Fraction(20)
    video = write_numbered_video(
        video_directory / f"x.{container}", count, fps=rate, options={"g": "7", "threads": "1"}
    )
    row_count = count if has_last_row else count - 1
    written = draw_taps(row_count, seed)
    written[np.arange(row_count) % window != 0] = 0
    write_table(video_directory / "x.csv", written)
    write_rows(video_directory / "metadata.csv", ["video", "action"], [[video.name, "x.csv"]])
    (video_directory / "game.json").write_text(json.dumps(GAME | {"action_hold_window": window}))
    flags = ["--num_frames", num_frames, "--stride", stride, "--action_offset", offset]
    if fps:
        flags += ["--fps", fps]
    clips = build(video_directory, *flags, "--visual_tokens", "derived")

    frames = list_shown_frames([frame / rate for frame in range(count)], count / rate, fps or rate)
    rows = [written[row // window * window] for row in range(len(written))]
    buttons = pool_rows([*rows, rows[-1]], frames, offset)
    assert [clip["start_frame"] for clip in clips] == list(range(0, len(frames) - num_frames, stride))
    for clip in clips:
        kept = slice(clip["start_frame"], clip["start_frame"] + num_frames)
        assert decode_frame_numbers(clip) == frames[kept][::4]
        assert clip["keyboard_action"].tolist() == buttons[kept]
        clock = clips.spec.game.denormalize_state(clip["state"].numpy())[:, 0].round()
        assert clock.tolist() == [min(max(frame - offset, 0), len(written) - 1) for frame in frames[kept]]
        assert clip["table_rows"] == num_frames - (frames[kept][-1] - offset >= len(written))
