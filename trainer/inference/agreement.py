"""Measuring how closely this project's VAE, T5 and DiT agree with DiffSynth's.

The reference is always DiffSynth in float32. DiffSynth's own error in the working precision is reported for scale.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from diffsynth.models.wan_video_dit import AttentionModule, WanModel, flash_attention
from diffsynth.pipelines.wan_video import model_fn_wan_video
from torch import Tensor

from cache.game import SF3
from stateplay_models.backbones.base import Backbone
from stateplay_models.backbones.wan.backbone import WanBackbone
from stateplay_models.backbones.wan.vae import WanEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, TEXT_TOKENS, LatentStateConfig
from stateplay_models.devices import get_compute_dtype
from stateplay_models.dit.text import pad_context
from stateplay_models.world.latent_state_model import LatentStateWorldModel
from trainer.data.timesteps import TRAINING_TIMESTEPS
from trainer.speed.compile import compile_blocks
from trainer.weights.build import FLOAT32_PARAMETER_PATTERN

TIMESTEP = 640.0  # exact in bfloat16, to which DiffSynth rounds it


class Errors(NamedTuple):
    """Relative errors against DiffSynth in float32. The field names are keys in the benchmark's results."""

    ours: float  # of this project's implementation
    peer: float  # of DiffSynth in the same precision


class _DiTResult(NamedTuple):
    prediction: Tensor
    gradients: list[Tensor]  # of Wan's parameters; empty unless requested


class _TorchAttention(AttentionModule):
    """DiffSynth's attention on torch's own kernel, which supports every dtype and device."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash_attention(q, k, v, self.num_heads, compatibility_mode=True)


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of the difference, divided by that of `expected`."""
    difference = actual.to(expected.device, torch.float32) - expected.float()
    return (difference.norm() / expected.float().norm()).item()


@torch.no_grad()
def compare_latents(backbone: Backbone, frames: Tensor, latents: Tensor, device: torch.device) -> Errors:
    """Compare `latents` [48, f, H/16, W/16] with DiffSynth's encoding of `frames`, uint8 [T, H, W, 3]."""
    video = frames.to(device).permute(3, 0, 1, 2)[None] / 127.5 - 1
    vae = cast(WanEncoder, backbone.load_encoder(torch.device("cpu"))).vae

    def encode_video(dtype: torch.dtype) -> Tensor:
        return vae.to(device, dtype).single_encode(video.to(dtype), device)[0]

    expected = encode_video(torch.float32)
    rounded = encode_video(get_compute_dtype(device))
    return Errors(compute_relative_error(latents, expected), compute_relative_error(rounded, expected))


@torch.no_grad()
def compare_prompt(backbone: WanBackbone, prompt: str, embedding: Tensor, device: torch.device) -> Errors:
    """Compare `embedding` [L, D] with DiffSynth's, which pads `prompt` to 512 tokens and masks the padding."""
    token_ids = torch.tensor([backbone.tokenize(prompt)], device=device)
    token_count = token_ids.shape[1]
    padding = (0, TEXT_TOKENS - token_count)
    padded_ids = F.pad(token_ids, padding)
    mask = F.pad(torch.ones_like(token_ids), padding)
    encoder = backbone.open_text_encoder().to(device)
    rounded = encoder(padded_ids, mask)[0, :token_count]
    expected = encoder.float()(padded_ids, mask)[0, :token_count]
    error = compute_relative_error(embedding, expected) if embedding.shape == expected.shape else torch.inf
    return Errors(error, compute_relative_error(rounded, expected))


