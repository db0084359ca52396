"""What real machines do to a run: no GPU, odd file systems, moved and mended caches, and odd text."""

import errno
import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import wandb
from faults import call_before_step
from recordings import write_recordings, write_table
from runs import (
    SMALL_STATE,
    SMALL_TOKENIZER,
    World,
    assert_identical,
    build_cache,
    expect_failure,
    load_weights,
    read_log_lines,
    run_sample,
)

from cache import open_cache
from cache.builder import cli as build_cli
from stateplay_models import devices
from stateplay_models.backbones.tiny import PixelEncoder
from trainer import cli
from trainer.weights.metadata import read_metadata

posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs flock, umask and bytes in names")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@no_gpu
@pytest.mark.parametrize("cause", ["an old driver", "full size"])
def test_wan_stops_without_a_gpu_unless_the_cpu_is_asked_for(
    world, wan_directory, tmp_path, capsys, monkeypatch, cause
):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(
        *((torch.cuda, "init", too_old) if cause == "an old driver" else (devices, "WAN_DIT_WIDTH", 96))
    )
    for command in (
        lambda **flags: build_cache(world.recordings, tmp_path / "cache", wan_directory, **flags),
        lambda **flags: world.train("stage2", tmp_path / "run", **flags),
        lambda **flags: run_sample(checkpoint=world.checkpoint, clip=0, output=tmp_path / "x.mp4", **flags),
    ):
        message = expect_failure(capsys, command)
        assert "--device cpu" in message and ("driver on your system is too old" in message) == (cause != "full size")
        command(device="cpu")
        assert "Device:   cpu\n" in capsys.readouterr().out
    build_cache(world.recordings, tmp_path / "tiny", "tiny")
    assert "Device:   cpu, because" in capsys.readouterr().out
    assert "sees no GPU" in expect_failure(
        capsys, build_cache, world.recordings, tmp_path / "tiny", "tiny", device="cuda"
    )


@pytest.mark.parametrize(("hip", "allowed"), [(None, True), ("6.2", False)])
def test_float8_is_for_nvidia_cards(monkeypatch, hip, allowed):
    monkeypatch.setattr(devices, "can_compile", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert devices.can_use_float8(torch.device("cuda")) == allowed


@posix_only
@pytest.mark.parametrize(("number", "name"), [(errno.ENOSYS, ".lock"), (errno.ENOLCK, ".lock.soft")])
def test_without_flock_a_killed_runs_lock_is_named(world, tmp_path, capsys, monkeypatch, number, name):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", unsupported)
    world.train("stage1", tmp_path, max_train_steps=1)
    (tmp_path / name).write_text("4242\nanother-host\n")
    assert f"delete {tmp_path / name}" in expect_failure(capsys, world.train, "stage1", tmp_path)
    (tmp_path / name).unlink()
    assert_identical(load_weights(world.train("stage1", tmp_path), 3), load_weights(world.tokenizer.parent, 3))


def test_a_killed_save_is_cleared_before_the_disk_is_measured(world, tmp_path, monkeypatch):
    world.train("stage1", tmp_path, max_train_steps=1)
    partial = shutil.copytree(tmp_path / "state-1", tmp_path / ".partial-state-2")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if partial.exists() else 10**9))
    assert len(read_log_lines(world.train("stage1", tmp_path))) == 3


@posix_only
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_umask_decides_who_may_read(world, tmp_path, umask):
    before = os.umask(umask)
    try:
        world.train("joint", tmp_path, max_train_steps=1)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("[!.]*") if path.is_file()} == {0o666 & ~umask}


@pytest.fixture
def small(tmp_path):
    world = World(build_cache(write_recordings(tmp_path / "recordings", 4, 9), tmp_path / "cache", "tiny", width=32))
    world.rebuild = lambda: build_cache(tmp_path / "recordings", world.cache, "tiny", width=32)
    return world


def at_step(monkeypatch, step, action):
    call_before_step(step, action, monkeypatch.setattr)


