import pytest
import torch

from cache.runtime.ranks import Ranks
from trainer.optimizer.adamw import KERNEL_CONSTANTS, AdamW, update_bfloat16_reference
from trainer.optimizer.adamw_kernel import update_bfloat16_fused

FINITE_LOSS = torch.tensor(1.0)
WEIGHT_DECAY = 0.01


def create_optimizer(*weights, max_grad_norm=0.0):
    return AdamW(dict(enumerate(weights)), WEIGHT_DECAY, max_grad_norm, seed=0, ranks=Ranks())


def test_in_float32_it_equals_torchs_adamw_with_clipping():
    actual_weights = [torch.ones(5, 3, requires_grad=True), torch.ones(7, requires_grad=True)]
    expected_weights = [torch.ones(5, 3, requires_grad=True), torch.ones(7, requires_grad=True)]
    optimizer = create_optimizer(*actual_weights, max_grad_norm=1.0)
    reference = torch.optim.AdamW(expected_weights, 1e-2, weight_decay=WEIGHT_DECAY)
    for step in range(1, 9):
        gradient_scale = 10 if step % 2 else 0.01  # every other step is clipped
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            expected.grad = torch.randn_like(expected) * gradient_scale
            actual.grad = expected.grad.clone()
        result = optimizer.step(step, 1e-2, FINITE_LOSS)
        torch.testing.assert_close(result.grad_norm, torch.nn.utils.clip_grad_norm_(expected_weights, 1.0))
        reference.step()
    torch.testing.assert_close(actual_weights, expected_weights)


def test_tiny_bfloat16_updates_accumulate_where_rounding_to_nearest_drops_them():
    stochastic = torch.ones(20_000, dtype=torch.bfloat16, requires_grad=True)
    nearest = torch.ones(20_000, dtype=torch.bfloat16, requires_grad=True)
    exact = torch.ones(20_000, requires_grad=True)
    optimizer = create_optimizer(stochastic)
    reference = torch.optim.AdamW([nearest, exact], 5e-5, weight_decay=WEIGHT_DECAY)
    for step in range(1, 601):
        for weight in (stochastic, nearest, exact):
            weight.grad = torch.full_like(weight, 2**-10)
        optimizer.step(step, 5e-5, FINITE_LOSS)
        reference.step()

    assert nearest.eq(1).all()
    expected_change = 1 - exact.mean().item()
    assert expected_change > 0.03
    assert 1 - stochastic.float().mean().item() == pytest.approx(expected_change, rel=0.03)
    expected_exp_avg_sq = reference.state[exact]["exp_avg_sq"].mean().item()
    assert optimizer.exp_avg_sq[0].float().mean().item() == pytest.approx(expected_exp_avg_sq, rel=0.01)


@pytest.mark.parametrize(("loss", "gradient"), [(torch.nan, 1.0), (1.0, torch.inf), (1.0, torch.nan)])
def test_a_non_finite_step_changes_nothing(loss, gradient):
    weights = [torch.ones(4, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.bfloat16)]
    optimizer = create_optimizer(*weights, max_grad_norm=1.0)
    weights[0].grad = torch.ones(4)
    weights[1].grad = torch.full((4,), gradient, dtype=torch.bfloat16)
    assert not optimizer.step(1, 0.1, torch.tensor(loss)).applied
    assert all(weight.eq(1).all() for weight in weights)
    assert not any(tensor.any() for group in optimizer.get_state_tensors().values() for tensor in group.values())


def test_the_serialized_names_of_the_moments_are_pinned():
    optimizer = AdamW({"weight": torch.ones(2)}, WEIGHT_DECAY, 0.0, seed=0, ranks=Ranks())
    groups = optimizer.get_state_tensors()
    assert {name: set(group) for name, group in groups.items()} == {
        "means": {"weight", "updates"},
        "squares": {"weight"},
    }
    assert groups["means"]["weight"] is optimizer.exp_avg["weight"]
    assert groups["squares"]["weight"] is optimizer.exp_avg_sq["weight"]


@pytest.mark.parametrize("is_applied", [1.0, 0.0])
def test_the_kernel_uses_the_same_random_bits_as_the_reference_update(is_applied):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight, gradient, exp_avg = torch.randn(3, 5000, device=device).bfloat16()
    exp_avg_sq = torch.rand(5000, device=device).bfloat16()
    expected = {"weight": weight, "gradient": gradient, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    actual = {name: tensor.clone() for name, tensor in expected.items()}
    scalars = torch.tensor([0.5, 0.1, 0.002, is_applied], device=device)
    arguments = {"scalars": scalars, "lr": 1e-2, "weight_decay": WEIGHT_DECAY, "hash_key": 2**30 - 1}

    update_bfloat16_reference(**expected, **arguments)
    update_bfloat16_fused(**actual, **arguments, constants=KERNEL_CONSTANTS)
    for name in ("weight", "exp_avg_sq"):  # a difference in float32's last bit changes a rare rounding
        assert (actual[name] == expected[name]).float().mean() > 0.998
    torch.testing.assert_close(actual["exp_avg"], expected["exp_avg"], rtol=2**-7, atol=1e-7)
