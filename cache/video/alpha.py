"""Removing transparency, so that the colour stored under a transparent pixel never reaches a model."""

import numpy as np

OPAQUE = 255


def composite_on_black(rgba: np.ndarray) -> np.ndarray:
    """Convert uint8 RGBA [..., 4] with straight alpha to uint8 RGB [..., 3]."""
    rgb = rgba[..., :3]
    alpha = rgba[..., 3:]
    if alpha.min() == OPAQUE:
        return rgb
    weighted = rgb.astype(np.uint16) * alpha
    return ((weighted + OPAQUE // 2) // OPAQUE).astype(np.uint8)
