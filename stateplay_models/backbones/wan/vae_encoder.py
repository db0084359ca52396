"""A faster forward pass for Wan2.2's VAE encoder: the entire clip at once, channels last, on DiffSynth's weights.

DiffSynth encodes four frames at a time and caches each layer's last frames. The convolutions are causal, so one pass
over a zero-padded clip gives the same latents. Tensors are [T, H, W, channels].

Convolutions omit their bias, and `apply_epilogue` adds it in the pass that reads their output anyway.
Activations take gigabytes, so the code rebinds or nests them: a second name would keep one in memory.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffsynth.models.wan_video_vae import AvgDown3D, CausalConv3d, Resample38, ResidualBlock, RMS_norm, WanVideoVAE38
from einops import rearrange
from torch import Tensor, nn

lazy from stateplay_models.backbones.wan import vae_kernel

CAUSAL_PADDING_FRAMES = 2


def apply_epilogue(x: Tensor, bias: Tensor | None, skip: Tensor | None, gamma: Tensor | None, out: Tensor) -> None:
    """Write x + bias + skip to `out`, which may be `x`. With `gamma`, write the SiLU of that sum's RMS norm."""
    if bias is not None:
        x = x + bias
    if skip is not None:
        x = x + skip
    if gamma is not None:
        x = F.silu(F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * gamma)
    out.copy_(x)


class WholeClipEncoder:
    def __init__(self, vae: WanVideoVAE38, fused: bool) -> None:
        """Convert the VAE's encoder to channels-last weights. With `fused`, the epilogue is a Triton kernel."""
        self.model = vae.model
        for module in self.model.encoder.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = module.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        mean, inverse_std = vae.scale
        self.mean = mean.to(self.model.conv1.weight)
        self.inverse_std = inverse_std.to(self.model.conv1.weight)
        self.apply_epilogue: Callable[..., None] = vae_kernel.apply_epilogue if fused else apply_epilogue

    def __call__(self, video: Tensor) -> Tensor:
        """Encode [1+4k, H, W, 3] in [-1, 1], with k > 0, as latents [48, 1+k, H/16, W/16]."""
        encoder = self.model.encoder
        patches = rearrange(video, "t (h y) (w x) c -> t h w (c x y)", y=2, x=2)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            x = self._convolve_with_bias(encoder.conv1, _pad_time(patches, CAUSAL_PADDING_FRAMES))
            for stage in encoder.downsamples:
                shortcut = _apply_average_shortcut(stage.avg_shortcut, x)
                for layer in stage.downsamples:
                    if isinstance(layer, ResidualBlock):
                        x = self._apply_residual_block(layer, x)
                    else:
                        x = self._apply_downsampling(layer, x)
                x += shortcut

            first_block, attention, second_block = encoder.middle
            x = self._apply_residual_block(first_block, x)
            x = attention(x.permute(3, 0, 1, 2)[None])
            x = x[0].permute(1, 2, 3, 0).contiguous()
            x = self._apply_residual_block(second_block, x)

            head_norm, _, head_conv = encoder.head
            x = self._activate_and_pad(head_norm, x)
            x = self._convolve_with_bias(head_conv, x)
            latents, _log_variance = self._convolve_with_bias(self.model.conv1, x).chunk(2, -1)
        normalized_latents = (latents - self.mean) * self.inverse_std
        return normalized_latents.permute(3, 0, 1, 2).contiguous()

    def _convolve_with_bias(self, conv: CausalConv3d, x: Tensor, skip: Tensor | None = None) -> Tensor:
        y = _convolve_without_bias(conv, x)
        self.apply_epilogue(y, conv.bias, skip, gamma=None, out=y)
        return y

    def _activate_and_pad(self, norm: RMS_norm, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return silu(norm(x + bias)), after the frames of zeros that the next causal convolution needs."""
        padded = x.new_empty(CAUSAL_PADDING_FRAMES + len(x), *x.shape[1:])
        padded[:CAUSAL_PADDING_FRAMES] = 0
        self.apply_epilogue(x, bias, skip=None, gamma=norm.gamma.flatten(), out=padded[CAUSAL_PADDING_FRAMES:])
        return padded

    def _apply_residual_block(self, block: ResidualBlock, x: Tensor) -> Tensor:
        norm1, _, conv1, norm2, _, _, conv2 = block.residual
        skip = x if isinstance(block.shortcut, nn.Identity) else self._convolve_with_bias(block.shortcut, x)
        hidden = self._activate_and_pad(norm1, x)
        hidden = _convolve_without_bias(conv1, hidden)
        hidden = self._activate_and_pad(norm2, hidden, conv1.bias)
        return self._convolve_with_bias(conv2, hidden, skip)

    def _apply_downsampling(self, layer: Resample38, x: Tensor) -> Tensor:
        spatial_conv = layer.resample[1]
        x = F.pad(x, (0, 0, 0, 1, 0, 1))  # one column on the right, and one row at the bottom
        x = F.conv2d(x.permute(0, 3, 1, 2), spatial_conv.weight, bias=None, stride=2)
        x = x.permute(0, 2, 3, 1).contiguous()
        self.apply_epilogue(x, spatial_conv.bias, skip=None, gamma=None, out=x)
        if layer.mode != "downsample3d":
            return x
        first_frame = x[:1]  # is not downsampled in time
        return torch.cat([first_frame, self._convolve_with_bias(layer.time_conv, x)])


def _convolve_without_bias(conv: CausalConv3d, x: Tensor) -> Tensor:
    """The caller pads in time, and this function in space."""
    spatial_padding = conv._padding[0]
    padding = (0, spatial_padding, spatial_padding)
    y = F.conv3d(x[None].permute(0, 4, 1, 2, 3), conv.weight, None, conv.stride, padding)
    return y[0].permute(1, 2, 3, 0).contiguous()


def _pad_time(x: Tensor, frame_count: int) -> Tensor:
    """Prepend `frame_count` frames of zeros."""
    return F.pad(x, (0, 0, 0, 0, 0, 0, frame_count, 0))


def _apply_average_shortcut(layer: AvgDown3D, x: Tensor) -> Tensor:
    """At Wan2.2's widths, AvgDown3D averages over space and interleaves the channels of consecutive frames."""
    if layer.factor_s > 1:
        x = x.unflatten(2, (-1, layer.factor_s)).unflatten(1, (-1, layer.factor_s)).mean((2, 4))
    padded = _pad_time(x, layer.factor_t - 1)
    return rearrange(padded, "(t pair) h w c -> t h w (c pair)", pair=layer.factor_t)
