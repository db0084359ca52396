"""--extra_loss: a user's function as a loss term, from the flag to the weights, the logs and resuming."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from runs import (
    CONSTANT,
    assert_identical,
    create_test_task,
    expect_failure,
    format_arguments,
    load_weights,
    read_log_lines,
    run_on_two_ranks,
    run_sample,
)
from small_models import randomize_zero_parameters
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainer import cli
from trainer.data.order import Draw
from trainer.objectives.extra_losses import load_extra_losses
from trainer.objectives.metric_names import is_reserved_name
from trainer.optimizer.adamw import AdamW
from trainer.training.metrics import draw_curves, format_metrics_line

GUIDE = Path(__file__).parents[3] / "docs" / "losses.md"
LOSSES = """
import torch

EXPONENT = 2


def average_per_clip(values):
    return values.flatten(1).mean(1)


def compute_l2(outputs):
    return average_per_clip(outputs.prediction**EXPONENT)


def compute_state_mean(outputs):
    return average_per_clip(outputs.latent_state)


def compute_random_projection(outputs):
    return average_per_clip(outputs.prediction * torch.randn_like(outputs.prediction))
"""


@pytest.fixture
def loss_file(tmp_path):
    path = tmp_path / "losses.py"
    path.write_text(LOSSES)
    return path


def format_flags(loss_file, **weight_by_name):
    return [
        word for name, weight in weight_by_name.items() for word in ("--extra_loss", f"{loss_file}:{name}={weight}")
    ]


def get_identity(loss_file):
    return load_extra_losses([f"{loss_file}:compute_l2=0.5"]).identity


def record_gradients(monkeypatch):
    """Return a list that receives the gradients of each optimizer step, by parameter name."""
    gradients_by_step = []
    original_step = AdamW.step

    def record_and_step(optimizer, *args):
        gradients_by_step.append({name: weight.grad.clone() for name, weight in optimizer.parameters.items()})
        return original_step(optimizer, *args)

    monkeypatch.setattr(AdamW, "step", record_and_step)
    return gradients_by_step


@pytest.mark.usefixtures("enable_curves")
def test_the_guides_example_trains_and_is_logged_everywhere(world, tmp_path, monkeypatch, capsys):
    guide = GUIDE.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("losses.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    documented_flag = shlex.split(re.search(r"```bash\n(.*?)```", guide, re.DOTALL)[1])[-2:]
    run = tmp_path / "run"
    cli.main([*world.command("stage2", run, log_with="tensorboard"), *documented_flag])

    lines = read_log_lines(run)
    last = lines[-1]
    expected_total = last["video_loss"] + 0.1 * last["transition_loss"] + 0.5 * last["compute_motion_loss"]
    assert last["compute_motion_loss"] > 0
    assert last["total_loss"] == pytest.approx(expected_total)
    printed = capsys.readouterr().out
    assert (
        f"[loss_components] mode=latent_state_world_model video_loss={last['video_loss']:.6f} "
        f"transition_loss={last['transition_loss']:.6f} tokenizer_loss=0.000000 state_loss=0.000000 "
        f"total_loss={last['total_loss']:.6f} compute_motion_loss={last['compute_motion_loss']:.6f} step=3\n"
    ) in printed
    assert f" val_compute_motion_loss={last['val_compute_motion_loss']:.6f}" in printed

    events = EventAccumulator(str(run / "stateplay-trainer")).Reload()
    for name in ("compute_motion_loss", "val_compute_motion_loss"):
        expected_values = [line[name] for line in lines if name in line]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(expected_values)

    # Every built-in metric is reserved, also without its prefix, so no extra loss can overwrite one.
    logged_names = {name.removeprefix("val_") for name in last}
    assert {name for name in logged_names if not is_reserved_name(name)} == {"compute_motion_loss"}


def test_the_curves_have_a_panel_for_an_extra_loss_even_if_it_is_negative(tmp_path, monkeypatch):
    values = {"video_loss": 1.0, "video": -1.0, "total_loss": 0.5, "lr": 0.1, "val_video_loss": 1.0, "val_video": -2.0}
    (tmp_path / "metrics.jsonl").write_text(format_metrics_line(1, values))
    figures = []

    def record_figure(figure, path, **_):
        figures.append(figure)
        Path(path).touch()

    monkeypatch.setattr(Figure, "savefig", record_figure)
    draw_curves(tmp_path)
    panels = [(axes.get_yscale(), [line.get_label() for line in axes.lines]) for axes in figures[0].axes]
    assert panels == [("log", ["video_loss", "val_video_loss"]), ("linear", ["video", "val_video"])]


@pytest.mark.parametrize(
    ("mode", "state_shape"), [("stage2", (2, 3, 4, 32)), ("joint", (2, 3, 4, 32)), ("baseline", None)]
)
def test_the_function_gets_the_documented_outputs_in_training_and_validation(world, tmp_path, mode, state_shape):
    source = """
