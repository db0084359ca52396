import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stateplay_models import GameTransitionTokenizer, TokenizerConfig
from stateplay_models.errors import UserError
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.tokenizer.folded import FoldedTokenizer
from stateplay_models.tokenizer.fsq import FSQ
from stateplay_models.tokenizer.model import compute_training_loss


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(2, 8), min_size=1, max_size=3), st.booleans())
def test_fsq_reaches_every_code_and_each_index_has_one_embedding(levels, autocast):
    fsq = FSQ(len(levels), tuple(levels))
    fsq.down.load_state_dict({"weight": torch.eye(len(levels)), "bias": torch.zeros(len(levels))})
    centers = torch.cartesian_prod(*(torch.linspace(-0.999, 0.999, n) for n in levels)).view(-1, len(levels))
    x = centers.atanh().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        indices, embeddings = fsq(x)
    assert sorted(indices.tolist()) == list(range(math.prod(levels)))
    assert embeddings.equal(fsq.embed_indices(indices))
    embeddings.sum().backward()
    assert x.grad.all()


@pytest.fixture
def tokenizer():
    return GameTransitionTokenizer(TokenizerConfig(visual_dim=16, grid=(2, 3), dim=32))


def test_copying_the_previous_frame_scores_one_at_any_scale(tokenizer):
    tokens = torch.randn(4, 5 * 6, 16) * 37 + 5
    tokenizer.calibrate_scales(tokens, 5)
    for parameter in tokenizer.reconstruction_head.out.parameters():
        parameter.data.zero_()
    assert tokenizer(tokens, latent_frames=5)["loss_tok"].item() == pytest.approx(1, abs=1e-4)


def test_a_transitions_codes_come_from_its_two_frames_alone(tokenizer):
    frames = torch.randn(1, 5, 6, 16)
    all_codes = tokenizer(frames.flatten(1, 2), latent_frames=5)["z_indices"]
    assert all_codes[:, 2:3].equal(tokenizer.encode(frames[:, 2:4].flatten(1, 2), 2))


def test_still_images_are_rejected(tokenizer):
    with pytest.raises(UserError, match="still images"):
        tokenizer.calibrate_scales(torch.ones(2, 12, 16), 2)


def test_the_root_loss_gives_small_and_large_errors_equal_gradients():
    def compute_gradient_ratio(form):
        residuals = torch.tensor([[[0.2, 0.2], [2.0, 2.0], [0.0, 0.0]]], requires_grad=True)
        loss = compute_training_loss(
            {"errors": residuals**2, "loss_tok": residuals.square().mean(), "saturation": 0}, form
        )
        small_gradient, large_gradient, zero_error_gradient = torch.autograd.grad(loss, residuals)[0][0, :, 0].tolist()
        assert zero_error_gradient == 0
        return small_gradient / large_gradient

    assert compute_gradient_ratio("squared") == pytest.approx(0.1)
    assert compute_gradient_ratio("root") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("form", "recovers"), [("root", True), ("squared", False)])
def test_the_root_loss_recovers_a_saturated_quantizer(tokenizer, form, recovers):
    tokens = torch.randn(2, 3 * 6, 16)
    bias = tokenizer.quantizer.down.bias
    bias.data.fill_(20)
    optimizer = torch.optim.SGD([bias], 5)
    for _ in range(20):
        optimizer.zero_grad()
        compute_training_loss(tokenizer(tokens, 3), form).backward()
        optimizer.step()
    assert (len(tokenizer.encode(tokens, 3).unique()) > 1) == recovers


def compute_outputs_and_gradients(tokenizer, output):
    names, parameters = zip(*tokenizer.named_parameters(), strict=True)
    loss = compute_training_loss(output, "squared") + compute_training_loss(output, "root")
    return output | dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(2, 4), st.sampled_from([100, 192, 400]), st.booleans())
def test_folding_the_patch_embedding_changes_no_code_loss_or_gradient(
    seed, batch_size, frames, width, has_zero_channel
):
    torch.manual_seed(seed)
    # Small integers, so that float16 represents the tokens exactly.
    weight = torch.randint(-2, 3, (width, 48, 1, 2, 2))
    latents = torch.randint(-1, 4, (batch_size, 48, frames, 4, 6)).half()
    if has_zero_channel:
        weight[:, 0] = 0
    embed = PatchEmbedding(weight, torch.randint(-9, 9, (width,)))
    tokenizer = GameTransitionTokenizer(TokenizerConfig(visual_dim=width, grid=(2, 3), dim=32))
    tokenizer.calibrate_scales(embed(latents) + 9 * torch.randn(width), frames)  # a mean outside the subspace
    expected = compute_outputs_and_gradients(tokenizer, tokenizer(embed(latents), frames))
    actual = compute_outputs_and_gradients(tokenizer, FoldedTokenizer(tokenizer, embed)(latents))
    for name, value in expected.items():
        torch.testing.assert_close(actual[name], value, rtol=0, atol=1e-4 * value.abs().max().item(), msg=name)


def test_folded_in_bfloat16_a_small_change_on_a_bright_image_is_not_lost():
    embed = PatchEmbedding(torch.randn(400, 48, 1, 2, 2) / 14, torch.randn(400))
    latents = (8 + torch.randn(2, 48, 1, 4, 6) + 0.05 * torch.randn(2, 48, 3, 4, 6)).half()
    tokenizer = GameTransitionTokenizer(TokenizerConfig(visual_dim=400, grid=(2, 3), dim=32))
    tokenizer.calibrate_scales(embed(latents), 3)
    with torch.autocast("cpu"):
        actual = FoldedTokenizer(tokenizer, embed)(latents)["loss_tok"]
    assert actual.item() == pytest.approx(tokenizer(embed(latents), 3)["loss_tok"].item(), rel=0.01)
