"""Runs that were copied or moved."""

import json
import shutil

import pytest
from runs import CONSTANT, World, read_log_lines

from trainer import cli


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def resume_from_config(config_path, step_count):
    cli.main(["--config", str(config_path), "--max_train_steps", str(step_count)])


def list_logged_steps(run):
    return [line["step"] for line in read_log_lines(run)]


@pytest.mark.parametrize("uses_resume_state", [False, True])
def test_a_copied_or_moved_run_resumes_the_directory_of_its_config(world, tmp_path, capsys, uses_resume_state):
    original = world.train("stage1", tmp_path / "original", max_train_steps=1, **CONSTANT)
    resume_state = original / "state-1" if uses_resume_state else None
    world.train("stage1", original, max_train_steps=2, resume_state=resume_state, **CONSTANT)
    (original / "wandb-id.txt").write_text("original")
    original_files = snapshot_files(original)

    copy = shutil.copytree(original, tmp_path / "copy")
    resume_from_config(copy / "config.json", 3)
    assert f"Resuming from {copy / 'state-2'}" in capsys.readouterr().out
    assert snapshot_files(original) == original_files
    assert not (copy / "wandb-id.txt").exists()

    moved = original.rename(tmp_path / "moved")
    resume_from_config(moved / "config.json", 3)
    assert sorted(tmp_path.iterdir()) == [copy, moved]
    assert list_logged_steps(moved) == list_logged_steps(copy) == [1, 2, 3]
    assert (moved / "wandb-id.txt").read_text() == "original"


def test_a_run_resumes_after_it_moved_with_its_cache_and_starting_weights(world, tmp_path):
    def train_joint(root, step_count):
        local_world = World(root / "cache", root / "stage1" / world.tokenizer.name)
        flags = {"cache": local_world.cache, "resume_from_ckpt": root / world.checkpoint.name, **CONSTANT}
        return local_world.train("joint", root / "joint", max_train_steps=step_count, **flags)

    first_root = tmp_path / "first"
    shutil.copytree(world.cache, first_root / "cache")
    shutil.copytree(world.tokenizer.parent, first_root / "stage1")
    shutil.copy(world.checkpoint, first_root)
    train_joint(first_root, 1)

    moved_root = first_root.rename(tmp_path / "moved")
    resume_from_config(moved_root / "joint" / "config.json", 2)
    moved_files = snapshot_files(moved_root)
    copied_root = shutil.copytree(moved_root, tmp_path / "copied")
    assert list_logged_steps(train_joint(copied_root, 3)) == [1, 2, 3]
    assert snapshot_files(moved_root) == moved_files
    assert not first_root.exists()


def test_a_config_outside_a_run_keeps_its_output_path(world, tmp_path):
    config = json.loads(world.tokenizer.with_name("config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"output_path": str(tmp_path / "new")}))
    request = cli.parse_request(["--config", str(tmp_path / "config.json")])
    assert request.output_path == tmp_path / "new"
