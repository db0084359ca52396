"""The optimizer's flags, and the learning rate schedule."""

from dataclasses import dataclass

from cache.runtime.flags import (
    create_choice_parser,
    create_positive_float_parser,
    flag,
    parse_fraction,
    parse_non_negative_float,
    parse_non_negative_int,
)
from trainer.parts import MODE_DEFAULT_HELP

DECAY_FRACTION = 0.4  # of the run's steps, at its end


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    learning_rate: float = flag(
        create_positive_float_parser(100), "AdamW's learning rate after the warm-up." + MODE_DEFAULT_HELP
    )
    warmup_steps: int = flag(parse_non_negative_int, "Steps of linear warm-up." + MODE_DEFAULT_HELP)
    lr_schedule: str = flag(
        create_choice_parser("decay", "constant"),
        "decay (linearly to zero over the last 40% of the run) or constant.",
        "decay",
    )
    ema_decay: float = flag(parse_fraction, "Validate and export a moving average of the weights; 0 disables it.", 0.0)
    weight_decay: float = flag(parse_non_negative_float, "AdamW's weight decay.", 0.01)
    max_grad_norm: float = flag(
        parse_non_negative_float, "Gradients are clipped to this norm; 0 disables clipping.", 1.0
    )

    def compute_learning_rate(self, step: int, last_step: int) -> float:
        """Return the learning rate of `step`, which counts from 1."""
        warmup_factor = step / max(1, self.warmup_steps)
        decay_factor = 1.0
        if self.lr_schedule == "decay":
            remaining_steps = max(0, last_step - step + 1)
            decay_factor = remaining_steps / (DECAY_FRACTION * last_step)
        return self.learning_rate * min(1.0, warmup_factor, decay_factor)
