"""The keys and file names that a run writes, compared with literal values. Changing one breaks existing runs."""

import json
from dataclasses import asdict

from trainer.checkpoint.state_record import Fingerprints, read_state

# A new flag adds a key. None of these may disappear.
FIXED_SETTINGS = """
    train_mode use_latent_state use_explicit_state use_transition_tokenizer freeze_transition_tokenizer
    use_transition_loss allow_random_tokenizer head precision float32_norms trainable_filter trainable_filter_exclude
    lora_rank lora_target_modules latent_state_num_tokens latent_state_dim latent_state_initializer_layers
    latent_state_transition_layers latent_state_num_heads latent_state_mlp_ratio latent_state_dropout
    latent_state_max_frames latent_state_bidirectional transition_tokenizer_num_tokens transition_tokenizer_dim
    transition_tokenizer_layers transition_tokenizer_heads transition_tokenizer_mlp_ratio transition_tokenizer_dropout
    transition_tokenizer_fsq_levels val_fraction seed chunk_frames state_history_clips prompt_dropout_prob
    action_dropout_prob axes null_action timestep_sampling min_timestep_boundary max_timestep_boundary state_sampling
    learning_rate warmup_steps lr_schedule ema_decay weight_decay max_grad_norm video_loss_weight
    transition_loss_weight tokenizer_loss_weight tokenizer_loss_form state_loss_weight
"""
RUNTIME_SETTINGS = """
    device backbone transition_tokenizer_ckpt resume_from_ckpt checkpoint transition_vocab_size cache batch_size
    gradient_accumulation_steps max_train_steps num_epochs dataset_num_workers extra_loss use_gradient_checkpointing
    sharding output_path resume_state dry_run log_steps log_with save_steps keep_checkpoints val_steps val_max_clips
    preview_steps
"""


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_state_json_has_the_released_keys(world):
    record = read_json(world.checkpoint.with_name("state-3") / "state.json")
    assert (
        " ".join(record) == "format_version progress identity clips ranks is_save_step weights unused inherited groups"
    )
    assert list(record["progress"]) == ["step", "skipped_in_a_row", "unlogged", "held_out"]
    assert record["progress"]["held_out"]["step"] == 3
    assert list(record["clips"]) == ["train", "held_out"]
    assert record["groups"] == ["weights", "means", "squares"]
    assert set(record["identity"]) >= {f"--{name}" for name in FIXED_SETTINGS.split()}
    assert {key for key in record["identity"] if not key.startswith("--")} == {
        "the global batch (--batch_size × --gradient_accumulation_steps × ranks)",
        "the backbone's DiT",
        "the tokenizer",
    }


def test_each_key_of_state_json_fills_its_field(tmp_path):
    content = {
        "format_version": 2,
        "progress": {"step": 7, "skipped_in_a_row": 1, "unlogged": [{"lr": 2}], "held_out": {"step": 6}},
        "identity": {"--seed": 3},
        "clips": {"train": [["a", "b"]], "held_out": [["c", "d"]]},
        "ranks": 4,
        "is_save_step": True,
        "weights": [5.0],
        "unused": ["e"],
        "inherited": {"contents": "f"},
        "groups": ["g"],
    }
    (tmp_path / "state.json").write_text(json.dumps(content))
    record = read_state(tmp_path).record
    assert asdict(record) == {
        "progress": {
            "step": 7,
            "consecutive_skip_count": 1,
            "unlogged_metrics": [{"lr": 2}],
            "validation_metrics": {"step": 6},
        },
        "identity": {"--seed": 3},
        "split": {"train": [("a", "b")], "validation": [("c", "d")]},
        "rank_count": 4,
        "is_save_step": True,
        "clip_weights": [5.0],
        "unused_clip_keys": ["e"],
        "inherited_clips": {"contents": "f"},
        "groups": ["g"],
    }
    assert record.to_text() == json.dumps(content)


def test_fingerprints_have_the_released_keys():
    fingerprints = Fingerprints(dit="a", tokenizer="b", checkpoint="c")
    assert fingerprints.to_identity() == {"the backbone's DiT": "a", "the tokenizer": "b", "the checkpoint": "c"}
    assert fingerprints.to_run_config("d") == {"cache": "d", "backbone's DiT": "a", "tokenizer": "b", "checkpoint": "c"}


def test_config_json_has_the_released_keys(world):
    config = read_json(world.checkpoint.with_name("config.json"))
    other_keys = {"format_version", "global_batch", "origin", "fingerprints", "tokenizer_cache_difference"}
    assert set(config) >= {*FIXED_SETTINGS.split(), *RUNTIME_SETTINGS.split(), *other_keys}
    assert list(config["fingerprints"]) == ["cache", "backbone's DiT", "tokenizer"]


def test_a_warm_started_run_has_the_released_keys_and_file_names(world, tmp_path):
    world.train("joint", tmp_path, resume_from_ckpt=world.checkpoint, ema_decay=0.5, max_train_steps=1)
    identity = read_json(tmp_path / "state-1" / "state.json")["identity"]
    assert identity["--resume_from_ckpt"] == str(world.checkpoint)
    assert identity["--tokenizer"] == str(world.tokenizer)
    assert (tmp_path / "held_out.csv").read_text().splitlines()[0] == "clip,source,start_frame"
    assert {path.name for path in (tmp_path / "state-1").iterdir()} == {
        "state.json",
        "weights-0.safetensors",
        "means-0.safetensors",
        "squares-0.safetensors",
        "ema-0.safetensors",
    }
