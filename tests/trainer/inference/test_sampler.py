"""The solver's error, guidance, and many videos in one process."""

import av
import numpy as np
import pytest
import torch
from recordings import write_recordings
from runs import World, build_cache, expect_failure, run_sample
from small_models import ACTIONS, build_baseline_model, build_world_model, generate_window, randomize_zero_parameters

from stateplay_models import LatentStateWorldModel
from stateplay_models.action_space import NULL_ACTION
from stateplay_models.world.denoiser import DenoiserOutput
from trainer.inference.rollout import Start


class AnalyticModel(torch.nn.Module):
    """A whole-clip model whose flow is `compute_flow(latents, sigma, actions, text)`."""

    chunk_frames = 0
    actions = ACTIONS

    def __init__(self, compute_flow):
        super().__init__()
        self.compute_flow = compute_flow
        self.patch_embedding = torch.nn.Linear(1, 1)

    def create_denoiser(self, actions, *_):
        def denoise(inputs):
            sigma = inputs.timestep[0, -1] / 1000
            return DenoiserOutput(self.compute_flow(inputs.latents, sigma, actions, inputs.text))

        return denoise


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_under_half_the_passes_give_less_than_eulers_error_on_gaussian_data(spread):
    def compute_exact_flow(x, sigma, *_):
        passes.append(sigma)
        return x * (sigma - (1 - sigma) * spread**2) / (sigma**2 + (1 - sigma) ** 2 * spread**2)

    video, errors, counts = Start(torch.zeros(48, 1, 2, 2)), [], []
    expected = spread * torch.randn(48, 3, 2, 2, generator=torch.Generator().manual_seed(0))[:, 1:]
    for flags in ({}, {"solver": "euler"}):
        passes = []
        errors.append(
            (
                generate_window(AnalyticModel(compute_exact_flow), [video], torch.ones(1, 8, 3), **flags).latents[0]
                - expected
            ).norm()
        )
        counts.append(len(passes))
    assert errors[0] < errors[1]
    assert 2 * counts[0] <= counts[1] == 30


def test_text_and_action_guidance_each_push_away_from_their_own_null():
    def compute_flow(x, _, buttons, text):
        return torch.zeros_like(x) + text.context[0, 0, 0] + (10 if buttons[0, 0, 0] == NULL_ACTION else 30)

    def generate_value(**flags):
        return (
            generate_window(AnalyticModel(compute_flow), [video], torch.ones(1, 8, 3), **flags)
            .latents[0, 0, 0, 0, 0]
            .item()
        )

    video = Start(torch.zeros(48, 1, 2, 2), torch.ones(1, 4), torch.zeros(1, 4))
    assert generate_value(cfg_scale=1) - generate_value(cfg_scale=3, action_cfg_scale=1.5) == pytest.approx(
        2 * 1 + 0.5 * 20, rel=1e-4
    )


@pytest.mark.parametrize("baseline", [False, True])
def test_a_batch_gives_each_video_as_it_would_be_alone(wan_directory, baseline):
    model = randomize_zero_parameters((build_baseline_model if baseline else build_world_model)(wan_directory))
    videos = [
        Start(
            torch.randn(48, 1, 4, 6), torch.randn(length, 32), negative, seed, torch.rand(2) if baseline else None, rows
        )
        for seed, (rows, length, negative) in enumerate([(9, 3, torch.randn(1, 32)), (6, 40, None)])
    ]
    actions = torch.randint(2, (2, 8, 3)).float()
    together = generate_window(model, videos, actions, num_inference_steps=3)
    for index, video in enumerate(videos):
        alone = generate_window(model, [video], actions[index : index + 1], num_inference_steps=3)
        torch.testing.assert_close(together.latents[index], alone.latents[0], atol=1e-4, rtol=0)
        if baseline:
            torch.testing.assert_close(together.state[index], alone.state[0], atol=1e-4, rtol=0)


def test_sample_writes_a_video_for_each_clip_and_seed(world, tmp_path):
    def read_frames(name):
        with av.open(tmp_path / name) as video:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]).astype(int)

    run_sample(checkpoint=world.checkpoint, clip="0,4", seed="1,2", batch_size=3, output=tmp_path / "v.mp4")
    names = [f"v-recording-00{clip}@0-seed{seed}.mp4" for clip in (0, 4) for seed in (1, 2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    run_sample(checkpoint=world.checkpoint, clip=4, seed=1, output=tmp_path / "alone.mp4")
    assert np.argmin([abs(read_frames(name) - read_frames("alone.mp4")).mean() for name in names]) == 2


def test_guidance_runs_only_where_it_can_act(world, wan_directory, tmp_path, monkeypatch, capsys):
    recordings = write_recordings(tmp_path / "r", 3, 9, (32, 64), prompts=["A duel."])
    duel_world = World(build_cache(recordings, tmp_path / "c", wan_directory), world.tokenizer)
    one_prompt, never_dropped = (
        duel_world.train("stage2", tmp_path / name, cache=duel_world.cache, **flags) / "step-3.safetensors"
        for name, flags in {"a": {"action_dropout_prob": 0.5}, "b": {"prompt_dropout_prob": 0}}.items()
    )
    calls, forward = [], LatentStateWorldModel.forward
    monkeypatch.setattr(LatentStateWorldModel, "forward", lambda *args: calls.append(1) or forward(*args))

    def count_passes(checkpoint, **flags):
        calls.clear()
        run_sample(checkpoint=checkpoint, clip=0, output=tmp_path / "v.mp4", num_inference_steps=1, **flags)
        return len(calls)

    assert count_passes(one_prompt) == count_passes(world.checkpoint, prompt="", cfg_scale=3) == 1
    assert count_passes(world.checkpoint, prompt="A duel.") == count_passes(never_dropped) == 2
    for flags in ({"cfg_scale": 5}, {"prompt": "Snow."}, {"negative_prompt": "Blur."}, {"action_cfg_scale": 2}):
        assert count_passes(one_prompt, **flags) == 2
    assert "--action_dropout_prob" in expect_failure(capsys, count_passes, never_dropped, action_cfg_scale=2)
