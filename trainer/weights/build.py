"""Building a world model from its metadata, for a new run or from a checkpoint."""

import re
from collections.abc import Container
from pathlib import Path

import torch
from diffsynth.models.wan_video_dit import WanModel

from stateplay_models.action_space import NullActionEmbedding
from stateplay_models.backbones.base import Backbone
from stateplay_models.errors import UserError
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.tokenizer.loading import TOKENIZER_PREFIX
from stateplay_models.weight_files import compute_tensor_digest, describe_shape_differences, read_trained_weights
from stateplay_models.world.explicit_state_model import ExplicitStateModel
from stateplay_models.world.latent_state_model import LatentStateWorldModel
from trainer.weights.lora import add_lora
from trainer.weights.metadata import CheckpointMetadata, require_metadata
from trainer.weights.parameters import get_named_tensors

Network = LatentStateWorldModel | ExplicitStateModel

# The names of the parameters that stay in float32. They are small tensors with values near 1, where the spacing of
# bfloat16 equals about a hundred updates, so even stochastic rounding would move them further than the gradients do.
# Wan itself runs the modulation and the time embedding in float32.
FLOAT32_PARAMETER_PATTERN = re.compile(
    r"^(time_|state_encoder|state_decoder)|(modulation|frame_positions|norm[^.]*\.(weight|bias))$"
)
DIGEST_VALUE_COUNT = 1024  # for each tensor of the DiT


def build_model(
    metadata: CheckpointMetadata,
    backbone: Backbone,
    device: torch.device,
    dtype: torch.dtype,
    skipped_names: Container[str] = (),
) -> tuple[Network, str]:
    """Return the model with the backbone's DiT weights, and the digest of those weights.

    The backbone's tensors in `skipped_names` are not read: they are NaN, for the caller to overwrite. A new run
    must call `initialize_parameters` for the added modules.
    """
    wan = backbone.open_dit()
    patch_embedding = backbone.load_patch_embedding()
    dit_digest = _compute_dit_digest(wan)
    full_precision_values = {
        name: parameter.data
        for name, parameter in wan.named_parameters()
        if FLOAT32_PARAMETER_PATTERN.search(name) and name not in skipped_names
    }
    _materialize_parameters(wan, device, dtype, skipped_names)
    with device:
        model = _construct_network(metadata, wan, patch_embedding)

    if metadata.float32_norms:
        for name, parameter in model.named_parameters():
            if FLOAT32_PARAMETER_PATTERN.search(name):
                values = full_precision_values.get(name, parameter.data)
                parameter.data = values.to(device, torch.float32, copy=True)
    if metadata.lora_rank > 0:
        add_lora(model, metadata.lora_rank, metadata.lora_target_modules)
    return model.to(device), dit_digest


def load_model(path: Path, device: torch.device, dtype: torch.dtype, backbone: Backbone | None = None) -> Network:
    """Return a trained world model, frozen and in eval mode. It needs the checkpoint and the backbone, but no cache."""
    metadata = read_world_model_metadata(path)
    unused_prefixes = (TOKENIZER_PREFIX, *metadata.disabled_prefixes)
    file_tensors = read_trained_weights(path)
    saved = {name: tensor for name, tensor in file_tensors.items() if not name.startswith(unused_prefixes)}
    model, dit_digest = build_model(metadata, backbone or metadata.open_backbone(), device, dtype, skipped_names=saved)

    names_from_backbone = model.wan_parameter_names - saved.keys()
    if names_from_backbone:
        metadata.check_dit(dit_digest, path)
    expected = {name: tensor for name, tensor in get_named_tensors(model).items() if name not in names_from_backbone}
    differences = describe_shape_differences(saved, expected)
    if differences:
        raise UserError(f"{path} does not fit the model that its metadata describes: {differences}.")

    with torch.no_grad():
        for name, tensor in saved.items():
            expected[name].copy_(tensor.to(device))
    return model.requires_grad_(False).eval()


def read_world_model_metadata(path: Path) -> CheckpointMetadata:
    """Return the metadata of a world model's checkpoint. A tokenizer or a policy raises UserError."""
    metadata = require_metadata(path)
    if metadata.dit_digest is None or path.suffix != ".safetensors":
        raise UserError(f"{path} is not a world model. Use a step-N.safetensors of stage2, joint or baseline.")
    return metadata


def _materialize_parameters(
    wan: WanModel, device: torch.device, dtype: torch.dtype, skipped_names: Container[str]
) -> None:
    """Replace the memory-mapped parameters with copies, so that training never writes to the mapped pages."""
    for name, parameter in wan.named_parameters():
        if name in skipped_names:
            parameter.data = torch.full_like(parameter, torch.nan, device=device, dtype=dtype)
        else:
            parameter.data = parameter.data.to(device, copy=True).to(dtype)


def _construct_network(metadata: CheckpointMetadata, wan: WanModel, patch_embedding: PatchEmbedding) -> Network:
    game = metadata.spec.game
    model: Network
    if metadata.is_baseline:
        model = ExplicitStateModel(wan, game.actions, len(game.state_columns))
    else:
        model = LatentStateWorldModel(
            wan, patch_embedding, game.actions, metadata.latent_state, metadata.predicts_transitions
        )
    model.chunk_frames = metadata.chunk_frames
    if metadata.null_action:
        model.null_action = NullActionEmbedding(len(model.blocks), model.dim)
    return model


def _compute_dit_digest(wan: WanModel) -> str:
    """Hash each tensor's first values, which any fine-tuning changes, in bfloat16, so that precision has no effect."""
    samples = ((name, tensor.flatten()[:DIGEST_VALUE_COUNT].bfloat16()) for name, tensor in wan.named_parameters())
    return compute_tensor_digest(samples)
