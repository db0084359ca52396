"""--config with a run's own config.json: the command line wins, and saved values are not the user's decisions."""

import json
import shutil
from dataclasses import asdict

import pytest
from recordings import write_recordings
from runs import SMALL_STATE, SMALL_TOKENIZER, World, build_cache, create_test_job, expect_failure, format_arguments

from trainer import cli


def write_config(path, command):
    path.write_text(json.dumps({"format_version": 2, **asdict(create_test_job(command).settings)}))
    return str(path)


NO_LENGTH = {"max_train_steps": None}
NO_STATE = {"use_latent_state": False, **dict.fromkeys(SMALL_STATE)}


@pytest.mark.parametrize(
    ("saved_flags", "typed_flags", "equivalent_flags"),
    [
        ({}, {"num_epochs": 5}, NO_LENGTH),
        ({"num_epochs": 1, **NO_LENGTH}, {"max_train_steps": 99}, {}),
        ({}, {"num_epochs": 5, "max_train_steps": 4}, {}),
        ({}, {"save_steps": 7}, {}),
        ({"val_steps": 3}, {"save_steps": 7}, {"val_steps": 3}),
        ({}, {"use_transition_loss": False}, {}),
        ({"state_history_clips": 2}, {"use_latent_state": False}, NO_STATE),
        ({"use_transition_loss": False}, {"use_transition_loss": True}, {}),
        (NO_STATE, {"use_latent_state": True}, dict.fromkeys(SMALL_STATE)),
        (NO_STATE, {"seed": 1}, NO_STATE),
        ({"lora_rank": 2, "lora_target_modules": "q"}, {"lora_rank": 0}, {}),
        ({}, {"allow_random_tokenizer": True}, {"tokenizer": None, **SMALL_TOKENIZER}),
    ],
    ids=str,
)
def test_a_flag_acts_on_a_saved_config_as_on_a_command(world, tmp_path, saved_flags, typed_flags, equivalent_flags):
    config = write_config(tmp_path / "saved.json", world.command("stage2", tmp_path / "run", **saved_flags))
    actual = create_test_job(["--config", config, *format_arguments(**typed_flags)]).settings
    command = world.command("stage2", tmp_path / "run", cache=world.cache, **equivalent_flags | typed_flags)
    assert actual == create_test_job(command).settings


def test_another_tokenizer_replaces_the_saved_sizes(world, tmp_path):
    config = write_config(tmp_path / "saved.json", world.command("stage2", tmp_path / "run"))
    stage1 = world.train("stage1", tmp_path / "stage1", transition_tokenizer_num_tokens=2, max_train_steps=1)
    settings = create_test_job(["--config", config, "--tokenizer", str(stage1 / "transition_tokenizer.pt")]).settings
    assert (settings.transition_tokenizer_num_tokens, settings.latent_state_num_tokens) == (2, 2)


def test_a_typed_length_replaces_that_of_a_yaml_file(tmp_path):
    (tmp_path / "run.yaml").write_text("max_train_steps: 3")
    request = cli.parse_request(["stage1", "--config", str(tmp_path / "run.yaml"), "--num_epochs", "2"])
    assert request.overrides == {"num_epochs": 2}


def test_a_saved_cache_is_no_decision_to_reuse_the_tokenizer_on_another_game(tmp_path, capsys):
    def repeat_run(source, name, *flags):
        cli.main(["--config", str(source / "config.json"), "--output_path", str(tmp_path / name), *flags])
        return tmp_path / name

    recordings = write_recordings(tmp_path / "recordings", 3, 9, (32, 64))
    world = World(build_cache(recordings, tmp_path / "cache", "tiny"))
    world.tokenizer = world.train("stage1", tmp_path / "stage1", max_train_steps=1) / "transition_tokenizer.pt"
    first_run = world.train("stage2", tmp_path / "first", max_train_steps=1)
    shutil.rmtree(world.cache)
    build_cache(recordings, world.cache, "tiny", buttons="JUMP")

    assert "no longer the tokenizer's" in expect_failure(capsys, repeat_run, first_run, "refused")
    deliberate_run = repeat_run(first_run, "deliberate", "--cache", str(world.cache))
    assert (repeat_run(deliberate_run, "repeated") / "step-1.safetensors").exists()
