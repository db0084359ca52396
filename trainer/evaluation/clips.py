"""Choosing the clips on which all checkpoints are scored, and those on which the probes are fitted."""

import math
import operator
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from cache.format import TRAIN, VALIDATION
from cache.reader import ClipDataset
from stateplay_models.configs import TINY
from stateplay_models.errors import UserError
from trainer.checkpoint.lineage import read_training_clips
from trainer.data.split import select_evenly_spaced, select_unseen_clips
from trainer.data.training_clips import TrainingClips
from trainer.evaluation.settings import EvaluateSettings
from trainer.weights.metadata import CheckpointMetadata

DEFAULT_MAX_CLIPS_TINY = 256
DEFAULT_MAX_CLIPS_WAN = 32
MAX_PROBE_CLIPS = 4000
MAX_PROBE_BYTES = 2**30  # the probes' latents are held in memory
BYTES_PER_LATENT_VALUE = 2


@dataclass(frozen=True)
class EvaluationClips:
    """A cache, and lists of indices into it."""

    dataset: ClipDataset
    scored: list[int]
    unseen: list[int]  # the scored clips, and all that may serve as their history or continuation
    training: list[int]
    probe_training: list[int]  # the subset of `training` to which the probes are fitted
    notes: list[str] = field(default_factory=list)  # for the report

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def prompts(self) -> set[str]:
        return {self.dataset.records[index].prompt for index in self.scored}

    @property
    def clusters(self) -> list[str]:
        """The group of each scored clip, or its recording if there are no groups or only one."""
        records = [self.dataset.records[index] for index in self.scored]
        groups = [record.group or record.video_digest for record in records]
        return groups if len(set(groups)) > 1 else [record.video_digest for record in records]


def choose_clips(settings: EvaluateSettings, checkpoints: list[tuple[Path, CheckpointMetadata]]) -> EvaluationClips:
    """Choose among the clips that no checkpoint trained on, preferring those of the cache's validation split."""
    dataset = _open_shared_cache(settings.cache, checkpoints)
    records = dataset.records
    lineages = [read_training_clips(path, dataset) for path, _ in checkpoints]
    usable = _list_usable_clips(dataset, needs_state=any(metadata.is_baseline for _, metadata in checkpoints))
    validation = [index for index in usable if records[index].split == VALIDATION]

    all_unseen = select_unseen_clips(dataset, usable, reduce(operator.or_, lineages))
    if not all_unseen:
        path, _ = checkpoints[_find_widest_lineage(dataset, validation or usable, lineages)]
        raise UserError(
            f"Every clip of {dataset.location} was trained on by one of these checkpoints, most of all by "
            f"{path} or the weights that it started from. Leave it out, or add recordings to the cache."
        )
    unseen_validation = [index for index in all_unseen if records[index].split == VALIDATION]
    candidates = unseen_validation or all_unseen
    training = sorted({index for index in usable if records[index].split == TRAIN} - set(candidates))

    default_max_clips = DEFAULT_MAX_CLIPS_TINY if dataset.backbone_name == TINY else DEFAULT_MAX_CLIPS_WAN
    bytes_per_clip = BYTES_PER_LATENT_VALUE * math.prod(dataset.spec.latent_shape)
    clips = EvaluationClips(
        dataset=dataset,
        scored=select_evenly_spaced(candidates, settings.max_clips or default_max_clips),
        unseen=candidates,
        training=training,
        probe_training=select_evenly_spaced(training, min(MAX_PROBE_CLIPS, MAX_PROBE_BYTES // bytes_per_clip)),
    )
    leaked_count = len(validation) - len(unseen_validation)
    if leaked_count:
        clips.add_note(
            f"{leaked_count:,} of the cache's {len(validation):,} held-out clips are left out: "
            "a checkpoint trained on them."
        )
    if any(lineage.is_estimated for lineage in lineages):
        clips.add_note(
            "The training clips of a file of format version 1 with no state beside it are inferred from the cache."
        )
    return clips


def _open_shared_cache(location: str | None, checkpoints: list[tuple[Path, CheckpointMetadata]]) -> ClipDataset:
    _, first_metadata = checkpoints[0]
    dataset = first_metadata.open_cache(location)
    for path, metadata in checkpoints:
        try:
            metadata.check_cache(dataset, str(path))
        except UserError as error:
            raise UserError(f"These checkpoints cannot be scored on the same clips. {error}") from error
    return dataset


def _list_usable_clips(dataset: ClipDataset, needs_state: bool) -> list[int]:
    """Return the clips that have actions, unless none has, and state labels if `needs_state`."""
    records = dataset.records
    usable = [index for index, record in enumerate(records) if record.has_actions] or list(range(len(records)))
    if needs_state:
        usable = [index for index in usable if records[index].has_state]
    if not usable:
        raise UserError(f"A baseline needs state labels, which no clip of {dataset.location} has.")
    return usable


def _find_widest_lineage(dataset: ClipDataset, indices: list[int], lineages: list[TrainingClips]) -> int:
    """Return the index of the lineage that trained on the most of the clips `indices`."""
    unseen_counts = [len(select_unseen_clips(dataset, indices, lineage)) for lineage in lineages]
    return unseen_counts.index(min(unseen_counts))
