"""Replaying a module's many small kernels as one CUDA graph for the forward pass, and one for the backward pass."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.speed.self_check import draw_output_gradients, perturb_tensor, verify_compiled_results

CHECK_WEIGHT_SCALE = 1.25


class _FlatModule:
    """A module as a function of one flat tensor of its trainable parameters.

    The graph takes that tensor as an input, so that it never holds the real parameters' autograd nodes.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]

    def flatten_parameters(self) -> Tensor:
        return torch.cat([parameter.flatten() for parameter in self.parameters.values()])

    def run_forward(self, flat_weights: Tensor, *inputs: Tensor) -> Any:
        weights = {}
        for (name, parameter), values in zip(self.parameters.items(), flat_weights.split(self.sizes), strict=True):
            weights[name] = values.view_as(parameter)
        return torch.func.functional_call(self.module, weights, inputs)

    def compute_outputs_and_gradients(
        self, forward: Callable[..., Any], flat_weights: Tensor, inputs: list[Tensor]
    ) -> list[Tensor]:
        """Return copies, because a graph overwrites its outputs and gradients when it is replayed."""
        flat_weights = flat_weights.detach().requires_grad_()
        outputs = list(forward(flat_weights, *inputs))
        (flat_gradient,) = torch.autograd.grad(outputs, flat_weights, draw_output_gradients(outputs))
        output_copies = [output.detach().clone() for output in outputs]
        return [*output_copies, *flat_gradient.clone().split(self.sizes)]


def capture_training_pass(
    module: nn.Module, *inputs: Tensor, capture: Callable[..., Any] = torch.cuda.make_graphed_callables
) -> bool:
    """Replace the module's training pass with a CUDA graph if that matches eager mode, and return whether it does.

    In training, the module then accepts only inputs with the shapes of `inputs`, and computes no gradient for them.
    """
    flat_module = _FlatModule(module)
    if not flat_module.parameters:
        return False

    # The check uses other weights and inputs than the capture, to detect a graph that ignores its arguments.
    check_weights = flat_module.flatten_parameters().detach() * CHECK_WEIGHT_SCALE
    check_inputs = [1 - x for x in inputs]
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about the warm-up's side stream
            capture_weights = flat_module.flatten_parameters().detach().requires_grad_()
            capture_inputs = [x.clone() for x in inputs]
            graphed_forward = capture(flat_module.run_forward, (capture_weights, *capture_inputs))
        actual = flat_module.compute_outputs_and_gradients(graphed_forward, check_weights, check_inputs)
    except RuntimeError as error:
        print(f"Running the rollout without a CUDA graph, and slower: {str(error).splitlines()[0]}", file=sys.stderr)
        return False
    expected = flat_module.compute_outputs_and_gradients(flat_module.run_forward, check_weights, check_inputs)
    perturbed_weights = perturb_tensor(check_weights)
    perturbed = flat_module.compute_outputs_and_gradients(flat_module.run_forward, perturbed_weights, check_inputs)
    if not verify_compiled_results("the rollout", actual, expected, perturbed):
        return False

    eager_forward = module.forward

    def forward(*step_inputs: Tensor) -> Any:
        if not (module.training and torch.is_grad_enabled()):
            return eager_forward(*step_inputs)
        flat_weights = flat_module.flatten_parameters()
        # The graph reuses its gradient's memory, so gradient accumulation needs a copy.
        flat_weights.register_hook(torch.clone)
        return graphed_forward(flat_weights, *step_inputs)

    module.forward = forward
    return True