def compute_error(outputs):
    compute_error.outputs = outputs
    return (outputs.prediction - outputs.target)[:, :, 1:].square().flatten(1).mean(1) * outputs.batch.loss_weight
"""
    (tmp_path / "error.py").write_text(source)
    task = create_test_task(world.command(mode, tmp_path))
    objective = task.objective
    objective.add_loss_terms(load_extra_losses([f"{tmp_path / 'error.py'}:compute_error=1"]).terms)
    batch = task.read([Draw(clip_index, clip_index, 0.3 + 0.4 * clip_index, False) for clip_index in range(2)])

    losses = objective(batch)
    torch.testing.assert_close(losses["compute_error"], losses["video_loss"])
    outputs = sys.modules["_extra_loss_error"].compute_error.outputs
    assert outputs.batch is batch
    assert getattr(outputs.latent_state, "shape", None) == state_shape

    randomize_zero_parameters(objective.eval().model)
    with torch.no_grad():
        scores = objective.evaluate(batch, task.read([Draw(clip_index, 0, 0.5, False) for clip_index in (2, 3)]))
    torch.testing.assert_close(scores["compute_error"], scores["video_loss"])


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_the_weights_follow_the_gradient_of_the_weighted_extra_losses(
    world, loss_file, tmp_path, monkeypatch, accumulation_steps
):
    """The built-in losses have weight 0, and the expected gradient comes from calling the model directly."""
    flags = {"video_loss_weight": 0, "transition_loss_weight": 0, "max_train_steps": 1, "warmup_steps": 0}
    flags |= {"weight_decay": 0, "max_grad_norm": 0, "latent_state_dropout": 0, **CONSTANT}
    flags |= {"gradient_accumulation_steps": accumulation_steps, "batch_size": 4 // accumulation_steps}
    command = world.command("stage2", tmp_path / "run", **flags)
    command += format_flags(loss_file, compute_l2=0.5, compute_state_mean=3)

    task = create_test_task(command)
    model = task.objective.model
    batch = task.read([task.read.data.order.get_draw(position) for position in range(4)])
    sigma = batch.sigma[:, None, :, None, None]
    noisy_latents = (1 - sigma) * batch.input_latents.float() + sigma * batch.noise
    output = model(noisy_latents, batch.timestep, batch.context, batch.actions)
    (0.5 * output["pred_video"].square().mean() + 3 * output["latent_state"].G_seq_low.mean()).backward()

    gradients_by_step = record_gradients(monkeypatch)
    cli.main(command)
    trained_weights = load_weights(tmp_path / "run", 1)
    moved_names = []
    for name, actual_gradient in gradients_by_step[0].items():
        initial = model.get_parameter(name)
        expected_gradient = torch.zeros_like(initial) if initial.grad is None else initial.grad
        torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-5, rtol=1e-3)

        # Adam's first step moves each weight by the learning rate, against the sign of its gradient.
        is_significant = expected_gradient.abs() > 1e-5
        change = (trained_weights[name] - initial.detach())[is_significant]
        torch.testing.assert_close(change, -1e-3 * expected_gradient[is_significant].sign(), atol=1e-5, rtol=0)
        if is_significant.any():
            moved_names.append(name)
    assert any(name.startswith("blocks.") for name in moved_names)
    assert any(name.startswith("latent_state_rollout.") for name in moved_names)


def test_with_weight_zero_a_loss_from_a_module_in_a_config_file_is_only_logged(world, tmp_path, monkeypatch):
    package = tmp_path / "user_package"
    package.mkdir()
    (package / "losses.py").write_text(LOSSES)
    monkeypatch.syspath_prepend(tmp_path)
    config = tmp_path / "run.yaml"
    config.write_text("extra_loss:\n- user_package.losses:compute_l2=0\n- user_package.losses:compute_state_mean=0\n")
    run = world.train("stage2", tmp_path / "run", config=config)
    assert read_log_lines(run)[-1].keys() >= {
        "compute_l2",
        "val_compute_l2",
        "compute_state_mean",
        "val_compute_state_mean",
    }
    assert_identical(load_weights(run, 3), load_weights(world.checkpoint.parent, 3))


def test_two_ranks_train_as_one_and_must_have_the_same_losses(world, loss_file, tmp_path):
    def create_command(name, weight=0.5, **flags):
        command = world.command("baseline", tmp_path / name, max_train_steps=2, **flags)
        return command + format_flags(loss_file, compute_l2=weight)

    commands = {
        "ddp": create_command("ddp", batch_size=1, gradient_accumulation_steps=2),
        "fsdp": create_command("fsdp", sharding="fsdp"),
        "different": [create_command("different"), create_command("different", weight=2)],
    }
    run_on_two_ranks("train", commands)
    cli.main(create_command("single", batch_size=4))
    for name in ("ddp", "fsdp"):
        for actual, expected in zip(read_log_lines(tmp_path / name), read_log_lines(tmp_path / "single"), strict=True):
            for metric in ("compute_l2", "val_compute_l2", "total_loss", "grad_norm"):
                assert actual[metric] == pytest.approx(expected[metric], rel=1e-3)
    assert re.search("compute_l2=0.5 .* on rank 0, but compute_l2=2.0", (tmp_path / "different-1.txt").read_text())


def test_a_run_that_was_moved_with_its_file_resumes_exactly(world, loss_file, tmp_path):
    def train(directory, step_count, **weight_by_name):
        flags = {"max_train_steps": step_count, "gradient_accumulation_steps": 2, **CONSTANT}
        command = world.command("stage2", directory / "run", **flags)
        cli.main(command + format_flags(directory / "losses.py", **weight_by_name))
        return directory / "run"

    uninterrupted = train(tmp_path, 4, compute_l2=0.5, compute_random_projection=2)
    original = tmp_path / "original"
    original.mkdir()
    shutil.copy(loss_file, original)
    train(original, 2, compute_l2=0.5, compute_random_projection=2)
    resumed = train(original.rename(tmp_path / "moved"), 4, compute_random_projection=2, compute_l2=0.5)

    assert_identical(load_weights(resumed, 4), load_weights(uninterrupted, 4))
    for name in ("compute_random_projection", "val_compute_random_projection"):
        assert read_log_lines(resumed)[-1][name] == read_log_lines(uninterrupted)[-1][name]


def test_a_moved_runs_config_finds_the_moved_loss_file(world, loss_file, tmp_path):
    original = tmp_path / "original"
    original.mkdir()
    shutil.copy(loss_file, original)
    command = world.command("stage2", original / "run", max_train_steps=1)
    cli.main(command + format_flags(original / "losses.py", compute_l2=0.5))
    run_directory = original.rename(tmp_path / "moved") / "run"
    cli.main(["--config", str(run_directory / "config.json"), "--max_train_steps", "2"])
    assert [line["step"] for line in read_log_lines(run_directory) if line["compute_l2"] > 0] == [1, 2]


def test_a_resume_must_repeat_the_loss(world, loss_file, tmp_path, capsys):
    run = world.train("baseline", tmp_path / "run", max_train_steps=1, extra_loss=f"{loss_file}:compute_l2=0.5")
    command = world.command("baseline", run, max_train_steps=2)
    assert re.search("--extra_loss was compute_l2=0.5 .* now unset", expect_failure(capsys, cli.main, command))
    message = expect_failure(capsys, cli.main, command + format_flags(loss_file, compute_l2=0.25))
    assert re.search("--extra_loss was compute_l2=0.5 .* now compute_l2=0.25", message)
    loss_file.write_text(LOSSES.replace("EXPONENT = 2", "EXPONENT = 4"))
    message = expect_failure(capsys, cli.main, command + format_flags(loss_file, compute_l2=0.5))
    assert re.search(r"--extra_loss was compute_l2=0.5 \(source digest \w+\) and is now compute_l2=0.5", message)
    assert not (run / "state-2").exists()

    loss_file.write_text(LOSSES)
    cli.main(["--config", str(run / "config.json"), "--max_train_steps", "2"])
    assert read_log_lines(run)[-1]["step"] == 2
    assert read_log_lines(run)[-1]["compute_l2"] > 0


def test_a_state_from_before_the_flag_has_no_extra_loss(world, loss_file, tmp_path, capsys):
    run = shutil.copytree(world.checkpoint.parent, tmp_path / "run")
    state_file = run / "state-3" / "state.json"
    state = json.loads(state_file.read_text())
    del state["identity"]["--extra_loss"]
    state_file.write_text(json.dumps(state))
    command = world.command("stage2", run, max_train_steps=4)
    assert "--extra_loss was unset" in expect_failure(
        capsys, cli.main, command + format_flags(loss_file, compute_l2=0.5)
    )
    cli.main(command)
    assert (run / "state-4").exists()


@pytest.mark.parametrize(
    ("old_text", "new_text", "is_same_loss"),
    [
        ("prediction**EXPONENT)", "prediction ** (EXPONENT))  # a comment", True),
        ("outputs.latent_state", "outputs.latent_state.abs()", True),
        ("EXPONENT = 2", "EXPONENT = 2\ndef unused(): pass", True),
        ("prediction**EXPONENT", "prediction.abs()**EXPONENT", False),
        ("mean(1)", "sum(1)", False),
        ("EXPONENT = 2", "EXPONENT = 4", False),
    ],
)
def test_only_edits_of_code_that_the_loss_may_run_change_its_identity(loss_file, old_text, new_text, is_same_loss):
    original_identity = get_identity(loss_file)
    assert old_text in LOSSES
    loss_file.write_text(LOSSES.replace(old_text, new_text))
    assert (get_identity(loss_file) == original_identity) == is_same_loss


def test_an_imported_function_is_identified_by_the_module_that_defines_it(loss_file, tmp_path, monkeypatch):
    implementation = loss_file.rename(tmp_path / "user_implementation.py")
    loss_file.write_text("from user_implementation import compute_l2")
    monkeypatch.syspath_prepend(tmp_path)
    original_identity = get_identity(loss_file)
    implementation.write_text(LOSSES.replace("mean(1)", "sum(1)"))
    assert get_identity(loss_file) != original_identity


def test_no_user_of_the_checkpoint_imports_or_inherits_the_loss(world, loss_file, tmp_path):
    run = world.train("stage2", tmp_path / "run", max_train_steps=1, extra_loss=f"{loss_file}:compute_l2=0.5")
    checkpoint = run / "step-1.safetensors"
    assert b"losses.py" not in checkpoint.read_bytes()
    marker = tmp_path / "imported"
    loss_file.write_text(f"open({str(marker)!r}, 'w').close()\n{LOSSES}")

    run_sample(checkpoint=checkpoint, clip=0, output=tmp_path / "sample.mp4")
    cli.main(["evaluate", *format_arguments(checkpoint=checkpoint, output=tmp_path / "report", num_inference_steps=1)])
    head = world.train("action_head", tmp_path / "head", max_train_steps=1, checkpoint=checkpoint)
    warm_start = world.train("stage2", tmp_path / "warm", max_train_steps=1, resume_from_ckpt=checkpoint)
    assert not marker.exists()
    assert "compute_l2" not in read_log_lines(head)[-1].keys() | read_log_lines(warm_start)[-1].keys()


@pytest.mark.parametrize(
    ("value", "source", "message"),
    [
        ("losses.py", LOSSES, "is not FILE.py:function=WEIGHT"),
        ("losses.py:compute_l2", LOSSES, "has no weight"),
        ("losses.py:compute_l2=-1", LOSSES, "'-1' is not a number of 0 or more"),
        ("losses.py:compute_l2=nan", LOSSES, "'nan' is not a number"),
        ("losses.py:compute_l2=inf", LOSSES, "the weight of compute_l2 is invalid"),
        ("losses.py:video_loss=1", LOSSES, "video_loss collides with a logged metric"),
        ("losses.py:lr=1", LOSSES, "lr collides with a logged metric"),
        ("losses.py:val_l2=1", LOSSES, "val_l2 collides with a logged metric"),
        ("losses.py:compute_l2=1 other.py:compute_l2=2", LOSSES, "two losses named compute_l2"),
        ("code/losses:compute_l2=1", LOSSES, "neither a .py file nor a module name"),
        ("missing.py:compute_l2=1", LOSSES, "missing.py does not exist"),
        ("missing.module:compute_l2=1", LOSSES, "No module named 'missing'.* PYTHONPATH"),
        ("losses.py:compute_l1=1", LOSSES, "has no function compute_l1. Its functions are: .*compute_l2"),
        ("losses.py:EXPONENT=1", LOSSES, "has no function EXPONENT"),
        ("math:sqrt=1", LOSSES, "math has no Python source"),
        ("losses.py:compute_l2=1", "\ndef compute_l2(:", r"SyntaxError.*losses.py, line 2"),
        ("losses.py:compute_l2=1", "\n\n1 / 0", r"ZeroDivisionError.*losses.py, line 3"),
        ("losses.py:compute_l2=1", "raise SystemExit(0)", "losses.py raised SystemExit"),
    ],
    ids=lambda value: "" if value is LOSSES else None,
)
def test_an_invalid_flag_is_rejected_before_anything_is_written(
    world, tmp_path, monkeypatch, capsys, value, source, message
):
    monkeypatch.chdir(tmp_path)
    Path("losses.py").write_text(source)
    command = [*world.command("stage2", tmp_path / "run"), "--extra_loss", *value.split()]
    error_output = expect_failure(capsys, cli.main, command)
    assert re.search(message, error_output)
    assert "Traceback" not in error_output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("mode", ["stage1", "action_head"])
def test_a_mode_without_a_dit_rejects_the_flag(world, loss_file, tmp_path, capsys, mode):
    message = expect_failure(capsys, world.train, mode, tmp_path, extra_loss=f"{loss_file}:compute_l2=1")
    assert "--extra_loss would do nothing" in message


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("outputs.prediction.mean()", r"returned a tensor of shape \[\]. .* shape \[2\]"),
        ("per_clip[:, None]", r"returned a tensor of shape \[2, 1\]"),
        ("per_clip.tolist()", "returned a value of type list"),
        ("per_clip.long()", "returned a tensor of dtype torch.int64"),
        ("per_clip.detach()", "returned a tensor without a gradient"),
        ("outputs.target.flatten(1).mean(1)", "returned a tensor without a gradient"),
        ("torch.nn.PReLU()(per_clip.detach())", "returned a tensor without a gradient"),
        ("outputs.latent_state.mean()", r"raised AttributeError: 'NoneType'.*losses.py, line 4"),
    ],
)
def test_an_invalid_result_is_rejected_before_the_first_optimizer_step(
    world, loss_file, tmp_path, monkeypatch, capsys, expression, message
):
    loss_file.write_text(
        "import torch\n"
        "def compute_invalid(outputs):\n"
        "    per_clip = outputs.prediction.flatten(1).mean(1)\n"
        f"    return {expression}\n"
    )
    gradients_by_step = record_gradients(monkeypatch)
    run = tmp_path / "run"
    error_output = expect_failure(capsys, world.train, "baseline", run, extra_loss=f"{loss_file}:compute_invalid=1")
    assert re.search(f"--extra_loss compute_invalid {message}", error_output)
    assert gradients_by_step == []
    assert not any(run.glob("state-*"))
    assert not any(run.glob("*.safetensors"))
