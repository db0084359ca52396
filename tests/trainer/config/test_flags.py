import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from runs import expect_failure, read_reproducible_metrics

from cache.builder import cli as build_cli
from cache.runtime.flags import get_flags
from stateplay_models.errors import UserError
from trainer import cli
from trainer.config.inputs import RunInputs
from trainer.config.modes import DEFAULT_MODE
from trainer.config.resolve import resolve_settings
from trainer.config.settings import Settings
from trainer.objectives.base import LossTerm, Objective


def resolve_command(line):
    clips = SimpleNamespace(location="cache", backbone_name="tiny", spec=SimpleNamespace(game=SimpleNamespace(axes=())))
    inputs = RunInputs(clips, parent=None, start_weights=None)
    return resolve_settings(cli.parse_request(line.split()), inputs, state=None, on_gpu=False)


@pytest.mark.parametrize(
    ("line", "switches", "weights"),
    [
        ("--train_mode transition_tokenizer", "..x..", (0, 0, 1, 0)),
        ("--tokenizer t.pt", "x.xxx", (1, 0.1, 0, 0)),
        (
            "stage2 --transition_tokenizer_ckpt t.pt --use_latent_state TRUE --state_loss_weight 3",
            "x.xxx",
            (1, 0.1, 0, 0),
        ),
        ("stage2 --use_transition_loss False", "x....", (1, 0, 0, 0)),
        ("stage2 --use_latent_state false", ".....", (1, 0, 0, 0)),
        ("baseline --train_mode explicit_state_baseline", ".x...", (1, 0, 0, 1)),
        ("joint --allow_random_tokenizer", "x.x.x", (1, 0.1, 0.01, 0)),
    ],
)
def test_what_each_mode_derives(line, switches, weights):
    settings = resolve_command(line)
    assert "".join(".x"[getattr(settings, name)] for name in DEFAULT_MODE.switches) == switches
    loss_names = ("video_loss", "transition_loss", "tokenizer_loss", "state_loss")
    assert settings.loss_weights == dict(zip(loss_names, weights, strict=True))


@pytest.mark.parametrize(
    ("main", "line", "message"),
    [
        (build_cli.main, "--videos x --backbone A --backbone B", "--backbone is given twice, as A and B"),
        (build_cli.main, "--videos x --height 32 --height=64", "--height is given twice, as 32 and 64"),
        (cli.main, "stage1 --seed 0 --seed 1", "--seed is given twice, as 0 and 1"),
        (cli.main, "stage1 --dry_run --dry_run false", "--dry_run is given twice, as true and false"),
        (cli.main, "stage1 --output_path a --output_path b", "--output_path is given twice"),
        (cli.main, "stage1 --config a.yaml --config b.yaml", "--config is given twice"),
        (cli.main, "sample --checkpoint c --output a.mp4 --output b.mp4", "--output is given twice"),
    ],
)
def test_a_flag_that_is_repeated_with_another_value_is_rejected(capsys, main, line, message):
    assert message in expect_failure(capsys, main, line.split())


def test_a_flag_may_repeat_its_value():
    assert resolve_command("stage1 --learning_rate 0.001 --learning_rate 1e-3").learning_rate == 0.001


def test_a_json_config_may_not_repeat_a_key(tmp_path, capsys):
    (tmp_path / "run.json").write_text('{"seed": 1, "seed": 2}')
    assert "seed must be given once" in expect_failure(
        capsys, cli.main, ["stage1", "--config", str(tmp_path / "run.json")]
    )


