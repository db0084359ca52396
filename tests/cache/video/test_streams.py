"""Selecting a file's video stream, and compositing its alpha channel."""

import av
import numpy as np
import pytest
from av.stream import Disposition
from recordings import write_frames

from cache.io.input_file import InputFile
from cache.video.probe import probe_video
from cache.video.read import read_frames

FRAME_COUNT = 9
ALPHA_ENCODINGS = {
    "prores.mov": {"codec": "prores_ks", "pix_fmt": "yuva444p10le"},
    "vp9.webm": {"codec": "libvpx-vp9", "pix_fmt": "yuva420p", "options": {"g": "4", "lossless": "1"}},
    "vp8.webm": {"codec": "libvpx", "pix_fmt": "yuva420p", "options": {"auto-alt-ref": "0", "b": "1M"}},
    "png.mov": {"codec": "png", "pix_fmt": "rgba"},
    "ffv1.mkv": {"codec": "ffv1", "pix_fmt": "yuva420p"},
}


def write_streams(path, sizes, default_index):
    """Write one video stream for each size. Stream `index` is grey `60 * (index + 1)`."""
    with av.open(str(path), "w", options={"default_mode": "passthrough"}) as container:
        streams = [container.add_stream("ffv1", 20, width=size, height=size, pix_fmt="gray") for size in sizes]
        if default_index is not None:
            streams[default_index].disposition = Disposition.default
        for frame_index in range(FRAME_COUNT):
            for index, stream in enumerate(streams):
                pixels = np.full((sizes[index], sizes[index]), 60 * (index + 1), np.uint8)
                frame = av.VideoFrame.from_ndarray(pixels, "gray")
                frame.pts = frame_index
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    return path


def write_transparent_video(path):
    """Write grey 200 with alpha 255, 128 and 0 from left to right."""
    rgba = np.full((32, 96, 4), 200, np.uint8)
    rgba[..., 3] = np.repeat([255, 128, 0], 32)
    frames = [av.VideoFrame.from_ndarray(rgba, "rgba") for _ in range(FRAME_COUNT)]
    return write_frames(path, frames, **ALPHA_ENCODINGS[path.name])


def read_last_frame(path):
    file = InputFile.from_path(path)
    (frame,) = read_frames(file, probe_video(file), [FRAME_COUNT - 1])
    return frame


@pytest.mark.parametrize(
    ("sizes", "default_index", "expected_index"),
    [((32, 32), 1, 1), ((64, 32), 1, 1), ((32, 64), 0, 0), ((32, 64), None, 1), ((32, 32), None, 0)],
)
def test_the_default_stream_is_read_and_otherwise_the_largest(tmp_path, sizes, default_index, expected_index):
    frame = read_last_frame(write_streams(tmp_path / "video.mkv", sizes, default_index))
    assert len(frame) == sizes[expected_index]
    assert (frame == 60 * (expected_index + 1)).all()


@pytest.mark.parametrize("name", ALPHA_ENCODINGS)
def test_a_video_with_alpha_is_composited_on_black(tmp_path, name):
    frame = read_last_frame(write_transparent_video(tmp_path / name))
    assert frame.shape == (32, 96, 3)
    assert frame[16, 16::32].mean(1) == pytest.approx([200, 100, 0], abs=3)
