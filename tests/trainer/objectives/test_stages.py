"""The commands from cache to checkpoint: what they read, print and write."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pytest
import torch
from diffsynth.diffusion.flow_match import FlowMatchScheduler
from diffsynth.diffusion.loss import FlowMatchSFTLoss
from diffsynth.pipelines.wan_video import model_fn_wan_video
from recordings import write_numbered_video, write_paint_game, write_recordings
from runs import (
    PROMPTS,
    TRAINING_MODES,
    World,
    assert_identical,
    build_cache,
    create_test_task,
    expect_failure,
    load_weights,
    read_log_lines,
    read_reproducible_metrics,
)
from safetensors.torch import load_file
from small_models import load_reference_wan, randomize_zero_parameters
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cache import open_cache
from cache.game import SF3
from cache.reader import ClipDataset
from stateplay_models import load_tokenizer
from stateplay_models.action_space import NULL_ACTION
from trainer.data.order import Draw
from trainer.weights.build import load_model


def test_the_video_loss_is_diffsynths_prompt_included(world, wan_directory, tmp_path, monkeypatch):
    task = create_test_task(world.command("stage2", tmp_path))
    batch = task.read([Draw(0, seed=5, level=0.3005, is_training=False)])
    clips = open_cache(world.cache)
    latents = clips[0]["input_latents"][None].float()
    context = torch.zeros(1, 512, 32)
    context[0, : len(PROMPTS[0]) + 1] = clips.read_prompt_embedding(PROMPTS[0])

    scheduler = FlowMatchScheduler("Wan")
    scheduler.set_timesteps(1000, training=True)
    pipe = SimpleNamespace(
        scheduler=scheduler, torch_dtype=torch.float32, device="cpu", dit=load_reference_wan(wan_directory)
    )
    pipe.in_iteration_models = ("dit",)
    pipe.model_fn = model_fn_wan_video
    monkeypatch.setattr(torch, "randn_like", lambda _: batch.noise)
    monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor([300]))
    expected = FlowMatchSFTLoss(
        pipe,
        input_latents=latents,
        first_frame_latents=latents[:, :, :1],
        context=context,
        fuse_vae_embedding_in_latents=True,
    )
    assert task.objective(batch)["video_loss"].item() == pytest.approx(expected.item(), abs=1e-4)


def test_stage1_needs_neither_the_backbone_nor_diffsynth(world, wan_directory, tmp_path):
    backbone = shutil.copytree(wan_directory, tmp_path / "wan")
    derived_world = World(build_cache(world.recordings, tmp_path / "cache", backbone, visual_tokens="derived"))
    shutil.rmtree(backbone)
    program = "import sys; from trainer.cli import main; main(); assert 'diffsynth' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, *derived_world.command("stage1", tmp_path / "run")], check=True)
    assert_identical(
        load_weights(tmp_path / "run", 3), load_weights(world.tokenizer.parent, 3)
    )  # derived equals stored


def test_the_latent_stages_never_read_state(world, wan_directory, tmp_path, monkeypatch, capsys):
    recordings = write_recordings(tmp_path / "recordings", 12, 9, (32, 64), state=False, prompts=PROMPTS)
    unlabelled_world = World(build_cache(recordings, tmp_path / "cache", wan_directory))
    unlabelled_world.tokenizer = unlabelled_world.train("stage1", tmp_path / "stage1") / "transition_tokenizer.pt"
    assert read_reproducible_metrics(
        unlabelled_world.train("stage2", tmp_path / "unlabelled")
    ) == read_reproducible_metrics(world.checkpoint.parent)
    assert "clock, health" in expect_failure(capsys, unlabelled_world.train, "baseline", tmp_path / "baseline")

    monkeypatch.delattr(ClipDataset, "read_state")
    assert read_reproducible_metrics(world.train("stage1", tmp_path / "again")) == read_reproducible_metrics(
        tmp_path / "stage1"
    )
    assert read_reproducible_metrics(
        world.train("stage2", tmp_path / "labelled", preview_steps=9)
    ) == read_reproducible_metrics(tmp_path / "unlabelled")


def test_without_tables_stage1_runs_and_stage2_names_the_clips(world, wan_directory, tmp_path, capsys):
    for index in range(2):
        write_numbered_video(tmp_path / "videos" / f"no-table-{index}.mp4", 9, index, (32, 64))
    tableless_world = World(build_cache(tmp_path / "videos", tmp_path / "cache", wan_directory))
    tableless_world.tokenizer = tableless_world.train("stage1", tmp_path / "stage1") / "transition_tokenizer.pt"
    assert "no-table-1.mp4" in expect_failure(capsys, tableless_world.train, "stage2", tmp_path / "stage2")


def test_stage2_moves_the_dits_patch_embedding_but_not_the_codes(world):
    clips = open_cache(world.cache)
    model = load_model(world.checkpoint, torch.device("cpu"), torch.float32)
    assert not model.patch_embedding.weight.equal(clips.load_patch_embedding().weight)
    tokens, *grid = model.extract_clean_visual_tokens(clips[0]["input_latents"][None])
    assert grid == [3, 1, 2]
    assert_identical(tokens[0], clips[0]["clean_visual_tokens"])

    first, *_, last = read_log_lines(world.checkpoint.parent)
    stage1 = read_log_lines(world.tokenizer.parent)[-1]
    for name in ("val_tokenizer_loss", "val_code_perplexity"):
        assert first[name] == last[name] == stage1[name]
    final_weights = load_file(world.checkpoint.with_name("state-3") / "weights-0.safetensors")
    for name, tensor in load_tokenizer(world.tokenizer).state_dict().items():
        assert final_weights[f"transition_tokenizer.{name}"].flatten().equal(tensor.flatten())


@pytest.mark.usefixtures("enable_curves")
def test_what_a_run_prints_and_writes(world, tmp_path, capsys):
    run_directory = world.train("stage2", tmp_path, state_loss_weight=2, preview_steps=2, log_with="tensorboard")
    printed = capsys.readouterr().out
    assert "--state_loss_weight is forced to 0" in printed
    assert (
        "[LatentState shapes]\n"
        "train_mode=latent_state_world_model f=3 tokens_per_frame=2 Lv=6 M=4 C_s=32 K=3\n"
        "input_latents=[2,48,3,2,4]  latents=[2,48,3,2,4]  patchified=[2,96,3,1,2]\n"
        "clean_visual_tokens=[2,6,96]  first_frame_tokens=[2,2,96]  action_binned=[2,3,3]\n"
        "G_seq_low=[2,3,4,32]  G_seq=[2,12,96]  z_indices=[2,2,4]  transition_logits=[2,2,4,512]\n"
    ) in printed
    assert printed.count("[LatentState shapes]") == 1
    last = read_log_lines(run_directory)[-1]
    assert last["total_loss"] == pytest.approx(last["video_loss"] + 0.1 * last["transition_loss"])
    assert (
        f"[loss_components] mode=latent_state_world_model video_loss={last['video_loss']:.6f} transition_loss="
        f"{last['transition_loss']:.6f} tokenizer_loss=0.000000 state_loss=0.000000 "
        f"total_loss={last['total_loss']:.6f} step=3\n"
    ) in printed
    assert "Shuffled codes do as well as the real ones" in printed

    # Previews and trackers do not change the trained weights.
    assert_identical(load_weights(run_directory, 3), load_weights(world.checkpoint.parent, 3))
    assert sorted(path.name for path in (run_directory / "previews").iterdir()) == ["step-2.mp4", "step-3.mp4"]
    with av.open(run_directory / "previews" / "step-3.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode()] == [(256, 1024)] * 9  # one validation clip
    assert (run_directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert set(json.loads((run_directory / "config.json").read_text())["fingerprints"]) >= {"cache", "tokenizer"}

    events = EventAccumulator(str(run_directory / "stateplay-trainer")).Reload().Scalars("video_loss")
    assert [event.value for event in events] == pytest.approx(
        [line["video_loss"] for line in read_log_lines(run_directory)]
    )


def test_shuffled_actions_and_state_come_from_the_control_clips(world, tmp_path):
    task = create_test_task(world.command("stage2", tmp_path))
    objective = task.objective.eval()
    randomize_zero_parameters(objective.model)
    batch = task.read([Draw(clip_index, 0, 0.5, False) for clip_index in (0, 1, 2)])
    control = task.read([Draw(clip_index, 0, 0.5, False) for clip_index in (3, 4, 5)])

    against_itself = objective.evaluate(batch, batch)
    against_control = objective.evaluate(batch, control)
    against_other_images = objective.evaluate(batch, replace(control, actions=batch.actions))
    with_swapped_actions = objective.evaluate(replace(batch, actions=control.actions), control)
    for name in ("video_loss", "transition_loss"):
        assert against_itself[f"{name}_shuffled_actions"].equal(against_itself[name])
        assert against_itself[f"{name}_shuffled_state"].equal(against_itself[name])
        assert against_control[f"{name}_shuffled_actions"].equal(with_swapped_actions[name])
        assert not against_control[name].equal(with_swapped_actions[name])
        assert against_other_images[f"{name}_shuffled_actions"].equal(against_itself[name])
        assert not against_other_images[f"{name}_shuffled_state"].equal(against_itself[name])


def test_stage2_learns_and_real_buttons_beat_shuffled_ones(tmp_path):
    world = World(
        build_cache(write_paint_game(tmp_path / "videos"), tmp_path / "cache", "tiny", width=32, val_fraction=0.3)
    )
    flags = {"batch_size": 8, "warmup_steps": 10, "log_steps": 500}
    world.tokenizer = (
        world.train("stage1", tmp_path / "stage1", max_train_steps=100, **flags) / "transition_tokenizer.pt"
    )
    first, *_, last = read_log_lines(world.train("stage2", tmp_path / "stage2", max_train_steps=250, **flags))
    assert last["val_video_loss"] < 0.2 * first["val_video_loss"]
    assert last["val_video_loss"] < 0.8 * last["val_video_loss_shuffled_actions"]
    assert last["val_transition_loss"] < min(
        last["val_code_entropy"], 0.7 * last["val_transition_loss_shuffled_actions"]
    )


def test_the_loss_covers_the_masked_latent_frames_each_at_its_own_noise_level(world, tmp_path):
    task = create_test_task(world.command("stage2", tmp_path))
    sigma = torch.tensor([[0.0, 0.2, 0.9]])
    batch = replace(
        task.read([Draw(0, 0, 0.5, False)]), sigma=sigma, timestep=1000 * sigma, loss_mask=torch.tensor([[0.0, 0, 1]])
    )
    clean, noise = batch.input_latents.float(), batch.noise
    noisy = torch.stack(
        [torch.lerp(clean[:, :, frame], noise[:, :, frame], level) for frame, level in enumerate(sigma[0])], 2
    )
    flow = task.objective.model(noisy, 1000 * sigma, batch.context, batch.actions)["pred_video"]
    expected = (flow - noise + clean)[:, :, 2].square().mean() * batch.loss_weight[0]
    torch.testing.assert_close(task.objective(batch)["video_loss"], expected)


def test_stage1s_lines_carry_the_frame_sizes(world, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    world.train("stage1", tmp_path, log_with="wandb")
    assert re.search(
        r"mode=transition_tokenizer video_loss=0.000000 .* f=3 tokens_per_frame=2 step=1\n", capsys.readouterr().out
    )
    saved = json.loads((tmp_path / "transition_tokenizer.json").read_text())["held_out"]
    assert saved["val_shuffled_codes_loss"] == read_log_lines(tmp_path)[-1]["val_shuffled_codes_loss"]
    assert any(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_dropped_prompts_and_buttons(world, tmp_path):
    task = create_test_task(world.command("stage2", tmp_path, prompt_dropout_prob=1, action_dropout_prob=1))
    dropped = task.read([Draw(0, 1, 0.5, True)])
    kept = task.read([Draw(0, 1, 0.5, False)])
    assert [batch.context[0].any(1).sum() for batch in (dropped, kept)] == [1, len(PROMPTS[0]) + 1]
    assert kept.actions.any()
    assert dropped.actions.eq(NULL_ACTION).all()
    assert task.objective(dropped)["transition_loss"] == 0 < task.objective(kept)["transition_loss"]


@pytest.mark.parametrize("frames", [100, 101])
def test_stateplays_tables_go_through_every_mode_without_a_flag(wan_directory, tmp_path, frames):
    random = np.random.default_rng(0)
    for index in range(3):
        clip = tmp_path / "sf3" / f"{index:02d}_clip"
        write_numbered_video(clip / "video.mp4", frames, index)
        presses = random.integers(2, size=(100, 11)) * (np.arange(100) % 10 == 0)[:, None]
        table = pd.DataFrame(presses, columns=list(SF3.buttons))
        table.assign(p1_hp=35, p2_hp=111, p1_meter=104, p2_meter=96, timer=45).to_parquet(clip / "actions.parquet")
    sf3 = World(build_cache(tmp_path / "sf3", tmp_path / "cache", "tiny", num_frames=None, width=32))
    sf3.tokenizer = tmp_path / "stage1" / "transition_tokenizer.pt"
    assert open_cache(sf3.cache)[0]["table_rows"] == {100: 97, 101: 100}[frames]
    for mode in TRAINING_MODES:
        assert read_log_lines(sf3.train(mode, tmp_path / mode, max_train_steps=1))[0]["total_loss"] > 0
