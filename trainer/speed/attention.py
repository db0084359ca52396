"""The self-check of the attention kernels that merged text padding needs."""

import sys
from functools import partial

import torch
from torch import Tensor

from stateplay_models.devices import get_compute_dtype
from stateplay_models.dit.text import KEY_COUNT_ALIGNMENT, PADDING_KEY_COUNT, merge_padding
from stateplay_models.layers import compute_multihead_attention
from trainer.speed.self_check import are_results_close

BATCH_SIZE = 2
QUERY_COUNT = 64
LONG_PROMPT_TOKENS = 100


@torch.inference_mode(False)  # the check needs gradients, whatever the caller's autograd mode
def check_merged_padding(device: torch.device, heads: int, head_width: int) -> bool:
    """Return whether the device's kernels apply a logit bias, also with values narrower than the keys."""
    check_kernel = partial(_check_kernel, device, heads, head_width)
    folded_token_counts = range(KEY_COUNT_ALIGNMENT - PADDING_KEY_COUNT, head_width // 2, KEY_COUNT_ALIGNMENT)
    try:
        is_correct = check_kernel(LONG_PROMPT_TOKENS, fold_values=False) and all(
            check_kernel(token_count, fold_values=True) for token_count in folded_token_counts
        )
    except RuntimeError:
        is_correct = False
    if not is_correct:
        print("Attending to all 512 text tokens, and slower: merged padding failed its self-check.", file=sys.stderr)
    return is_correct


def _check_kernel(device: torch.device, heads: int, head_width: int, token_count: int, fold_values: bool) -> bool:
    """Compare the kernel with the reference for a prompt of `token_count` tokens, in the output and all gradients."""
    generator = torch.Generator(device).manual_seed(0)
    dtype = get_compute_dtype(device)

    def draw_tensor(row_count: int, width: int) -> Tensor:
        return torch.randn(BATCH_SIZE, row_count, heads * width, generator=generator, device=device, dtype=dtype)

    _, bias = merge_padding(torch.empty(1, token_count, 1, device=device))
    assert bias is not None
    bias = bias.to(dtype)
    key_count = bias.shape[1]
    value_width = key_count if fold_values else head_width
    queries = draw_tensor(QUERY_COUNT, head_width).requires_grad_()
    keys = draw_tensor(key_count, head_width).requires_grad_()
    values = draw_tensor(key_count, value_width).requires_grad_()
    output_gradient = draw_tensor(QUERY_COUNT, value_width)

    results = []
    for function in (compute_multihead_attention, _attend_reference):
        with torch.enable_grad():
            output = function(queries, keys, values, heads, bias)
        gradients = torch.autograd.grad(output, (queries, keys, values), output_gradient.to(output.dtype))
        results.append([output.detach(), *gradients])
    actual, expected = results
    return are_results_close(actual, expected, expected)


def _attend_reference(queries: Tensor, keys: Tensor, values: Tensor, heads: int, bias: Tensor) -> Tensor:
    """Attention in float32, from matrix products and a softmax."""
    queries, keys, values = (x.float().unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    logits = queries @ keys.mT / queries.shape[-1] ** 0.5 + bias
    output = logits.softmax(-1) @ values
    return output.transpose(1, 2).flatten(2)
