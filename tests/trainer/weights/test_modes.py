"""What each mode trains, and what filters, LoRA and warm starts change about it."""

import shutil

import pytest
import torch
from recordings import write_recordings
from runs import SMALL_TOKENIZER, World, assert_identical, build_cache, expect_failure, load_weights, read_log_lines
from safetensors.torch import load_file, save_file
from small_models import build_world_model, create_model_inputs, load_reference_wan, randomize_zero_parameters

from stateplay_models import load_tokenizer
from trainer.training.loop import Loop
from trainer.weights.load_partial import load_partial
from trainer.weights.lora import add_lora
from trainer.weights.parameters import get_named_tensors


@pytest.fixture
def train_and_compare(world, tmp_path, monkeypatch):
    """Train without weight decay, and return the names of all parameters and of the tensors that changed."""
    original_run = Loop.run
    name_sets = []

    def run_and_record(loop, label):
        tensors = get_named_tensors(loop.objective.model)
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        result = original_run(loop, label)
        name_sets.append({name for name, tensor in tensors.items() if isinstance(tensor, torch.nn.Parameter)})
        name_sets.append({name for name, tensor in tensors.items() if not tensor.equal(before[name])})
        return result

    def train(mode, **flags):
        monkeypatch.setattr(Loop, "run", run_and_record)
        world.train(mode, tmp_path / "run", weight_decay=0, **flags)
        return name_sets

    return train


def filter_names(names, *substrings):
    return {name for name in names if any(substring in name for substring in substrings)}


def get_module_names(names):
    return {name.partition(".")[0] for name in names}


WAN_MODULES = {"patch_embedding", "text_embedding", "time_embedding", "time_projection", "blocks", "head"}
STAGE2_MODULES = WAN_MODULES | {"button_embedders", "latent_state_rollout", "latent_transition_predictor"}
NO_SIZES = dict.fromkeys(("latent_state_dim", "latent_state_num_heads", "latent_state_transition_layers"))


@pytest.mark.parametrize(
    ("mode", "flags", "expected"),
    [
        ("stage1", {}, {"transition_tokenizer"}),
        ("stage2", {}, STAGE2_MODULES),
        ("stage2", {"use_transition_loss": "FALSE"}, STAGE2_MODULES - {"latent_transition_predictor"}),
        ("stage2", {"use_latent_state": "false", **NO_SIZES}, WAN_MODULES | {"button_embedders"}),
        ("joint", {}, STAGE2_MODULES | {"transition_tokenizer"}),
        ("baseline", {}, WAN_MODULES | {"action_embedders", "state_encoder", "state_decoder"}),
        ("action_head", {}, {"action_head"}),
    ],
)
def test_exactly_which_parameters_change(train_and_compare, mode, flags, expected):
    parameters, changed = train_and_compare(mode, **flags)
    assert get_module_names(changed) == expected
    assert changed == {name for name in parameters if name.partition(".")[0] in expected}
    has_frozen_tokenizer = mode == "stage2" and not flags
    assert get_module_names(parameters) - expected == ({"transition_tokenizer"} if has_frozen_tokenizer else set())


def test_the_ablations_need_no_tokenizer(world, tmp_path):
    flags = {"tokenizer": None, "cache": world.cache, "use_transition_loss": "false"}
    assert read_log_lines(world.train("stage2", tmp_path, **flags))[-1]["transition_loss"] == 0


def test_filters_include_then_exclude_and_never_unfreeze_the_tokenizer(train_and_compare, tmp_path):
    parameters, changed = train_and_compare(
        "stage2", trainable_filter="transition,ffn", trainable_filter_exclude="bias"
    )
    assert changed == filter_names(parameters, "transition", "ffn") - filter_names(parameters, "bias", "tokenizer")
    saved = load_weights(tmp_path / "run", 3)
    assert "blocks.0.ffn.0.weight" in saved
    assert not filter_names(saved, "self_attn", "tokenizer")


@pytest.mark.parametrize("flag", ["trainable_filter", "trainable_filter_exclude"])
@pytest.mark.parametrize("pattern", ["transition_tokenizer", "no_such_layer"])
def test_a_filter_that_matches_nothing_trainable_is_an_error(world, tmp_path, capsys, flag, pattern):
    assert f"{pattern} matches nothing" in expect_failure(
        capsys, world.train, "stage2", tmp_path, **{flag: f"ffn,{pattern}"}
    )


@pytest.mark.parametrize("mode", ["stage2", "baseline"])
def test_lora_trains_adapters_on_wans_linear_layers_and_the_new_modules_in_full(train_and_compare, wan_directory, mode):
    parameters, changed = train_and_compare(mode, lora_rank=2)
    wan = load_reference_wan(wan_directory).state_dict()
    assert changed == parameters - set(wan) - filter_names(parameters, "tokenizer")
    adapted = {name.partition(".lora_")[0] + ".weight" for name in filter_names(parameters, "lora_")}
    assert adapted == {name for name, tensor in wan.items() if name.startswith("blocks") and tensor.dim() == 2}


