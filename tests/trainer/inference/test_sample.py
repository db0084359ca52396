"""From a checkpoint to held-out losses and to videos."""

import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pandas as pd
import pytest
import torch
from diffsynth.pipelines.wan_video import WanVideoPipeline
from runs import PROMPTS, World, build_cache, expect_failure, read_log_lines, run_sample
from safetensors.torch import load_file, save_file
from small_models import build_world_model, generate_window, load_reference_wan

from stateplay_models import open_backbone
from stateplay_models.dit.text import pad_context
from stateplay_models.world.denoiser import DenoiserOutput
from trainer.inference.rollout import Start
from trainer.inference.sampler import ModelPass, Sample, solve_flow
from trainer.inference.settings import SamplerSettings


def read_frames(path):
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]).astype(int)


def test_the_sampler_matches_diffsynths_pipeline(wan_directory, monkeypatch):
    first, prompt, negative = torch.randn(48, 1, 4, 6), torch.randn(7, 32), torch.randn(1, 32)
    pipe = WanVideoPipeline("cpu", torch.float32)
    pipe.dit, pipe.vae = load_reference_wan(wan_directory), open_backbone(str(wan_directory)).open_vae().float()
    embedder = next(type(unit) for unit in pipe.units if type(unit).__name__ == "WanVideoUnit_PromptEmbedder")
    monkeypatch.setattr(embedder, "encode_prompt", lambda _, __, text: pad_context(prompt if text else negative)[None])
    monkeypatch.setattr(pipe.vae, "encode", lambda *_, **__: first[None])
    monkeypatch.setattr(pipe.vae, "decode", lambda latents, **_: latents)
    image = av.VideoFrame(96, 64, "rgb24").to_image()
    expected = pipe(
        "text", "", image, seed=3, height=64, width=96, num_frames=9, num_inference_steps=30, output_type="floatpoint"
    )
    actual = generate_window(
        build_world_model(wan_directory), [Start(first, prompt, negative, 3)], torch.ones(1, 8, 3), solver="euler"
    )
    torch.testing.assert_close(actual.latents, expected[:, :, 1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("solver", ["euler", "multistep"])
def test_the_baselines_state_is_guided_clamped_and_pinned(solver):
    def denoise(inputs):
        clean_state = (torch.tensor([0.1, 0.5]) * inputs.text).expand_as(inputs.noisy_state)
        return DenoiserOutput(torch.zeros_like(inputs.latents), clean_state)

    noisy_state = torch.cat([torch.tensor([[[-0.3, 0.2]]]), torch.randn(1, 2, 2)], 1)
    noisy_sample = Sample(torch.zeros(1, 48, 3, 2, 2), noisy_state)
    passes = [ModelPass(denoise, text=1), ModelPass(denoise, text=0, guidance_weight=4)]
    state = solve_flow(passes, noisy_sample, [0], SamplerSettings(solver=solver)).state[0]
    torch.testing.assert_close(state, torch.tensor([[-0.3, 0.2], [0.5, 1], [0.5, 1]]))


HELD_OUT_LOSS = """
import json, sys, torch
from pathlib import Path
from cache import open_cache
from diffsynth.diffusion.flow_match import FlowMatchScheduler
from stateplay_models.dit.text import pad_context
from stateplay_models.world.explicit_state_model import sample_state
from trainer.checkpoint.lineage import read_training_clips
from trainer.data.order import derive_seed, create_validation_draws
from trainer.data.split import choose_split
from trainer.weights.build import load_model, read_world_model_metadata

scheduler = FlowMatchScheduler("Wan")
scheduler.set_timesteps(1000, training=True)

def compute_loss(path):
    metadata, model = read_world_model_metadata(path), load_model(path, torch.device("cpu"), torch.float32)
    clips, losses = open_cache(metadata.cache), []
    split = choose_split(clips, metadata.val_fraction, read_training_clips(path, clips))
    for draw, _ in create_validation_draws(split, 32):
        clip, index = clips[draw.clip_index], int(draw.level * 1000)
        sigmas = scheduler.sigmas[index] * torch.tensor([0, 1, 1])
        clean, extra_inputs = clip["input_latents"][None].float(), [clip["keyboard_action"][None]]
        noise = torch.randn(clean.shape, generator=draw.create_generator())
        if metadata.state_sampling:
            state_noise = torch.randn(1, 3, 2, generator=torch.Generator().manual_seed(derive_seed(draw.seed, "state")))
            state = sample_state(clip["state"], 3, "end")[None].lerp(state_noise, sigmas[:, None])
            extra_inputs = [model.actions.adaptive_pool(clip["keyboard_action"], 3)[None], state]
        context = pad_context(clips.read_prompt_embedding(clip["prompt"]))[None]
        noisy = clean.lerp(noise, sigmas[:, None, None])
        flow = model(noisy, scheduler.timesteps[[index]], context, *extra_inputs)["pred_video"]
        error = (flow - noise + clean)[:, :, 1:].square().mean()
        losses.append((error * scheduler.linear_timesteps_weights[index]).item())
    return sum(losses) / len(losses)

print(json.dumps([compute_loss(Path(path)) for path in sys.argv[1:]]))
"""


def test_a_new_process_reproduces_the_held_out_loss_from_a_checkpoint(world, tmp_path):
    start = shutil.copy(world.checkpoint, tmp_path)
    runs = [
        world.checkpoint.parent,
        world.train("stage2", tmp_path / "lora", resume_from_ckpt=start, lora_rank=2),
        world.train("stage2", tmp_path / "filter", resume_from_ckpt=start, trainable_filter="head"),
        world.train("joint", tmp_path / "joint", trainable_filter="ffn,tokenizer"),
        world.train("baseline", tmp_path / "baseline", lora_rank=2),
        world.train("stage2", tmp_path / "ema", ema_decay=0.9),
    ]
    (tmp_path / world.checkpoint.name).unlink()
    printed = subprocess.check_output(
        [sys.executable, "-c", HELD_OUT_LOSS, *(run / "step-3.safetensors" for run in runs)]
    )
    assert json.loads(printed) == pytest.approx([read_log_lines(run)[-1]["val_video_loss"] for run in runs], rel=1e-5)


@pytest.mark.parametrize("mode", ["stage2", "baseline"])
def test_with_the_cache_deleted_an_image_gives_what_the_clip_gave(world, wan_directory, tmp_path, mode):
    local_world = World(build_cache(world.recordings, tmp_path / "cache", wan_directory), world.tokenizer)
    checkpoint = local_world.train(mode, tmp_path / "run", cache=local_world.cache, lora_rank=2) / "step-3.safetensors"
    run_sample(checkpoint=checkpoint, clip=3, output=tmp_path / "clip.mp4")
    run_sample(checkpoint=checkpoint, clip=3, seed=1, output=tmp_path / "other.mp4")
    shutil.rmtree(local_world.cache)
    with av.open(world.recordings / "recording-003.mp4") as video:
        next(video.decode()).to_image().save(tmp_path / "first.png")
    table = world.recordings / "recording-003.csv"
    run_sample(
        checkpoint=checkpoint,
        image=tmp_path / "first.png",
        actions=table,
        prompt=PROMPTS[0],
        output=tmp_path / "image.mp4",
    )
    clip, image, other = (read_frames(tmp_path / f"{name}.mp4") for name in ("clip", "image", "other"))
    assert clip.shape == (9, 32, 64, 3)
    assert np.abs(clip - image).mean() < np.abs(clip - other).mean() / 3
    if mode == "baseline":
        from_clip, from_image = (pd.read_csv(tmp_path / f"{name}.state.csv") for name in ("clip", "image"))
        assert from_clip.iloc[0].to_dict() == pytest.approx({"frame": 0, "clock": 0, "health": 100}, abs=1e-3)
        np.testing.assert_allclose(from_clip, from_image, rtol=1e-2)


def test_invalid_inputs_are_rejected(world, wan_directory, tmp_path, capsys):
    flags = {"clip": 0, "output": tmp_path / "out.mp4"}
    assert "clips 0 to 11" in expect_failure(capsys, run_sample, checkpoint=world.checkpoint, **flags | {"clip": 12})
    assert "not a world model" in expect_failure(capsys, run_sample, checkpoint=world.tokenizer, **flags)
    assert "not a policy" in expect_failure(
        capsys, run_sample, checkpoint=world.checkpoint, policy=world.checkpoint, **flags
    )
    save_file(load_file(world.checkpoint), tmp_path / "foreign.safetensors")
    assert "--resume_from_ckpt" in expect_failure(
        capsys, run_sample, checkpoint=tmp_path / "foreign.safetensors", **flags
    )

    lora = world.train("stage2", tmp_path / "lora", lora_rank=2) / "step-3.safetensors"
    tuned = shutil.copytree(wan_directory, tmp_path / "wan")
    shard = max(tuned.glob("diffusion*"))
    save_file({name: tensor * 1.5 for name, tensor in load_file(wan_directory / shard.name).items()}, shard)
    assert "not the one that it started from" in expect_failure(
        capsys, run_sample, checkpoint=lora, backbone=tuned, **flags
    )
    assert not (tmp_path / "out.mp4").exists()
