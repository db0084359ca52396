"""torch.compile for the DiT's blocks and for Stage 1's training pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stateplay_models.devices import can_compile
from stateplay_models.dit import norms
from stateplay_models.tokenizer.model import compute_training_loss
from trainer.speed.attention import check_merged_padding
from trainer.speed.self_check import draw_output_gradients, perturb_tensor, verify_compiled_results
lazy from stateplay_models.dit import fused_norms
lazy from trainer.speed.float8 import check_float8_casts, convert_to_float8

# Just below 1, the compiler recomputes norms and activations, which are cheap. Far below, it recomputes attention.
ACTIVATION_MEMORY_BUDGET = 0.95
ZERO_REPLACEMENT_STD = 0.02


def compile_blocks(blocks: Sequence[Any], device: torch.device, float8: bool = False) -> None:
    """Enable, in place, each optimization of the DiT's `blocks` that `device` supports."""
    if not blocks:
        return
    cross_attention = blocks[0].cross_attn
    if not check_merged_padding(device, cross_attention.num_heads, cross_attention.head_dim):
        for block in blocks:
            block.merges_padding = False
    if not can_compile(device):
        return
    if float8:
        check_float8_casts(device)
        for block in blocks:
            convert_to_float8(block)
    CompiledBlocks(blocks)  # installs itself in each block


def compile_tokenizer_pass(
    eager_pass: Callable[..., Any], model: nn.Module, clips: Tensor, dtype: torch.dtype, backend: Any = "inductor"
) -> Callable[..., Any]:
    """Return the compiled pass if its loss and gradients on `clips` match those of `eager_pass`, else `eager_pass`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def compute_loss_and_gradients(
        training_pass: Callable[..., Any], batches: Sequence[Tensor], precision: torch.dtype
    ) -> list[Tensor]:
        totals = [torch.zeros((), device=clips.device), *map(torch.zeros_like, parameters)]
        for batch in batches:
            with torch.autocast(clips.device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
                output = training_pass(batch)
            loss = (compute_training_loss(output, "root") + compute_training_loss(output, "squared")) / len(batches)
            torch._foreach_add_(totals, [loss.detach(), *torch.autograd.grad(loss, parameters)])
        return totals

    compiled_pass = torch.compile(eager_pass, dynamic=False, backend=backend)
    actual = compute_loss_and_gradients(compiled_pass, [clips], dtype)
    single_clips = clips.split(1)  # so that the check needs no more memory than training
    expected = compute_loss_and_gradients(eager_pass, single_clips, dtype)
    expected_float32 = compute_loss_and_gradients(eager_pass, single_clips, torch.float32)
    is_correct = verify_compiled_results("the tokenizer", actual, expected, expected_float32)
    return compiled_pass if is_correct else eager_pass


class CompiledBlocks:
    """Replaces each block's `compute` with a compiled one. All blocks share one graph.

    FSDP's hooks and activation checkpointing stay outside that graph. The first call with each input signature is
    compared with eager mode on all 512 text tokens, and after a mismatch all blocks run eagerly.
    """

    def __init__(self, blocks: Sequence[Any], backend: Any = "inductor") -> None:
        torch._functorch.config.activation_memory_budget = ACTIVATION_MEMORY_BUDGET
        torch._dynamo.config.optimize_ddp = False  # a graph is already one block, so DDP overlaps without splitting it
        self.is_enabled = True
        self._blocks = blocks
        self._fused_norms = fused_norms
        self._can_merge_padding = blocks[0].merges_padding
        self._checked_signatures: set[tuple[Any, ...]] = set()
        for block in blocks:
            self._set_fast_path(block, enabled=True)
            compiled = torch.compile(block.compute, dynamic=False, backend=backend)
            block.compute = partial(self._run_block, block, block.compute, compiled)

    def _run_block(self, block: Any, eager: Callable[..., Any], compiled: Callable[..., Any], *inputs: Any) -> Any:
        x, conditioning = inputs[:2]
        # With a key-value cache, the keys grow with every chunk, and each new length would be compiled again.
        fast = compiled if conditioning.kv_cache is None else eager
        has_cached_text = conditioning.text_keys_values is not None
        signature = (torch.is_grad_enabled(), x.shape, conditioning.text.shape, has_cached_text)
        if self.is_enabled and signature not in self._checked_signatures:
            self._checked_signatures.add(signature)
            self._check_fast_path(block, eager, fast, inputs)
        if self.is_enabled:
            return fast(*inputs)
        return eager(*inputs)

    def _check_fast_path(self, block: Any, eager: Callable[..., Any], fast: Callable[..., Any], inputs: Any) -> None:
        with _randomize_zero_parameters(block):
            actual = _compute_outputs_and_gradients(block, fast, inputs)
            self._set_fast_path(block, enabled=False)
            perturbed_inputs = tree_map_only(Tensor, perturb_tensor, inputs)
            expected = _compute_outputs_and_gradients(block, eager, inputs)
            perturbed = _compute_outputs_and_gradients(block, eager, perturbed_inputs)
            self._set_fast_path(block, enabled=True)
        self.is_enabled = verify_compiled_results("the blocks", actual, expected, perturbed)
        if not self.is_enabled:
            for other_block in self._blocks:
                self._set_fast_path(other_block, enabled=False)

    def _set_fast_path(self, block: Any, enabled: bool) -> None:
        block.set_norm_implementation(self._fused_norms if enabled else norms)
        block.merges_padding = enabled and self._can_merge_padding


@contextmanager
def _randomize_zero_parameters(block: Any) -> Iterator[None]:
    """Temporarily fill all-zero parameters, which would make the gradients of earlier layers zero in the check."""
    zero_weights = [parameter.data for parameter in block.parameters() if not parameter.any()]
    for weight in zero_weights:
        weight.normal_(std=ZERO_REPLACEMENT_STD, generator=torch.Generator(weight.device).manual_seed(2))
    try:
        yield
    finally:
        for weight in zero_weights:
            weight.zero_()


def _compute_outputs_and_gradients(block: Any, compute: Callable[..., Any], inputs: Any) -> list[Tensor]:
    """Return the outputs and, in training, all gradients, without changing the caller's autograd graph."""
    inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    if not torch.is_grad_enabled():
        return tree_leaves(compute(*inputs))
    # These hooks override those of activation checkpointing, which must not record this extra pass.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        outputs = tree_leaves(compute(*inputs))
    leaves = [*tree_leaves(inputs), *block.parameters()]
    differentiable_leaves = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    gradients = torch.autograd.grad(outputs, differentiable_leaves, draw_output_gradients(outputs))
    detached_outputs = [output.detach() for output in outputs]
    return [*detached_outputs, *gradients]
