"""--keep_checkpoints, with extended and diverging runs."""

import json
import math

import pytest
import torch
from runs import assert_identical, expect_failure, load_weights

from trainer.training.step import TrainStep

EVERY_STEP = {"save_steps": 1, "keep_checkpoints": 2}


def stub_validation_losses(monkeypatch, losses):
    remaining = iter(losses)
    monkeypatch.setattr(
        "trainer.training.validation.compute_validation_metrics",
        lambda *_: {"val_tokenizer_loss": next(remaining), "val_shuffled_codes_loss": math.inf},
    )


def diverge_from_step(monkeypatch, first_step):
    accumulate_gradients = TrainStep.accumulate_gradients

    def accumulate_or_diverge(self, step, batches):
        losses = accumulate_gradients(self, step, batches)
        if step >= first_step:
            losses["total_loss"] = torch.tensor(math.nan)
        return losses

    monkeypatch.setattr(TrainStep, "accumulate_gradients", accumulate_or_diverge)


def list_saved_steps(run):
    return sorted(int(path.stem.rpartition("-")[2]) for path in run.glob("*step-*.pt"))


def test_a_run_that_diverges_in_its_last_steps_fails(world, tmp_path, monkeypatch, capsys):
    stub_validation_losses(monkeypatch, [3, 2, math.nan, math.nan])
    diverge_from_step(monkeypatch, 4)
    message = expect_failure(capsys, world.train, "stage1", tmp_path, max_train_steps=4, **EVERY_STEP)
    assert "ended with a loss that is not finite" in message
    assert "transition_tokenizer-step-2.pt had the lowest validation loss" in message


@pytest.mark.parametrize("records_is_final", [True, False])
def test_an_extended_run_keeps_its_final_and_best_weights(world, tmp_path, monkeypatch, capsys, records_is_final):
    stub_validation_losses(monkeypatch, [9, 1, 8, 7, 6, 5, 4, 3, 2, 2])
    world.train("stage1", tmp_path, max_train_steps=5, **EVERY_STEP)
    assert list_saved_steps(tmp_path) == [2, 4, 5]
    assert "learning rate jumps" not in capsys.readouterr().out
    if not records_is_final:  # as 0.2.0 wrote them
        for path in tmp_path.glob("*step-*.json"):
            description = json.loads(path.read_text())
            del description["is_final"]
            path.write_text(json.dumps(description))

    world.train("stage1", tmp_path, max_train_steps=10, **EVERY_STEP)
    assert list_saved_steps(tmp_path) == [2, 5, 9, 10]
    assert "learning rate jumps from 0.0005 at step 5 to 0.001 at step 6 (2 times)" in capsys.readouterr().out


def test_no_jump_is_reported_if_the_schedule_is_unchanged(world, tmp_path, capsys):
    for step_count in (2, 4):
        world.train("stage1", tmp_path, max_train_steps=step_count, lr_schedule="constant")
    assert "learning rate jumps" not in capsys.readouterr().out


@pytest.mark.parametrize("keep_count", [1, 2])
def test_a_diverging_run_keeps_and_names_weights_with_a_finite_loss(world, tmp_path, monkeypatch, capsys, keep_count):
    diverge_from_step(monkeypatch, 5)
    flags = {"max_train_steps": 50, "save_steps": 1, "keep_checkpoints": keep_count, "val_fraction": 0}
    message = expect_failure(capsys, world.train, "stage1", tmp_path, **flags)
    assert list_saved_steps(tmp_path)[:3] == [3, 4, 5]  # the weights of step 4 gave the first NaN
    assert f"{tmp_path / 'transition_tokenizer-step-3.pt'} had a finite loss" in message


def test_a_diverging_run_names_its_best_weights_and_keeps_its_tokenizer(world, tmp_path, monkeypatch, capsys):
    stub_validation_losses(monkeypatch, [3, 2, 1e9, *[math.nan] * 9])
    diverge_from_step(monkeypatch, 5)
    message = expect_failure(
        capsys, world.train, "stage1", tmp_path, max_train_steps=50, save_steps=1, keep_checkpoints=1
    )
    assert list_saved_steps(tmp_path)[:3] == [2, 3, 4]
    assert "transition_tokenizer-step-2.pt had the lowest validation loss, 2." in message
    assert_identical(torch.load(tmp_path / "transition_tokenizer.pt"), load_weights(tmp_path, 3))


def test_a_run_that_diverges_at_once_names_no_checkpoint(world, tmp_path, monkeypatch, capsys):
    diverge_from_step(monkeypatch, 2)
    message = expect_failure(capsys, world.train, "stage1", tmp_path, max_train_steps=50, **EVERY_STEP)
    assert "No checkpoint has a finite loss" in message
