"""Comparing compiled code with eager code before it is used, because compilers have silently given wrong results."""

import math
import sys

import torch
from torch import Tensor

# Some gradients, such as that of a key's bias, are mostly rounding noise. So a tensor's tolerance is a multiple of
# its rounding noise, plus a fraction of its norm.
NOISE_TOLERANCE = 5.0
RELATIVE_TOLERANCE = 0.03
BFLOAT16_ROUNDING_ERROR = 2**-8


def verify_compiled_results(label: str, actual: list[Tensor], expected: list[Tensor], perturbed: list[Tensor]) -> bool:
    """Return `are_results_close`, and warn that `label` will run uncompiled if they are not."""
    is_correct = are_results_close(actual, expected, perturbed)
    if not is_correct:
        print(f"Running {label} uncompiled, and slower: the compiled results differ from eager mode.", file=sys.stderr)
    return is_correct


def are_results_close(actual: list[Tensor], expected: list[Tensor], perturbed: list[Tensor]) -> bool:
    """Return whether each tensor of `actual` is within tolerance of `expected`, where that is finite.

    `perturbed` holds the reference code's results under different rounding, and so measures the rounding noise.
    """
    for actual_tensor, expected_tensor, perturbed_tensor in zip(actual, expected, perturbed, strict=True):
        expected_norm = expected_tensor.float().norm().item()
        if not math.isfinite(expected_norm):
            continue
        error = (actual_tensor.float() - expected_tensor).norm().item()
        noise = (perturbed_tensor.float() - expected_tensor).norm().item()
        is_close = error <= NOISE_TOLERANCE * noise + RELATIVE_TOLERANCE * expected_norm  # false for NaN
        if not is_close:
            return False
    return True


def perturb_tensor(x: Tensor) -> Tensor:
    """Return a copy of x in which each value is changed by about one bfloat16 rounding error."""
    noise = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(1))
    perturbed = torch.addcmul(x.detach(), x.detach(), noise, value=BFLOAT16_ROUNDING_ERROR)
    return perturbed.requires_grad_(x.requires_grad)


def draw_output_gradients(outputs: list[Tensor]) -> list[Tensor]:
    """Return a random gradient for each output. Every call draws the same values."""
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    return [torch.empty_like(output).normal_(generator=generator) for output in outputs]
