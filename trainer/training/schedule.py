"""The steps at which a run logs, validates, writes a preview and saves."""

import math
from dataclasses import dataclass

from trainer.training.settings import TrainingSettings


@dataclass(frozen=True)
class PeriodicSteps:
    """Each multiple of `interval`, and the last step. An interval of 0 contains no step."""

    interval: int
    last_step: int

    def __contains__(self, step: int) -> bool:
        if self.interval == 0:
            return False
        return step % self.interval == 0 or step == self.last_step

    def count_after(self, step: int) -> int:
        if self.interval == 0 or step >= self.last_step:
            return 0
        return math.ceil(self.last_step / self.interval) - step // self.interval


class Schedule:
    def __init__(self, settings: TrainingSettings, last_step: int, has_preview: bool) -> None:
        self.last_step = last_step
        self.logs = PeriodicSteps(settings.log_steps, last_step)
        self.validations = PeriodicSteps(settings.val_steps, last_step)
        self.previews = PeriodicSteps(settings.preview_steps if has_preview else 0, last_step)
        self.saves = PeriodicSteps(settings.save_steps, last_step)

    def is_validation_step(self, step: int) -> bool:
        """Step 1 is validated too, so that a run without the memory for it fails at the start."""
        return step == 1 or step in self.validations
