"""Wan2.2's VAE as a VideoEncoder and a VideoDecoder."""

import sys

import torch
from diffsynth.models.wan_video_vae import WanVideoVAE38, count_conv3d, unpatchify
from torch import Tensor

from stateplay_models.backbones.base import StreamingDecoder
from stateplay_models.backbones.overlap_decoder import OverlapDecoder
from stateplay_models.backbones.wan.vae_encoder import WholeClipEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.devices import can_compile, get_usable_memory

MAX_ENCODER_ERROR = 0.04  # relative, in any latent frame; two bfloat16 encoders differ by about 0.01
DECODE_BYTES_PER_PIXEL = 16_000  # GPU memory to decode a frame without tiling, with a margin
TILE_SIZE = (16, 16)  # in latent positions
TILE_STRIDE = (12, 12)
TILED_OVERLAP_LATENT_FRAMES = 4


class WanEncoder:
    """On a GPU it uses WholeClipEncoder, if that agrees with DiffSynth's encoder on the first clip of each shape."""

    def __init__(self, vae: WanVideoVAE38, device: torch.device, dtype: torch.dtype) -> None:
        self.vae = vae.to(device, dtype)
        self.device = device
        self.dtype = dtype
        self.fast_encoder: WholeClipEncoder | None = None
        if device.type == "cuda":  # on a CPU it would take tens of gigabytes and gain little
            self.fast_encoder = WholeClipEncoder(vae, fused=can_compile(device))
        self._verified_shapes: set[torch.Size] = set()

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        if len(frames) % FRAMES_PER_LATENT_FRAME != 1:
            raise ValueError(f"The VAE takes 1 + 4k frames and would drop the rest, but got {len(frames)}.")
        video = frames.to(self.device, non_blocking=True) * (2 / 255)
        video = video.sub_(1).to(self.dtype)
        if len(frames) > 1:
            latents = self._try_fast_encoder(video)
            if latents is not None:
                return latents
        return self._encode_with_diffsynth(video)

    def encode_first_frame(self, latent: Tensor, frame: Tensor) -> Tensor:
        return self.encode(frame[None]).half().to(latent)  # rounded to float16, as in a cache

    def _encode_with_diffsynth(self, video: Tensor) -> Tensor:
        batch = video.permute(3, 0, 1, 2)[None].contiguous()
        return self.vae.single_encode(batch, self.device)[0]

    def _try_fast_encoder(self, video: Tensor) -> Tensor | None:
        """Return the fast encoder's latents, or None if it is disabled or fails."""
        if self.fast_encoder is None:
            return None
        try:
            latents = self.fast_encoder(video)
        except RuntimeError as error:  # out of memory, or a tensor too large for cuDNN
            self._disable_fast_encoder(str(error).partition("\n")[0])
            return None
        if video.shape not in self._verified_shapes:
            relative_error = _compute_max_frame_error(latents, self._encode_with_diffsynth(video))
            is_accurate = relative_error <= MAX_ENCODER_ERROR  # false for NaN
            if not is_accurate:
                self._disable_fast_encoder(f"its latents differ from DiffSynth's by {relative_error:.1%}")
                return None
            self._verified_shapes.add(video.shape)
        return latents

    def _disable_fast_encoder(self, cause: str) -> None:
        print(f"Using DiffSynth's slower VAE encoder, because the fast one failed: {cause}", file=sys.stderr)
        self.fast_encoder = None


class WanDecoder:
    """DiffSynth's decoder. It decodes in spatial tiles if a full frame does not fit in GPU memory."""

    def __init__(self, vae: WanVideoVAE38, device: torch.device, dtype: torch.dtype) -> None:
        self.vae = vae.to(device, dtype)
        self.device = device
        self.dtype = dtype

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        is_tiled = self._needs_tiles(latents)
        batch = [latents.to(self.device, self.dtype)]
        video = self.vae.decode(batch, self.device, is_tiled, tile_size=TILE_SIZE, tile_stride=TILE_STRIDE)
        return _convert_to_frames(video)

    def open_stream(self, reserved_bytes: int = 0) -> StreamingDecoder:
        return _DeferredDecoder(self, reserved_bytes)

    def _needs_tiles(self, latents: Tensor, reserved_bytes: int = 0) -> bool:
        if self.device.type != "cuda":
            return False
        pixel_count = latents[0, 0].numel() * self.vae.upsampling_factor**2
        available_bytes = get_usable_memory(self.device) - torch.cuda.memory_allocated(self.device)
        return available_bytes < reserved_bytes + pixel_count * DECODE_BYTES_PER_PIXEL


class _DeferredDecoder:
    """Chooses between tiles and full frames in its first call, because only the latents give the frame size."""

    def __init__(self, decoder: WanDecoder, reserved_bytes: int) -> None:
        self._decoder = decoder
        self._reserved_bytes = reserved_bytes
        self._stream: StreamingDecoder | None = None

    def __call__(self, latents: Tensor) -> Tensor:
        decoder = self._decoder
        if self._stream is None:
            if decoder._needs_tiles(latents, self._reserved_bytes):
                self._stream = OverlapDecoder(decoder.decode, TILED_OVERLAP_LATENT_FRAMES)
            else:
                self._stream = _CachingDecoder(decoder.vae)
        return self._stream(latents.to(decoder.device, decoder.dtype))


class _CachingDecoder:
    """DiffSynth's decoding loop, with the cache of the causal convolutions' inputs kept between calls."""

    def __init__(self, vae: WanVideoVAE38) -> None:
        self._vae = vae
        self._is_first_latent_frame = True
        self._convolution_cache = [None] * count_conv3d(vae.model.decoder)

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        model = self._vae.model
        mean, inverse_std = self._vae.scale
        mean = mean.to(latents).view(1, -1, 1, 1, 1)
        inverse_std = inverse_std.to(latents).view(1, -1, 1, 1, 1)
        features = model.conv2(latents[None] / inverse_std + mean)
        frames = []
        for frame_features in features.split(1, dim=2):
            patches, self._convolution_cache, _ = model.decoder(
                frame_features,
                feat_cache=self._convolution_cache,
                feat_idx=[0],
                first_chunk=self._is_first_latent_frame,
            )
            frames.append(_convert_to_frames(unpatchify(patches, patch_size=2).clamp(-1, 1)))
            self._is_first_latent_frame = False
        return torch.cat(frames)


def _convert_to_frames(video: Tensor) -> Tensor:
    """Convert [1, 3, T, H, W] in [-1, 1] to uint8 [T, H, W, 3] on the CPU."""
    pixels = (video[0].permute(1, 2, 3, 0).float() + 1) * 127.5
    return pixels.round().byte().cpu().contiguous()


def _compute_max_frame_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative L2 error of any latent frame. Both arguments are [48, f, H, W]."""
    expected = expected.float()
    squared_error = (actual.float() - expected).square().sum((0, 2, 3))
    squared_norm = expected.square().sum((0, 2, 3))
    return (squared_error / squared_norm).sqrt().max().item()
