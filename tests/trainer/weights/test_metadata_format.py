"""The serialized keys of tokenizers and checkpoints. A key never changes, whatever its field is called."""

import json
import shutil
from pathlib import Path

import pytest

from stateplay_models import load_tokenizer
from stateplay_models.configs import LatentStateConfig, TokenizerConfig
from stateplay_models.errors import UserError
from stateplay_models.weight_files import read_description, read_weights, write_tensors
from trainer.weights.metadata import read_metadata

FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"
LATENT_STATE_VALUES = {
    "visual_dim": 96,
    "num_buttons": 3,
    "grid": [1, 2],
    "vocab_size": 25,
    "num_tokens": 5,
    "dim": 28,
    "initializer_layers": 6,
    "transition_layers": 9,
    "num_heads": 7,
    "mlp_ratio": 1.5,
    "dropout": 0.25,
    "max_frames": 12,
    "bidirectional": False,
    "remembers": True,
}
TOKENIZER_VALUES = {
    "visual_dim": 96,
    "grid": [1, 2],
    "num_tokens": 5,
    "dim": 24,
    "layers": 1,
    "heads": 3,
    "mlp_ratio": 2.5,
    "dropout": 0.125,
    "fsq_levels": [5, 5],
}
METADATA_VALUES = {  # all but "spec", whose format is the cache's
    "format_version": 2,
    "train_mode": "latent_state_joint_finetune",
    "cache": "/data/cache",
    "val_fraction": 0.2,
    "backbone": "/data/wan",
    "backbone_digests": {"vae": "a", "text_encoder": "b", "patch_embedding": "c"},
    "dit_digest": "d",
    "latent_state": LATENT_STATE_VALUES,
    "predicts_transitions": True,
    "state_sampling": "avg",
    "lora_rank": 8,
    "lora_target_modules": ["q", "v"],
    "tokenizer": TOKENIZER_VALUES,
    "head": "diffusion",
    "rollout_digest": "e",
    "step": 70,
    "held_out": {"step": 60, "val_video_loss": 0.5},
    "float32_norms": True,
    "null_action": True,
    "only_prompt": "A duel.",
    "chunk_frames": 2,
    "state_history_clips": 4,
    "training_clips": {"contents": "f", "videos": "0123:9.0", "estimated": False},
    "is_final": True,
}


@pytest.fixture
def tokenizer_path(tmp_path):
    """A copy of a tokenizer of release 0.2.0, with its JSON file."""
    directory = shutil.copytree(FORMATS_DIRECTORY / "2" / "stage1", tmp_path / "stage1")
    return directory / "transition_tokenizer.pt"


def write_description(tokenizer_path, description):
    tokenizer_path.with_suffix(".json").write_text(json.dumps(description))


def test_every_key_is_read_into_its_field_and_written_back(tokenizer_path):
    description = METADATA_VALUES | {"spec": read_metadata(tokenizer_path).spec.to_json()}
    write_description(tokenizer_path, description)
    metadata = read_metadata(tokenizer_path)

    assert metadata.latent_state == LatentStateConfig(96, 3, (1, 2), 25, 5, 28, 6, 9, 7, 1.5, 0.25, 12, False, True)
    assert metadata.tokenizer == TokenizerConfig(96, (1, 2), 5, 24, 1, 3, 2.5, 0.125, (5, 5))
    assert metadata.validation_metrics == {"step": 60, "val_video_loss": 0.5}
    assert metadata.lora_target_modules == ("q", "v")
    assert json.loads(metadata.to_text()) == json.loads(json.dumps(description))


def test_a_run_writes_exactly_these_keys(world):
    checkpoint = read_description(world.checkpoint)
    assert set(checkpoint) == {*METADATA_VALUES, "spec"}
    assert set(checkpoint["latent_state"]) == set(LATENT_STATE_VALUES)

    tokenizer = json.loads(world.tokenizer.with_suffix(".json").read_text())
    assert set(tokenizer) == {*METADATA_VALUES, "spec", "tensors_digest"}
    assert set(tokenizer["tokenizer"]) == set(TOKENIZER_VALUES)


@pytest.mark.parametrize("file_name", ["stage2.safetensors", "stage1/transition_tokenizer.pt"])
def test_keys_that_format_version_1_lacks_get_their_defaults(file_name):
    path = FORMATS_DIRECTORY / "1" / file_name
    defaults = {
        "float32_norms": False,
        "null_action": False,
        "only_prompt": None,
        "chunk_frames": 0,
        "state_history_clips": 0,
        "training_clips": None,
        "is_final": None,
    }
    assert defaults.keys().isdisjoint(read_description(path))
    metadata = read_metadata(path)
    assert defaults.items() <= json.loads(metadata.to_text()).items()
    assert not metadata.carries_state


@pytest.mark.parametrize("section", [None, "latent_state"])
def test_an_unknown_key_in_a_checkpoint_is_named(tmp_path, section):
    original = FORMATS_DIRECTORY / "2" / "stage2.safetensors"
    description = read_description(original)
    values = description[section] if section else description
    values["window_size"] = 3
    write_tensors(read_weights(original), tmp_path / "edited.safetensors", json.dumps(description))
    with pytest.raises(UserError, match=r"edited\.safetensors are invalid: unknown key 'window_size'.*upgrade"):
        read_metadata(tmp_path / "edited.safetensors")


@pytest.mark.parametrize("read", [read_metadata, load_tokenizer])
def test_an_unknown_key_in_a_tokenizer_config_is_named(tokenizer_path, read):
    description = read_description(tokenizer_path)
    description["tokenizer"]["num_heads"] = description["tokenizer"].pop("heads")
    write_description(tokenizer_path, description)
    with pytest.raises(UserError, match="unknown key 'num_heads'"):
        read(tokenizer_path)


@pytest.mark.parametrize("key", ["spec", "backbone"])
def test_a_missing_required_key_is_named(tokenizer_path, key):
    description = read_description(tokenizer_path)
    del description[key]
    write_description(tokenizer_path, description)
    with pytest.raises(UserError, match=f"missing .*'{key}'"):
        read_metadata(tokenizer_path)