def test_a_lost_chunk_leaves_a_state_that_resumes_after_other_hardware_has_rebuilt_it(
    small, tmp_path, capsys, monkeypatch
):
    before = [record.digest for record in open_cache(small.cache).records]
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: [chunk.unlink() for chunk in small.cache.glob("shards/*/*/c.*")])
        assert "cannot be read" in expect_failure(capsys, small.train, "stage1", tmp_path / "run")
    monkeypatch.setattr(
        PixelEncoder, "encode", lambda encoder, x, encode=PixelEncoder.encode: encode(encoder, x) + 0.0005
    )
    assert [record.digest for record in open_cache(small.rebuild()).records] != before
    assert len(read_log_lines(small.train("stage1", tmp_path / "run"))) == 3 and "state-2" in capsys.readouterr().out


def test_a_cache_that_moves_leaves_a_state_and_every_command_asks_where_it_is(small, tmp_path, capsys, monkeypatch):
    small.tokenizer = small.train("stage1", tmp_path / "stage1") / "transition_tokenizer.pt"
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: small.cache.rename(tmp_path / "moved"))
        assert "If it has moved, pass --cache" in expect_failure(capsys, small.train, "stage2", tmp_path / "run")
    assert "If it has moved, pass --cache" in expect_failure(capsys, small.train, "stage2", tmp_path / "run")
    small.train("stage2", tmp_path / "run", cache=tmp_path / "moved")
    assert "state-2" in capsys.readouterr().out
    (tmp_path / "moved").rename(small.cache)
    flags = {"checkpoint": tmp_path / "run" / "step-3.safetensors", "clip": 0, "output": tmp_path / "x.mp4"}
    assert "If it has moved, pass --cache" in expect_failure(capsys, run_sample, **flags)
    run_sample(**flags, cache=small.cache)


def test_only_an_edit_to_what_a_stage_reads_keeps_it_from_resuming(small, tmp_path, capsys):
    small.tokenizer = small.train("stage1", tmp_path / "stage1", max_train_steps=1) / "transition_tokenizer.pt"
    for mode in ("stage2", "baseline"):
        small.train(mode, tmp_path / mode, max_train_steps=1)
    game = tmp_path / "recordings" / "game.json"
    game.write_text(game.read_text().replace("4096", "2048").replace("A numbered", "Another"))
    small.rebuild()
    small.train("stage2", tmp_path / "stage2", max_train_steps=2)
    assert "are changed" in expect_failure(capsys, small.train, "baseline", tmp_path / "baseline")
    write_table(tmp_path / "recordings" / "recording-001.csv", torch.ones(9, 3).int())
    small.rebuild()
    assert "recording-001.mp4" in expect_failure(capsys, small.train, "stage2", tmp_path / "stage2")
    assert len(read_log_lines(small.train("stage1", tmp_path / "stage1"))) == 3


def test_stage2_keeps_its_tokenizer_when_stage1_continues_and_prunes(world, tmp_path, capsys):
    local_world = World(
        world.cache, shutil.copytree(world.tokenizer.parent, tmp_path / "stage1") / world.tokenizer.name
    )
    local_world.train("stage2", tmp_path / "stage2", max_train_steps=1)
    local_world.train("stage1", tmp_path / "stage1", max_train_steps=7, save_steps=1, keep_checkpoints=2)
    kept = sorted(
        path.name.removeprefix("transition_tokenizer-step-") for path in (tmp_path / "stage1").glob("*step-*")
    )
    assert kept == ["3.json", "3.pt", "6.json", "6.pt", "7.json", "7.pt"]
    assert_identical(
        load_weights(local_world.train("stage2", tmp_path / "stage2"), 3), load_weights(world.checkpoint.parent, 3)
    )
    assert "continues with" in (printed := capsys.readouterr().out) and "tokenizer-step-3.pt" in printed


def test_pruning_keeps_the_checkpoint_of_an_action_head(world, tmp_path):
    run = world.train("stage2", tmp_path / "run", save_steps=1)
    world.train("action_head", tmp_path / "head", checkpoint=run / "step-2.safetensors")
    world.train("stage2", run, max_train_steps=5, save_steps=1, keep_checkpoints=1)
    assert sorted(path.name for path in run.glob("step-*")) == [f"step-{step}.safetensors" for step in (2, 3, 5)]


