"""Probing and decoding videos in common encodings, and reporting those that cannot be used."""

import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from recordings import make_numbered_frame, read_frame_number, write_frames, write_numbered_video, write_table

from cache import open_cache
from cache.io.input_file import InputFile
from cache.video.probe import probe_video
from cache.video.read import read_frames

KEYFRAME_EVERY_12 = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
ENCODINGS = {
    "h264.mp4": {"options": KEYFRAME_EVERY_12},
    "open-gop.mp4": {"options": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}},
    "intra-refresh.mkv": {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
    "fragmented.mp4": {"options": KEYFRAME_EVERY_12, "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {"options": KEYFRAME_EVERY_12, "container_options": {"live": "1"}},
    "h264.ts": {"options": KEYFRAME_EVERY_12},
    "h264.avi": {"options": KEYFRAME_EVERY_12},
    "h264.flv": {"options": KEYFRAME_EVERY_12},
    "raw.h264": {"options": KEYFRAME_EVERY_12},
    "ten-bit.mov": {"pix_fmt": "yuv422p10le"},
    "odd-size.mp4": {"pix_fmt": "yuv444p", "size": (35, 33)},
    "rgb.mkv": {"codec": "libx264rgb", "pix_fmt": "rgb24"},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none:pools=none"}},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12"}},
    "av1.mp4": {"codec": "libsvtav1", "size": (64, 64), "options": {"g": "12", "preset": "12"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4.mp4": {"codec": "mpeg4"},
    "mpeg2.mpg": {"codec": "mpeg2video", "fps": 25, "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "grey.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
    "alpha.mov": {"codec": "png", "pix_fmt": "rgba"},
    "prores.mov": {"codec": "prores_ks", "pix_fmt": "yuv422p10le"},
    "palette.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "wmv2.wmv": {"codec": "wmv2"},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_frame_of_any_common_encoding_is_found_by_its_index(video_directory, name):
    with ThreadPoolExecutor(1) as thread:  # as root, SVT-AV1 leaves its caller with real-time priority
        file = InputFile.from_path(
            thread.submit(write_numbered_video, video_directory / name, 41, **ENCODINGS[name]).result()
        )
    info = probe_video(file)
    assert (info.frame_count, info.is_steady) == (41, True)
    assert info.rate == pytest.approx(ENCODINGS[name].get("fps", 20))
    for first in (0, 1, 11, 12, 13, 23, 37, 40):
        indices = list(range(first, 41, 3))
        frames = read_frames(file, info, indices, threads=1 + first % 2)
        assert [read_frame_number(frame) for frame in frames] == indices


def test_a_long_video_is_split_into_clips_across_its_keyframes(build, video_directory, decode_frame_numbers):
    write_numbered_video(video_directory / "long.mp4", 203, options=KEYFRAME_EVERY_12)
    clips = build(video_directory)
    assert [decode_frame_numbers(clip) for clip in clips] == [
        [start, start + 4, start + 8] for start in range(0, 193, 8)
    ]


@pytest.mark.parametrize("header", ["no count", "too low", "too high"])
def test_exactly_one_clips_frames_give_one_clip_whatever_the_header_says(
    build, video_directory, decode_frame_numbers, header
):
    path = write_numbered_video(video_directory / ("x.mkv" if header == "no count" else "x.avi"), 9, codec="mpeg4")
    header_frame_count = {"no count": 0, "too low": 5, "too high": 30}[header]
    if header_frame_count:
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, content.index(b"avih") + 24, header_frame_count)
        struct.pack_into("<I", content, content.index(b"strh") + 40, header_frame_count)
        path.write_bytes(content)
    with av.open(path) as container:
        assert container.streams.video[0].frames == header_frame_count
    assert [decode_frame_numbers(clip) for clip in build(video_directory)] == [[0, 4, 8]]


def test_frames_hidden_by_an_edit_list_are_not_counted(build, video_directory, decode_frame_numbers):
    """Trimming without re-encoding leaves frames before time zero, which players skip."""
    write_numbered_video(video_directory / "trimmed.mp4", 12, times=np.arange(-3, 9) / 20)
    assert [decode_frame_numbers(clip) for clip in build(video_directory)] == [[3, 7, 11]]


def test_a_variable_rate_needs_fps_and_then_frames_are_chosen_by_time(build, video_directory, decode_frame_numbers):
    times = [0, 0.02, 0.04, 0.06, 0.19, 0.21, 0.22, 0.23, 0.39, 0.41, 0.45]
    write_numbered_video(video_directory / "x.mkv", len(times), times=times)
    assert "variable frame rate. Pass --fps" in build.expect_failure(video_directory)
    assert decode_frame_numbers(build(video_directory, "--fps", 20)[0]) == [0, 4, 8]


def test_a_one_frame_tap_at_60_fps_stays_on_its_row_at_20(build, video_directory, decode_frame_numbers):
    write_numbered_video(video_directory / "x.mkv", 27, fps=60)
    buttons = np.zeros((27, 3), int)
    buttons[14, 2] = 1
    write_table(video_directory / "x.csv", buttons)
    assert "60 fps" in build.expect_failure(video_directory) and "--fps" in build.output
    clips = build(video_directory, "--fps", 20, "--buttons", "LEFT,RIGHT,JUMP")
    (clip,) = clips
    assert decode_frame_numbers(clip) == [0, 12, 24] and clips.spec.fps == 20
    assert clip["keyboard_action"].nonzero().tolist() == [[4, 2]]


def test_rates_may_differ_by_one_percent_only(build, video_directory):
    write_numbered_video(video_directory / "a.mp4", 9, fps=30)
    write_numbered_video(video_directory / "b.mkv", 9, fps=30000 / 1001)
    assert len(build(video_directory)) == 2
    write_numbered_video(video_directory / "c.mp4", 9, fps=25)
    assert "c.mp4 runs at 25 fps" in build.expect_failure(video_directory) and "--fps" in build.output


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(6, 0.299, 0.114), (1, 0.2126, 0.0722)], ids=["601", "709"])
def test_colours_are_the_same_in_every_matrix_and_range(
    build, video_directory, decode_images, matrix, red, blue, full_range
):
    colour = np.array([200, 60, 30])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    y, u, v = [luma, *(128 + chroma)] if full_range else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    planes = np.repeat([y, u, v], [32 * 32, 16 * 16, 16 * 16]).round().astype(np.uint8).reshape(48, 32)

    def set_colour_tags(container, stream):
        stream.codec_context.colorspace = matrix
        stream.codec_context.color_range = ColorRange.JPEG if full_range else ColorRange.MPEG

    frames = (av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(9))
    write_frames(video_directory / "x.mp4", frames, options={"qp": "0"}, prepare=set_colour_tags)
    assert np.abs(decode_images(build(video_directory)[0]).astype(int) - colour).max() <= 3


