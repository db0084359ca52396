"""Small world models on the miniature Wan backbone, and inputs for them."""

import torch

from stateplay_models import ExplicitStateModel, LatentStateConfig, LatentStateWorldModel, open_backbone
from stateplay_models.action_space import ActionSpace
from trainer.inference.baseline_rollout import BaselineRollout
from trainer.inference.rollout import Rollout
from trainer.inference.settings import SamplerSettings

ACTIONS = ActionSpace(("LEFT", "RIGHT", "JUMP"))
CPU = torch.device("cpu")
CONFIG = LatentStateConfig(visual_dim=96, num_buttons=3, grid=(2, 3), dim=32, num_heads=4)


def load_reference_wan(wan_directory):
    """Load DiffSynth's own DiT, as the reference."""
    return open_backbone(str(wan_directory)).open_dit()


def build_world_model(wan_directory, config=CONFIG):
    patch_embedding = open_backbone(str(wan_directory)).load_patch_embedding()
    return LatentStateWorldModel(load_reference_wan(wan_directory), patch_embedding, ACTIONS, config)


def build_baseline_model(wan_directory):
    return ExplicitStateModel(load_reference_wan(wan_directory), ACTIONS, state_dim=2)


def generate_window(model, starts, actions, **sampler_flags):
    """Return the chunk that a whole-clip model generates from `actions` [B, 8, N]."""
    settings = SamplerSettings(**sampler_flags)
    if isinstance(model, ExplicitStateModel):
        return BaselineRollout(model, starts, 3, settings, state_sampling="end").step(actions)
    return Rollout(model, starts, 3, settings).step(actions)


@torch.no_grad()
def randomize_zero_parameters(model):
    """Randomize every parameter that is initialized to zero, as training would, and return `model`."""
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(std=0.1)
    return model


def create_model_inputs(batch=1, slots=3):
    """Return random latents, timesteps, a padded text context and buttons."""
    context = torch.nn.functional.pad(torch.randn(batch, 7, 32), (0, 0, 0, 505))
    buttons = torch.randint(2, (batch, 4 * slots - 3, 3)).float()
    latents = torch.randn(batch, 48, slots, 4, 6)
    timestep = torch.rand(batch) * 1000
    return latents, timestep, context, buttons
