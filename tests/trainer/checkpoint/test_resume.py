"""Runs that are stopped, killed, extended or given non-finite losses."""

import json
import os
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import faults
import filelock
import psutil
import pytest
import torch
from processes import find_free_port, run_accelerate_launch, start_process, wait_until
from recordings import write_numbered_video
from runs import (
    CONSTANT,
    TRAINING_MODES,
    World,
    assert_identical,
    build_cache,
    expect_failure,
    load_weights,
    read_log_lines,
    read_reproducible_metrics,
)

from trainer.checkpoint import manager
from trainer.checkpoint import sharded_state as states
from trainer.training.step import TrainStep

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
DROPOUT = {"stage1": {"transition_tokenizer_dropout": 0.1}, "joint": {"latent_state_dropout": 0.1}}


def signal_at_step(monkeypatch, step, signal_number=signal.SIGTERM):
    faults.call_before_step(step, partial(signal.raise_signal, signal_number), monkeypatch.setattr)


def list_state_names(directory):
    return sorted(path.name for path in directory.glob("*state-*"))


@pytest.mark.parametrize(
    ("mode", "precision"), [*((m, "fp32") for m in [*TRAINING_MODES, "action_head"]), ("stage2", "bf16")]
)
def test_a_run_stopped_in_its_second_epoch_resumes_bit_for_bit(world, tmp_path, monkeypatch, mode, precision):
    flags = {"max_train_steps": 7, "gradient_accumulation_steps": 2, "log_steps": 3, "precision": precision}
    flags |= DROPOUT.get(mode, {})
    uninterrupted = world.train(mode, tmp_path / "uninterrupted", **flags)
    signal_at_step(monkeypatch, 4, signal.SIGINT if mode == "stage1" else signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        world.train(mode, tmp_path / "interrupted", dataset_num_workers=2, **flags)
    assert stop.value.code == (130 if mode == "stage1" else 143)
    assert list_state_names(tmp_path / "interrupted") == ["state-4"]
    interrupted = world.train(mode, tmp_path / "interrupted", dataset_num_workers=3, **flags)
    assert_identical(load_weights(interrupted, 7), load_weights(uninterrupted, 7))
    assert read_reproducible_metrics(interrupted) == read_reproducible_metrics(uninterrupted)


def test_accumulation_and_recomputation_do_not_change_the_result(world, tmp_path):
    world.train("stage2", tmp_path, batch_size=1, gradient_accumulation_steps=2, use_gradient_checkpointing="true")
    for actual, expected in zip(
        read_reproducible_metrics(tmp_path), read_reproducible_metrics(world.checkpoint.parent), strict=True
    ):
        assert actual == pytest.approx(expected, rel=1e-4)


def test_a_run_can_be_extended_and_keeps_two_states_and_all_weights(world, tmp_path, capsys):
    world.train("stage1", tmp_path / "run", save_steps=1, **CONSTANT)
    world.train("stage1", tmp_path / "run", save_steps=1, **CONSTANT)
    assert "already at step 3" in capsys.readouterr().out
    world.train("stage1", tmp_path / "run", save_steps=2, max_train_steps=5, batch_size=2, **CONSTANT)
    assert list_state_names(tmp_path / "run") == ["state-4", "state-5"]
    assert len(list((tmp_path / "run").glob("transition_tokenizer-step-*.pt"))) == 5
    uninterrupted = world.train("stage1", tmp_path / "uninterrupted", max_train_steps=5, **CONSTANT)
    assert_identical(torch.load(tmp_path / "run" / "transition_tokenizer.pt"), load_weights(uninterrupted, 5))


def test_a_state_is_also_written_after_a_time_limit(world, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "MAX_SECONDS_BETWEEN_STATES", 0)
    world.train("stage1", tmp_path)
    assert list_state_names(tmp_path) == ["state-2", "state-3"]
    assert [path.name for path in tmp_path.glob("*step-*.pt")] == ["transition_tokenizer-step-3.pt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"learning_rate": 2e-3}, "--learning_rate was 0.001 and is now 0.002"),
        ({"batch_size": 4}, "global batch"),
        ({"trainable_filter": "ffn"}, "--trainable_filter was unset"),
        ({"tokenizer": "another"}, "began with another tokenizer"),
    ],
)
def test_other_settings_are_rejected_over_a_run(world, tmp_path, capsys, flags, message):
    run = shutil.copytree(world.checkpoint.parent, tmp_path / "run")
    if "tokenizer" in flags:
        flags = {"tokenizer": world.train("stage1", tmp_path / "other", seed=1) / "transition_tokenizer.pt"}
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert message in expect_failure(capsys, world.train, "stage2", run, max_train_steps=5, **flags)
    assert before == {path: path.read_bytes() for path in before}


