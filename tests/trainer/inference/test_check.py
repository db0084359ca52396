from types import SimpleNamespace

import pytest
from diffsynth.models import wan_video_dit
from PIL import Image
from runs import expect_failure, format_arguments

from trainer import cli


def run_check(world, output):
    cli.main(["check", *format_arguments(cache=world.cache, clip="recording-001.mp4@0", output=output)])


def test_the_check_runs_with_flash_and_sage_attention_installed(world, tmp_path, capsys, monkeypatch):
    def reject_inputs(*_):
        pytest.fail("These kernels support only float16 and bfloat16 on a GPU.")

    for name in ("FLASH_ATTN_3_AVAILABLE", "FLASH_ATTN_2_AVAILABLE", "SAGE_ATTN_AVAILABLE"):
        monkeypatch.setattr(wan_video_dit, name, True)
    for name in ("flash_attn_interface", "flash_attn"):
        monkeypatch.setattr(wan_video_dit, name, SimpleNamespace(flash_attn_func=reject_inputs), raising=False)
    monkeypatch.setattr(wan_video_dit, "sageattn", reject_inputs, raising=False)
    run_check(world, tmp_path / "check.png")
    assert capsys.readouterr().out.count(": ok\n") == 6


def test_the_check_does_not_overwrite_a_users_image(world, tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(tmp_path / "check.png")
    expected = (tmp_path / "check.png").read_bytes()
    assert "check.png exists" in expect_failure(capsys, run_check, world, tmp_path / "check.png")
    assert (tmp_path / "check.png").read_bytes() == expected
