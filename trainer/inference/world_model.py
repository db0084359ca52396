"""The Python API: a trained model that turns a first frame and actions into video."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cache.reader import ClipDataset
from cache.runtime.flags import parse_values
from stateplay_models.backbones.base import Backbone, VideoDecoder, VideoEncoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.devices import describe_device, get_compute_dtype, select_device
from stateplay_models.errors import UserError
from trainer.inference.api_arguments import (
    ActionRows,
    ImageLike,
    convert_actions,
    convert_first_frame,
    convert_state,
    read_action_table,
    validate_seed,
)
from trainer.inference.baseline_rollout import BaselineRollout
from trainer.inference.baseline_state import get_baseline_row_count, get_first_state_label
from trainer.inference.prompts import PromptEmbeddings, embed_prompts
from trainer.inference.rollout import Rollout, Start
from trainer.inference.settings import GenerationSettings, SamplerSettings
from trainer.speed.compile import compile_blocks
from trainer.weights.build import Network, load_model, read_world_model_metadata
from trainer.weights.metadata import CheckpointMetadata


@contextmanager
def _use_no_grad_mode() -> Iterator[None]:
    """Run an entry point of the API under `no_grad`, even if the caller is in `torch.inference_mode()`.

    Tensors that are created in inference mode cannot be updated outside it, and the compiled blocks depend on the
    mode. With one mode inside the API, its calls can be made from any mixture of modes.
    """
    with torch.inference_mode(False), torch.no_grad():  # in this order, since the first enables gradients
        yield


class WorldModel:
    """A checkpoint of `stage2`, `joint` or `baseline`, ready to generate. It needs its backbone, but no cache."""

    @_use_no_grad_mode()
    def __init__(
        self, settings: GenerationSettings, clips: ClipDataset | None = None, clip_prompts: Collection[str] = ()
    ) -> None:
        """Use `load`. Commands also pass the prompts that they need, and a cache that may hold their embeddings."""
        checkpoint = Path(settings.checkpoint)
        device = select_device(settings.device)
        self.settings = settings
        self.metadata = read_world_model_metadata(checkpoint)
        self.spec = self.metadata.spec
        require_null_action(settings, self.metadata, checkpoint)

        backbone = self.metadata.open_backbone(settings.backbone)
        token_width = backbone.load_patch_embedding().width
        self.device_description = describe_device(device, settings.device, backbone.name, token_width)
        self.metadata.check_backbone_part(backbone, "vae", checkpoint)
        self.has_text_encoder = backbone.has_text_encoder
        # The prompts come first, so that the text encoder is freed before the DiT is loaded.
        self.prompt_embeddings = self._embed_prompts(backbone, device, clips, clip_prompts)
        self.encoder = backbone.load_encoder(device)
        self.decoder = backbone.load_decoder(device)
        self.network = load_model(checkpoint, device, get_compute_dtype(device), backbone)
        compile_blocks(list(self.network.blocks), device)

    @classmethod
    def load(cls, checkpoint: str | PathLike[str], **options: Any) -> WorldModel:
        """Load `checkpoint`. `options` are flags of `sample`: device, backbone, the prompts, and the sampler's."""
        if not isinstance(checkpoint, str | PathLike):
            raise UserError(f"checkpoint must be the path of a step-N.safetensors file, not {checkpoint!r:.40}.")
        values = parse_values(GenerationSettings, {"checkpoint": Path(checkpoint), **options})
        return cls(GenerationSettings(**values))

    @property
    def action_names(self) -> tuple[str, ...]:
        """The columns of an array of actions: the buttons, then the axes."""
        return self.spec.game.actions.names

    @property
    def fps(self) -> float:
        return self.spec.fps

    @property
    def frames_per_step(self) -> int:
        """The number of frames that `Episode.step` returns."""
        chunk_latent_frames = self.metadata.chunk_frames or self.spec.latent_frames - 1
        return FRAMES_PER_LATENT_FRAME * chunk_latent_frames

    @_use_no_grad_mode()
    def generate(
        self,
        first_frame: ImageLike,
        actions: ActionRows | str | PathLike[str],
        seed: int = 0,
        state: Mapping[str, float] | None = None,
        actions_fps: float | None = None,
    ) -> np.ndarray:
        """Return the video uint8 [1 + T, H, W, 3] that T rows of actions lead to.

        `first_frame` is uint8 RGB [H, W, 3] or an image's path, and is resized as the training clips were.
        `actions` is [T, K + A] or a table's path, and `actions_fps` is that table's rate.
        `state` is a baseline's first state in the game's units. It is required unless the table has it.
        """
        first_state = self._convert_state(state)
        table_rows = None
        if isinstance(actions, str | PathLike):
            table = read_action_table(Path(actions), self.spec, actions_fps)
            if first_state is None:
                first_state = get_first_state_label(table, self.metadata)
            table_rows = get_baseline_row_count(table, self.spec)
            actions = table.actions[:-1]
        elif actions_fps is not None:
            raise UserError(
                "actions_fps applies only to a table's path. Actions in memory must have one row per frame, at "
                f"{self.fps:g} fps: resample them, and omit actions_fps."
            )
        rows = convert_actions(actions, self.spec.game.actions)
        rollout = self.create_rollout([self.create_start(first_frame, seed, first_state, table_rows)])
        return rollout.generate_video(rows[None]).frames[0].numpy()

    @_use_no_grad_mode()
    def start(self, first_frame: ImageLike, seed: int = 0, state: Mapping[str, float] | None = None) -> Episode:
        """Start a video that is generated step by step. The arguments are those of `generate`."""
        start = self.create_start(first_frame, seed, self._convert_state(state))
        return Episode(self.create_rollout([start]))

    # The commands use the methods below, which are not part of the documented API.

    def create_rollout(self, starts: Sequence[Start]) -> Rollout:
        return create_rollout(self.network, self.metadata, starts, self.settings, self.encoder, self.decoder)

    def create_start(
        self, first_frame: ImageLike, seed: int, first_state: Tensor | None = None, table_rows: int | None = None
    ) -> Start:
        """Encode `first_frame`, and return the `Start` there. Only a baseline reads the last two arguments."""
        if self.metadata.is_baseline and first_state is None:
            raise UserError(f"A baseline needs its first state: {', '.join(self.spec.game.state_columns)}.")
        seed = validate_seed(seed)
        frame = convert_first_frame(first_frame, self.spec)
        first_latent = self.encoder.encode(frame).half().cpu()  # in float16, as a cache stores it
        prompts = self.get_prompt_embeddings()
        return Start(first_latent, prompts.prompt, prompts.negative_prompt, seed, first_state, table_rows)

    def get_prompt_embeddings(self, clip_prompt: str | None = None) -> PromptEmbeddings:
        """Return the embeddings for a video. `clip_prompt` must be among the constructor's `clip_prompts`."""
        return self.prompt_embeddings[self._choose_prompt(clip_prompt)]

    def _choose_prompt(self, clip_prompt: str | None) -> str:
        if self.settings.prompt is not None:
            return self.settings.prompt
        return self.spec.game.prompt if clip_prompt is None else clip_prompt

    def _embed_prompts(
        self, backbone: Backbone, device: torch.device, clips: ClipDataset | None, clip_prompts: Collection[str]
    ) -> dict[str, PromptEmbeddings]:
        """Take the embeddings from `clips` if it has them all, and load the text encoder otherwise."""
        settings = self.settings
        prompts = [self._choose_prompt(prompt) for prompt in clip_prompts] or [self._choose_prompt(None)]
        if not backbone.has_text_encoder:
            return dict.fromkeys(prompts, PromptEmbeddings())
        encode: Callable[[str], Tensor | None]
        if clips and all(clips.has_prompt(text) for text in [*prompts, settings.negative_prompt]):
            encode = clips.read_prompt_embedding
        else:
            self.metadata.check_backbone_part(backbone, "text_encoder", Path(settings.checkpoint))
            encode = backbone.load_text_encoder(device)
        force_guidance = settings.cfg_scale is not None
        return embed_prompts(self.metadata, prompts, encode, settings.negative_prompt, force_guidance)

    def _convert_state(self, state: Mapping[str, float] | None) -> Tensor | None:
        if state is None:
            return None
        if not self.metadata.is_baseline:
            raise UserError(f"Only a baseline takes a state, and {self.settings.checkpoint} is not one. Omit state.")
        return convert_state(state, self.spec)