def test_a_loss_without_a_weight_is_an_error():
    settings = resolve_command("action_head --checkpoint step-1.safetensors")
    objective = Objective(torch.nn.Identity(), [LossTerm("vidoe_loss", torch.square)])
    objective.set_loss_weights(settings.loss_weights)
    with pytest.raises(UserError, match="'vidoe_loss' has no weight"):
        objective.compute_total_loss({"vidoe_loss": torch.ones(())})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stage3", "no command 'stage3'"),
        ("stage1 --train_mode explicit_state_baseline", "contradicts the command"),
        ("stage1", "needs --cache"),
        ("stage1 --cache a --cache b", "--cache is given twice"),
        ("stage1 --trainable_filter a --trainable_filter b", "Join the values with commas"),
        ("stage2 --tokenizer a.pt --transition_tokenizer_ckpt b.pt", "given twice"),
        ("stage1 --cache nowhere", "nowhere"),
        ("stage2", "needs --tokenizer"),
        ("stage2 --tokenizer nothing.pt", "no weights file"),
        ("stage2 --tokenizer t.pt --freeze_transition_tokenizer false", "contradicts stage2"),
        ("stage2 --use_latent_state false --use_transition_loss true", "contradicts stage2"),
        ("joint --tokenizer t.pt --use_transition_loss false", "contradicts joint"),
        ("baseline --use_latent_state true", "contradicts baseline"),
        ("baseline --tokenizer t.pt", "--tokenizer would do nothing"),
        ("baseline --latent_state_dim 64", "would do nothing"),
        ("baseline --lora_target_modules q", "would do nothing"),
        ("stage1 --lora_rank 4", "would do nothing"),
        ("stage1 --video_loss_weight 1", "would do nothing"),
        ("stage2 --tokenizer t.pt --state_sampling avg", "would do nothing"),
        ("stage2 --tokenizer t.pt --tokenizer_loss_weight 1", "would do nothing"),
        ("stage1 --precision fp8", "fp8"),
        ("stage1 --resume_state a --resume_from_ckpt b", "Give only one"),
        ("baseline --min_timestep_boundary 0.5 --max_timestep_boundary 0.5", "must lie"),
        ("stage1 --learning_rate nan", "not a number above 0"),
        ("stage1 --batch_size 0", "whole number of 1 or more"),
        ("action_head", "needs --checkpoint"),
        ("sample --checkpoint c --output o.mp4", "--clip N or from --image"),
        ("sample --checkpoint c --output o.mp4 --image i.png", "needs buttons"),
    ],
)
def test_an_invalid_value_gets_a_message(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in expect_failure(capsys, cli.main, line.split())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"transition_vocab_size": 500}, "is not 512"),
        ({"latent_state_num_tokens": 3}, "must equal"),
        ({"transition_tokenizer_dim": 64}, "contradicts the tokenizer"),
        ({"latent_state_max_frames": 2}, "--latent_state_max_frames 2"),
        ({"latent_state_num_heads": 5}, "must be a multiple"),
        ({"lora_rank": 2, "lora_target_modules": "to_q"}, "to_q matches none"),
        ({"sharding": "fsdp"}, "accelerate launch"),
    ],
)
def test_sizes_that_cannot_work_are_rejected(world, tmp_path, capsys, flags, message):
    assert message in expect_failure(capsys, world.train, "stage2", tmp_path, **flags)


SHARED = {"learning_rate": 3e-3, "weight_decay": 0.9, "warmup_steps": 0, "max_grad_norm": 1e-7, "seed": 1}
EFFECTS = {
    "stage1": SHARED
    | {f"transition_tokenizer_{name}": 3 for name in ("num_tokens", "layers", "mlp_ratio")}
    | {"transition_tokenizer_dim": 64, "transition_tokenizer_heads": 2, "transition_tokenizer_dropout": 0.5}
    | {"transition_tokenizer_fsq_levels": "5,5", "tokenizer_loss_weight": 2, "val_fraction": 0.5, "precision": "bf16"},
    "stage2": {f"latent_state_{name}": 3 for name in ("initializer_layers", "transition_layers", "mlp_ratio")}
    | {
        "latent_state_dim": 64,
        "latent_state_num_heads": 2,
        "latent_state_dropout": 0.5,
        "latent_state_bidirectional": True,
    }
    | {"video_loss_weight": 2, "transition_loss_weight": 2, "prompt_dropout_prob": 1, "action_dropout_prob": 1}
    | {"min_timestep_boundary": 0.5, "max_timestep_boundary": 0.5},
    "baseline": {"state_loss_weight": 2, "state_sampling": "avg"},
    "action_head": {"head": "regression"},
}


@pytest.mark.parametrize("mode", EFFECTS)
def test_each_flag_changes_the_run(world, tmp_path, mode):
    reference = read_reproducible_metrics(world.train(mode, tmp_path / "plain", max_train_steps=2))
    for flag, value in EFFECTS[mode].items():
        assert (
            read_reproducible_metrics(world.train(mode, tmp_path / flag, max_train_steps=2, **{flag: value}))
            != reference
        ), flag
        assert not get_flags(Settings)[flag].may_change_on_resume


def test_num_epochs_and_max_train_steps(world, tmp_path):
    flags = {"val_fraction": 0, "batch_size": 5, "num_epochs": 2}
    assert (
        len(read_reproducible_metrics(world.train("stage1", tmp_path / "epochs", max_train_steps=None, **flags))) == 5
    )
    assert len(read_reproducible_metrics(world.train("stage1", tmp_path / "both", max_train_steps=4, **flags))) == 4


@pytest.mark.parametrize("command", [[], ["stage2"], ["sample"]])
def test_help_loads_no_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainer", *command, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "--cache" in result.stdout
    assert " torch\n" not in result.stderr