def test_a_model_with_lora_equals_one_with_the_merged_weights(wan_directory, tmp_path):
    adapted = build_world_model(wan_directory)
    merged = build_world_model(wan_directory)
    add_lora(adapted, 4, ("q", "k", "v", "o", "ffn.0", "ffn.2"))
    tensors = {name: tensor.detach() for name, tensor in get_named_tensors(randomize_zero_parameters(adapted)).items()}
    merged_tensors = {name: tensor.clone() for name, tensor in tensors.items() if "lora" not in name}
    for name in filter_names(tensors, "lora_A"):
        merged_tensors[name.partition("lora_A")[0] + "weight"] += tensors[name.replace("_A", "_B")] @ tensors[name]
    merged.load_state_dict(merged_tensors)
    model_inputs = create_model_inputs()
    torch.testing.assert_close(
        adapted(*model_inputs)["pred_video"], merged(*model_inputs)["pred_video"], atol=1e-4, rtol=0
    )

    # A partial load merges adapters that the new model lacks.
    save_file(tensors, tmp_path / "lora.safetensors")
    loaded = build_world_model(wan_directory)
    load_partial(loaded, tmp_path / "lora.safetensors")
    torch.testing.assert_close(loaded.state_dict(), merged_tensors)


@pytest.mark.parametrize("keeps_adapter", [False, True])
@pytest.mark.parametrize(
    ("prefix", "down_name", "up_name"),
    [
        ("", "lora_A", "lora_B"),
        ("pipe.dit.", "lora_A.default", "lora_B.default"),
        ("diffusion_model.", "lora_down", "lora_up"),
    ],
)
def test_a_lora_is_scaled_by_its_alpha_over_its_rank(
    wan_directory, tmp_path, keeps_adapter, prefix, down_name, up_name
):
    layer = "blocks.0.self_attn.q"
    down = torch.randn(4, 96)
    up = torch.randn(96, 4)
    saved = {f"{down_name}.weight": down, f"{up_name}.weight": up, "alpha": torch.tensor(1)}
    save_file({f"{prefix}{layer}.{name}": tensor for name, tensor in saved.items()}, tmp_path / "lora.safetensors")
    model = build_world_model(wan_directory)
    activations = torch.randn(5, 96)
    expected = model.get_submodule(layer)(activations) + 0.25 * activations @ (up @ down).T
    if keeps_adapter:
        add_lora(model, 4, ("q",))

    assert load_partial(model, tmp_path / "lora.safetensors").ignored == []
    torch.testing.assert_close(model.get_submodule(layer)(activations), expected, atol=1e-4, rtol=0)


def test_a_stateplay_checkpoint_starts_stage2(world, tmp_path, capsys):
    baseline_weights = load_weights(world.train("baseline", tmp_path / "baseline"), 3)
    save_file(
        {f"pipe.dit.{name}": tensor for name, tensor in baseline_weights.items()}, tmp_path / "stateplay.safetensors"
    )
    world.train(
        "stage2", tmp_path / "run", resume_from_ckpt=tmp_path / "stateplay.safetensors", trainable_filter="predictor"
    )
    stage2_weights = load_weights(tmp_path / "run", 3)
    report = capsys.readouterr().out.partition("Started from")[2].splitlines()
    assert_identical(
        stage2_weights["blocks.1.ffn.0.weight"], baseline_weights["blocks.1.ffn.0.weight"]
    )  # frozen, yet saved
    for quarter in stage2_weights["button_embedders.1.weight"].chunk(4, 1):
        assert_identical(quarter, baseline_weights["action_embedders.1.weight"] / 4)
    assert "button_embedders (2)" in report[1].partition("loaded")[2]
    assert "latent_state_rollout" in report[2].partition("left at their initial values")[2]
    assert "state_encoder" in report[3].partition("ignored")[2]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"head.head.bias": torch.ones(7)}, "head.head.bias is [7], not [192]"),
        ({"unet.weight": torch.ones(7)}, "No tensor"),
        ({"head.head.bias": torch.full((192,), torch.nan)}, "not finite"),
    ],
)
def test_an_incompatible_checkpoint_is_rejected(world, tmp_path, capsys, tensors, message):
    path = tmp_path / "other.safetensors"
    save_file(tensors, path)
    assert message in expect_failure(capsys, world.train, "stage2", tmp_path / "run", resume_from_ckpt=path)


