"""Two exact optimizations of the text cross-attention. Wan pads a prompt to 512 tokens with zeros, and has no mask.

Merged padding: all padding tokens have the same key and value, so two of them, with a logit bias, replace the rest.
Folded values: for a short prompt, the output projection is applied to the few text values, not to every video token.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.configs import TEXT_TOKENS

KEY_COUNT_ALIGNMENT = 8  # the attention kernels need a multiple of this
PADDING_KEY_COUNT = 2  # the last keys, which carry the bias
BIAS_STEPS_PER_UNIT = 16  # multiples of 1/16 up to log(512) are exact in bfloat16


class TextCache:
    """A context for many passes of a frozen model, with what each module has computed from it."""

    def __init__(self, context: Tensor | None) -> None:
        self.context = context
        self._results: dict[nn.Module, Any] = {}

    def get_or_compute(self, module: nn.Module, compute: Callable[[], Any]) -> Any:
        if module not in self._results:
            self._results[module] = compute()
        return self._results[module]


def pad_context(embedding: Tensor, length: int = TEXT_TOKENS) -> Tensor:
    """Pad [..., L, D] with zeros to [..., length, D]."""
    return F.pad(embedding, (0, 0, 0, length - embedding.shape[-2]))


def merge_padding(context: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `context` [B, L, D] padded to [B, L', D], and a logit bias [1, L'+1].

    With the last token repeated, attention under that bias equals attention to all 512 tokens. A prompt that is too
    long to gain is padded to 512 tokens, and has no bias.
    """
    min_key_count = context.shape[1] + PADDING_KEY_COUNT
    key_count = math.ceil(min_key_count / KEY_COUNT_ALIGNMENT) * KEY_COUNT_ALIGNMENT
    if key_count >= TEXT_TOKENS:
        return pad_context(context), None
    # One key with a bias of log(merged_count) would suffice, but bfloat16 would round its weight by up to 1.6%.
    # So the first key's bias is exact in bfloat16, and the second key supplies the small remainder.
    merged_count = TEXT_TOKENS - key_count + PADDING_KEY_COUNT
    exact_bias = math.floor(BIAS_STEPS_PER_UNIT * math.log(merged_count - 1)) / BIAS_STEPS_PER_UNIT
    remainder_bias = math.log(merged_count - math.exp(exact_bias))
    positions = torch.arange(key_count, device=context.device)[None]
    bias = torch.where(positions == key_count - 2, exact_bias, 0.0)
    bias = torch.where(positions == key_count - 1, remainder_bias, bias)
    return pad_context(context, key_count - 1), bias


def repeat_padding(text: Tensor, length: int = TEXT_TOKENS) -> Tensor:
    """Extend embedded tokens [B, L', C] to [B, length, C] by repeating the last, which is padding."""
    padding = text[:, -1:].expand(-1, length - text.shape[1], -1)
    return torch.cat([text, padding], 1)


def fold_values(values: Tensor, output_projection: Any, head_count: int) -> Tensor:
    """Apply `output_projection`, without its bias, to each head of `values` [B, L, C]. Return [B, heads*L, C].

    The projection is a Linear, or a PEFT LoRA layer around one.
    """

    def project_heads(weight: Tensor) -> Tensor:
        values_by_head = values.to(weight.dtype).unflatten(-1, (head_count, -1))
        weight_by_head = weight.unflatten(1, (head_count, -1))
        return torch.einsum("blhd,chd->bhlc", values_by_head, weight_by_head).flatten(1, 2)

    base_layer = getattr(output_projection, "base_layer", output_projection)
    folded = project_heads(base_layer.weight)
    for adapter_name, down_projection in getattr(output_projection, "lora_A", {}).items():
        update = output_projection.lora_B[adapter_name](project_heads(down_projection.weight))
        folded = folded + update.to(folded.dtype) * output_projection.scaling[adapter_name]
    return folded