@pytest.mark.parametrize(("size", "red", "blue"), [((720, 1280), 0.2126, 0.0722), ((480, 640), 0.299, 0.114)])
def test_without_tags_the_colours_are_those_that_players_show(build, video_directory, decode_images, size, red, blue):
    colour = np.array([30, 200, 30])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = 128 + np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)]) * 224 / 255
    planes = np.repeat([16 + luma * 219 / 255, *chroma], np.array([4, 1, 1]) * size[0] * size[1] // 4)
    planes = planes.round().astype(np.uint8).reshape(-1, size[1])
    write_frames(video_directory / "x.mp4", (av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(9)))
    assert np.abs(decode_images(build(video_directory)[0]).astype(int) - colour).max() <= 3


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_fails_with_a_remedy(build, video_directory, transfer):
    write_numbered_video(
        video_directory / "x.mp4", 9, prepare=lambda _, stream: setattr(stream.codec_context, "color_trc", transfer)
    )
    assert "it is HDR" in build.expect_failure(video_directory) and "tonemap" in build.output


def test_the_displayed_shape_sets_the_default_size_and_the_fit(build, video_directory, decode_images):
    def set_display_aspect_4_to_3(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(7, 9)

    write_frames(
        video_directory / "x.mp4", [np.full((224, 384, 3), 255, np.uint8)] * 9, prepare=set_display_aspect_4_to_3
    )
    build.run("--videos", video_directory, "--backbone", "tiny", "--num_frames", 9, "--height", 96, "--fit", "pad")
    clips = open_cache(build.path)
    (clip,) = clips
    assert clips.spec.width == 128 and decode_images(clip).min() > 240


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_applied_as_ffmpeg_defines_it(video_directory, degrees, mirrored):
    upright = make_numbered_frame(0b0001_0011_0111, size=(32, 64))
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90).copy()
    path = write_frames(
        video_directory / "x.mp4",
        [stored] * 5,
        prepare=lambda _, stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    info = probe_video(InputFile.from_path(path))
    (frame,) = read_frames(InputFile.from_path(path), info, [4])
    assert (info.height, info.width) == frame.shape[:2] == (32, 64)
    assert read_frame_number(frame) == 0b0001_0011_0111


def test_an_audio_track_is_ignored(build, video_directory, decode_frame_numbers):
    with av.open(video_directory / "x.mp4", "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        video = container.add_stream("libx264", 20)
        video.codec_context.height = 32
        video.codec_context.width = 32
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(audio.encode(silence) + audio.encode())
        for number in range(9):
            container.mux(video.encode(av.VideoFrame.from_ndarray(make_numbered_frame(number), "rgb24")))
        container.mux(video.encode())
    assert [decode_frame_numbers(clip) for clip in build(video_directory)] == [[0, 4, 8]]


def create_noise_frames(frame_count):
    return np.random.default_rng(0).integers(256, size=(frame_count, 32, 32, 3), dtype=np.uint8)


def test_corrupt_files_are_listed_with_their_causes_and_the_others_cached(build, video_directory):
    write_numbered_video(video_directory / "good.mp4", 9)
    (video_directory / "empty.mp4").touch()
    (video_directory / "text.mp4").write_text("not a video at all")
    index_first = {"container_options": {"movflags": "faststart"}}
    for name, encoding in {
        "truncated.mp4": {},
        "truncated-streamable.mp4": index_first,
        "truncated.mkv": {},
        "truncated.avi": {},
    }.items():
        content = write_frames(video_directory / name, create_noise_frames(40), **encoding).read_bytes()
        (video_directory / name).write_bytes(content[: len(content) * 3 // 4])
    lines = build.expect_failure(video_directory).splitlines()
    for name in (
        "truncated.mp4",
        "truncated-streamable.mp4",
        "truncated.mkv",
        "truncated.avi",
        "empty.mp4",
        "text.mp4",
    ):
        cause = {"empty.mp4": "it is empty", "text.mp4": "not a video"}.get(name, "truncated")
        assert any(f"{name}: " in line and cause in line.partition(f"{name}: ")[2] for line in lines), name
    assert [record.source for record in open_cache(build.path).records] == [str(video_directory / "good.mp4")]
    assert len(build(video_directory, "--skip_bad")) == 1


@pytest.mark.parametrize("cpu_count", [1, 4])
def test_corruption_in_the_middle_of_a_video_fails_that_entire_recording(
    build, video_directory, monkeypatch, cpu_count
):
    monkeypatch.setattr("os.process_cpu_count", lambda: cpu_count)
    write_numbered_video(video_directory / "good.mp4", 9)
    path = write_frames(video_directory / "corrupt.mp4", create_noise_frames(33))
    with av.open(path) as container:
        packet = list(container.demux())[20]
    content = bytearray(path.read_bytes())
    content[packet.pos + 16 : packet.pos + packet.size] = b"\xff" * (packet.size - 16)
    path.write_bytes(content)
    assert "corrupt.mp4: it" in build.expect_failure(video_directory)
    assert len(open_cache(build.path)) == 1


def test_too_short_recordings_fail_the_build_only_beyond_a_tenth(build, video_directory):
    for number in range(10):
        write_numbered_video(video_directory / f"{number}.mp4", 9 if number else 8, tag=number)
    assert len(build(video_directory)) == 9 and "0.mp4: it has 8 frames, and a clip needs 9" in build.output
    write_numbered_video(video_directory / "10.mp4", 3)
    assert "2 are too short" in build.expect_failure(video_directory) and "--skip_bad" in build.output


def test_no_clip_at_all_is_an_error_even_with_skip_bad(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 8)
    assert "No recording gives a clip" in build.expect_failure(video_directory, "--skip_bad")
