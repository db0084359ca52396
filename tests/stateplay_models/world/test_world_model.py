from dataclasses import replace

import pytest
import torch
from diffsynth.pipelines.wan_video import model_fn_wan_video
from small_models import (
    CONFIG,
    build_baseline_model,
    build_world_model,
    create_model_inputs,
    load_reference_wan,
    randomize_zero_parameters,
)

from stateplay_models import LatentStateRollout, LatentStateToVisualAttention
from stateplay_models.errors import UserError


@pytest.mark.parametrize("recompute", [False, True])
def test_a_new_world_model_has_unmodified_wans_prediction_and_gradients(wan_directory, recompute):
    wan, model = load_reference_wan(wan_directory), build_world_model(wan_directory)
    for block in model.blocks:
        block.recompute = recompute
    latents, timestep, context, buttons = create_model_inputs()
    expected = model_fn_wan_video(
        wan, latents=latents, timestep=timestep, context=context, fuse_vae_embedding_in_latents=True
    )
    actual = model(latents, timestep, context, buttons)["pred_video"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    direction = torch.randn_like(actual) / 10
    actual.backward(direction)
    expected.backward(direction)
    for name, parameter in wan.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=1e-4, msg=name)


def test_a_batch_of_two_equals_two_batches_of_one(wan_directory):
    latents, timestep, context, buttons = model_inputs = create_model_inputs(batch=2)
    baseline_inputs = latents, timestep, context, buttons[:, :3], torch.randn(2, 3, 2)
    cases = [
        (
            randomize_zero_parameters(build_world_model(wan_directory)),
            model_inputs,
            ("pred_video", "transition_logits"),
        ),
        (build_baseline_model(wan_directory), baseline_inputs, ("pred_video", "pred_state")),
    ]
    for model, tensors, names in cases:
        together, alone = model(*tensors), [model(*(x[i : i + 1] for x in tensors)) for i in range(2)]
        for name in names:
            torch.testing.assert_close(together[name], torch.cat([output[name] for output in alone]), atol=1e-4, rtol=0)


def test_the_dit_depends_on_the_order_of_presses(wan_directory):
    model = randomize_zero_parameters(build_world_model(wan_directory))
    latents, timestep, context, _ = create_model_inputs()
    early, late = torch.zeros(2, 1, 9, 3)
    early[0, 0, 0] = late[0, 3, 0] = 1
    first, second = (model(latents, timestep, context, buttons) for buttons in (early, late))
    assert first["transition_logits"].equal(second["transition_logits"])
    assert not torch.allclose(first["pred_video"], second["pred_video"], atol=1e-3)


def test_the_rollout_sees_no_later_frame(wan_directory):
    model = randomize_zero_parameters(build_world_model(wan_directory))
    latents, timestep, context, buttons = create_model_inputs()
    other = torch.cat([latents[:, :, :1], torch.randn_like(latents[:, :, 1:])], 2)
    assert model(latents, timestep, context, buttons)["transition_logits"].equal(
        model(other, timestep, context, buttons)["transition_logits"]
    )


def test_state_i_depends_on_the_buttons_before_it_alone():
    rollout, tokens, actions = LatentStateRollout(CONFIG), torch.randn(1, 6, 96), torch.zeros(1, 5, 3)
    before = rollout(tokens, actions).G_seq_low
    actions[0, 2] = 1
    changed = (rollout(tokens, actions).G_seq_low != before).flatten(2).any(2)[0]
    assert changed.tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(("bidirectional", "expected"), [(False, [False, False, True, True]), (True, [True] * 4)])
def test_which_frames_see_a_state(bidirectional, expected):
    attention = randomize_zero_parameters(LatentStateToVisualAttention(replace(CONFIG, bidirectional=bidirectional)))
    video, states = torch.randn(2, 4 * 6, 96), torch.randn(2, 4 * 4, 96)
    before = attention(video, states)
    states[:, 8:12] += 1
    assert (attention(video, states) != before).view(2, 4, -1).any(2).tolist() == [expected] * 2


def test_too_many_frames_are_rejected():
    with pytest.raises(UserError, match="--latent_state_max_frames 64"):
        LatentStateRollout(CONFIG)(torch.randn(1, 6, 96), torch.zeros(1, 65, 3))