def test_sizes_come_from_the_starting_checkpoint(world, tmp_path, capsys):
    start, unset = shutil.copy(world.checkpoint, tmp_path), dict.fromkeys(SMALL_STATE)
    run = world.train("stage2", tmp_path / "run", resume_from_ckpt=start, max_train_steps=1, **unset)
    assert read_metadata(run / "step-1.safetensors").latent_state == read_metadata(world.checkpoint).latent_state
    message = expect_failure(
        capsys, world.train, "stage2", tmp_path / "deeper", resume_from_ckpt=start, latent_state_transition_layers=2
    )
    assert "--latent_state_transition_layers 1, not 2" in message
    (tmp_path / world.checkpoint.name).unlink()
    world.train("stage2", run, resume_from_ckpt=start, **unset)
    world.train("stage1", tmp_path / "stage1", resume_from_ckpt=world.tokenizer, **dict.fromkeys(SMALL_TOKENIZER))


@posix_only
def test_half_an_emoji_and_a_latin_1_path_are_handled_or_rejected_at_the_start(wan_directory, tmp_path, capsys):
    directory = write_recordings(tmp_path / "plain", 2, 9).rename(tmp_path / os.fsdecode(b"caf\xe9"))
    (directory / "metadata.csv").unlink()
    (directory / "game.json").write_text(json.dumps({"buttons": ["LEFT"], "prompt": "Half \ud83d, whole 🕹"}))
    world = World(build_cache(directory, directory / "cache", wan_directory))
    world.tokenizer = world.train("stage1", tmp_path / "stage1") / "transition_tokenizer.pt"
    checkpoint = world.train("stage2", tmp_path / "stage2") / "step-3.safetensors"
    assert read_metadata(checkpoint).spec.game.prompt == "Half \ud83d, whole 🕹"
    run_sample(checkpoint=checkpoint, clip=0, prompt="Half \udce9", output=directory / "x.mp4")
    assert (
        "is not UTF-8" in expect_failure(capsys, world.train, "stage1", directory / "run")
        and not (directory / "run").exists()
    )


def test_nuls_in_the_metrics_are_skipped(world, tmp_path):
    log = world.train("stage1", tmp_path, max_train_steps=2) / "metrics.jsonl"
    first, second = log.read_bytes().splitlines(True)
    log.write_bytes(first[:40] + bytes(100) + second + bytes(50))
    assert [line["step"] for line in read_log_lines(world.train("stage1", tmp_path))] == [2, 3]


@pytest.mark.parametrize(
    "flag",
    [
        "--batch_size 1000000000",
        "--num_epochs 1" + "0" * 400,
        "--learning_rate 1e30",
        "--transition_tokenizer_dim 999999",
    ],
)
def test_an_absurd_number_is_rejected_at_once(flag, capsys):
    assert "above the limit" in expect_failure(capsys, cli.main, ["stage1", *flag.split()])
    assert "above the limit" in expect_failure(
        capsys, build_cli.main, ["--videos", "x", "--action_offset", "1" + "0" * 30]
    )


@pytest.fixture
def isolated_wandb(tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    wandb.teardown()
    yield
    wandb.teardown()


def test_without_a_wandb_login_nothing_is_loaded(world, isolated_wandb, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.delattr("trainer.run.build_task")
    assert "wandb login" in expect_failure(capsys, world.train, "stage1", tmp_path / "run", log_with="wandb")


def test_a_resume_continues_its_wandb_run(world, isolated_wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name, steps in (("run", 1), ("run", 2), ("other", 1)):
        world.train("stage1", tmp_path / name, log_with="wandb", max_train_steps=steps)
    same, other = (
        {path.name for path in (tmp_path / name).glob("wandb/offline-*/*.wandb")} for name in ("run", "other")
    )
    assert len(same) == 1 and same != other
