"""LoRA on Wan's linear layers, through peft. The modules that the world models add to Wan still train in full."""

import re

from torch import nn
lazy from peft import LoraConfig, inject_adapter_in_model

from stateplay_models.dit.model import VideoDiT
from stateplay_models.errors import UserError
from trainer.weights.parameters import get_named_tensors

FIRST_BLOCK_PREFIX = "blocks.0."


def add_lora(model: VideoDiT, rank: int, targets: tuple[str, ...]) -> None:
    """Add adapters to the linear layers of Wan's blocks whose names end in one of `targets`, and freeze Wan."""
    # peft gets full names, because it would match a bare `q` in the added attention layers too.
    pattern = "|".join(map(re.escape, _find_target_layers(model, targets)))
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), model)
    for name, tensor in get_named_tensors(model).items():
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(name not in model.wan_parameter_names)


def _find_target_layers(model: VideoDiT, targets: tuple[str, ...]) -> list[str]:
    wan_layers = [
        name
        for name, module in model.blocks.named_modules(prefix="blocks")
        if isinstance(module, nn.Linear) and f"{name}.weight" in model.wan_parameter_names
    ]
    target_layers = []
    for target in targets:
        matches = [name for name in wan_layers if name == target or name.endswith(f".{target}")]
        if not matches:
            first_block_layers = [name for name in wan_layers if name.startswith(FIRST_BLOCK_PREFIX)]
            choices = ", ".join(name.removeprefix(FIRST_BLOCK_PREFIX) for name in first_block_layers)
            raise UserError(f"--lora_target_modules {target} matches none of a Wan block's linear layers: {choices}.")
        target_layers += matches
    return target_layers
