"""Files that released versions wrote must still load, and give the same outputs.

A directory of tests/formats is never rewritten. It holds a cache of the `tiny` backbone, a Stage 1 run and a Stage 2
checkpoint, made with the flags below, and their outputs. `1-runs` is from release 0.1.1: a cache of ten
recordings, a tokenizer, a Stage 2 run at step 2, its trained tensors at step 5, and a cache of a remuxed video.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from recordings import read_frame_number
from runs import World, build_cache, expect_failure, load_weights, read_log_lines, read_validation_indices, run_sample
from safetensors.torch import load_file

from cache import open_cache
from stateplay_models import load_tokenizer
from stateplay_models.backbones.tiny import PixelDecoder
from trainer.checkpoint.state_record import GLOBAL_BATCH_KEY
from trainer.weights.build import load_model

STAGE1_FLAGS = {"transition_tokenizer_dim": 4, "transition_tokenizer_heads": 2, "transition_tokenizer_mlp_ratio": 1}
STAGE2_FLAGS = {
    "latent_state_mlp_ratio": 1,
    "latent_state_initializer_layers": 1,
    "latent_state_dim": 4,
    "latent_state_num_heads": 2,
    "latent_state_max_frames": 2,
    "trainable_filter": "button_embedders.2,head.modulation",
    "action_dropout_prob": 0.5,
}
VERSION_DIRECTORIES = sorted((Path(__file__).parent / "formats").glob("[0-9]"))
RUNS_DIRECTORY = Path(__file__).parent / "formats" / "1-runs"


@torch.no_grad()
def compute_outputs(directory):
    clip = open_cache(directory / "cache")[1]
    model = load_model(directory / "stage2.safetensors", torch.device("cpu"), torch.float32)
    output = model(clip["input_latents"][None].float(), torch.tensor([500.0]), None, clip["keyboard_action"][None])
    tokenized = load_tokenizer(directory / "stage1/transition_tokenizer.pt")(clip["clean_visual_tokens"][None], 2)
    del tokenized["errors"], tokenized["saturation"]
    fields = {name: clip[name] for name in ("input_latents", "clean_visual_tokens", "keyboard_action", "state")}
    predictions = {name: output[name] for name in ("pred_video", "transition_logits")}
    return fields | predictions | tokenized


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_released_files_give_the_same_outputs(directory):
    expected = load_file(directory / "results.safetensors")
    torch.testing.assert_close(compute_outputs(directory), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_a_released_run_resumes(directory, tmp_path):
    run = shutil.copytree(directory / "stage1", tmp_path / "run")
    World(directory / "cache").train("stage1", run, max_train_steps=4, **STAGE1_FLAGS)
    assert [line["step"] for line in read_log_lines(run)] == [1, 2, 3, 4]


def test_a_tokenizer_of_0_1_1_resumes_with_that_releases_defaults(tmp_path):
    run = shutil.copytree(VERSION_DIRECTORIES[0] / "stage1", tmp_path / "run")
    for path in run.glob("state-*/state.json"):
        record = json.loads(path.read_text())
        record["identity"][GLOBAL_BATCH_KEY] = 8
        path.write_text(json.dumps(record))
    unset_flags = {"batch_size": None, "learning_rate": None}
    for steps in (4, 5):
        World(VERSION_DIRECTORIES[0] / "cache").train(
            "stage1", run, max_train_steps=steps, **unset_flags, **STAGE1_FLAGS
        )
        assert (read_log_lines(run)[-1]["step"], read_log_lines(run)[-1]["lr"]) == (steps, 1e-3)


@pytest.fixture
def release_directory(tmp_path):
    return shutil.copytree(RUNS_DIRECTORY, tmp_path / "released")


@pytest.fixture
def release_world(release_directory):
    return World(release_directory / "cache", release_directory / "stage1" / "transition_tokenizer.pt")


def test_a_half_finished_run_of_0_1_1_reaches_its_weights_and_samples(release_world, release_directory):
    for steps in (3, 5):
        run = release_world.train(
            "stage2", release_directory / "stage2", cache=release_world.cache, max_train_steps=steps, **STAGE2_FLAGS
        )
    expected = load_file(release_directory / "finished.safetensors")
    actual = load_weights(run, 5)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, atol=2e-6, rtol=0)
    assert "null_action.weight" not in actual
    run_sample(
        checkpoint=run / "step-5.safetensors", cache=release_world.cache, clip=0, output=release_directory / "x.mp4"
    )


def test_a_cache_of_0_1_1_keeps_its_validation_clips(release_world, release_directory):
    run = release_world.train("stage2", release_directory / "new", cache=release_world.cache)
    records = open_cache(release_world.cache).records
    assert [records[index].key for index in read_validation_indices(run)] == json.loads(
        (release_directory / "held_out.json").read_text()
    )


def test_a_tokenizer_of_0_1_1_excludes_its_clips_from_validation_and_is_checksummed(
    release_world, release_directory, capsys
):
    assert (
        len(
            read_validation_indices(
                release_world.train("stage2", release_directory / "more", cache=release_world.cache, val_fraction=0.9)
            )
        )
        == 1
    )
    content = bytearray(release_world.tokenizer.read_bytes())
    start = content.index(torch.load(release_world.tokenizer)["encoder.previous.weight"].numpy().tobytes())
    content[start : start + 64] = bytes(64)
    release_world.tokenizer.write_bytes(content)
    assert "is corrupt" in expect_failure(
        capsys, release_world.train, "stage2", release_directory / "new", cache=release_world.cache
    )


def test_wrong_clips_of_0_1_1_open_as_they_are_until_a_build_names_and_replaces_them(release_directory, capsys):
    def read_first_frame_numbers():
        decode = PixelDecoder(torch.device("cpu")).decode
        return [read_frame_number(decode(clip["input_latents"])[0].numpy()) for clip in open_cache(directory / "cache")]

    directory = release_directory / "remuxed"
    assert read_first_frame_numbers() == [0, 1, 1, 3, 4, 4]
    build_cache(directory / "x.mp4", directory / "cache", "tiny", num_frames=5, width=32)
    assert "x.mp4: 6 cached clips, at frames 0, 1, 2, 3, 4, ..., had wrong frames" in capsys.readouterr().out
    assert read_first_frame_numbers() == [0, 1, 2, 3, 4]
