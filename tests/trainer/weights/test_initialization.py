"""A tensor's initial values depend only on the seed and its name."""

import json
import shutil

import pytest
import torch
from recordings import write_recordings
from runs import (
    CONSTANT,
    SMALL_STATE,
    SMALL_TOKENIZER,
    World,
    assert_identical,
    build_cache,
    create_test_task,
    load_weights,
)

from trainer.weights.parameters import get_named_tensors

BUILDER_MODULES = ("trainer.setup.world_models", "trainer.setup.small_models", "trainer.weights.tokenizer")
RANDOM_TOKENIZER = {"tokenizer": None, "allow_random_tokenizer": True, **SMALL_TOKENIZER}


def build_tensors(world, mode, output_directory, **flags):
    model = create_test_task(world.command(mode, output_directory, **flags)).objective.model
    return {name: tensor.detach() for name, tensor in get_named_tensors(model).items()}


@pytest.fixture(scope="module")
def stage2_tensors(world, tmp_path_factory):
    return build_tensors(world, "stage2", tmp_path_factory.mktemp("stage2"))


def use_constructor_values(monkeypatch):
    for module in BUILDER_MODULES:
        monkeypatch.setattr(f"{module}.initialize_parameters", lambda *_: None)


def assert_shared_tensors_equal(actual, expected):
    shared_names = [name for name in actual if name in expected and actual[name].shape == expected[name].shape]
    assert len(shared_names) > 20
    for name in shared_names:
        assert actual[name].equal(expected[name].to(actual[name].dtype)), name


@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("stage2", {"use_transition_loss": False}),
        ("stage2", {"use_latent_state": False, **dict.fromkeys(SMALL_STATE)}),
        ("stage2", {"state_history_clips": 2}),
        ("stage2", {"chunk_frames": 1}),
        ("stage2", {"lora_rank": 2}),
        ("stage2", {"action_dropout_prob": 0.5}),
        ("stage2", {"latent_state_initializer_layers": 3}),
        ("stage2", {"trainable_filter": "ffn"}),
        ("stage2", {"precision": "bf16"}),
        ("joint", {}),
    ],
    ids=str,
)
def test_an_ablation_starts_from_the_same_values(world, stage2_tensors, tmp_path, mode, flags):
    assert_shared_tensors_equal(build_tensors(world, mode, tmp_path, **flags), stage2_tensors)


def test_another_tokenizer_changes_no_other_initial_value(world, stage2_tensors, tmp_path):
    sizes = {"transition_tokenizer_layers": 2, "transition_tokenizer_fsq_levels": "5,5", "max_train_steps": 1}
    other_tokenizer = world.train("stage1", tmp_path / "stage1", **sizes) / "transition_tokenizer.pt"
    expected = {name: tensor for name, tensor in stage2_tensors.items() if not name.startswith("transition_tokenizer.")}
    for flags in ({"tokenizer": other_tokenizer}, {"cache": world.cache, **RANDOM_TOKENIZER}):
        assert_shared_tensors_equal(build_tensors(world, "stage2", tmp_path, **flags), expected)


@pytest.mark.parametrize(
    ("mode", "first_flags", "second_flags"),
    [
        ("stage1", {}, {"transition_tokenizer_layers": 2}),
        ("baseline", {"lora_rank": 2}, {"lora_rank": 2, "lora_target_modules": "v", "action_dropout_prob": 0.5}),
    ],
)
def test_other_modes_keep_their_initial_values_too(world, tmp_path, mode, first_flags, second_flags):
    expected = build_tensors(world, mode, tmp_path, **first_flags)
    assert_shared_tensors_equal(build_tensors(world, mode, tmp_path, **second_flags), expected)


@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("stage1", {}),
        ("stage2", {"lora_rank": 4, "state_history_clips": 1, "action_dropout_prob": 0.5}),
        ("baseline", {}),
        ("action_head", {}),
        ("action_head", {"head": "regression"}),
    ],
)
def test_each_tensor_follows_the_seed_and_has_its_constructors_distribution(world, tmp_path, monkeypatch, mode, flags):
    actual = build_tensors(world, mode, tmp_path, **flags)
    assert_identical(build_tensors(world, mode, tmp_path, **flags), actual)
    reseeded = build_tensors(world, mode, tmp_path, seed=1, **flags)
    use_constructor_values(monkeypatch)
    reference = build_tensors(world, mode, tmp_path, **flags)
    second_reference = build_tensors(world, mode, tmp_path, **flags)

    random_names = [name for name in reference if not reference[name].equal(second_reference[name])]
    assert [name for name in actual if not actual[name].equal(reseeded[name])] == random_names
    assert len({actual[name].flatten()[:2].numpy().tobytes() for name in random_names}) == len(random_names)
    for name, tensor in reference.items():
        if name not in random_names:
            assert actual[name].equal(tensor), name
            continue
        # The two-sample Kolmogorov-Smirnov statistic, against its critical value at p = 1e-5.
        samples = [values.flatten().sort().values for values in (actual[name], tensor)]
        ranks = [torch.searchsorted(sample, torch.cat(samples), right=True) for sample in samples]
        statistic = (ranks[0] - ranks[1]).abs().max() / tensor.numel()
        assert statistic < 3.5 / tensor.numel() ** 0.5, name


def test_a_run_with_other_initial_values_resumes_its_frozen_tensors_and_random_tokenizer(tmp_path, monkeypatch):
    world = World(build_cache(write_recordings(tmp_path / "recordings", 4, 9, (32, 64)), tmp_path / "cache", "tiny"))
    flags = {
        "cache": world.cache,
        "trainable_filter": "predictor.out,latent_state_attn.o",
        **RANDOM_TOKENIZER,
        **CONSTANT,
    }
    with monkeypatch.context() as patch:
        use_constructor_values(patch)
        uninterrupted = world.train("stage2", tmp_path / "uninterrupted", save_steps=2, **flags)

    resumed = tmp_path / "resumed"
    record_path = shutil.copytree(uninterrupted / "state-2", resumed / "state-2") / "state.json"
    record = json.loads(record_path.read_text())
    record["identity"]["the tokenizer"] = "the digest that 0.2.0 saved of its random tokenizer"
    record_path.write_text(json.dumps(record))
    world.train("stage2", resumed, **flags)
    assert_identical(load_weights(resumed, 3), load_weights(uninterrupted, 3))
