"""Initial weights that depend only on the run's seed and each tensor's name.

Constructors draw from the global generator, so adding or removing one module would change every later one.
"""

import torch
from torch import Tensor, nn

from stateplay_models.layers import LEARNED_TOKEN_STD, GridPositions
from trainer.data.order import derive_seed
from trainer.weights.parameters import get_backbone_names, remove_peft_wrapper

LEARNED_TOKEN_NAMES = ("queries", "slots", "frame_positions")
XAVIER_PREFIX = "action_embedders."


@torch.no_grad()
def initialize_parameters(model: nn.Module, seed: int, prefix: str = "") -> None:
    """Redraw each randomly initialized parameter from its constructor's distribution.

    Backbone parameters, and those that start as all zeros or all ones, keep their values. `prefix` is the
    prefix of the model's tensor names in a checkpoint.
    """
    pretrained_names = get_backbone_names(model)
    for name, parameter in model.named_parameters():
        checkpoint_name = prefix + remove_peft_wrapper(name)
        if checkpoint_name in pretrained_names or _is_constant(parameter):
            continue
        module = model.get_submodule(name.rpartition(".")[0])
        generator = torch.Generator().manual_seed(derive_seed(seed, "initial weights", checkpoint_name))
        parameter.copy_(_draw_values(checkpoint_name, parameter.shape, module, generator))


def _is_constant(parameter: Tensor) -> bool:
    return bool((parameter == 0).all() or (parameter == 1).all())


def _draw_values(name: str, shape: torch.Size, module: nn.Module, generator: torch.Generator) -> Tensor:
    """Draw in float32 on the CPU, so that the values do not depend on the device, the precision or the sharding."""
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    if name.startswith(XAVIER_PREFIX):
        return nn.init.xavier_normal_(values, generator=generator)
    if isinstance(module, nn.Linear):  # torch's default for weight and bias, and peft's for lora_A
        bound = module.in_features**-0.5
        return values.uniform_(-bound, bound, generator=generator)
    if isinstance(module, GridPositions):
        return values.normal_(std=GridPositions.WEIGHT_STD, generator=generator)
    if name.endswith(LEARNED_TOKEN_NAMES):
        return values.normal_(std=LEARNED_TOKEN_STD, generator=generator)
    raise NotImplementedError(f"Add the initial distribution of {name} ({type(module).__name__}) to _draw_values.")