def test_rewinding_goes_to_a_new_directory(world, tmp_path):
    run = world.train("stage1", tmp_path / "run", max_train_steps=4, save_steps=2, **CONSTANT)
    for steps in (3, 4):  # the second call carries the branch on
        world.train("stage1", run, max_train_steps=steps, resume_state=run / "state-2", **CONSTANT)
    assert list_state_names(run) == ["state-2", "state-4"]
    assert list_state_names(tmp_path / "run-from-2") == ["state-3", "state-4"]
    assert_identical(load_weights(tmp_path / "run-from-2", 4), load_weights(run, 4))
    assert read_reproducible_metrics(tmp_path / "run-from-2") == read_reproducible_metrics(run)


def test_a_requeued_resume_state_command_continues(world, tmp_path):
    run = world.train("stage1", tmp_path / "run", max_train_steps=1)
    for steps in (2, 3, 4):  # by the last call, state-1 has been rotated out
        world.train("stage1", run, max_train_steps=steps, resume_state=run / "state-1")
    assert list_state_names(run) == ["state-3", "state-4"]
    assert list(tmp_path.iterdir()) == [run]


def test_a_stopped_run_gives_its_weights_when_told_to_end_there(world, tmp_path, monkeypatch):
    signal_at_step(monkeypatch, 3)
    with pytest.raises(SystemExit):
        world.train("stage1", tmp_path / "interrupted", max_train_steps=9, **CONSTANT)
    monkeypatch.undo()
    assert_identical(
        *(
            load_weights(world.train("stage1", tmp_path / name, **CONSTANT), 3)
            for name in ("interrupted", "uninterrupted")
        )
    )


def test_a_run_keeps_its_clips_when_the_cache_grows_and_rejects_edited_ones(world, wan_directory, tmp_path, capsys):
    recordings = shutil.copytree(world.recordings, tmp_path / "recordings")
    growing = World(build_cache(recordings, tmp_path / "cache", wan_directory))
    growing.train("stage1", tmp_path / "run", max_train_steps=1)
    added = write_numbered_video(tmp_path / "added" / "new.mp4", 9, tag=99, size=(32, 64))
    with (recordings / "metadata.csv").open("a") as file:
        file.write(f"../added/{added.name},,\n")
    build_cache(recordings, growing.cache, wan_directory)
    assert_identical(
        load_weights(growing.train("stage1", tmp_path / "run"), 3), load_weights(world.tokenizer.parent, 3)
    )

    write_numbered_video(recordings / "recording-004.mp4", 9, tag=98, size=(32, 64))
    build_cache(recordings, growing.cache, wan_directory)
    assert "1 of the clips that this run started with" in expect_failure(
        capsys, growing.train, "stage1", tmp_path / "run", max_train_steps=4
    )


def test_directories_that_hold_other_work_are_rejected(world, tmp_path, capsys):
    (tmp_path / "weights").mkdir()
    shutil.copy(world.tokenizer, tmp_path / "weights")
    assert "no state to resume from" in expect_failure(capsys, world.train, "stage1", tmp_path / "weights")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "not written by stateplay-trainer" in expect_failure(capsys, world.train, "stage1", tmp_path)
    with filelock.FileLock(tmp_path / "busy" / ".lock"):
        assert "Another run" in expect_failure(capsys, world.train, "stage1", tmp_path / "busy")


def test_a_newer_format_is_rejected(world, tmp_path, capsys):
    record = shutil.copytree(world.tokenizer.parent, tmp_path / "run") / "state-3" / "state.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    assert "Upgrade" in expect_failure(capsys, world.train, "stage1", tmp_path / "run")


