"""Corrupt weights are refused, and nothing of a user's is overwritten."""

import json
import shutil
import struct
import threading
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from recordings import draw_random_buttons, write_numbered_video, write_table
from runs import World, assert_identical, build_cache, expect_failure, load_weights, run_sample
from safetensors.torch import load_file

from cache import open_cache
from cache.builder import cli as build_cli
from cache.runtime.flags import create_choice_parser, flag
from stateplay_models import load_tokenizer, weight_files
from stateplay_models.errors import UserError
from trainer.checkpoint import migration
from trainer.config.settings import Settings
from trainer.weights.metadata import read_metadata


def find_tensor_ranges(path):
    """Where each tensor's bytes lie in the file."""
    content = path.read_bytes()
    if path.suffix == ".pt":
        with zipfile.ZipFile(path) as archive:
            stored = [info for info in archive.infolist() if "/data/" in info.filename]
        headers = [30 + sum(struct.unpack_from("<HH", content, info.header_offset + 26)) for info in stored]
        return [(at := info.header_offset + n, at + info.file_size) for info, n in zip(stored, headers, strict=True)]
    start = 8 + int.from_bytes(content[:8], "little")
    offsets = [entry["data_offsets"] for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"]
    return [(start + first, start + end) for first, end in offsets if end > first]


def flip_bit(path, position, bit=0):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))


def corrupt_file(path):
    flip_bit(path, max(find_tensor_ranges(path), key=lambda span: span[1] - span[0])[0])
    return path


@pytest.mark.parametrize("kind", ["tokenizer", "checkpoint", "weights-0", "means-0", "squares-0"])
def test_one_flipped_bit_in_any_tensor_is_rejected(world, tmp_path, kind):
    source = getattr(world, kind, world.tokenizer.with_name("state-3") / f"{kind}.safetensors")
    path, random = tmp_path / source.name, np.random.default_rng(0)
    shutil.copy(source, path)  # without the tokenizer's JSON file
    for first, end in find_tensor_ranges(path):
        for position, bit in ((first, 0), (random.integers(first, end), int(random.integers(8)))):
            flip_bit(path, position, bit)
            with pytest.raises(UserError, match="do not match their digest"):
                weight_files.read_trained_weights(path)
            flip_bit(path, position, bit)
    assert weight_files.read_trained_weights(path)


def test_every_command_rejects_corrupt_weights(world, tmp_path, capsys):
    tokenizer = corrupt_file(shutil.copytree(world.tokenizer.parent, tmp_path / "stage1") / world.tokenizer.name)
    checkpoint = corrupt_file(shutil.copytree(world.checkpoint.parent, tmp_path / "stage2") / world.checkpoint.name)
    policy = corrupt_file(world.train("action_head", tmp_path / "head") / "step-3.safetensors")
    video = {"clip": 0, "output": tmp_path / "x.mp4"}
    for message in (
        expect_failure(capsys, world.train, "stage2", tmp_path / "run", tokenizer=tokenizer),
        expect_failure(capsys, world.train, "stage2", tmp_path / "run", resume_from_ckpt=checkpoint),
        expect_failure(capsys, world.train, "action_head", tmp_path / "run", checkpoint=checkpoint),
        expect_failure(capsys, run_sample, checkpoint=checkpoint, **video),
        expect_failure(capsys, run_sample, checkpoint=world.checkpoint, policy=policy, **video),
    ):
        assert "is corrupt" in message


def test_the_tokenizer_file_is_a_plain_state_dict(world, tmp_path):
    state = torch.load(world.tokenizer, weights_only=True)
    load_tokenizer(world.tokenizer).load_state_dict(state, strict=True)
    shutil.copy(world.tokenizer.with_suffix(".json"), tmp_path)
    torch.save(dict(state) | {"token_mean": state["token_mean"] * 0}, tmp_path / world.tokenizer.name)
    with pytest.raises(UserError, match="digest"):
        load_tokenizer(tmp_path / world.tokenizer.name)


def test_digests_are_taken_after_training_has_gone_on(world, tmp_path, monkeypatch):
    threads, digest = set(), weight_files.compute_bytes_digest
    for module in ("stateplay_models.weight_files", "trainer.weights.export"):
        monkeypatch.setattr(
            f"{module}.compute_bytes_digest", lambda x: threads.add(threading.current_thread()) or digest(x)
        )
    world.train("stage1", tmp_path)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("fault", ["a bit", "a lost file", "an empty record", "a record without keys"])
def test_a_corrupt_newest_state_falls_back_to_the_older_one(world, tmp_path, capsys, fault):
    uninterrupted = world.train("stage1", tmp_path / "uninterrupted", max_train_steps=5)
    run = world.train("stage1", tmp_path / "run", save_steps=2)
    {
        "a bit": lambda: corrupt_file(run / "state-3" / "squares-0.safetensors"),
        "a lost file": (run / "state-3" / "means-0.safetensors").unlink,
        "an empty record": lambda: (run / "state-3" / "state.json").write_bytes(bytes(100)),
        "a record without keys": lambda: (run / "state-3" / "state.json").write_text('{"format_version": 2}'),
    }[fault]()
    assert "state-3" in expect_failure(capsys, world.train, "stage1", tmp_path / "other", resume_state=run / "state-3")
    world.train("stage1", run, max_train_steps=5)
    assert "falls back" in capsys.readouterr().out and (run / "damaged-state-3").is_dir()
    assert_identical(load_weights(run, 5), load_weights(uninterrupted, 5))


