"""Merged padding, folded values and cached keys, against DiffSynth's pass over all 512 text tokens."""

import pytest
import torch
from diffsynth.pipelines.wan_video import model_fn_wan_video
from small_models import ACTIONS, build_world_model, create_model_inputs, load_reference_wan, randomize_zero_parameters
from torch.utils.flop_counter import FlopCounterMode

from stateplay_models import LatentStateWorldModel
from stateplay_models.dit.text import TextCache, merge_padding, pad_context
from trainer.weights.lora import add_lora


def create_context(lengths):
    return torch.stack([pad_context(torch.randn(length, 32), max(lengths)) for length in lengths])


# The head width is 48, so up to 22 tokens are folded.
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("lengths", [[1], [22], [23], [1, 9], [3, 200], [502], [503], [512, 1]], ids=str)
def test_predictions_and_gradients_equal_diffsynths(wan_directory, lengths, lora):
    wan = load_reference_wan(wan_directory)
    model = LatentStateWorldModel(wan, build_world_model(wan_directory).frozen_patch_embedding, ACTIONS, None)
    if lora:  # the two share their layers, and so the adapters
        add_lora(model, 2, ("q", "k", "v", "o"))
        randomize_zero_parameters(wan)
    latents, timestep, _, buttons = create_model_inputs(len(lengths))
    context = create_context(lengths)
    weights = [parameter for parameter in wan.parameters() if parameter.requires_grad]
    output_gradient = torch.randn_like(latents)

    def append_gradients(flow):
        return [flow, *torch.autograd.grad((flow * output_gradient).sum() / 10, weights)]

    clips = zip(latents.split(1), timestep.split(1), pad_context(context).split(1), strict=True)
    expected = [
        model_fn_wan_video(wan, latents=x, timestep=t, context=text, fuse_vae_embedding_in_latents=True)
        for x, t, text in clips
    ]
    actual = model(latents, timestep, context, buttons)["pred_video"]
    torch.testing.assert_close(append_gradients(actual), append_gradients(torch.cat(expected)), atol=1e-4, rtol=0)


def test_the_padding_keeps_its_weight_in_bfloat16():
    for length in range(1, 503):
        _, bias = merge_padding(torch.ones(1, length, 1))
        padding = bias.bfloat16().double().exp()[0, length:].sum()
        assert padding.item() == pytest.approx(512 - length, rel=2e-3)


@pytest.mark.parametrize("length", [5, 40])
@torch.no_grad()
def test_a_cached_text_is_projected_once_and_changes_nothing(wan_directory, length):
    model = randomize_zero_parameters(build_world_model(wan_directory))
    latents, timestep, _, buttons = create_model_inputs()
    context = create_context([length])
    expected = model(latents, timestep, context, buttons)["pred_video"]
    text_cache = TextCache(context)
    calls = []
    for layer in (model.text_embedding, model.blocks[1].cross_attn.k, model.blocks[1].cross_attn.v):
        layer.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        assert model(latents, timestep, text_cache, buttons)["pred_video"].equal(expected)
    assert len(calls) == 3


def test_a_short_prompt_needs_no_output_projection_of_the_video_tokens(wan_directory):
    model = build_world_model(wan_directory)
    latents, timestep, _, buttons = create_model_inputs()

    def runs_output_projection(prompt_length):
        with FlopCounterMode(display=False) as counter:
            model(latents, timestep, create_context([prompt_length]), buttons)
        return any(name.endswith("cross_attn.o") for name in counter.get_flop_counts())

    assert not runs_output_projection(22)
    assert runs_output_projection(23)
