"""What a mode's builder returns."""

from dataclasses import dataclass, field

from trainer.checkpoint.state_record import Fingerprints
from trainer.data.batches import Reader
from trainer.objectives.base import Objective
from trainer.training.validation import Previewer
from trainer.weights.metadata import CheckpointMetadata


@dataclass(frozen=True)
class Task:
    objective: Objective  # holds the model
    read: Reader  # turns draws into a batch for the objective
    metadata: CheckpointMetadata  # saved with the weights
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    previewer: Previewer | None = None