def test_settings_that_change_no_shape_are_checked_against_the_metadata(world, wan_directory, tmp_path, capsys):
    def get_error_message(**flags):
        return expect_failure(
            capsys, world.train, "stage2", tmp_path / "run", **{"resume_from_ckpt": world.checkpoint} | flags
        )

    assert "--latent_state_num_heads 4" in get_error_message(latent_state_num_heads=8)
    swapped = build_cache(world.recordings, tmp_path / "swapped", wan_directory, buttons="RIGHT,LEFT,JUMP")
    assert "LEFT,RIGHT,JUMP" in get_error_message(cache=swapped)

    lora = world.train("stage2", tmp_path / "lora", lora_rank=2) / "step-3.safetensors"
    shard = max(shutil.copytree(wan_directory, tmp_path / "wan").glob("diffusion*"))
    save_file({name: tensor * 1.5 for name, tensor in load_file(wan_directory / shard.name).items()}, shard)
    assert "not the one that it started from" in get_error_message(resume_from_ckpt=lora, backbone=shard.parent)


def test_a_pickle_runs_no_code(world, tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    path = tmp_path / "payload.pt"
    torch.save({"x": Payload()}, path)
    assert "not a file of weights" in expect_failure(
        capsys, world.train, "stage2", tmp_path / "run", resume_from_ckpt=path
    )
    assert not (tmp_path / "marker").exists()


def test_joint_saves_its_tokenizer_both_ways_and_the_tokenizer_flag_takes_precedence(world, tmp_path, capsys):
    joint = world.train("joint", tmp_path / "joint")
    assert capsys.readouterr().out.count("targets can drift") == 1
    raw = load_tokenizer(joint / "transition_tokenizer.pt")
    prefixed = load_tokenizer(joint / "step-3.safetensors")
    assert_identical(raw.state_dict(), prefixed.state_dict())

    def measure_tokenizer_loss(name, **flags):
        return read_log_lines(world.train("stage2", tmp_path / name, max_train_steps=1, **flags))[0][
            "val_tokenizer_loss"
        ]

    stage1_loss = read_log_lines(world.tokenizer.parent)[-1]["val_tokenizer_loss"]
    joint_loss = read_log_lines(joint)[-1]["val_tokenizer_loss"]
    assert stage1_loss != joint_loss
    assert measure_tokenizer_loss("explicit", resume_from_ckpt=joint / "step-3.safetensors") == stage1_loss
    assert measure_tokenizer_loss("prefixed", tokenizer=joint / "step-3.safetensors") == joint_loss


def test_stage1_warm_starts_from_a_tokenizer(world, tmp_path):
    world.train("stage1", tmp_path, tokenizer=world.tokenizer, cache=None, learning_rate=1e-9, seed=4)
    torch.testing.assert_close(load_weights(tmp_path, 3), load_weights(world.tokenizer.parent, 3), atol=1e-6, rtol=0)


def test_a_tokenizer_without_its_json_takes_its_sizes_from_the_flags(world, tmp_path, capsys):
    bare = World(world.cache, shutil.copy(world.tokenizer, tmp_path))
    assert "--cache" in expect_failure(capsys, bare.train, "stage2", tmp_path / "run")
    for wrong_sizes in ({"dim": 64}, {"heads": 8}, {"fsq_levels": "4,8,16"}):
        flags = SMALL_TOKENIZER | {f"transition_tokenizer_{name}": value for name, value in wrong_sizes.items()}
        assert "other sizes" in expect_failure(
            capsys, bare.train, "stage2", tmp_path / "run", cache=world.cache, **flags
        )
    bare.train("stage2", tmp_path / "run", cache=world.cache, **SMALL_TOKENIZER)
    assert_identical(load_weights(tmp_path / "run", 3), load_weights(world.checkpoint.parent, 3))


def test_a_tokenizer_of_another_cache_is_rejected(world, wan_directory, tmp_path, capsys):
    recordings = write_recordings(tmp_path / "recordings", 2, 9, (32, 64))
    shorter = build_cache(recordings, tmp_path / "shorter", wan_directory, num_frames=5)
    assert "clips of 9×32×64" in expect_failure(capsys, world.train, "stage2", tmp_path / "run", cache=shorter)

    other = shutil.copytree(wan_directory, tmp_path / "wan")
    shard = min(other.glob("diffusion*"))
    save_file({name: tensor + 0.01 for name, tensor in load_reference_wan(wan_directory).state_dict().items()}, shard)
    cache = build_cache(recordings, tmp_path / "other", other)
    assert "another patch embedding" in expect_failure(capsys, world.train, "stage2", tmp_path / "run", cache=cache)
    assert "another patch embedding" in expect_failure(capsys, world.train, "stage2", tmp_path / "run", backbone=other)
