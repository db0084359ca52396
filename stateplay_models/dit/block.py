"""Wan's transformer block: self-attention, cross-attention to the text, and a feed-forward network (FFN).

Video tokens are [B, f, P, C], so the timestep's modulation is computed per latent frame and broadcast over its tokens.
The submodules are DiffSynth's, under its names. On a GPU, torch.compile traces `compute` and everything that it calls.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from diffsynth.models.wan_video_dit import DiTBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stateplay_models.dit import norms
from stateplay_models.dit.chunks import KeyValueCache, attend_by_chunk
from stateplay_models.dit.text import TextCache, fold_values, repeat_padding
from stateplay_models.layers import compute_multihead_attention

GELU_CUBIC_COEFFICIENT = 0.044715


class Conditioning(NamedTuple):
    """The inputs that all blocks share, besides the video tokens."""

    text: Tensor  # [B, L, C]
    text_bias: Tensor | None  # [1, L+1] attention logit bias, if the last text token represents all the padding
    time_modulation: Tensor  # [B, f, 6, C]: shift, scale and gate for the self-attention, then for the FFN
    rope_cos: Tensor  # [f*P, head width / 2], float32
    rope_sin: Tensor
    text_cache: TextCache | None = None
    text_keys_values: tuple[Tensor, Tensor] | None = None  # one block's entry of `text_cache`
    chunk_token_counts: tuple[int, ...] | None = None  # set in a causal model
    kv_cache: KeyValueCache | None = None  # holds the tokens before `first_token`, which this pass omits
    first_token: int = 0


class Modulation(NamedTuple):
    """The timestep's effect on one sublayer: `x + gate * sublayer(norm(x) * scale + shift)`. Float32 [B, f, 1, C]."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


def apply_gelu(x: Tensor) -> Tensor:
    """Apply Wan's tanh GELU. Compiled code uses the equivalent sigmoid form, which takes fewer instructions."""
    if not torch.compiler.is_compiling():
        return nn.functional.gelu(x, approximate="tanh")
    y = x.float()
    logits = y * (1 + GELU_CUBIC_COEFFICIENT * y * y) * math.sqrt(8 / math.pi)
    return (y * torch.sigmoid(logits)).to(x.dtype)


