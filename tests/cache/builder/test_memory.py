"""A clip shape that is too large for the machine gives an error that names its flags."""

from types import SimpleNamespace

import pytest
import torch
from recordings import write_numbered_video

from stateplay_models.backbones.tiny import PixelEncoder


def set_total_memory(monkeypatch, total_bytes):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=total_bytes))


@pytest.mark.parametrize("flags", ["--height 8192 --width 8192", "--height 8192", "--width 8192 --dry_run"])
def test_a_frame_above_the_area_limit_is_rejected(build, recordings, flags):
    with pytest.raises(SystemExit):
        build.run("--videos", recordings, "--backbone", "tiny", "--num_frames", 9, *flags.split())
    assert "--height 8192 --width 8192 has 67,108,864 pixels" in build.output
    assert not build.path.exists()


def test_4k_frames_are_accepted(build, recordings):
    build.run("--videos", recordings, "--height", 2176, "--width", 4096, "--num_frames", 9, "--dry_run")
    assert "9 x 2176 x 4096" in build.output


@pytest.mark.parametrize("flags", [(), ("--dry_run",)])
def test_clips_whose_buffers_exceed_the_memory_are_rejected(build, video_directory, monkeypatch, flags):
    write_numbered_video(video_directory / "x.mp4", 41)
    set_total_memory(monkeypatch, 100_000)
    message = build.expect_failure(video_directory, "--num_frames", 41, *flags)
    assert "--height 32 --width 32 --num_frames 41 needs 126.0 kB of memory" in message
    assert not build.path.exists()


def test_a_rebuild_that_decodes_nothing_needs_no_buffers(build, recordings, monkeypatch):
    build(recordings)
    set_total_memory(monkeypatch, 1)
    assert len(build(recordings)) == 6


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_running_out_of_memory_while_encoding_names_the_flags(build, recordings, monkeypatch, device_type):
    def fail_to_allocate(*_):
        if device_type == "cuda":
            raise torch.OutOfMemoryError("Tried to reserve 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(PixelEncoder, "encode", fail_to_allocate)
        assert "--height 32 --width 32 --num_frames 9 ran out of memory" in build.expect_failure(recordings)
    assert len(build(recordings, "--height", 64)) == 6