def test_too_little_disk_stops_a_run_before_it_starts(world, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "--save_steps" in expect_failure(capsys, world.train, "stage1", tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_failed_background_save_stops_the_run(world, tmp_path, capsys, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(states, "write_tensors", full)
    assert "No space left" in expect_failure(capsys, world.train, "stage1", tmp_path, save_steps=1, max_train_steps=50)
    assert len(read_log_lines(tmp_path)) <= 2


def test_weights_lost_to_a_kill_are_made_from_their_state(world, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(manager.CheckpointManager, "_export_weights", lambda *_: None)
        world.train("stage1", tmp_path)
    assert_identical(load_weights(world.train("stage1", tmp_path), 3), load_weights(world.tokenizer.parent, 3))


def test_a_few_non_finite_steps_in_a_row_stop_the_run(world, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(TrainStep, "compute_total_loss", lambda _, losses: losses["tokenizer_loss"] * torch.nan)
    assert "5 steps in a row" in expect_failure(
        capsys, world.train, "stage1", tmp_path, max_train_steps=50, save_steps=2
    )
    assert read_log_lines(tmp_path)[0]["total_loss"] is None
    assert_identical(load_weights(tmp_path, 4), load_weights(tmp_path, 2))


@posix_only
def test_after_sigkill_in_a_save_the_previous_state_resumes(world, tmp_path, capsys):
    flags = {"max_train_steps": 6, "save_steps": 2}
    command = world.command("stage1", tmp_path / "interrupted", **flags)
    with start_process(partial(faults.train_with_faults, command, partial(faults.kill_while_saving, 4))) as child:
        assert child.wait().exit_code == -signal.SIGKILL
    assert list_state_names(tmp_path / "interrupted") == [".partial-state-4", "state-2"]
    interrupted, uninterrupted = (
        world.train("stage1", tmp_path / name, **flags) for name in ("interrupted", "uninterrupted")
    )
    assert "state-2" in capsys.readouterr().out
    assert_identical(load_weights(interrupted, 6), load_weights(uninterrupted, 6))
    assert read_reproducible_metrics(interrupted) == read_reproducible_metrics(uninterrupted)


@posix_only
@pytest.mark.parametrize(
    ("ranks", "name"), [(1, "SIGTERM"), (2, "SIGTERM"), (2, "SIGINT"), (2, "SIGHUP"), (2, "SIGUSR1")]
)
def test_a_signal_to_the_launcher_saves_the_state(world, tmp_path, ranks, name):
    options = [f"--num_processes={ranks}", "--main_process_ip=127.0.0.1", f"--main_process_port={find_free_port()}"]
    if ranks > 1:
        options.append("--multi_gpu")
    command = world.command("stage1", tmp_path, max_train_steps=10_000, save_steps=10_000)
    log = tmp_path / "metrics.jsonl"
    with start_process(partial(run_accelerate_launch, [*options, "-m", "trainer", *command])) as launcher:
        wait_until(lambda: not launcher.process.is_alive() or (log.exists() and log.stat().st_size))
        workers = psutil.Process(launcher.process.pid).children(recursive=True)
        os.kill(launcher.process.pid, getattr(signal, name))
        assert launcher.wait(60).exit_code is not None
    wait_until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    last = read_log_lines(tmp_path)[-1]["step"]
    assert list_state_names(tmp_path) == [f"state-{last}"]
    world.train("stage1", tmp_path, max_train_steps=last + 1, batch_size=2 * ranks)
    assert [line["step"] for line in read_log_lines(tmp_path)] == list(range(1, last + 2))


def test_a_component_runs_after_each_step_and_is_saved_and_resumed(world, tmp_path, monkeypatch):
    class Total:
        steps = torch.zeros(2)

        def update_after_step(self, step, applied):
            self.steps += step * applied

        def get_state_tensors(self):
            return {"totals": {"steps": self.steps}}

    def with_component(step, *args, original=TrainStep.__init__):
        original(step, *args)
        Total.steps.zero_()
        step.components = [Total()]

    monkeypatch.setattr(TrainStep, "__init__", with_component)
    for steps in (2, 4):
        world.train("stage1", tmp_path, max_train_steps=steps)
    assert Total.steps.tolist() == [1 + 2 + 3 + 4] * 2
