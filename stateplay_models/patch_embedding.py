"""The frozen patch embedding, which maps cached latents to clean visual tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.weight_files import compute_tensor_digest

PATCH_SIZE = 2  # a token covers 2 × 2 positions of one latent frame


def patchify(latents: Tensor) -> Tensor:
    """Split latents [..., 48, f, H, W] into patches [..., f, P, 192], ordered as Wan's convolution kernel is."""
    patches = latents.unflatten(-1, (-1, PATCH_SIZE)).unflatten(-3, (-1, PATCH_SIZE))  # [..., 48, f, h, 2, w, 2]
    patches = patches.movedim((-6, -3), (-3, -2))  # [..., f, h, w, 48, 2, 2]
    return patches.flatten(-3).flatten(-3, -2)


class PatchEmbedding(nn.Module):
    """A float32 copy of the backbone's patch embedding. Its tensors are buffers, so no optimizer can change them."""

    weight: Tensor  # [C, 48, 1, 2, 2]
    bias: Tensor  # [C]

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().to(torch.float32, copy=True))
        self.register_buffer("bias", bias.detach().to(torch.float32, copy=True))

    @property
    def width(self) -> int:
        return len(self.bias)

    def compute_digest(self) -> str:
        """Return a fingerprint of the weight and the bias."""
        return compute_tensor_digest(self.state_dict().items())

    def forward(self, latents: Tensor) -> Tensor:
        """Embed latents [..., 48, f, H, W] as tokens [..., f*P, C]. Both are rounded to float16, as in a cache."""
        with torch.autocast(latents.device.type, enabled=False):
            patches = patchify(latents.half()).float().flatten(-3, -2)
            return F.linear(patches, self.weight.flatten(1), self.bias).half()
