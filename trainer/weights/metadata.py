"""The metadata that every tokenizer, checkpoint and policy records about how it was trained.

To add a field, give it a key in `METADATA_FORMAT`, and a default that is what files without that key mean.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cache import open_cache
from cache.reader import ClipDataset
from cache.spec import ClipSpec
from cache.store import NoCacheError
from stateplay_models.backbones import open_backbone
from stateplay_models.backbones.base import CACHED_PARTS, Backbone, Part
from stateplay_models.configs import (
    LATENT_STATE_FORMAT,
    TOKENIZER_FORMAT,
    Axis,
    LatentStateConfig,
    StateSampling,
    TokenizerConfig,
    convert_lists_to_tuples,
)
from stateplay_models.errors import UserError
from stateplay_models.records import RecordFormat
from stateplay_models.weight_files import (
    DIGEST_KEY,
    FORMAT_VERSION,
    VERSION_KEY,
    read_description,
    report_invalid_description,
)
from trainer.weights.migration import migrate_description
from trainer.weights.optional_modules import CORRECTOR_PREFIX, NULL_ACTION_WEIGHT

VISUAL_PARTS: tuple[Part, ...] = ("vae", "patch_embedding")
PART_LABELS = {"vae": "VAE", "text_encoder": "text encoder (T5)"}


@dataclass(frozen=True)
class CheckpointMetadata:
    train_mode: str
    cache: str  # its location
    spec: ClipSpec
    val_fraction: float | None  # None if the run used the cache's split
    backbone: str  # its name or its directory
    backbone_digests: dict[Part, str]
    dit_digest: str | None = None  # of the DiT before training; None in a mode without a DiT
    latent_state: LatentStateConfig | None = None
    predicts_transitions: bool = False
    state_sampling: StateSampling | None = None  # set for the baseline only
    lora_rank: int = 0
    lora_target_modules: tuple[str, ...] = ()
    tokenizer: TokenizerConfig | None = None  # set if the run trained a tokenizer
    head: str | None = None  # the type of action head
    rollout_digest: str | None = None  # of the latent-state modules that an action head was trained on
    step: int = 0
    validation_metrics: dict[str, float] = field(default_factory=dict)  # the latest ones, with their "step"
    float32_norms: bool = False  # whether the parameters that match `FLOAT32_PARAMETER_PATTERN` are float32
    null_action: bool = False  # whether dropped actions have a learned embedding
    only_prompt: str | None = None  # the prompt of all training clips, if they also trained the empty prompt
    chunk_frames: int = 0  # latent frames per chunk of a causal model
    state_history_clips: int = 0
    training_clips: dict[str, Any] | None = None  # a serialized TrainingClips, including those of parent weights
    is_final: bool | None = None  # whether the run ended at this step; None if the file does not record it

    @property
    def is_baseline(self) -> bool:
        return self.state_sampling is not None

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run exports step-N.safetensors. Stage 1 exports only a tokenizer."""
        return bool(self.dit_digest or self.head)

    @property
    def carries_state(self) -> bool:
        """Whether the model carries its latent state from clip to clip."""
        return self.latent_state is not None and self.latent_state.carries_state

    @property
    def disabled_prefixes(self) -> tuple[str, ...]:
        """Name prefixes of the optional modules that the model lacks. Its file may contain them, untrained."""
        is_enabled = {CORRECTOR_PREFIX: self.carries_state, NULL_ACTION_WEIGHT: self.null_action}
        return tuple(prefix for prefix, enabled in is_enabled.items() if not enabled)

    def to_text(self, tensors_digest: str | None = None) -> str:
        """Serialize as JSON. A tokenizer's JSON file also records the `tensors_digest` of its `.pt` file."""
        description: dict[str, Any] = {VERSION_KEY: FORMAT_VERSION}
        if tensors_digest:
            description[DIGEST_KEY] = tensors_digest
        description |= METADATA_FORMAT.serialize(self)
        description["spec"] = self.spec.to_json()
        for key, config_format in CONFIG_FORMATS.items():
            if description[key] is not None:
                description[key] = config_format.serialize(description[key])
        text = json.dumps(description, indent=2, ensure_ascii=False)
        return text.encode(errors="backslashreplace").decode()  # escapes lone surrogates, which UTF-8 cannot encode

    def is_guidance_effective(self, prompt: str) -> bool:
        """Return whether guidance of `prompt` against the empty prompt has an effect.

        Two prompts that were trained on the same clips predict the same video.
        """
        return prompt not in ("", self.only_prompt)

    def open_cache(self, moved_to: str | None = None) -> ClipDataset:
        """Open the training cache, at `moved_to` if that is set, else at the recorded location."""
        try:
            return open_cache(moved_to or self.cache)
        except NoCacheError:
            if moved_to:
                raise
            raise UserError(f"The cache is no longer at {self.cache}. If it has moved, pass --cache DIR.") from None

    def open_backbone(self, moved_to: str | None = None) -> Backbone:
        """Open the cache's backbone, at `moved_to` if that is set, else at the recorded location."""
        backbone = open_backbone(moved_to or self.backbone)
        if backbone.compute_digest("patch_embedding") != self.backbone_digests["patch_embedding"]:
            raise UserError(
                f"The backbone {backbone.location} has another patch embedding than the cache was built with. "
                f"Point --backbone at the weights that were at {self.backbone}."
            )
        return backbone

    def check_cache(self, clips: ClipDataset, weights_path: str) -> None:
        """Raise UserError if `clips` differs from the training cache in anything that the weights depend on."""
        # `joint` saves the same metadata with its checkpoint and with its tokenizer, so the suffix decides.
        is_tokenizer = Path(weights_path).suffix == ".pt" or not self.has_checkpoint
        reads_prompts = self.dit_digest is not None and not is_tokenizer
        parts = CACHED_PARTS if reads_prompts else VISUAL_PARTS
        for part in parts:
            if clips.backbone_digests[part] != self.backbone_digests[part]:
                raise UserError(
                    f"{clips.location} was built with another {part} than {weights_path} was trained with. "
                    f"Build the cache with the backbone that was at {self.backbone}."
                )

        expected = _get_video_settings(self.spec)
        actual = _get_video_settings(clips.spec)
        if not is_tokenizer:
            expected |= self._get_label_settings(self.spec)
            actual |= self._get_label_settings(clips.spec)
        for name, value in expected.items():
            if actual[name] != value:
                raise UserError(
                    f"{clips.location} has {name} {actual[name]}, but {weights_path} was trained with {value}. "
                    f"Use a cache that was built with the same {name}."
                )
        if not is_tokenizer:
            require_axes(clips, self.spec.game.axes, weights_path)

    def check_backbone_part(self, backbone: Backbone, part: Part, weights_path: Path) -> None:
        """Raise UserError if the backbone's VAE or text encoder is not the one that built the training cache."""
        if backbone.compute_digest(part) != self.backbone_digests[part]:
            raise UserError(
                f"The backbone {backbone.location} has another {PART_LABELS[part]} than {weights_path} was trained "
                f"with. Point --backbone at the weights that were at {self.backbone}."
            )

    def check_dit(self, dit_digest: str | None, weights_path: Path) -> None:
        """Raise UserError if `dit_digest` is not that of the DiT which supplies the tensors that the file omits."""
        if dit_digest != self.dit_digest:
            raise UserError(
                f"{weights_path} holds only what training changed, and the backbone's DiT is not the one that it "
                f"started from. Point --backbone at the weights that were at {self.backbone}."
            )

    def _get_label_settings(self, spec: ClipSpec) -> dict[str, Any]:
        """Return the cache settings that determine the labels which this model reads for a frame."""
        settings: dict[str, Any] = {
            "buttons": spec.game.buttons,
            "--action_offset": spec.action_offset,
            "--action_hold_window": spec.game.action_hold_window,
            "--time_column": spec.time_column,
        }
        if self.is_baseline:
            settings["state"] = [(column.name, column.min, column.max) for column in spec.game.state]
        return settings


