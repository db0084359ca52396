"""Values that a cache's scales or ranges would flatten fail their recording, and the message's flag fixes that."""

import re

import numpy as np
import pytest
from recordings import write_numbered_video, write_rows

from cache import open_cache


def write_mouse_recording(directory, tag, deltas):
    video = write_numbered_video(directory / f"{tag}.mp4", len(deltas), tag)
    write_rows(video.with_suffix(".csv"), ["dx", "x"], [[delta, 0.5] for delta in deltas])


def test_motion_that_saturates_the_scale_fails_until_the_suggested_flag_is_passed(build, video_directory):
    write_mouse_recording(video_directory, 0, [1, -1] * 9)
    build(video_directory, "--axes", "dx:delta,x:level:0:1")
    write_mouse_recording(video_directory, 1, [400, -400] * 9)
    message = build.expect_failure(video_directory)
    assert "1.mp4: dx reaches 400, and 100% of its frames with motion saturate" in message
    assert len(open_cache(build.path)) == 2

    clips = build(video_directory, "--axes", re.search(r"Pass --axes (\S+),", message)[1])
    assert len(clips) == 4
    assert [(axis.scale, axis.min) for axis in clips.spec.game.axes] == [(400, -1), (None, 0)]
    assert "saturate" in build.expect_failure(video_directory, "--axes", "dx:delta:1,x:level:0:1")
    assert len(open_cache(build.path)) == 2


def test_one_glitch_of_the_mouse_fails_nothing(build, video_directory):
    write_mouse_recording(video_directory, 0, [1] * 8 + [900] + [1] * 8)
    assert len(build(video_directory, "--axes", "dx:delta:1")) == 2


@pytest.mark.parametrize(
    ("health", "is_clamped"),
    [
        (np.linspace(0, 1000, 33), True),
        (np.linspace(0, 160, 33), True),
        (np.linspace(-100, 100, 33), True),
        ([50] * 13 + [1000] * 20, True),
        ([100] * 3 + [200] * 30, True),
        (np.linspace(-3, 103, 33), False),
        ([50] * 13 + [-20] * 20, False),
        ([50] * 32 + [65535], False),
    ],
)
def test_state_that_is_often_far_outside_its_range_fails(build, video_directory, health, is_clamped):
    write_numbered_video(video_directory / "x.mp4", 33)
    write_rows(video_directory / "x.csv", ["A", "timer", "hp"], [[1, 5, value] for value in health])
    flags = ("--buttons", "A", "--state_columns", "timer,hp", "--state_norm_max", "99,100")
    if is_clamped:
        message = build.expect_failure(video_directory, *flags)
        assert "would be clamped to its range of 0 to 100" in message
        remedy = f"--state_norm_max 99,{max(health):g} " if max(health) > 100 else "min in game.json"
        assert remedy in message
    else:
        assert len(build(video_directory, *flags)) == 4
