"""Two real processes over gloo, against one process with the same global batch."""

import shutil

import pandas as pd
import pytest
import torch
from recordings import write_recordings
from runs import (
    World,
    assert_identical,
    build_cache,
    format_arguments,
    load_weights,
    read_log_lines,
    read_reproducible_metrics,
    run_on_two_ranks,
)

from trainer import cli

STEPS = {"max_train_steps": 10, "warmup_steps": 20, "val_fraction": 0.3}
TWO = {"batch_size": 1, "gradient_accumulation_steps": 2, **STEPS}
CAUSAL = {"chunk_frames": 1, "state_history_clips": 2, "lora_rank": 3}
pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def runs(world, wan_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    small_worlds = {
        n: World(build_cache(write_recordings(directory / f"r{n}", n, 9, (32, 64)), directory / f"c{n}", wan_directory))
        for n in (1, 11)
    }
    world.train("stage2", directory / "handed over", batch_size=4, **STEPS | {"max_train_steps": 4})
    long = build_cache(write_recordings(directory / "long", 4, 25, (32, 64)), directory / "long cache", wan_directory)
    commands = {
        "ddp": ("stage2", TWO),
        "fsdp": (
            "stage2",
            TWO | {"sharding": "fsdp", "use_gradient_checkpointing": "true", "preview_steps": 9, "save_steps": 5},
        ),
        "handed over": ("stage2", TWO | {"sharding": "fsdp"}),
        "ddp baseline": ("baseline", TWO | {"ema_decay": 0.8}),
        "fsdp baseline": ("baseline", TWO | {"ema_decay": 0.8, "sharding": "fsdp"}),
        "fsdp joint lora": ("joint", TWO | {"sharding": "fsdp", "lora_rank": 3}),
        "ddp causal": ("stage2", TWO | CAUSAL | {"cache": long}),
        "fsdp causal": ("stage2", TWO | CAUSAL | {"cache": long, "sharding": "fsdp", "preview_steps": 9}),
        "ddp action_head": ("action_head", TWO),
        "bf16": ("stage2", {"precision": "bf16"}),
        "fsdp bf16": ("baseline", {"precision": "bf16", "sharding": "fsdp", "action_dropout_prob": 0.5}),
        "nan": ("stage2", {"save_steps": 1}),
    }
    lines = {name: world.command(mode, directory / name, **flags) for name, (mode, flags) in commands.items()}
    lines |= {
        f"{n} clips": small_worlds[n].command("stage1", directory / f"{n} clips", val_fraction=0, max_train_steps=7)
        for n in small_worlds
    }
    lines["evaluate"] = create_evaluate_command(directory, directory / "evaluate")
    lines["other caches"] = [small_worlds[n].command("stage1", directory / "other caches") for n in small_worlds]
    (directory / "printed.txt").write_text(run_on_two_ranks("train", lines))
    return directory


def create_evaluate_command(runs, output):
    flags = format_arguments(checkpoint=runs / "ddp causal/step-10.safetensors", output=output, num_inference_steps=2)
    return ["evaluate", *flags]


def test_two_ranks_evaluate_as_one_does(runs, tmp_path):
    cli.main(create_evaluate_command(runs, tmp_path))
    actual, expected = (pd.read_csv(directory / "clips.csv") for directory in (runs / "evaluate", tmp_path))
    assert len(actual) == 3
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3)


