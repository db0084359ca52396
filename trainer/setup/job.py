"""Everything that a run needs before its model: the resolved settings, the cache and the split."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from cache.format import compute_fingerprint
from cache.reader import ClipDataset
from cache.runtime.ranks import Ranks
from stateplay_models.devices import can_use_float8, describe_device
from stateplay_models.errors import UserError
from trainer.checkpoint.lineage import read_training_clips
from trainer.checkpoint.state_record import SavedClip, SavedSplit, SavedState
from trainer.config.inputs import RunInputs
from trainer.config.modes import Mode
from trainer.config.request import RunRequest
from trainer.config.resolve import resolve_settings
from trainer.config.settings import Settings
from trainer.data.dataset import RunData
from trainer.data.split import Split, choose_split
from trainer.data.training_clips import TrainingClips
from trainer.objectives.extra_losses import ExtraLosses, load_extra_losses
from trainer.training.trackers import check_tracker
from trainer.weights.metadata import CheckpointMetadata

_MAX_LISTED_RECORDINGS = 5


@dataclass(frozen=True, kw_only=True)
class Job:
    mode: Mode
    settings: Settings
    ranks: Ranks
    clips: ClipDataset
    split: Split
    parent: CheckpointMetadata | None  # of --checkpoint or --tokenizer
    inherited_clips: TrainingClips  # those that the parent and the starting weights were trained on
    extra_losses: ExtraLosses

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.settings.precision == "fp32" else torch.bfloat16

    @property
    def cache_fields(self) -> list[str]:
        """The mode's cache fields. A run that began before its cache gained axes continues without them."""
        if self.settings.axes:
            return self.mode.cache_fields
        return [name for name in self.mode.cache_fields if name != "axis_action"]

    @cached_property
    def data(self) -> RunData:
        return RunData(self.clips, self.split, self.settings, self.ranks)

    @cached_property
    def saved_split(self) -> SavedSplit:
        """The split in the form that states store, which does not depend on the order of the cache."""
        train = [self.identify_clip(index) for index in self.split.train]
        validation = [self.identify_clip(index) for index in self.split.validation]
        return SavedSplit(train, validation)

    @cached_property
    def clips_digest(self) -> str:
        return compute_fingerprint(self.saved_split.to_json(), self.split.weights)

    def identify_clip(self, index: int) -> SavedClip:
        return SavedClip(self.clips.records[index].key, self.clips.compute_fingerprint(index, self.cache_fields))

    def create_metadata(self, **model_fields: Any) -> CheckpointMetadata:
        """Return the metadata for this run's weights. `model_fields` are the fields that describe the model."""
        train_records = [self.clips.records[index] for index in self.split.train]
        training_clips = self.inherited_clips | TrainingClips.from_records(train_records, self.clips.spec)
        return CheckpointMetadata(
            train_mode=self.mode.name,
            cache=self.clips.location,
            spec=self.data.spec,
            val_fraction=self.settings.val_fraction,
            backbone=self.settings.backbone or self.clips.backbone_location,
            backbone_digests=self.clips.backbone_digests,
            training_clips=training_clips.to_json(),
            **model_fields,
        )

    def require_actions(self) -> None:
        records = [self.clips.records[index] for index in self.split.train + self.split.validation]
        sources = sorted({record.source for record in records if not record.has_actions})
        if not sources:
            return
        listed_sources = ", ".join(sources[:_MAX_LISTED_RECORDINGS])
        if len(sources) > _MAX_LISTED_RECORDINGS:
            listed_sources += ", …"
        raise UserError(
            f"{self.mode.command} needs actions, but the clips of {len(sources)} recording(s) have no action table: "
            f"{listed_sources}. Add their tables and rebuild the cache, or leave them out with --prune."
        )


def create_job(request: RunRequest, inputs: RunInputs, ranks: Ranks, state: SavedState | None = None) -> Job:
    """Resolve the settings, check that this machine can run them, and split the cache as a new run does."""
    clips = inputs.clips
    settings = resolve_settings(request, inputs, state, on_gpu=ranks.device.type == "cuda")
    ranks.print_main(describe_device(ranks.device, settings.device, clips.backbone_name, clips.token_width))
    _check_environment(settings, ranks)
    requested_tokenizer = request.get_path("transition_tokenizer_ckpt")
    if requested_tokenizer and str(requested_tokenizer) != settings.transition_tokenizer_ckpt:
        ranks.print_main(
            f"{requested_tokenizer} is not the tokenizer that this run began with. "
            f"The run continues with {settings.transition_tokenizer_ckpt}."
        )

    inherited_clips = TrainingClips()
    for parent_path in settings.parent_files:
        if parent_path.is_file():  # a resumed run does not need its starting weights
            inherited_clips |= read_training_clips(parent_path, clips)
    return Job(
        mode=request.mode,
        settings=settings,
        ranks=ranks,
        clips=clips,
        split=choose_split(clips, settings.val_fraction, inherited_clips),
        parent=inputs.parent,
        inherited_clips=inherited_clips,
        extra_losses=load_extra_losses(settings.extra_loss),
    )


def _check_environment(settings: Settings, ranks: Ranks) -> None:
    ranks.check_accelerate_config()
    if settings.sharding == "fsdp" and not ranks.is_distributed:
        raise UserError("--sharding fsdp shards the model over ranks. Start it with `accelerate launch --multi_gpu`.")
    if settings.precision == "fp8" and not can_use_float8(ranks.device):
        raise UserError("--precision fp8 needs torch.compile and an NVIDIA GPU with float8, such as an H100. Use bf16.")
    check_tracker(settings, ranks)
