"""The Triton kernels against the reference norms: on a GPU if there is one, else in Triton's interpreter."""

from functools import partial

import pytest
import torch

from stateplay_models.dit import norms

pytest.importorskip("triton")
from stateplay_models.dit import fused_norms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_outputs_and_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.manual_seed(1)
    torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])
    return [*outputs, *(x.grad for x in inputs)]


@pytest.mark.parametrize("token_count", [1, 13])
@pytest.mark.parametrize("parameter_shape", [(2, 3, 1, 48), (48,)])
def test_fused_layer_norm_equals_the_reference(token_count, parameter_shape):
    x = torch.randn(2, 3, token_count, 48, device=DEVICE) * 3 + 1
    scale, shift = torch.randn(2, *parameter_shape, device=DEVICE)
    actual = compute_outputs_and_gradients(partial(fused_norms.layer_norm, eps=1e-6), x, scale, shift)
    expected = compute_outputs_and_gradients(partial(norms.layer_norm, eps=1e-6), x, scale, shift)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_rope", [False, True])
def test_fused_rms_norm_equals_the_reference(has_rope):
    x = torch.randn(2, 14, 48, device=DEVICE)
    weight = torch.randn(48, device=DEVICE)
    angles = torch.randn(14, 12, device=DEVICE)
    rope = (angles.cos(), angles.sin()) if has_rope else None
    actual = compute_outputs_and_gradients(partial(fused_norms.rms_norm, eps=1e-6, rope=rope), x, weight)
    expected = compute_outputs_and_gradients(partial(norms.rms_norm, eps=1e-6, rope=rope), x, weight)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