def load_rank_records(directory):
    return [torch.load(directory / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize(
    ("mode", "flags", "names"),
    [
        ("stage2", {}, ["ddp", "fsdp", "handed over"]),
        ("baseline", {"ema_decay": 0.8}, ["ddp baseline", "fsdp baseline"]),
        ("joint", {"lora_rank": 3}, ["fsdp joint lora"]),
        ("stage2", CAUSAL, ["ddp causal", "fsdp causal"]),
        ("action_head", {}, ["ddp action_head"]),
    ],
)
def test_two_ranks_follow_one_process(world, runs, tmp_path, mode, flags, names):
    cache = {"cache": runs / "long cache"} if flags is CAUSAL else {}
    single_process = world.train(mode, tmp_path, batch_size=4, **STEPS, **flags, **cache)
    for name in names:
        for actual, expected in zip(
            read_reproducible_metrics(runs / name), read_reproducible_metrics(single_process), strict=True
        ):
            assert actual == pytest.approx(expected, rel=1e-3)
        scores = [
            {k: v for k, v in read_log_lines(run)[-1].items() if k.startswith("val_")}
            for run in (runs / name, single_process)
        ]
        assert scores[0] == pytest.approx(scores[1], rel=1e-3)
        assert [line["lr"] for line in read_log_lines(runs / name)[8:]] == pytest.approx([4.5e-4, 2.5e-4])
        actual, expected = load_weights(runs / name, 10), load_weights(single_process, 10)
        # Adam turns the rounding noise of a key bias's zero gradient into whole steps.
        torch.testing.assert_close(
            *({k: v for k, v in x.items() if not k.endswith("k.bias")} for x in (actual, expected)), atol=2e-4, rtol=0
        )


def test_one_process_resumes_what_two_ranks_split(world, runs, tmp_path):
    state = shutil.copytree(runs / "fsdp" / "state-5", tmp_path / "old" / "state-5")
    world.train("stage2", tmp_path / "new", resume_state=state, batch_size=4, **STEPS)
    assert read_reproducible_metrics(tmp_path / "new")[-1] == pytest.approx(
        read_reproducible_metrics(runs / "fsdp")[-1], rel=1e-3
    )


def test_under_fsdp_each_rank_holds_half_of_each_block(runs):
    first, second = (recorded["tensors"] for recorded in load_rank_records(runs / "fsdp"))
    for name, full_tensor in load_weights(runs / "fsdp", 10).items():
        if name.startswith("blocks."):
            assert len(first[name]) == (len(full_tensor) + 1) // 2
            assert torch.cat([first[name], second[name]]).equal(full_tensor)
        else:
            assert first[name].equal(second[name])
    assert (runs / "fsdp" / "previews" / "step-10.mp4").exists()


def test_bfloat16_replicas_stay_identical_on_different_noise(runs):
    first, second = load_rank_records(runs / "bf16")
    assert first["tensors"]["blocks.0.ffn.0.weight"].dtype == torch.bfloat16
    assert first["tensors"]["button_embedders.0.weight"].any()
    assert_identical(first["tensors"], second["tensors"])
    assert not first["noise"][0].equal(second["noise"][0])


def test_under_fsdp_float32_tensors_stay_unsharded_and_follow_ddp(world, runs, tmp_path):
    first, second = (recorded["tensors"] for recorded in load_rank_records(runs / "fsdp bf16"))
    name = "blocks.0.self_attn.norm_q.weight"
    assert first[name].dtype == torch.float32 and first[name].equal(second[name]) and first[name].ne(1).any()
    single_process = world.train("baseline", tmp_path, precision="bf16", batch_size=4, action_dropout_prob=0.5)
    assert read_reproducible_metrics(runs / "fsdp bf16")[-1] == pytest.approx(
        read_reproducible_metrics(single_process)[-1], rel=0.02
    )


def test_ranks_with_different_caches_are_rejected(runs):
    for rank in (0, 1):
        assert "with 1 clips, and rank 1" in (runs / f"other caches-{rank}.txt").read_text()


def test_a_nan_on_one_rank_is_skipped_by_both(runs):
    first, skipped, last = (load_weights(runs / "nan", step) for step in (1, 2, 3))
    assert_identical(skipped, first)
    assert not last["head.head.bias"].equal(first["head.head.bias"])
    assert_identical(*(recorded["tensors"] for recorded in load_rank_records(runs / "nan")))
    assert (runs / "printed.txt").read_text().count("Step 2 was skipped") == 1


@pytest.mark.parametrize("clips", [1, 11])
def test_clips_need_not_fill_the_ranks(runs, clips):
    assert len(read_log_lines(runs / f"{clips} clips")) == 7
