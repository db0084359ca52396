"""The learning rate's decay, the timestep draw and the moving average."""

import shutil

import pytest
import torch
from runs import assert_identical, create_test_task, load_weights, read_log_lines, read_reproducible_metrics

from trainer.data.order import DataOrder, Draw
from trainer.data.timesteps import Timesteps
from trainer.training.ema import MovingAverage


def test_the_rate_decays_over_the_last_two_fifths_and_follows_an_extension(world, tmp_path):
    def rates(directory, **flags):
        return [line["lr"] * 1000 for line in read_log_lines(world.train("stage1", tmp_path / directory, **flags))]

    first = [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates("a", max_train_steps=10) == pytest.approx(first)
    assert rates("a", max_train_steps=15) == pytest.approx(first + [n / 6 for n in (5, 4, 3, 2, 1)])
    assert rates("b", max_train_steps=10, lr_schedule="constant") == [0.5] + [1] * 9


@pytest.mark.parametrize("boundaries", [(0, 1), (0.3, 0.8), (0.5, 0.501), (0, 0.001)])
def test_both_draws_give_each_timestep_the_same_expected_weight(boundaries):
    """So any loss, and its gradient, has the same expectation under both."""
    schedule, levels = Timesteps(*boundaries), ((torch.arange(200_000).double() + 0.5) / 200_000).tolist()

    def expected_weights(timesteps, _, weights):
        index = torch.searchsorted(-schedule.timesteps, -timesteps)
        return torch.bincount(index, weights.double(), len(schedule.timesteps)) / len(levels)

    actual, expected = (expected_weights(*draw(levels)) for draw in (schedule.sample_weighted, schedule.sample_uniform))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_both_draws_give_a_model_the_same_loss_and_gradient(world, tmp_path):
    def mean(sampling):
        task = create_test_task(world.command("baseline", tmp_path, timestep_sampling=sampling))
        batch = task.read([Draw(0, 0, (k + 0.5) / 400, True) for k in range(400)])
        loss = sum(task.objective(batch).values())
        loss.backward()
        gradient = torch.cat([p.grad.flatten() for p in task.objective.parameters() if p.grad is not None])
        return loss.item(), gradient, batch.loss_weight

    (loss, gradient, weight), (reference_loss, reference_gradient, reference_weight) = map(
        mean, ("weighted", "uniform")
    )
    assert loss == pytest.approx(reference_loss, rel=1e-3)
    assert (gradient - reference_gradient).norm() < 0.02 * reference_gradient.norm()
    assert weight.std() < 1e-6 < reference_weight.std()


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 8), (2, 4), (8, 1)])
def test_every_step_covers_the_timesteps_evenly_on_any_number_of_ranks(ranks, batch_size):
    order = DataOrder(list(range(5)), 3, stratified=True)
    streams = [order.iterate_micro_batches(8 * 10**7, batch_size, rank, ranks) for rank in range(ranks)]
    for step in range(10**7, 10**7 + 50):
        levels = [draw.level for stream in streams for draw in next(stream)]
        assert levels == [order.get_draw(8 * step + k).level for k in range(8)]
        assert torch.tensor([*sorted(levels), min(levels) + 1]).diff().max() < 0.15


def test_both_draws_are_validated_alike(world, tmp_path):
    draws = [Draw(0, 0, 0.1, False), Draw(1, 1, 0.9, False)]
    tasks = (
        create_test_task(world.command("stage2", tmp_path, timestep_sampling=how)) for how in ("weighted", "uniform")
    )
    assert_identical(*(task.read(draws).collect_tensors() for task in tasks))


def test_the_average_forgets_the_start_skips_skipped_steps_and_keeps_small_moves():
    weight, updates = torch.full((1,), 100.0, dtype=torch.bfloat16), torch.zeros((), dtype=torch.float64)
    ema = MovingAverage({"w": weight}, 0.5, updates)
    for value, applied in [(100, False), (1, True), (1, False), (1 + 2**-7, True)]:
        weight.fill_(value)
        updates += applied
        ema.update_after_step(0, torch.tensor(applied))
    assert ema.averages["w"].item() == pytest.approx(1 + 2**-7 * 2 / 3, rel=1e-6)


@pytest.mark.parametrize("mode", ["stage1", "stage2", "action_head"])
def test_the_average_is_exported_and_leaves_training_alone(world, tmp_path, mode):
    reference, averaged = (
        world.train(
            mode,
            tmp_path / str(decay),
            ema_decay=decay,
            save_steps=1,
            **{"preview_steps": 2} if mode == "stage2" else {},
        )
        for decay in (0, 0.5)
    )
    assert read_reproducible_metrics(averaged) == read_reproducible_metrics(reference)
    steps = [load_weights(reference, step) for step in (1, 2, 3)]
    expected = {
        name: sum(share * entry[name] for share, entry in zip((1, 2, 4), steps, strict=True)) / 7 for name in steps[0]
    }
    torch.testing.assert_close(load_weights(averaged, 3), expected, check_dtype=False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_with_an_average_resumes_exactly_even_from_a_lost_file(world, tmp_path, precision):
    flags = {"ema_decay": 0.9, "save_steps": 2, "precision": precision, "preview_steps": 3}
    uninterrupted = world.train("stage2", tmp_path / "uninterrupted", **flags)
    again = shutil.copytree(uninterrupted, tmp_path / "again")
    for name in ("state-3/ema-0.safetensors", "step-3.safetensors"):
        (again / name).unlink()
    world.train("stage2", again, **flags)
    assert (again / "damaged-state-3").exists()
    assert_identical(load_weights(again, 3), load_weights(uninterrupted, 3))


def test_previews_show_the_exported_weights(world, tmp_path, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        "trainer.inference.preview.Preview.__call__",
        lambda self, *_: recorded.append(self.model.head.head.weight.clone()),
    )
    run = world.train("stage2", tmp_path, ema_decay=0.9, preview_steps=3)
    assert recorded[-1].equal(load_weights(run, 3)["head.head.weight"])
