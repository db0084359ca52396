"""The Wan2.2-TI2V-5B backbone: strict loaders for its DiT, VAE and T5 text encoder.

Sizes are inferred from the tensors, so a smaller model in the same directory layout loads through the same code.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import torch
lazy from diffsynth.models.wan_video_dit import WanModel, precompute_freqs_cis_3d
lazy from diffsynth.models.wan_video_text_encoder import basic_clean, whitespace_clean
lazy from diffsynth.models.wan_video_vae import WanVideoVAE38
lazy from safetensors import SafetensorError, safe_open
lazy from tokenizers import Tokenizer
lazy from torch import Tensor, nn

from stateplay_models.backbones.base import Part, TextEncoder, VideoDecoder, VideoEncoder
from stateplay_models.backbones.wan import files as wan_files
from stateplay_models.backbones.wan import modules as wan_modules
from stateplay_models.configs import TEXT_TOKENS, WAN
from stateplay_models.errors import UserError
lazy from stateplay_models.backbones.wan.vae import WanDecoder, WanEncoder
lazy from stateplay_models.devices import get_compute_dtype
lazy from stateplay_models.patch_embedding import PatchEmbedding
lazy from stateplay_models.weight_files import compute_tensor_digest, describe_shape_differences, read_weights

QUOTED_LENGTH = 60  # characters of a prompt in a message


class WanBackbone:
    name = WAN
    default_area = 480 * 832
    has_text_encoder = True

    def __init__(self, directory: Path | None) -> None:
        self.location = str(directory or WAN)
        self._files = wan_files.WanFiles(directory)

    def find_files(self, part: Part) -> list[Path]:
        if part == "patch_embedding":
            return [self._find_patch_embedding_shard()]
        file_name = wan_files.VAE if part == "vae" else wan_files.TEXT_ENCODER
        return [self._files.find(file_name)]

    def compute_digest(self, part: Part) -> str:
        if part == "patch_embedding":
            return self.load_patch_embedding().compute_digest()
        return compute_tensor_digest(_read_tensors(self.find_files(part)).items())

    def load_patch_embedding(self) -> PatchEmbedding:
        tensors = _read_tensors(self.find_files("patch_embedding"))
        return PatchEmbedding(tensors["patch_embedding.weight"], tensors["patch_embedding.bias"])

    def open_vae(self) -> WanVideoVAE38:
        """Return DiffSynth's VAE on the CPU, in its file's dtype."""
        tensors = {f"model.{name}": tensor for name, tensor in _read_tensors(self.find_files("vae")).items()}
        vae = _load_module("VAE", lambda shapes: wan_modules.build_vae(*wan_modules.infer_vae_dims(shapes)), tensors)
        return vae.requires_grad_(False).eval()

    def load_encoder(self, device: torch.device) -> VideoEncoder:
        vae = self.open_vae()
        vae.model.decoder = nn.Identity()  # the unused half takes no device memory
        return WanEncoder(vae, device, get_compute_dtype(device))

    def load_decoder(self, device: torch.device) -> VideoDecoder:
        vae = self.open_vae()
        vae.model.encoder = nn.Identity()
        return WanDecoder(vae, device, get_compute_dtype(device))

    def load_text_encoder(self, device: torch.device) -> TextEncoder:
        encoder = self.open_text_encoder().to(device)

        @torch.no_grad()
        def encode_prompt(prompt: str) -> Tensor:
            token_ids = torch.tensor([self.tokenize(prompt)], device=device)
            return encoder(token_ids)[0].float().cpu()

        return encode_prompt

    def open_text_encoder(self) -> nn.Module:
        """Return DiffSynth's T5 encoder on the CPU, in its file's dtype."""
        tensors = _read_tensors(self.find_files("text_encoder"))
        return _load_module("T5", wan_modules.build_text_encoder, tensors).eval()

    def tokenize(self, prompt: str) -> list[int]:
        """Return at most TEXT_TOKENS token ids, as Wan does, and warn about a prompt that is truncated."""
        text = whitespace_clean(basic_clean(prompt))
        encoding = self._text_tokenizer.encode(text)
        if encoding.overflowing:
            kept_length = max(end for _, end in encoding.offsets)
            print(
                f"Wan reads {TEXT_TOKENS} tokens of a prompt. The prompt that starts with {text[:QUOTED_LENGTH]!r} is "
                f"truncated before {text[kept_length:][:QUOTED_LENGTH]!r}: the rest has no effect on the model.",
                file=sys.stderr,
            )
        return encoding.ids

    @cached_property
    def _text_tokenizer(self) -> Any:
        """Wan's tokenizer file, unmodified. transformers 5 would give unknown text T5's id, which is umT5's <s>."""
        path = self._files.find(wan_files.VOCABULARY)
        try:
            tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is corrupt ({error}). {wan_files.DOWNLOAD_HINT}") from error
        tokenizer.no_padding()
        tokenizer.enable_truncation(TEXT_TOKENS)
        return tokenizer

    def open_dit(self) -> WanModel:
        shards = list(self._files.iter_dit_shards())
        config_path = shards[0].with_name(wan_files.DIT_CONFIG)

        def build_dit(shapes: wan_modules.Shapes) -> WanModel:
            return wan_modules.build_dit(wan_modules.infer_dit_size(shapes, config_path))

        dit = _load_module("DiT", build_dit, _read_tensors(shards))
        # `freqs` is not a buffer, so loading has left it on the meta device.
        dit.freqs = precompute_freqs_cis_3d(dit.blocks[0].self_attn.head_dim)
        return dit

    def _find_patch_embedding_shard(self) -> Path:
        for shard in self._files.iter_dit_shards():
            try:
                with safe_open(shard, "numpy") as file:
                    tensor_names = file.keys()
            except SafetensorError as error:
                raise UserError(f"{shard} is corrupt ({error}). {wan_files.DOWNLOAD_HINT}") from error
            if "patch_embedding.weight" in tensor_names:
                return shard
        raise UserError(f"No DiT file of the backbone contains patch_embedding.weight. {wan_files.DOWNLOAD_HINT}")


def _read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        tensors.update(read_weights(path))
    return tensors


def _load_module[Module: nn.Module](
    label: str, build_module: Callable[[wan_modules.Shapes], Module], tensors: dict[str, Tensor]
) -> Module:
    """Build a module for the shapes of `tensors`, and assign them to it without copying. Every name must match."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    try:
        with torch.device("meta"):
            module = build_module(shapes)
        mismatches = describe_shape_differences(tensors, module.state_dict())
    except KeyError as error:
        mismatches = f"{error.args[0]} is missing"
    if mismatches:
        raise UserError(
            f"The backbone's {label} files are incomplete or belong to another model: {mismatches}. "
            + wan_files.DOWNLOAD_HINT
        )
    module.load_state_dict(tensors, assign=True)
    return module
