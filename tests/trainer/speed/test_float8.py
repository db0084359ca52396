import pytest
import torch
from torch import nn

pytest.importorskip("triton")
from stateplay_models.errors import UserError
from trainer.speed.float8 import Float8Linear, check_float8_casts, quantize_tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_both_layouts_equal_torchs_cast(dtype):
    # Values that float8 holds exactly: Triton's interpreter rounds differently from a GPU.
    max_value = torch.finfo(dtype).max
    magnitudes = 1 + torch.rand(70, 144, device=DEVICE)
    signs = torch.randn(70, 144, device=DEVICE).sign()
    exact = (magnitudes * signs * 20).to(dtype).float()
    exact[3, 5] = max_value
    quantized, transposed, scale, sums = quantize_tensor(exact.view(2, 35, 144).bfloat16() / 64, dtype)
    assert scale == 1 / 64
    assert quantized.float().equal(exact)
    assert transposed.float().equal(nn.functional.pad(exact.T, (0, 10)))
    torch.testing.assert_close(sums, exact.sum(0) / 64)


def test_an_incorrect_transpose_is_rejected(monkeypatch):
    def quantize_incorrectly(x, dtype):
        quantized, transposed, *rest = quantize_tensor(x, dtype)
        return quantized, transposed.float().roll(1, 0).to(dtype), *rest

    check_float8_casts(torch.device(DEVICE))
    monkeypatch.setattr("trainer.speed.float8.quantize_tensor", quantize_incorrectly)
    with pytest.raises(UserError, match="float8 cast"):
        check_float8_casts(torch.device(DEVICE))


def test_a_float8_linear_approximates_the_bfloat16_one():
    layer = Float8Linear(48, 32, device=DEVICE, dtype=torch.bfloat16)
    x = torch.randn(2, 35, 48, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    output_gradient = torch.randn(2, 35, 32, device=DEVICE, dtype=torch.bfloat16) * 1e-6

    def append_gradients(output):
        return [output, *torch.autograd.grad(output, [x, layer.weight, layer.bias], output_gradient)]

    actual = append_gradients(layer(x))
    expected = append_gradients(nn.Linear.forward(layer, x))
    errors = [((a - b).float().norm() / b.float().norm()).item() for a, b in zip(actual, expected, strict=True)]
    assert all(0 < error < 0.2 for error in errors[:3]), errors
    assert errors[3] < 0.01
    with torch.no_grad():
        assert layer(x).equal(expected[0])
