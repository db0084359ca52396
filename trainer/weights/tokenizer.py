"""A run's tokenizer: either loaded and validated against the cache, or new and calibrated on it."""

import torch
from torch import Tensor

from cache.reader import ClipDataset
from stateplay_models.configs import TokenizerConfig
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.loading import TOKENIZER_PREFIX, load_tokenizer
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from trainer.data.dataset import RunData
from trainer.data.order import derive_seed
from trainer.data.split import select_evenly_spaced
from trainer.weights.initialization import initialize_parameters
from trainer.weights.settings import TOKENIZER_FLAG_PREFIX, ModelSettings

CALIBRATION_CLIP_COUNT = 64


def make_tokenizer(settings: ModelSettings, data: RunData) -> GameTransitionTokenizer:
    """Return the tokenizer of --tokenizer, or a new one, on the training device and with gradients enabled."""
    sizes = settings.get_config_arguments(TOKENIZER_FLAG_PREFIX, TokenizerConfig)
    config = TokenizerConfig(visual_dim=data.clips.token_width, grid=data.clips.spec.grid, **sizes)
    if settings.transition_vocab_size not in (None, config.vocab_size):
        raise UserError(
            f"--transition_vocab_size {settings.transition_vocab_size} is not {config.vocab_size}, "
            "the product of --transition_tokenizer_fsq_levels. Omit it."
        )
    if settings.transition_tokenizer_ckpt:
        tokenizer = load_tokenizer(settings.transition_tokenizer_ckpt, config)
        check_trained_on(tokenizer, data.clips)
    else:
        tokenizer = _create_tokenizer(config, data)
    return tokenizer.to(data.ranks.device).requires_grad_()


def check_trained_on(tokenizer: GameTransitionTokenizer, clips: ClipDataset) -> None:
    """Raise UserError if the tokenizer was trained on clips of another shape, VAE or patch embedding."""
    trained_hash, *trained_shape = tokenizer.trained_on.tolist()
    cache_hash, *cache_shape = _compute_cache_signature(clips).tolist()
    remedy = f"Run stage1 on {clips.location}."
    if trained_shape != cache_shape:
        raise UserError(
            f"The tokenizer was trained on clips of {_format_shape(trained_shape)} (frames × height × width), "
            f"not the cache's {_format_shape(cache_shape)}. {remedy}"
        )
    if trained_hash != cache_hash:
        raise UserError(f"The tokenizer was trained on another patch embedding or VAE than the cache's. {remedy}")


def _create_tokenizer(config: TokenizerConfig, data: RunData) -> GameTransitionTokenizer:
    tokenizer = GameTransitionTokenizer(config)
    initialize_parameters(tokenizer, data.settings.seed, TOKENIZER_PREFIX)
    tokenizer.trained_on.copy_(_compute_cache_signature(data.clips))

    device = data.ranks.device
    embed = data.clips.load_patch_embedding().to(device)
    clip_indices = select_evenly_spaced(data.split.train, CALIBRATION_CLIP_COUNT)
    clip_latents = (data.read_field("input_latents", [index]).to(device) for index in clip_indices)
    clip_tokens = (embed(latents)[0] for latents in clip_latents)
    tokenizer.calibrate_scales(clip_tokens, data.clips.spec.latent_frames)
    return tokenizer


def _compute_cache_signature(clips: ClipDataset) -> Tensor:
    """Return the value of the `trained_on` buffer for a tokenizer of this cache."""
    backbone_hash = derive_seed(clips.backbone_digests["vae"], clips.backbone_digests["patch_embedding"])
    return torch.tensor([backbone_hash, clips.spec.num_frames, clips.spec.height, clips.spec.width])


def _format_shape(shape: list[int]) -> str:
    return "×".join(map(str, shape))
