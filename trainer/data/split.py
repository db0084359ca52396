"""A run's split: the cache's, without the validation clips that its starting weights were trained on."""

from dataclasses import dataclass

from cache.format import TRAIN, VALIDATION
from cache.reader import ClipDataset
from stateplay_models.errors import UserError
from trainer.data.training_clips import TrainingClips


@dataclass(frozen=True)
class Split:
    """Clip indices into one cache."""

    train: list[int]
    validation: list[int]  # the validation clips
    weights: list[float] | None = None  # the sampling weights of `train`; None if all are equal


def choose_split(cache: ClipDataset, val_fraction: float | None, inherited: TrainingClips) -> Split:
    """`inherited` is what the run's tokenizer and starting weights were trained on."""
    split_names, _ = cache.compute_splits(val_fraction)
    train_indices = []
    validation_indices = []
    for clip_index, split_name in enumerate(split_names):
        if split_name == TRAIN and cache.records[clip_index].weight:
            train_indices.append(clip_index)
        elif split_name == VALIDATION:
            validation_indices.append(clip_index)
    if not train_indices:
        raise UserError(
            f"Every clip of {cache.location} is held out or has weight 0. Check the split and weight columns."
        )

    weights = [cache.records[clip_index].weight for clip_index in train_indices]
    is_weighted = len(set(weights)) > 1
    return Split(
        train_indices, select_unseen_clips(cache, validation_indices, inherited), weights if is_weighted else None
    )


def select_unseen_clips(cache: ClipDataset, clip_indices: list[int], trained: TrainingClips) -> list[int]:
    """Return those of `clip_indices` that overlap none of the `trained` clips."""
    return [index for index in clip_indices if not trained.overlaps(cache.records[index], cache.spec)]


def describe_split(cache: ClipDataset, split: Split, val_fraction: float | None, inherited: TrainingClips) -> list[str]:
    """Return the lines that a user must read before comparing this run's validation metrics with another run's."""
    split_names, summary = cache.compute_splits(val_fraction)
    lines = [summary]

    leaked_count = split_names.count(VALIDATION) - len(split.validation)
    if leaked_count:
        reason = "the tokenizer or the starting weights were trained on them"
        line = f"{leaked_count:,} of them are not scored, because {reason}."
        if not split.validation:
            line += " --val_fraction 0 would train on them."
        lines.append(line)
    if not split.validation:
        return lines

    if inherited.is_estimated:
        lines.append(
            "The starting weights are of format version 1 and have no state beside them, so their training clips are "
            "inferred from today's cache. If it has changed since, use the file in its run's directory."
        )
    cache_validation_indices = [index for index, record in enumerate(cache.records) if record.split == VALIDATION]
    if split.validation != cache_validation_indices:
        line = (
            "This run is scored on other clips than the cache holds out, so its validation metrics cannot be compared "
            "with other runs'."
        )
        if val_fraction is not None:
            line += " Give --val_fraction to build_cache instead."
        lines.append(line)
    return lines


def select_evenly_spaced(indices: list[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `indices`, starting with the first."""
    count = min(max_count, len(indices))
    return [indices[position * len(indices) // count] for position in range(count)]
