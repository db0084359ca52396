"""`evaluate` credits what is there, and nothing else."""

import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from recordings import (
    GAME,
    draw_random_buttons,
    write_frames,
    write_numbered_video,
    write_paint_game,
    write_recordings,
    write_rows,
    write_table,
)
from runs import (
    World,
    build_cache,
    expect_failure,
    format_arguments,
    read_log_lines,
    read_validation_indices,
    run_sample,
)
from safetensors.torch import load_file

from cache import open_cache
from cache.clip_names import resolve_clips
from stateplay_models.weight_files import write_tensors
from trainer import cli
from trainer.evaluation.report_directory import FILE_NAMES, validate_report_directory
from trainer.evaluation.statistics import compute_balanced_accuracy, compute_psnr, compute_r_squared
from trainer.evaluation.video_metrics import compute_similarity
from trainer.weights.metadata import require_metadata


def build_command(output, *checkpoints, **flags):
    flags = {"output": output, "num_inference_steps": 2} | flags
    return ["evaluate", "--checkpoint", *map(str, checkpoints), *format_arguments(**flags)]


def evaluate(output, *checkpoints, **flags):
    cli.main(build_command(output, *checkpoints, **flags))
    return json.loads((output / "report.json").read_text())


@pytest.fixture(scope="module")
def paint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paint")
    world = World(
        build_cache(write_paint_game(directory / "videos"), directory / "cache", "tiny", width=32, val_fraction=0.3)
    )
    world.tokenizer = world.train("stage1", directory / "stage1") / "transition_tokenizer.pt"
    run = world.train("stage2", directory / "stage2", max_train_steps=150, batch_size=8, log_steps=150)
    world.checkpoint, world.untrained = (
        run / "step-150.safetensors",
        world.train("stage2", directory / "new") / "step-3.safetensors",
    )
    return world


