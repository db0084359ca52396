"""Before a run: --dry_run, --config and `check`."""

import re

import pytest
import torch
from PIL import Image
from runs import CONSTANT, assert_identical, build_cache, expect_failure, load_weights

from stateplay_models.backbones.wan.backbone import WanBackbone
from stateplay_models.backbones.wan.vae import WanEncoder
from stateplay_models.dit.block import WanBlock
from trainer import cli


@pytest.mark.parametrize("mode", ["stage1", "stage2", "joint", "baseline", "action_head"])
def test_a_dry_run_writes_nothing_and_estimates_the_disk(world, tmp_path, capsys, mode):
    flags = {"max_train_steps": 7, "save_steps": 2} | ({"preview_steps": 7} if mode == "stage2" else {})
    before = sorted(world.cache.parent.rglob("*"))
    world.train(mode, tmp_path / "run", dry_run=True, **flags)
    assert not any(tmp_path.iterdir()) and sorted(world.cache.parent.rglob("*")) == before
    printed = capsys.readouterr().out
    assert all(f"\n{label}" in printed for label in ("Peak memory", "Step", "Duration", "GPU hours", "Host memory"))
    written = sum(
        path.stat().st_size for path in world.train(mode, tmp_path / "run", **flags).rglob("*") if path.is_file()
    )
    assert int(re.search(r"Disk: +([\d,]+)", printed)[1].replace(",", "")) == pytest.approx(written, rel=0.1)


@pytest.mark.parametrize("mode", ["stage1", "stage2", "baseline", "action_head"])
def test_a_runs_own_config_repeats_it_and_extends_it(world, tmp_path, mode):
    run = world.train(mode, tmp_path / "run", **{"weight_decay": 0, "warmup_steps": 0, "val_fraction": 0} | CONSTANT)
    cli.main(["--config", str(run / "config.json"), "--max_train_steps", "4"])
    cli.main([mode, "--config", str(run / "config.json"), "--output_path", str(tmp_path / "again")])
    assert_identical(load_weights(tmp_path / "again", 4), load_weights(run, 4))


def test_a_yaml_file_is_read_as_flags_are_and_flags_win(tmp_path):
    lines = ["train_mode: latent_state_joint_finetune", "learning_rate: 5e-5  # a comment", "seed: 010", "lora_rank: 4"]
    lines += ["trainable_filter: [ffn, head]", "tokenizer: /t.pt", "allow_random_tokenizer: False", "cache:"]
    (tmp_path / "run.yaml").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    typed = "joint --learning_rate 5e-5 --seed 10 --trainable_filter ffn,head --tokenizer /t.pt"
    typed += " --allow_random_tokenizer false"
    assert cli.parse_request(["--config", str(tmp_path / "run.yaml"), "--lora_rank", "8"]) == cli.parse_request(
        [*typed.split(), "--lora_rank", "8"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "no flag learning_rat. Did you mean learning_rate?"),
        ("seed: 1\nseed: 2", "line 2: give each flag once"),
        ("optimizer:\n  seed: 1", "line 1: give each flag once"),
        ("batch_size: 0", "batch_size: '0' is not a whole number"),
        ("seed: [1", "not valid YAML"),
        ("--seed 1", "must map flags to values"),
        ("train_mode: explicit_state_baseline", "contradicts the command"),
    ],
)
def test_an_invalid_value_in_a_config_is_named(tmp_path, capsys, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert message in expect_failure(capsys, cli.main, ["stage1", "--config", str(tmp_path / "run.yaml")])


def check(cache, tmp_path):
    cli.main(["check", "--cache", str(cache), "--clip", "1", "--output", str(tmp_path / "check.png")])


@pytest.mark.parametrize(("backbone", "lines"), [("wan", 6), ("tiny", 4)])
def test_check_passes_and_draws_the_clip_beside_its_source(world, tmp_path, capsys, backbone, lines):
    check(world.cache if backbone == "wan" else build_cache(world.recordings, tmp_path / "cache", "tiny"), tmp_path)
    assert capsys.readouterr().out.count(": ok\n") == lines
    with Image.open(tmp_path / "check.png") as image:
        assert image.size == (3 * 64, 2 * 32)


@pytest.mark.parametrize("part", ["VAE", "T5", "DiT", "float16"])
def test_check_finds_each_part_that_is_wrong(world, wan_directory, tmp_path, capsys, monkeypatch, part):
    encode, load = WanEncoder.encode, WanBackbone.load_text_encoder
    monkeypatch.setattr(
        *{
            "VAE": (WanEncoder, "encode", lambda encoder, frames: encode(encoder, frames.flip(-1) // 2)),
            "T5": (WanBackbone, "load_text_encoder", lambda *args: lambda prompt: load(*args)(prompt).flip(0)),
            "DiT": (WanBlock, "apply_feed_forward", lambda block, ffn, x, modulation: x),
            "float16": (WanEncoder, "encode", lambda encoder, frames: torch.full_like(encode(encoder, frames), 9000)),
        }[part]
    )
    message = expect_failure(capsys, check, build_cache(world.recordings, tmp_path / "cache", wan_directory), tmp_path)
    assert part in message and (part == "float16" or f"failed for {part}." in message)
