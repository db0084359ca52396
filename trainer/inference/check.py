"""The `check` command: compare a cache and this project's models with DiffSynth, on the user's weights and clips."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cache import open_cache
from cache.clip_names import resolve_clip
from cache.inspection.source_frames import read_source_frames
from cache.io.output_images import require_replaceable_image, write_image
from cache.reader import ClipDataset
from stateplay_models.backbones import open_backbone
from stateplay_models.backbones.base import Backbone
from stateplay_models.backbones.wan.backbone import WanBackbone
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.devices import describe_device, select_device
from stateplay_models.errors import UserError
from trainer.data.split import select_evenly_spaced
from trainer.inference.agreement import Errors, compare_dit, compare_latents, compare_prompt, compute_relative_error
from trainer.inference.settings import CheckSettings

MAX_SCANNED_CLIPS = 64
SHOWN_FRAME_COUNT = 5
MIN_FLOAT16_HEADROOM = 8
# A component passes if its error is within this multiple of DiffSynth's own rounding error, or within its minimum
# tolerance. The minimums allow for a cache, which is float16 and may have been encoded in bfloat16.
ROUNDING_ERROR_MULTIPLE = 2
MIN_TOLERANCES = {"VAE": 0.02, "T5": 0.02, "DiT": 1e-3}


def check(settings: CheckSettings) -> None:
    clips = open_cache(settings.cache)
    device = select_device(settings.device)
    clip_index = resolve_clip(clips, settings.clip)
    require_replaceable_image(Path(settings.output))
    print(describe_device(device, settings.device, clips.backbone_name, clips.token_width))
    backbone = open_backbone(settings.backbone or clips.backbone_location)
    source_frames = read_source_frames(clips, clip_index).frames

    failures = []
    for name, errors in _compare_components(clips, clip_index, backbone, source_frames, device):
        passed = errors.ours <= max(MIN_TOLERANCES[name], ROUNDING_ERROR_MULTIPLE * errors.peer)
        _print_result(
            f"{name}: relative error {errors.ours:.2e} against DiffSynth in float32, "
            f"whose own rounding gives {errors.peer:.2e}",
            passed,
        )
        if not passed:
            failures.append(name)
        torch.cuda.empty_cache()

    for name, max_magnitude in _find_max_magnitudes(clips).items():
        headroom = torch.finfo(torch.float16).max / max(max_magnitude, 1e-9)
        passed = headroom >= MIN_FLOAT16_HEADROOM
        message = f"float16 headroom of the {name}: {headroom:,.0f}x, at a largest value of {max_magnitude:.4g}"
        _print_result(message, passed)
        if not passed:
            failures.append(f"float16 for the {name}")

    decoded_frames = backbone.load_decoder(device).decode(clips[clip_index]["input_latents"])
    _write_comparison_image(Path(settings.output), source_frames, decoded_frames)
    if failures:
        raise UserError(
            f"The check failed for {', '.join(failures)}. Make sure that --backbone is the cache's, and try again with "
            "TORCH_COMPILE_DISABLE=1. Do not train on this setup until it passes."
        )


def _print_result(message: str, passed: bool) -> None:
    print(f"{message}: {'ok' if passed else 'FAILED'}", flush=True)


def _compare_components(
    clips: ClipDataset, clip_index: int, backbone: Backbone, frames: Tensor, device: torch.device
) -> Iterator[tuple[str, Errors]]:
    """Yield each component's name and errors. Only one component is in memory at a time."""
    clip = clips[clip_index]
    latents = clip["input_latents"]
    prompt_embedding = clips.read_prompt_embedding(clip["prompt"])
    if isinstance(backbone, WanBackbone) and prompt_embedding is not None:
        yield "VAE", compare_latents(backbone, frames, latents, device)
        yield "T5", compare_prompt(backbone, clip["prompt"], prompt_embedding, device)
    else:  # DiffSynth lacks this backbone's encoder, so the cache is compared with a new encoding
        expected_latents = backbone.load_encoder(device).encode(frames)
        yield "VAE", Errors(compute_relative_error(latents, expected_latents), 0.0)
        prompt_embedding = torch.eye(2, backbone.open_dit().text_embedding[0].in_features)
    yield "DiT", compare_dit(backbone, latents, prompt_embedding, device)["prediction"]


def _find_max_magnitudes(clips: ClipDataset) -> dict[str, float]:
    """Return the largest absolute value of each kind of cached tensor, over a sample of the clips."""
    max_magnitudes: dict[str, float] = {}
    for index in select_evenly_spaced(list(range(len(clips))), MAX_SCANNED_CLIPS):
        clip = clips[index]
        tensors = {
            "latents": clip["input_latents"],
            "tokens": clip["clean_visual_tokens"],
            "prompts": clips.read_prompt_embedding(clip["prompt"]),
        }
        for name, tensor in tensors.items():
            if tensor is not None:
                max_magnitudes[name] = max(max_magnitudes.get(name, 0.0), tensor.abs().max().item())
    return max_magnitudes


def _write_comparison_image(path: Path, source_frames: Tensor, decoded_frames: Tensor) -> None:
    """Draw a few source frames above their decoded versions, and print the PSNR of those frames."""
    frame_indices = select_evenly_spaced(list(range(0, len(source_frames), FRAMES_PER_LATENT_FRAME)), SHOWN_FRAME_COUNT)
    source_frames = source_frames[frame_indices]
    decoded_frames = decoded_frames[frame_indices]
    strips = [np.hstack(list(frames.numpy())) for frames in (source_frames, decoded_frames)]
    write_image(path, Image.fromarray(np.vstack(strips)))
    mean_squared_error = (source_frames.float() - decoded_frames).square().mean()
    psnr = 10 * torch.log10(255**2 / mean_squared_error).item()
    print(f"Wrote {path}: the source above, the decoded clip below. PSNR {psnr:.1f} dB.")
