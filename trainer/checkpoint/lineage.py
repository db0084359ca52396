"""The clips that a tokenizer or a checkpoint was trained on."""

from pathlib import Path

from cache.reader import ClipDataset
from stateplay_models.weight_files import read_embedded
from trainer.checkpoint import migration
from trainer.data.training_clips import TrainingClips
from trainer.weights.metadata import read_metadata


def read_training_clips(path: Path, clips: ClipDataset) -> TrainingClips:
    """Return the training clips of the weights at `path` and of their parents. Third-party weights have none."""
    metadata = read_metadata(path)
    embedded_clips = read_embedded(path).get("training_clips")
    if embedded_clips:
        return TrainingClips.from_json(embedded_clips)
    if metadata is None:
        return TrainingClips()
    if metadata.training_clips:
        return TrainingClips.from_json(metadata.training_clips)

    training_clips = migration.infer_version_1_training_clips(path, metadata, clips)
    for parent_path in migration.list_version_1_parents(path, metadata):
        training_clips |= read_training_clips(parent_path, clips)
    return training_clips
