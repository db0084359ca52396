"""The baseline against one training step of StatePlay's own code, kept as numbers in tests/reference."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from diffsynth.core.loader.file import hash_state_dict_keys
from diffsynth.models.wan_video_dit import WanModel
from safetensors.torch import load_file

from stateplay_models import ExplicitStateModel
from stateplay_models.action_space import ActionSpace
from stateplay_models.backbones.wan.modules import DiTSize, build_dit
from stateplay_models.world.explicit_state_model import sample_state
from trainer.data.timesteps import Timesteps
from trainer.data.video_batches import BaselineBatch
from trainer.objectives.explicit_state import ExplicitStateObjective

REFERENCE = Path(__file__).parents[2] / "reference"
DESCRIPTION = json.loads((REFERENCE / "baseline_step.json").read_text())


def create_reference_weight(name, shape):
    x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    x = 0.1 * x + name.endswith("weight") if len(shape) == 1 else x / math.sqrt(math.prod(shape[1:]))
    return torch.from_numpy(x).float()


def test_one_step_matches_stateplay():
    step, arguments = load_file(REFERENCE / "baseline_step.safetensors"), dict(DESCRIPTION["model"])
    sizes = arguments.pop("num_buttons"), arguments.pop("state_dim")
    model = ExplicitStateModel(WanModel(**arguments), ActionSpace(("",) * sizes[0]), sizes[1])
    model.load_state_dict(
        {name: create_reference_weight(name, shape) for name, shape in DESCRIPTION["tensors"].items()}
    )

    timestep, sigma, weight = Timesteps().sample_uniform([(DESCRIPTION["timestep_index"] + 0.5) / 1000])
    noised = torch.tensor([[0.0, 1, 1, 1, 1]])
    batch = BaselineBatch(
        **{name: step[name] for name in ("input_latents", "noise", "state_noise")},
        actions=step["keyboard_action"],
        timestep=timestep * noised,
        sigma=sigma * noised,
        loss_mask=noised,
        loss_weight=weight,
        has_actions=torch.ones(1),
        context=step["context"],
        action_binned=model.actions.adaptive_pool(step["keyboard_action"][0], 5)[None],
        clean_state=sample_state(step["state"][0], 5, "end")[None],
    )
    actual = {"timestep": timestep, "action_binned": batch.action_binned, "clean_state": batch.clean_state}
    model.register_forward_hook(lambda _, __, output: actual.update(output))
    losses = ExplicitStateObjective(model)(batch)
    actual |= {"loss_video": losses["video_loss"][None], "loss_state": losses["state_loss"][None]}
    torch.testing.assert_close(actual, {name: step[name] for name in actual}, atol=1e-4, rtol=0)


def test_the_full_size_baseline_has_stateplays_tensors():
    full = DESCRIPTION["full_size"]
    with torch.device("meta"):
        model = ExplicitStateModel(build_dit(DiTSize()), ActionSpace(("",) * full["num_buttons"]), full["state_dim"])
    assert sum(parameter.numel() for parameter in model.parameters()) == full["parameters"] == 5_758_734_543
    assert hash_state_dict_keys(model.state_dict()) == full["key_hash"]
