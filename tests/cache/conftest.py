import re
from dataclasses import replace

import pytest
import torch
from recordings import read_frame_number, write_recordings

import cache.builder.run  # noqa: F401  # the command imports it lazily, which could capture a test's patched values
from cache import open_cache
from cache.builder import cli as build_cli
from stateplay_models.backbones.tiny import PixelDecoder

SMALL_CLIP_FLAGS = {"--backbone": "tiny", "--height": 32, "--width": 32, "--num_frames": 9}


class Builder:
    """Runs build_cache in this process, on the cache at `path`. `output` is what the last build printed."""

    def __init__(self, path, capsys):
        self.path = path
        self.output = ""
        self._capsys = capsys

    def with_name(self, name):
        """Return a builder of another cache, beside this one."""
        return Builder(self.path.with_name(name), self._capsys)

    def run(self, *arguments):
        """Build with exactly these arguments and --cache."""
        try:
            build_cli.main([*map(str, arguments), "--cache", str(self.path)])
        finally:
            self.output = "".join(self._capsys.readouterr())

    def __call__(self, videos, *flags):
        """Build small clips, and return the opened cache."""
        self.run(*self._create_arguments(videos, flags))
        return open_cache(self.path)

    def expect_failure(self, videos, *flags):
        """Assert that building small clips fails, and return the output."""
        with pytest.raises(SystemExit) as exit_info:
            self.run(*self._create_arguments(videos, flags))
        assert exit_info.value.code == 1
        return self.output

    @property
    def encoded_count(self):
        """The number of clips that the last build encoded."""
        return int(re.search(r"Encoded (\d+) clips", self.output)[1])

    def take_snapshot(self):
        """Return the modification time and the bytes of each file in the cache."""
        files = (path for path in self.path.rglob("*") if path.is_file() and path.name != "lock")
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    @staticmethod
    def _create_arguments(videos, flags):
        arguments = []
        for name, value in SMALL_CLIP_FLAGS.items():
            if name not in flags:
                arguments += [name, value]
        video_paths = videos if isinstance(videos, list) else [videos]
        return [*arguments, *flags, "--videos", *video_paths]


@pytest.fixture
def build(tmp_path, capsys):
    return Builder(tmp_path / "cache", capsys)


@pytest.fixture
def video_directory(tmp_path):
    """An empty directory for recordings."""
    directory = tmp_path / "recordings"
    directory.mkdir()
    return directory


@pytest.fixture
def recordings(video_directory):
    """Three recordings of two nine-frame clips each."""
    return write_recordings(video_directory, count=3, frames=17)


@pytest.fixture(scope="session")
def decode_images():
    """A function that decodes a clip's frames 0, 4, 8 and so on from its latents."""
    return lambda clip: PixelDecoder(torch.device("cpu")).decode(clip["input_latents"])[::4].numpy()


@pytest.fixture(scope="session")
def decode_frame_numbers(decode_images):
    """A function that reads the frame number that each of those images shows."""
    return lambda clip: [read_frame_number(image) for image in decode_images(clip)]


@pytest.fixture(scope="session")
def read_contents():
    """A function that reads a cache into values that `==` compares, without the split, which depends on its history."""

    def read_clip(clip):
        return {key: value.numpy().tobytes() if torch.is_tensor(value) else value for key, value in clip.items()}

    def read_clips(clips):
        return [
            (replace(record, split=None), read_clip(clip)) for record, clip in zip(clips.records, clips, strict=True)
        ]

    return read_clips