def compare_dit(
    backbone: Backbone, latents: Tensor, context: Tensor, device: torch.device, gradients: bool = False
) -> dict[str, Errors]:
    """Compare an untrained world model, with all fast paths on, with DiffSynth's DiT.

    `latents` is [48, f, H, W], and `context` a prompt's embedding [L, D]. Returns the errors of the prediction and,
    if `gradients`, of the gradients.
    """
    dtype = get_compute_dtype(device)
    clean = latents[None].float().to(device)
    context = context[None].to(device, dtype)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(device)
    timestep = torch.tensor([TIMESTEP], device=device)
    noised = clean.lerp(noise, TIMESTEP / TRAINING_TIMESTEPS)
    noisy = torch.cat([clean[:, :, :1], noised[:, :, 1:]], 2).to(dtype)
    wan = backbone.open_dit().to(device, dtype)
    _use_torch_attention(wan)
    parameters = list(wan.parameters())

    def predict_with_diffsynth(precision: torch.dtype) -> Tensor:
        return model_fn_wan_video(
            wan.to(precision),
            latents=noisy.to(precision),
            timestep=timestep.to(precision),
            context=pad_context(context).to(precision),
            fuse_vae_embedding_in_latents=True,
            use_gradient_checkpointing=gradients,
        )

    def predict_with_world_model() -> Tensor:
        latent_frames = clean.shape[2]
        model = _build_world_model(backbone, wan, latent_frames, device)
        actions = torch.ones(1, FRAMES_PER_LATENT_FRAME * (latent_frames - 1) + 1, model.actions.size, device=device)
        return model(noisy, timestep, context, actions)["pred_video"]

    def run_dit(predict: Callable[[], Tensor]) -> _DiTResult:
        with torch.set_grad_enabled(gradients):
            prediction = predict()
            loss = (prediction.float() - (noise - clean))[:, :, 1:].square().mean()
        parameter_gradients = torch.autograd.grad(loss, parameters) if gradients else ()
        return _DiTResult(prediction.detach(), [gradient.to(dtype) for gradient in parameter_gradients])

    expected = run_dit(lambda: predict_with_diffsynth(torch.float32))
    rounding_errors = _measure_errors(run_dit(lambda: predict_with_diffsynth(dtype)), expected)
    errors = _measure_errors(run_dit(predict_with_world_model), expected)
    return {name: Errors(error, rounding_errors[name]) for name, error in errors.items()}


def _use_torch_attention(wan: WanModel) -> None:
    """Keep `wan` from calling FlashAttention or SageAttention, which DiffSynth prefers wherever they are installed.

    They reject float32 and CPU tensors, and SageAttention's quantization error would widen the check's tolerance.
    """
    for block in wan.blocks:
        for layer in (block.self_attn, block.cross_attn):
            layer.attn = _TorchAttention(layer.num_heads)


def _build_world_model(
    backbone: Backbone, wan: WanModel, latent_frames: int, device: torch.device
) -> LatentStateWorldModel:
    """Return a world model that shares the parameters of `wan`, in the precisions that training uses."""
    patch_embedding = backbone.load_patch_embedding().to(device)
    config = LatentStateConfig(wan.dim, max_frames=latent_frames)
    with device:
        model = LatentStateWorldModel(wan, patch_embedding, SF3.actions, config)
    for name, parameter in model.named_parameters():
        if FLOAT32_PARAMETER_PATTERN.search(name):
            parameter.data = parameter.data.float()
    compile_blocks(list(model.blocks), device)
    return model


def _measure_errors(actual: _DiTResult, expected: _DiTResult) -> dict[str, float]:
    errors = {"prediction": compute_relative_error(actual.prediction, expected.prediction)}
    if not expected.gradients:
        return errors
    pairs = zip(actual.gradients, expected.gradients, strict=True)
    difference_norms = torch.tensor([(gradient.float() - reference).norm() for gradient, reference in pairs])
    expected_norms = torch.tensor([reference.float().norm() for reference in expected.gradients])
    is_matrix = torch.tensor([reference.dim() == 2 for reference in expected.gradients])
    errors["gradients"] = (difference_norms.norm() / expected_norms.norm()).item()
    errors["worst matrix's gradient"] = (difference_norms / expected_norms)[is_matrix].max().item()
    return errors