def test_a_file_without_a_new_field_gets_its_default(world, tmp_path):
    tokenizer = shutil.copy(world.tokenizer, tmp_path / world.tokenizer.name)
    description = json.loads(world.tokenizer.with_suffix(".json").read_text())
    assert description.pop("step") == 3
    tokenizer.with_suffix(".json").write_text(json.dumps(description))
    assert read_metadata(tokenizer).step == 0


def test_a_run_from_before_a_flag_keeps_its_behaviour(world, tmp_path, monkeypatch, capsys):
    @dataclass(frozen=True, kw_only=True)
    class Later(Settings):
        decay: str = flag(create_choice_parser("cosine", "none"), "", "cosine")

    run = shutil.copytree(world.tokenizer.parent, tmp_path / "run")
    for module in ("trainer.cli", *(f"trainer.config.{name}" for name in ("resolve", "settings", "validation"))):
        monkeypatch.setattr(f"{module}.Settings", Later)
    monkeypatch.setitem(migration.EARLIER_VALUES, "decay", "none")
    for steps in (4, 5):
        world.train("stage1", run, max_train_steps=steps)
        assert json.loads((run / "config.json").read_text())["decay"] == "none"
    assert "--decay was none and is now cosine" in expect_failure(capsys, world.train, "stage1", run, decay="cosine")
    assert json.loads((world.train("stage1", tmp_path / "new") / "config.json").read_text())["decay"] == "cosine"


def test_a_finished_run_is_untouched_and_an_extended_one_counts_what_it_ignores(world, wan_directory, tmp_path, capsys):
    run = shutil.copytree(world.tokenizer.parent, tmp_path / "run")
    added = [write_numbered_video(tmp_path / "more" / f"{n}.mp4", 9, tag=90 + n, size=(32, 64)) for n in range(2)]
    grown = shutil.copytree(world.cache, tmp_path / "grown")
    build_cli.main(["--cache", str(grown), "--videos", str(world.recordings), *map(str, added)])
    before = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in run.rglob("[!.]*") if path.is_file()}
    World(grown).train("stage1", run)
    assert before == {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in before}
    capsys.readouterr()
    World(grown).train("stage1", run, max_train_steps=4)
    assert "2 new clips, which this run ignores" in capsys.readouterr().out


def test_sample_rejects_another_text_encoder(world, wan_directory, tmp_path, capsys):
    (t5,) = shutil.copytree(wan_directory, tmp_path / "wan").glob("models_t5*")
    torch.save({name: tensor * 1.1 for name, tensor in torch.load(t5).items()}, t5)
    flags = {"checkpoint": world.checkpoint, "clip": 0, "output": tmp_path / "x.mp4"}
    assert "another text encoder" in expect_failure(capsys, run_sample, **flags, backbone=t5.parent, prompt="New.")
    other = build_cache(world.recordings, tmp_path / "cache", t5.parent)
    assert "another text_encoder" in expect_failure(capsys, run_sample, **flags, cache=other)


def test_sample_overwrites_only_its_own_output_which_builds_leave_out(world, tmp_path, capsys):
    recording = write_numbered_video(tmp_path / "play.mp4", 9, size=(32, 64))
    content, flags = recording.read_bytes(), {"checkpoint": world.checkpoint, "clip": 0}
    assert "may be a recording" in expect_failure(capsys, run_sample, **flags, output=recording)
    for seed in range(2):
        run_sample(**flags, seed=seed, output=tmp_path / "sample.mp4")
    baseline = world.train("baseline", tmp_path / "outputs" / "baseline", preview_steps=3) / "step-3.safetensors"
    table = write_table(tmp_path / "sample.state.csv", draw_random_buttons(9, 0))
    message = expect_failure(
        capsys, run_sample, checkpoint=baseline, clip=0, actions=table, output=tmp_path / "sample.mp4"
    )
    assert "an input of this command" in message and recording.read_bytes() == content

    clips = open_cache(build_cache(tmp_path, tmp_path / "outputs" / "cache", "tiny"))
    assert [record.source for record in clips.records] == [str(recording)]
    assert "sample.mp4, are generated" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["stage2", "baseline"])
def test_in_bfloat16_norms_modulation_and_time_train_in_float32_from_unrounded_weights(
    world, wan_directory, tmp_path, mode
):
    path = world.train(mode, tmp_path, precision="bf16", learning_rate=1e-7, weight_decay=0) / "step-3.safetensors"
    saved, wan = (
        load_file(path),
        {k: v for shard in wan_directory.glob("diffusion*") for k, v in load_file(shard).items()},
    )
    exact = [name for name in wan if any(part in name for part in ("norm", "modulation", "time_"))]
    assert len(exact) > 15 and all(saved[name].dtype == torch.bfloat16 for name in wan.keys() - set(exact))
    torch.testing.assert_close(
        {name: saved[name] for name in exact}, {name: wan[name] for name in exact}, atol=1e-6, rtol=0
    )
    assert all(tensor.dtype == torch.float32 for name, tensor in saved.items() if "norm" in name)


@pytest.mark.parametrize("mode", ["stage2", "baseline"])
def test_dropped_buttons_have_an_embedding_that_only_they_train(world, tmp_path, mode):
    def trained(name, probability):
        return load_weights(world.train(mode, tmp_path / name, action_dropout_prob=probability, weight_decay=0), 3)

    always, never, off = trained("always", 1), trained("never", 1e-9), trained("off", 0)
    assert always["null_action.weight"].any(1).all() and not never.pop("null_action.weight").any()
    assert mode == "baseline" or not always["button_embedders.0.weight"].any()
    torch.testing.assert_close(never, off)
    run_sample(checkpoint=tmp_path / "always" / "step-3.safetensors", clip=0, output=tmp_path / "x.mp4")
