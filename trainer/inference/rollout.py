"""Generating videos of any length, one chunk at a time. All generated video comes from `Rollout`.

The model sees a window, which is at most as long as a training clip. Like a clip, it starts with a clean latent frame
that encodes a single frame. A whole-clip model fills the rest in one chunk, and a causal model in several. When the
window is full, it slides: a causal model keeps its second half, and a whole-clip model only its last frame.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cache.spec import ClipSpec
from stateplay_models.backbones.base import VideoDecoder, VideoEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.dit.chunks import KeyValueCache
from stateplay_models.dit.text import TextCache, pad_context
from stateplay_models.errors import UserError
from stateplay_models.world.denoiser import Denoiser
from stateplay_models.world.latent_state import LatentState
from trainer.data.batches import HistoryBatch
from trainer.inference.rollout_state import PassName, RolloutConfig, RolloutState, Window
from trainer.inference.sampler import ModelPass, Sample, solve_flow
from trainer.inference.settings import DEFAULT_CFG_SCALE, SamplerSettings
from trainer.weights.build import Network

TOKENS_PER_BATCH = 8192  # enough to saturate a GPU
TEXT_CACHE_TOKENS = 1536  # the most memory that one video's text keys and values take, in video tokens
LATENT_PIXELS_PER_TOKEN = 4  # a token is a 2 x 2 patch


@dataclass(frozen=True)
class Start:
    """The inputs of one video, other than its actions."""

    first_latent: Tensor  # [48, 1, H, W]
    prompt: Tensor | None = None  # an embedding [L, D], padded or not; None without a text encoder
    negative_prompt: Tensor | None = None  # None for no text guidance
    seed: int = 0
    first_state: Tensor | None = None  # a baseline's label [S] of latent frame 0
    table_rows: int | None = None  # the rows per window that a baseline pools; by default, one per frame
    history: HistoryBatch | None = None  # the real clips before this video, as a batch of one


class Chunk(NamedTuple):
    """The output of one step."""

    latents: Tensor  # [B, 48, n, H, W]
    frames: Tensor  # uint8 [B, T, H, W, 3], one per action row; empty without a decoder
    restart_latent: Tensor | None  # [B, 48, 1, H, W], if decoding restarted from it just before this chunk
    state: Tensor | None = None  # a baseline's state [B, n, S] at the chunk's frames 4, 8 and so on


class Video(NamedTuple):
    """The output of a whole rollout, on the CPU. Both tensors begin with the first frame."""

    latents: Tensor  # [B, 48, 1 + T // 4, H, W]
    frames: Tensor  # uint8 [B, 1 + T // frame_stride, H, W, 3]; empty without a decoder


def choose_batch_size(spec: ClipSpec, has_text: bool) -> int:
    """Return how many videos to generate at once."""
    tokens_per_video = spec.latent_frames * math.prod(spec.grid)
    if has_text:
        tokens_per_video += TEXT_CACHE_TOKENS
    return max(1, TOKENS_PER_BATCH // tokens_per_video)


class Rollout:
    """A batch of videos in progress. Each has its own noise generator, so it does not depend on the others."""

    @torch.no_grad()
    def __init__(
        self,
        model: Network,
        starts: Sequence[Start],
        clip_latent_frames: int,
        settings: SamplerSettings,
        encoder: VideoEncoder | None = None,
        decoder: VideoDecoder | None = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Without a `decoder`, the rollout generates latents only. A second window needs it, and the `encoder`."""
        prompt, negative_prompt = _batch_prompts(starts, settings, model.patch_embedding.weight.device)
        self.config = RolloutConfig(
            model, settings, clip_latent_frames, encoder, decoder, prompt, negative_prompt, before_step
        )
        self.state = RolloutState(
            window=self._create_first_window(starts),
            noise_generators=[torch.Generator().manual_seed(start.seed) for start in starts],
            recent_frames=deque(maxlen=1 + self.config.carried_latent_frames),
        )
        self.first_frames = self._restart_decoding()  # uint8 [B, 1, H, W, 3]

    @torch.no_grad()
    def step(self, actions: Tensor) -> Chunk:
        """Generate the chunk that `actions` [B, chunk_rows, N] lead to.

        The last step of a video may have fewer rows. The last row is then repeated, and the extra frames are dropped.
        """
        self.slide_window_if_full()
        window = self.state.window
        row_count = actions.shape[1]
        padding = actions[:, -1:].expand(-1, self.config.chunk_rows - row_count, -1)
        chunk_actions = torch.cat([actions, padding], 1).to(window.actions)
        window_actions = torch.cat([window.actions, chunk_actions], 1)

        sample = self._denoise_chunk(window_actions)
        latents = sample.latents[:, :, -self.config.chunk_latent_frames :]
        if self.config.decoder and not latents.isfinite().all():
            raise UserError(
                "The model's output is not finite. Check --cfg_scale and --sigma_shift, and the run's losses."
            )

        restart_latent = window.latents if window.latent_frames == 1 else None
        # The new chunk's cached keys and values came from noisy latents, so the next step passes it in as context.
        window.cached_latent_frames = window.latent_frames
        window.latents = torch.cat([window.latents, latents], 2)
        window.actions = window_actions
        frames = self._decode_latents(latents)[:, :row_count]
        return Chunk(latents, frames, restart_latent, sample.state)

    def generate_chunks(self, actions: Tensor) -> Iterator[Chunk]:
        """Yield the chunks that `actions` [B, T, N] lead to, for any T."""
        for first_row in range(0, actions.shape[1], self.config.chunk_rows):
            yield self.step(actions[:, first_row : first_row + self.config.chunk_rows])

    def generate_video(self, actions: Tensor, frame_stride: int = 1) -> Video:
        """Run a new rollout through `actions` [B, T, N], and keep frames 0, `frame_stride` and so on.

        `frame_stride` must divide 4.
        """
        batch_size, row_count, _ = actions.shape
        latents = [self.state.window.latents.cpu()]
        frames = self.first_frames
        if self.config.decoder:  # allocated once, since a concatenation would hold the video twice
            frames = frames.new_empty(batch_size, 1 + row_count // frame_stride, *frames.shape[2:])
            frames[:, :1] = self.first_frames
        frame_index = 1
        for chunk in self.generate_chunks(actions):
            latents.append(chunk.latents.cpu())
            kept_frames = chunk.frames[:, frame_stride - 1 :: frame_stride]
            frames[:, frame_index : frame_index + kept_frames.shape[1]] = kept_frames
            frame_index += kept_frames.shape[1]
        return Video(torch.cat(latents, 2)[:, :, : 1 + row_count // FRAMES_PER_LATENT_FRAME], frames)

    def copy(self) -> Self:
        """Return a rollout that continues exactly as this one would, independently, and with the same weights."""
        duplicate = copy.copy(self)
        duplicate.state = self.state.copy(self.config)
        return duplicate

    # Denoising

    def _denoise_chunk(self, window_actions: Tensor) -> Sample:
        """Return the context (the window's latent frames that are not yet in the key-value caches) and a new chunk."""
        config = self.config
        window = self.state.window
        # Generated context is seen with a little noise, so that its errors do not accumulate. Latent frame 0 is clean.
        context_indices = range(window.cached_latent_frames, window.latent_frames)
        context_sigmas = [config.settings.context_noise if index > 0 else 0.0 for index in context_indices]
        noisy_sample = self._create_noisy_sample(context_sigmas)
        passes = self._create_passes(_append_final_row(window_actions))
        return solve_flow(passes, noisy_sample, context_sigmas, config.settings, config.is_causal, config.before_step)

    def _create_noisy_sample(self, context_sigmas: list[float]) -> Sample:
        """Return the window's last latent frames at `context_sigmas`, followed by a chunk of pure noise."""
        context = self.state.window.latents[:, :, -len(context_sigmas) :]
        _, channels, context_count, height, width = context.shape
        latents = self._draw_noise(channels, context_count + self.config.chunk_latent_frames, height, width)
        sigmas = context.new_tensor(context_sigmas)[:, None, None]
        latents[:, :, :context_count] = context.lerp(latents[:, :, :context_count], sigmas)
        return Sample(latents)

    def _draw_noise(self, *shape: int) -> Tensor:
        """Return noise [B, *shape]. It is drawn on the CPU, so that a seed means the same on every device."""
        noise = [torch.randn(shape, generator=generator) for generator in self.state.noise_generators]
        return stack_as_float32(noise, self.config.device)

    def _create_passes(self, actions: Tensor) -> list[ModelPass]:
        """Return the conditional pass, and one more for each kind of guidance that is on."""
        config = self.config
        settings = config.settings
        passes = [ModelPass(self._create_denoiser(actions, "conditional"), config.prompt)]
        if config.negative_prompt is not None:
            cfg_scale = DEFAULT_CFG_SCALE if settings.cfg_scale is None else settings.cfg_scale
            denoiser = self._create_denoiser(actions, "negative_prompt")
            passes.append(ModelPass(denoiser, config.negative_prompt, guidance_weight=cfg_scale - 1))
        if config.has_action_guidance:
            null_actions = config.model.actions.null.to(actions).expand_as(actions)
            denoiser = self._create_denoiser(null_actions, "null_action")
            passes.append(ModelPass(denoiser, config.prompt, guidance_weight=settings.action_cfg_scale - 1))
        return passes

    def _create_denoiser(self, actions: Tensor, pass_name: PassName) -> Denoiser:
        model: Any = self.config.model
        key_value_cache = self.state.window.key_value_caches.setdefault(pass_name, KeyValueCache())
        return model.create_denoiser(actions, self._roll_latent_state(actions), key_value_cache)

    # The latent state

    def compute_latent_states(self) -> Tensor | None:
        """Return G [B, n, M, C_s] for the window's latent frames so far, or None if the model has no latent state."""
        latent_state = self._roll_latent_state(_append_final_row(self.state.window.actions))
        return None if latent_state is None else latent_state.G_seq_low

    def _roll_latent_state(self, actions: Tensor) -> LatentState | None:
        initial_state = self.state.window.initial_latent_state
        if self.config.latent_state_rollout is None or initial_state is None:
            return None
        return self.config.latent_state_rollout.roll_states(
            initial_state, self.config.model.actions.pool_per_latent_frame(actions)
        )

    def _initialize_latent_state(
        self, first_latents: Tensor, carried_state: Tensor | None, has_carried_state: Tensor | None = None
    ) -> Tensor | None:
        """Return a window's G_0, from its first latent frame and the state that arrives there, if any."""
        model: Any = self.config.model
        state_rollout = self.config.latent_state_rollout
        if state_rollout is None:
            return None
        observed_state = state_rollout.initializer(model.frozen_patch_embedding(first_latents))
        if carried_state is None:
            return observed_state
        return state_rollout.correct_state(carried_state, observed_state, has_carried_state)

    # Windows

    def _create_first_window(self, starts: Sequence[Start]) -> Window:
        model: Any = self.config.model
        device = self.config.device
        latents = stack_as_float32([start.first_latent for start in starts], device)
        actions = torch.zeros(len(starts), 0, model.actions.size, device=device)
        histories = [start.history for start in starts if start.history is not None]
        if not histories:
            return Window(latents, actions, self._initialize_latent_state(latents, carried_state=None))

        history = _concatenate_histories(histories).to(device).to_model_input(model.frozen_patch_embedding)
        carried_state = model.latent_state_rollout.replay_history(history)[:, -1, -1]
        has_history = history.clip_mask[:, -1]
        return Window(latents, actions, self._initialize_latent_state(latents, carried_state, has_history))

    @torch.no_grad()
    def slide_window_if_full(self) -> None:
        """Make room for the next chunk. The new window has empty key-value caches, because all positions shift."""
        config = self.config
        window = self.state.window
        if window.latent_frames < config.window_latent_frames:
            return
        assert config.encoder and config.decoder, "A second window needs an encoder and a decoder."
        first_index = window.latent_frames - 1 - config.carried_latent_frames

        # That latent frame encodes four frames, but the first of a window must encode only one.
        old_latents = window.latents[:, :, first_index : first_index + 1]
        pairs = zip(old_latents, self.state.recent_frames[0], strict=True)
        first_latents = torch.stack([config.encoder.encode_first_frame(latent, frame) for latent, frame in pairs])
        latents = torch.cat([first_latents, window.latents[:, :, first_index + 1 :]], 2)

        latent_states = self.compute_latent_states()
        carried_state = None if latent_states is None else latent_states[:, first_index]
        self.state.window = Window(
            latents=latents,
            actions=window.actions[:, FRAMES_PER_LATENT_FRAME * first_index :],
            initial_latent_state=self._initialize_latent_state(latents[:, :, :1], carried_state),
        )
        if config.carried_latent_frames == 0:  # the next chunk is the start of a clip, and must be decoded as one
            self._restart_decoding()

    # Decoding

    def _restart_decoding(self) -> Tensor:
        """Start a new decoder stream for each video, and return the frames of the window's only latent frame."""
        latents = self.state.window.latents
        if self.config.decoder:
            reserved_bytes = self.estimate_key_value_cache_bytes()
            self.state.decoder_streams = [self.config.decoder.open_stream(reserved_bytes) for _ in latents]
        return self._decode_latents(latents)

    def _decode_latents(self, latents: Tensor) -> Tensor:
        """Decode the next `latents` [B, 48, n, H, W] to uint8 frames [B, T, H, W, 3] on the CPU."""
        if not self.state.decoder_streams:
            return torch.empty(len(latents), 0)
        pairs = zip(self.state.decoder_streams, latents, strict=True)
        frames = torch.stack([decode(video_latents) for decode, video_latents in pairs])
        # Keep the last frame of each latent frame: `slide_window_if_full` encodes one of them to begin a window.
        first_index = (frames.shape[1] - 1) % FRAMES_PER_LATENT_FRAME
        last_frames = frames[:, first_index::FRAMES_PER_LATENT_FRAME].clone()  # the caller may draw on `frames`
        self.state.recent_frames.extend(last_frames.unbind(1))
        return frames

    def estimate_key_value_cache_bytes(self) -> int:
        """Return the size of the key-value caches at the end of a window."""
        config = self.config
        if not config.is_causal:
            return 0
        batch_size, _, _, height, width = self.state.window.latents.shape
        token_count = batch_size * config.window_latent_frames * height * width // LATENT_PIXELS_PER_TOKEN
        pass_count = sum([True, config.negative_prompt is not None, config.has_action_guidance])
        bytes_per_token = 2 * config.model.dim * config.model.dtype.itemsize  # a key and a value
        return pass_count * len(config.model.blocks) * token_count * bytes_per_token


def stack_as_float32(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack(list(tensors)).to(device, torch.float32)


def _batch_prompts(
    starts: Sequence[Start], settings: SamplerSettings, device: torch.device
) -> tuple[TextCache, TextCache | None]:
    """Return the batch's prompts, and its negative prompts unless text guidance would have no effect."""
    prompts = []
    negative_prompts = []
    for start in starts:
        if start.prompt is None:
            return TextCache(None), None
        prompts.append(start.prompt)
        negative_prompts.append(start.prompt if start.negative_prompt is None else start.negative_prompt)

    # Both get the same length, so that they share a compiled graph.
    length = max(len(embedding) for embedding in prompts + negative_prompts)
    prompt_batch = stack_as_float32([pad_context(embedding, length) for embedding in prompts], device)
    negative_batch = stack_as_float32([pad_context(embedding, length) for embedding in negative_prompts], device)
    if settings.cfg_scale == 1 or prompt_batch.equal(negative_batch):
        return TextCache(prompt_batch), None
    return TextCache(prompt_batch), TextCache(negative_batch)


def _concatenate_histories(histories: Sequence[HistoryBatch]) -> HistoryBatch:
    names = [field.name for field in fields(HistoryBatch)]
    return HistoryBatch(**{name: torch.cat([getattr(history, name) for history in histories]) for name in names})


def _append_final_row(actions: Tensor) -> Tensor:
    """Extend `actions` [B, 4n, N] to one row per frame, as the models expect, by repeating the last row.

    The new row leads out of the window. Only a baseline's pooling reads it.
    """
    batch_size, row_count, action_count = actions.shape
    final_row = actions[:, -1:] if row_count > 0 else actions.new_zeros(batch_size, 1, action_count)
    return torch.cat([actions, final_row], 1)