class WanBlock(nn.Module):
    """Wan's sublayers as methods. A subclass defines `compute`, which calls them and adds its own sublayers."""

    compute: Callable[..., Any]

    def __init__(self, block: DiTBlock) -> None:
        super().__init__()
        self.modulation = block.modulation
        self.self_attn = block.self_attn
        self.cross_attn = block.cross_attn
        self.norm3 = block.norm3
        self.ffn = block.ffn
        self.eps: float = block.norm1.eps
        self.recompute = False  # activation checkpointing: keep only the inputs, and rerun in the backward pass
        self.merges_padding = True  # if false, attend to all 512 text tokens
        self.set_norm_implementation(norms)

    def set_norm_implementation(self, implementation: ModuleType) -> None:
        """Use the norms of the module `norms` or `fused_norms`."""
        self.layer_norm = implementation.layer_norm
        self.rms_norm = implementation.rms_norm

    def forward(self, x: Tensor, conditioning: Conditioning, *extra_inputs: Any) -> Any:
        if conditioning.text_cache is not None:
            # The cache is filled here because FSDP gathers a block's weights only for its forward pass.
            keys_values = conditioning.text_cache.get_or_compute(self, partial(self._project_text, conditioning))
            conditioning = conditioning._replace(text_cache=None, text_keys_values=keys_values)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self.compute, x, conditioning, *extra_inputs, use_reentrant=False)
        return self.compute(x, conditioning, *extra_inputs)

    def compute_modulations(self, conditioning: Conditioning) -> tuple[Modulation, Modulation]:
        """Return the modulation of the self-attention, and that of the FFN."""
        values = (self.modulation.float() + conditioning.time_modulation).unsqueeze(2)
        attention_shift, attention_scale, attention_gate, ffn_shift, ffn_scale, ffn_gate = values.unbind(3)
        attention_modulation = Modulation(attention_shift, 1 + attention_scale, attention_gate)
        ffn_modulation = Modulation(ffn_shift, 1 + ffn_scale, ffn_gate)
        return attention_modulation, ffn_modulation

    def apply_attention_layers(self, x: Tensor, modulation: Modulation, conditioning: Conditioning) -> Tensor:
        """Apply the self-attention and the text cross-attention to x [B, f, P, C], each with its residual."""
        x = self.apply_self_attention(self.self_attn, x, modulation, conditioning)
        x, normalized = self.apply_layer_norm(self.norm3, x)
        return x + self._attend_to_text(normalized, conditioning)

    def apply_self_attention(
        self, layer: Any, x: Tensor, modulation: Modulation, conditioning: Conditioning | None = None
    ) -> Tensor:
        """Apply `layer` as a modulated self-attention, with its residual."""
        x, normalized = self.layer_norm(x, modulation.scale, modulation.shift, self.eps)
        gate = modulation.gate.to(x.dtype)
        return x + gate * self.compute_attention(layer, normalized, normalized, conditioning)

    def apply_feed_forward(self, ffn: nn.Sequential, x: Tensor, modulation: Modulation) -> Tensor:
        """Apply `ffn`, which is Linear, GELU, Linear, as a modulated sublayer, with its residual."""
        x, normalized = self.layer_norm(x, modulation.scale, modulation.shift, self.eps)
        gate = modulation.gate.to(x.dtype)
        input_projection = ffn[0]
        output_projection = ffn[2]
        return x + gate * output_projection(apply_gelu(input_projection(normalized)))

    def apply_layer_norm(self, norm: nn.LayerNorm, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return x, to be used for the residual, and `norm(x)`. The fused norm adds their gradients in one kernel."""
        return self.layer_norm(x, norm.weight, norm.bias, norm.eps)

    def compute_attention(
        self, layer: Any, x: Tensor, source: Tensor, conditioning: Conditioning | None = None
    ) -> Tensor:
        """Attend from x [B, f, P, C] to source [B, ..., C]. `layer` has Wan's q, k, v, o, norm_q and norm_k.

        Pass `conditioning` for the video's self-attention, which has RoPE and may be causal.
        """
        rope = None if conditioning is None else (conditioning.rope_cos, conditioning.rope_sin)
        query_tokens = x.flatten(1, -2)
        source_tokens = query_tokens if source is x else source.flatten(1, -2)
        queries = self.rms_norm(layer.q(query_tokens), layer.norm_q.weight, self.eps, rope)
        keys = self.rms_norm(layer.k(source_tokens), layer.norm_k.weight, self.eps, rope)
        values = layer.v(source_tokens)
        if conditioning is None or conditioning.chunk_token_counts is None:
            attended = compute_multihead_attention(queries, keys, values, layer.num_heads)
        else:
            if conditioning.kv_cache is not None:
                keys, values = conditioning.kv_cache.extend(self, conditioning.first_token, keys, values)
            attended = attend_by_chunk(queries, keys, values, layer.num_heads, conditioning.chunk_token_counts)
        return layer.o(attended).view_as(x)

    def _attend_to_text(self, x: Tensor, conditioning: Conditioning) -> Tensor:
        """Apply the text cross-attention, with the two optimizations that `text.py` describes."""
        layer = self.cross_attn
        head_count = layer.num_heads
        if conditioning.text_bias is not None and not self.merges_padding:
            return self.compute_attention(layer, x, repeat_padding(conditioning.text))

        queries = self.rms_norm(layer.q(x.flatten(1, -2)), layer.norm_q.weight, self.eps, None)
        if conditioning.text_keys_values is None:
            keys, values = self._project_text(conditioning)
        else:
            keys, values = conditioning.text_keys_values
        if not self._should_fold_values(conditioning):
            attended = compute_multihead_attention(queries, keys, values, head_count, conditioning.text_bias)
            return layer.o(attended).view_as(x)

        # With one-hot values, the fused attention kernel returns the attention weights and keeps its logits in float32.
        batch_size, key_count, _ = keys.shape
        one_hot = torch.eye(key_count, device=keys.device, dtype=keys.dtype).repeat(batch_size, 1, head_count)
        attention_weights = compute_multihead_attention(queries, keys, one_hot, head_count, conditioning.text_bias)
        return torch.baddbmm(layer.o.bias, attention_weights, values).view_as(x)

    def _should_fold_values(self, conditioning: Conditioning) -> bool:
        """Return whether folding at least halves the output projection's cost, and so is also faster than float8."""
        if conditioning.text_bias is None:
            return False
        key_count = conditioning.text_bias.shape[1]
        return 2 * key_count <= self.cross_attn.head_dim

    def _project_text(self, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        """Return the text's keys [B, L, C], and its values [B, L, C] or folded values [B, heads*L, C]."""
        layer = self.cross_attn
        text = conditioning.text
        if conditioning.text_bias is not None:
            text = repeat_padding(text, conditioning.text_bias.shape[1])
        keys = self.rms_norm(layer.k(text), layer.norm_k.weight, self.eps, None)
        values = layer.v(text)
        if self._should_fold_values(conditioning):
            values = fold_values(values, layer.o, layer.num_heads)
        return keys, values