def test_a_copy_does_not_differ_and_an_untrained_model_does(paint, tmp_path):
    copy = shutil.copy(paint.checkpoint, tmp_path / "copy.safetensors")
    report = evaluate(tmp_path / "out", paint.checkpoint, copy, paint.untrained)
    first, same, worse = report["checkpoints"]
    assert report["clips"] == len(read_validation_indices(paint.checkpoint.parent)) and same["path"] == str(copy)
    assert {"video_loss", "psnr", "ssim", "action_following"} <= same["differences"].keys()
    assert all(item == {"difference": 0, "interval": [0, 0]} for item in same["differences"].values())
    assert worse["differences"]["video_loss"]["interval"][0] > 0
    assert worse["differences"]["action_following"]["interval"][1] < 0
    assert first["action_following"] > 0.8
    assert first["action_following_real"] > 0.8
    assert worse["action_following"] < 0.45
    assert first["psnr"] > 3 + max(first["psnr_other_actions"], first["psnr_first_frame"])
    assert len(first["by_horizon"]["psnr"]) == 4

    table = pd.read_csv(tmp_path / "out/clips.csv")
    assert table.video_loss[table.checkpoint == str(copy)].mean() == pytest.approx(same["video_loss"])
    with av.open(tmp_path / "out/rollouts.mp4") as video:
        assert video.streams.video[0].codec_context.width == 4 * 256
    rows = np.array_split(np.asarray(Image.open(tmp_path / "out/controls.png").convert("RGB")), 4)
    colours = np.array([np.median(row[:, row.shape[1] * 3 // 4 : -20], (0, 1)) for row in rows])
    assert (colours[1:] - colours[0]).argmax(1).tolist() == [0, 1, 2] and (
        colours[1:] - colours[0]
    ).diagonal().min() > 40


@pytest.mark.parametrize("follows_actions", [True, False])
def test_codes_earn_credit_only_where_actions_move_the_image_however_idle_the_player(tmp_path, follows_actions):
    random = np.random.default_rng(0)
    for number in range(16):
        pressed, other = np.eye(4, 3, dtype=int)[random.choice(4, (2, 32), p=[0.1, 0.1, 0.1, 0.7])].repeat(4, 1)
        colours = 20 + 4 * np.vstack([np.zeros(3), (pressed if follows_actions else other).cumsum(0)])
        write_frames(tmp_path / f"x/{number}.mp4", [np.full((32, 64, 3), x, np.uint8) for x in colours])
        rows = np.column_stack([pressed, pressed @ [5, -5, 0]]).tolist()
        write_rows(tmp_path / f"x/{number}.csv", [*GAME["buttons"], "dx"], rows)
    (tmp_path / "x/game.json").write_text(json.dumps(GAME))
    world = World(build_cache(tmp_path / "x", tmp_path / "cache", "tiny", val_fraction=0.4, axes="dx:delta"))
    run = world.train("stage1", tmp_path / "run", max_train_steps=150, batch_size=8, log_steps=150)
    (entry,) = evaluate(tmp_path / "out", run / "transition_tokenizer.pt")["checkpoints"]
    assert entry["code_accuracy_chance"] == 0.25 and (tmp_path / "out/codes.png").exists()
    for name in ("code_accuracy", "code_accuracy_ceiling"):
        assert (entry[name] > 0.9) if follows_actions else (entry[name] < 0.4)
    assert (entry["code_axis_r2"] > 0.8) if follows_actions else (entry["code_axis_r2"] < 0.05)


def test_every_mode_is_scored_and_what_cannot_be_compared_is_named(world, tmp_path, capsys):
    runs = [
        world.train("joint", tmp_path / "causal", chunk_frames=1),
        world.train("baseline", tmp_path / "baseline"),
        world.train("action_head", tmp_path / "head"),
    ]
    paths = [world.checkpoint, *(run / "step-3.safetensors" for run in runs), world.tokenizer]
    report = evaluate(tmp_path / "out", *paths)
    whole, causal, baseline, head, tokenizer = report["checkpoints"]
    assert [item["path"] for item in report["checkpoints"]] == list(map(str, paths))
    assert "video_loss" not in baseline["differences"] | causal["differences"] and "psnr" in baseline["differences"]
    assert all(any(cause in note for note in report["notes"]) for cause in ("noised state labels", "1 of 2 windows"))
    assert "--chunk_frames 0 and 1" in capsys.readouterr().out and "psnr" in causal["differences"]
    assert baseline["differences"]["psnr"]["interval"] is None
    assert any("at least 6 recordings" in note for note in report["notes"])
    assert (
        "state_r2_clock" in whole.keys() & causal.keys() and head["action_loss"] > 0 and tokenizer["tokenizer_loss"] > 0
    )


def test_a_policy_is_scored_with_its_history_and_missing_probes_are_explained(tmp_path):
    recordings = write_recordings(tmp_path / "x", 5, 33, (32, 64))
    world = World(build_cache(recordings, tmp_path / "cache", "tiny", val_fraction=0.2))
    flags = {"cache": world.cache, "use_transition_loss": "false", "state_history_clips": 2}
    world.checkpoint = world.train("stage2", tmp_path / "run", **flags) / "step-3.safetensors"
    head = world.train("action_head", tmp_path / "head", head="regression")
    (entry,) = evaluate(tmp_path / "out", head / "step-3.safetensors")["checkpoints"]
    assert entry["action_loss"] == pytest.approx(read_log_lines(head)[-1]["val_action_loss"], abs=1e-6)

    new = write_numbered_video(tmp_path / "y/new.mp4", 9, 7, (32, 64))
    write_table(new.with_suffix(".csv"), draw_random_buttons(9, 7))
    unseen = build_cache(new, tmp_path / "new", "tiny", game=recordings / "game.json", val_fraction=0)
    assert "no training clip" in " ".join(evaluate(tmp_path / "out", world.checkpoint, cache=unseen)["notes"])


def test_no_clip_that_any_checkpoint_trained_on_is_scored(tmp_path, capsys):
    recordings = write_recordings(tmp_path / "x", 10, 9, (32, 64))
    world = World(build_cache(recordings, tmp_path / "cache", "tiny", val_fraction=0.4))
    default_split, smaller_split, all_clips = (
        world.train("stage1", tmp_path / str(fraction), val_fraction=fraction) / "transition_tokenizer.pt"
        for fraction in (None, 0.2, 0)
    )
    descendant = world.train("stage2", tmp_path / "heir", tokenizer=smaller_split) / "step-3.safetensors"
    report = evaluate(tmp_path / "out", default_split, descendant)
    scored_names = pd.read_csv(tmp_path / "out/clips.csv")["clip"]
    assert resolve_clips(open_cache(world.cache), scored_names) == read_validation_indices(smaller_split.parent)
    assert all(name.endswith(".mp4@0") for name in scored_names)
    assert report["clips"] == 2 and "2 of the cache's 4 held-out clips are left out" in report["notes"][0]
    assert f"most of all by {all_clips}" in expect_failure(capsys, evaluate, tmp_path / "out", default_split, all_clips)

    wider = World(build_cache(recordings, tmp_path / "wider", "tiny", width=96))
    other = wider.train("stage1", tmp_path / "other") / "transition_tokenizer.pt"
    assert f"has width 64, but {other} was trained with 96" in expect_failure(
        capsys, evaluate, tmp_path / "out", default_split, other
    )
    moved = world.cache.rename(tmp_path / "moved")
    assert "If it has moved, pass --cache" in expect_failure(capsys, evaluate, tmp_path / "out", default_split)
    assert (
        evaluate(tmp_path / "out", default_split, cache=moved)["clips"] == 4
        and not (tmp_path / "out/rollouts.mp4").exists()
    )


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("names", [["report.json", "rollouts.mp4"], *([name] for name in FILE_NAMES)], ids="+".join)
def test_a_users_files_in_the_output_directory_are_rejected(world, tmp_path, capsys, names):
    for name in names:
        (tmp_path / name).write_text('{"checkpoints": [{"psnr": 1}]}')
    expected = read_files(tmp_path)
    assert f"{tmp_path / names[0]} exists" in expect_failure(capsys, evaluate, tmp_path, world.tokenizer)
    assert read_files(tmp_path) == expected


@pytest.fixture(scope="module")
def complete_report(world, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    evaluate(directory, world.checkpoint, world.tokenizer)
    assert set(FILE_NAMES) < read_files(directory).keys()
    return directory


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current", "release 0.2"])
def test_an_earlier_report_is_replaced_but_no_file_that_the_user_put_in_it(
    world, complete_report, tmp_path, capsys, has_manifest
):
    directory = shutil.copytree(complete_report, tmp_path / "report")
    if not has_manifest:
        (directory / ".report.json.manifest").unlink()
    for name in ("rollouts.mp4", "controls.png", "clips.csv"):
        (directory / name).write_text("notes")
        assert f"{name} exists" in expect_failure(capsys, evaluate, directory, world.tokenizer)
        shutil.copy(complete_report / name, directory)

    (directory / "notes.txt").write_text("notes")
    assert evaluate(directory, world.tokenizer)["sampler"] is None
    expected = {".report.json.manifest", "report.json", "clips.csv", "report.png", "codes.png", "notes.txt"}
    assert read_files(directory).keys() == expected
    validate_report_directory(directory)


def test_checkpoints_whose_default_guidance_differs_share_one_sampler(
    world, wan_directory, complete_report, tmp_path, capsys
):
    assert json.loads((complete_report / "report.json").read_text())["sampler"]["cfg_scale"] == 5
    recordings = write_recordings(tmp_path / "videos", 2, 9, (32, 64), prompts=["A duel."])
    cache = build_cache(recordings, tmp_path / "cache", wan_directory, val_fraction=0.5)
    unguided = world.train("stage2", tmp_path / "run", cache=cache) / "step-3.safetensors"
    metadata = require_metadata(unguided)
    assert not metadata.is_guidance_effective("A duel.")
    guided = tmp_path / "guided.safetensors"
    write_tensors(load_file(unguided), guided, replace(metadata, only_prompt=None).to_text())

    # The tokenizer trained on the same two videos, so new ones are scored.
    unseen_recordings = write_recordings(tmp_path / "unseen", 1, 9, (32, 64), prompts=["A duel."], seed=1)
    unseen_cache = build_cache(unseen_recordings, tmp_path / "unseen-cache", wan_directory, val_fraction=0)
    report = evaluate(tmp_path / "out", guided, unguided, cache=unseen_cache, num_inference_steps=None)
    assert report["checkpoints"][1]["differences"]["psnr"]["difference"] == 0
    assert report["sampler"]["cfg_scale"] == 1
    assert report["sampler"]["num_inference_steps"] == 14
    assert "--cfg_scale 1.0" in capsys.readouterr().out


def test_a_cache_with_another_action_offset_is_rejected_except_for_a_tokenizer(world, wan_directory, tmp_path, capsys):
    cache = build_cache(world.recordings, tmp_path / "cache", wan_directory, action_offset=2)
    policy = world.train("action_head", tmp_path / "head") / "step-3.safetensors"
    for checkpoint in (world.checkpoint, policy):
        assert "--action_offset 2" in expect_failure(capsys, evaluate, tmp_path / "out", checkpoint, cache=cache)
    flags = {"checkpoint": world.checkpoint, "clip": 0, "cache": cache, "output": tmp_path / "video.mp4"}
    assert "--action_offset 2" in expect_failure(capsys, run_sample, **flags)
    assert evaluate(tmp_path / "out", world.tokenizer, cache=cache)["clips"] > 0


def test_the_horizon_spans_overlapping_clips(tmp_path):
    training_recordings = write_recordings(tmp_path / "training", 1, 17, (32, 64))
    world = World(build_cache(training_recordings, tmp_path / "training-cache", "tiny", num_frames=17))
    run = world.train("stage2", tmp_path / "run", cache=world.cache, use_transition_loss="false")
    recordings = write_recordings(tmp_path / "unseen", 1, 41, (32, 64), seed=1)
    cache = build_cache(recordings, tmp_path / "cache", "tiny", num_frames=17, stride=12, val_fraction=0)
    report = evaluate(tmp_path / "out", run / "step-3.safetensors", cache=cache, windows=3)
    assert len(report["checkpoints"][0]["by_horizon"]["psnr"]) == 10
    assert any("2.5 of 3 windows" in note for note in report["notes"])


def test_the_state_probe_credits_a_label_that_the_frame_shows_and_no_random_one(tmp_path):
    random = np.random.default_rng(0)
    for index in range(200):
        shade = int(random.integers(20, 230))
        write_frames(tmp_path / f"x/{index}.mp4", [np.full((32, 32, 3), shade, np.uint8)] * 17)
        rows = [[*random.integers(2, size=3), 16 * shade, random.integers(100)] for _ in range(17)]
        write_rows(tmp_path / f"x/{index}.csv", [*GAME["buttons"], "clock", "health"], rows)
    (tmp_path / "x/game.json").write_text(json.dumps(GAME))
    world = World(build_cache(tmp_path / "x", tmp_path / "cache", "tiny", width=32, val_fraction=0.3))
    run = world.train("stage2", tmp_path / "run", cache=world.cache, use_transition_loss="false")
    checkpoint = run / "step-3.safetensors"

    # Even an untrained state reflects the first frame, so the control is a state that cannot see it.
    tensors = load_file(checkpoint)
    tensors["latent_state_rollout.initializer.project.0.weight"].zero_()
    blind_checkpoint = tmp_path / "blind.safetensors"
    write_tensors(tensors, blind_checkpoint, require_metadata(checkpoint).to_text())

    report = evaluate(tmp_path / "out", checkpoint, blind_checkpoint, num_inference_steps=1, windows=1)
    entry, blind_entry = report["checkpoints"]
    assert entry["state_r2_clock"] > 0.9
    assert entry["state_r2_clock_from_frame"] > 0.9
    assert entry["state_r2_health"] < 0.1
    assert entry["state_r2_health_from_frame"] < 0.1
    assert blind_entry["state_r2_clock"] < 0.1
    assert blind_entry["state_r2_clock_from_frame"] == entry["state_r2_clock_from_frame"]


def test_the_statistics_match_their_definitions():
    labels, targets = np.array([[0, 0, 0, 1, -1]]), np.array([[[1.0], [2], [6], [np.nan]]])
    assert compute_balanced_accuracy(np.array([[0, 0, 1, 1, 1]]), labels, 3).value == pytest.approx((2 / 3 + 1) / 2)
    assert compute_r_squared(np.array([[[1], [3], [5], [9]]]), targets).value == pytest.approx(1 - 2 / 14)
    assert compute_psnr(np.array([[0.0, 0.02, np.nan]])).value == pytest.approx(20)
    a, b = torch.randint(256, (2, 1, 7, 7, 1), dtype=torch.uint8)
    x, y = (item.double().flatten().numpy() / 255 for item in (a, b))
    luminance = (2 * x.mean() * y.mean() + 1e-4) / (x.mean() ** 2 + y.mean() ** 2 + 1e-4)
    structure = (2 * np.cov(x, y, ddof=0)[0, 1] + 9e-4) / (x.var() + y.var() + 9e-4)
    expected = [np.mean((x - y) ** 2), luminance * structure]
    assert torch.cat(compute_similarity(a, b)).tolist() == pytest.approx(expected, abs=1e-4)