class Episode:
    """One video in progress, from `WorldModel.start`. Its memory use does not grow with its length."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self.first_frame: np.ndarray = rollout.first_frames[0, 0].numpy()  # as the model sees it

    @_use_no_grad_mode()
    def step(self, action: Mapping[str, float] | ActionRows) -> np.ndarray:
        """Apply `action` for one chunk, and return its frames as uint8 [frames_per_step, H, W, 3].

        `action` is one row [K + A], a row for each frame, or a dictionary, in which missing actions are neutral.
        The value of a delta axis is its motion per frame.
        """
        space = self._rollout.config.model.actions
        frames_per_step = self._rollout.config.chunk_rows
        values = space.build_row(action) if isinstance(action, Mapping) else action
        rows = convert_actions(values, space, allow_single_row=True)
        if len(rows) not in (1, frames_per_step):
            raise UserError(f"A step takes one row of actions, or {frames_per_step}, not {len(rows)}.")
        chunk = self._rollout.step(rows.expand(1, frames_per_step, -1))
        return chunk.frames[0].numpy()


def create_rollout(
    model: Network,
    metadata: CheckpointMetadata,
    starts: Sequence[Start],
    settings: SamplerSettings,
    encoder: VideoEncoder | None = None,
    decoder: VideoDecoder | None = None,
    before_step: Callable[[], None] = lambda: None,
) -> Rollout:
    """Return the kind of rollout that the checkpoint of `metadata` needs."""
    arguments = (model, starts, metadata.spec.latent_frames, settings, encoder, decoder, before_step)
    if metadata.state_sampling is None:
        return Rollout(*arguments)
    return BaselineRollout(*arguments, state_sampling=metadata.state_sampling)


def require_null_action(settings: SamplerSettings, metadata: CheckpointMetadata, checkpoint: Path) -> None:
    """Raise UserError if action guidance is on, but the checkpoint was not trained for it."""
    if settings.action_cfg_scale != 1 and not metadata.null_action:
        raise UserError(
            f"--action_cfg_scale needs a null action, which {checkpoint} lacks. Train with --action_dropout_prob."
        )


def load_world_model(
    settings: GenerationSettings, clips: ClipDataset | None = None, clip_indices: Sequence[int] = ()
) -> WorldModel:
    """Load a command's model, for videos that start from these clips or else from images, and print notes on it."""
    clip_prompts = [clips.records[index].prompt for index in clip_indices] if clips else []
    world = WorldModel(settings, clips, clip_prompts)
    print(world.device_description)
    if not world.has_text_encoder:
        if settings.prompt or settings.negative_prompt:
            print("This backbone has no text encoder, so prompts have no effect.")
        return world
    only_prompt = world.metadata.only_prompt
    embeddings = world.prompt_embeddings.get(only_prompt) if only_prompt else None
    if embeddings is not None and embeddings.negative_prompt is None:
        print("Text guidance is off, because all training clips had this prompt. --cfg_scale turns it on.")
    return world
