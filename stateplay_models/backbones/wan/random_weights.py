"""Writing a Wan model of any size with random weights, for tests and for benchmarks without the real files."""

import json
import string
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
lazy from diffsynth.models.wan_video_text_encoder import WanTextEncoder
lazy from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
lazy from transformers import PreTrainedTokenizerFast

from stateplay_models.backbones.wan import files as wan_files
from stateplay_models.backbones.wan.modules import DiTSize, build_dit, build_vae

MINIATURE_DIT_SIZE = DiTSize(dim=96, ffn_dim=128, num_heads=2, num_layers=2, text_dim=32)
ZERO_REPLACEMENT_STD = 0.02


def write_random_wan(
    directory: Path, size: DiTSize = MINIATURE_DIT_SIZE, vae_dims: tuple[int, int] = (8, 8), device: str = "cpu"
) -> Path:
    """Write a DiT, a VAE and a T5 to `directory` in Wan's layout, and return it.

    T5 always has one narrow layer, because only its output width affects the other parts.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        dit_weights = _create_weights(lambda: build_dit(size), device)
        _write_dit_shards(directory, dit_weights)

        vae_weights = _create_weights(lambda: build_vae(*vae_dims).model, device)
        torch.save(vae_weights, directory / wan_files.VAE)

        vocab_size = _write_text_tokenizer(directory / wan_files.TEXT_TOKENIZER)
        t5_weights = _create_weights(
            lambda: WanTextEncoder(vocab_size, size.text_dim, dim_attn=32, dim_ffn=64, num_heads=2, num_layers=1),
            device,
        )
        torch.save(t5_weights, directory / wan_files.TEXT_ENCODER)
    (directory / wan_files.DIT_CONFIG).write_text(json.dumps(asdict(size)))
    return directory


def _create_weights(build_module: Callable[[], nn.Module], device: str) -> dict[str, Tensor]:
    """Initialize a module on `device`, and return its state dict on the CPU."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device):
        state_dict = build_module().state_dict()
    weights = {}
    for name, tensor in state_dict.items():
        if not tensor.any():  # a zero-initialized layer would hide errors in the layers before it
            tensor = torch.randn_like(tensor) * ZERO_REPLACEMENT_STD
        weights[name] = tensor.to(dtype).cpu()
    return weights


def _write_dit_shards(directory: Path, weights: dict[str, Tensor]) -> None:
    items = list(weights.items())
    shard_count = len(wan_files.DIT_SHARDS)
    for shard_index, file_name in enumerate(wan_files.DIT_SHARDS):
        start = len(items) * shard_index // shard_count
        stop = len(items) * (shard_index + 1) // shard_count
        save_file(dict(items[start:stop]), directory / file_name)


def _write_text_tokenizer(directory: Path) -> int:
    """Write a character-level tokenizer that appends </s>, as T5's does. Return the vocabulary size."""
    vocab = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    wrapped.save_pretrained(directory)
    return len(vocab)
