"""Reading images, and resizing images and frames to a clip's size."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from cache.spec import ClipSpec, Fit, compute_scaled_size
from cache.video.alpha import composite_on_black
from stateplay_models.errors import UserError


def fit_frames(frames: Tensor, height: int, width: int, fit: Fit, pixel_aspect: float = 1.0) -> Tensor:
    """Resize uint8 [T, H, W, 3] to [T, height, width, 3]. With `fit="crop"`, it rounds as DiffSynth's loader does."""
    _, source_height, source_width, _ = frames.shape
    scaled_height, scaled_width = compute_scaled_size(source_height, source_width * pixel_aspect, height, width, fit)
    if (scaled_height, scaled_width) != (source_height, source_width):
        # A uint8 tensor in channels-last memory layout takes torch's vectorised path.
        images = frames.permute(0, 3, 1, 2)
        images = F.interpolate(images, (scaled_height, scaled_width), mode="bilinear", antialias=True)
        frames = images.permute(0, 2, 3, 1)
    top = round(abs(scaled_height - height) / 2)
    left = round(abs(scaled_width - width) / 2)
    if fit == "pad":
        bottom = height - scaled_height - top
        right = width - scaled_width - left
        return F.pad(frames, (0, 0, left, right, top, bottom))
    return frames[:, top : top + height, left : left + width]


def read_image(path: Path, spec: ClipSpec) -> Tensor:
    """Read an image as a clip's first frame: upright and composited on black, uint8 [1, H, W, 3]."""
    try:
        with Image.open(path) as image:
            # Pillow opens a 16-bit PGM as 32-bit integers, scaled to the 16-bit range.
            is_16_bit_grey = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
            upright = ImageOps.exif_transpose(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as an image: {error}") from error
    if is_16_bit_grey:
        upright = _reduce_to_8_bits(upright)
    elif upright.mode in ("I", "F"):
        raise UserError(f"{path} has signed or 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
    pixels = composite_on_black(np.array(upright.convert("RGBA")))
    return fit_image(torch.from_numpy(pixels), spec)


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow's `convert` clips it to white instead."""
    samples = np.array(image)
    if "transparency" in image.info:
        samples[samples == image.info["transparency"]] = 0
    return Image.fromarray((samples >> 8).astype(np.uint8))


def fit_image(pixels: Tensor, spec: ClipSpec) -> Tensor:
    """Resize a uint8 image [H, W, 3] to one frame [1, spec.height, spec.width, 3]."""
    return fit_frames(pixels[None], spec.height, spec.width, spec.fit).contiguous()