METADATA_FORMAT = RecordFormat(
    CheckpointMetadata,
    {
        "train_mode": "train_mode",
        "cache": "cache",
        "spec": "spec",
        "val_fraction": "val_fraction",
        "backbone": "backbone",
        "backbone_digests": "backbone_digests",
        "dit_digest": "dit_digest",
        "latent_state": "latent_state",
        "predicts_transitions": "predicts_transitions",
        "state_sampling": "state_sampling",
        "lora_rank": "lora_rank",
        "lora_target_modules": "lora_target_modules",
        "tokenizer": "tokenizer",
        "head": "head",
        "rollout_digest": "rollout_digest",
        "step": "step",
        "held_out": "validation_metrics",
        "float32_norms": "float32_norms",
        "null_action": "null_action",
        "only_prompt": "only_prompt",
        "chunk_frames": "chunk_frames",
        "state_history_clips": "state_history_clips",
        "training_clips": "training_clips",
        "is_final": "is_final",
    },
)
CONFIG_FORMATS: dict[str, RecordFormat[Any]] = {"latent_state": LATENT_STATE_FORMAT, "tokenizer": TOKENIZER_FORMAT}


def read_metadata(path: Path) -> CheckpointMetadata | None:
    """Return the metadata of a weights file. Another program's, or a tokenizer without its JSON file, gives None."""
    description = read_description(path)
    if not description:
        return None
    with report_invalid_description(path):
        return _deserialize_metadata(migrate_description(description, path))


def require_metadata(path: Path) -> CheckpointMetadata:
    """Return the metadata of a weights file, or raise UserError if it has none."""
    metadata = read_metadata(path)
    if metadata is None:
        raise UserError(
            f"{path} does not say which model and game it is for, so stateplay-trainer did not write it. "
            "To use StatePlay's weights, start a run from them with --resume_from_ckpt."
        )
    return metadata


def require_axes(clips: ClipDataset, axes: Sequence[Axis], weights_path: str) -> None:
    """Raise UserError if the cache lacks one of `axes`. It stores unscaled values, so scales are not compared."""
    cached_axes = [replace(axis, scale=None) for axis in clips.spec.game.axes]
    for axis in axes:
        unscaled = replace(axis, scale=None)
        if unscaled not in cached_axes:
            cached_names = ", ".join(map(str, cached_axes)) or "none"
            raise UserError(
                f"{weights_path} was trained with the axis {unscaled}, "
                f"but the axes of {clips.location} are {cached_names}."
            )


def _deserialize_metadata(description: dict[str, Any]) -> CheckpointMetadata:
    values = convert_lists_to_tuples(description)
    del values[VERSION_KEY]
    values.pop(DIGEST_KEY, None)
    values["spec"] = ClipSpec.from_json(description["spec"])
    for key, config_format in CONFIG_FORMATS.items():
        if description.get(key) is not None:
            values[key] = config_format.deserialize(convert_lists_to_tuples(description[key]))
    return METADATA_FORMAT.deserialize(values)


def _get_video_settings(spec: ClipSpec) -> dict[str, Any]:
    return {
        "height": spec.height,
        "width": spec.width,
        "num_frames": spec.num_frames,
        "fit": spec.fit,
        "fps": round(spec.fps),
    }
