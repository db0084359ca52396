"""The flags of the training step and the loop. They include those of the optimizer and the data."""

from dataclasses import dataclass

from cache.runtime.flags import (
    create_choice_parser,
    flag,
    parse_auto_or_boolean,
    parse_boolean,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_path,
    parse_positive_int,
    runtime_flag,
)
from trainer.data.settings import DataSettings
from trainer.objectives.extra_loss_flag import SYNTAX, normalize_extra_loss
from trainer.objectives.metric_names import STANDARD_LOSSES
from trainer.optimizer.settings import OptimizerSettings
from trainer.parts import DIT, EXPLICIT_STATE, MODE_DEFAULT_HELP, TOKENIZER_LOSS, TRANSITION_LOSS


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(OptimizerSettings, DataSettings):
    video_loss_weight: float = flag(
        parse_non_negative_float, "Weight of the video loss." + MODE_DEFAULT_HELP, required_part=DIT
    )
    transition_loss_weight: float = flag(
        parse_non_negative_float, "Weight of the transition loss." + MODE_DEFAULT_HELP, required_part=TRANSITION_LOSS
    )
    tokenizer_loss_weight: float = flag(
        parse_non_negative_float, "Weight of the tokenizer loss." + MODE_DEFAULT_HELP, required_part=TOKENIZER_LOSS
    )
    tokenizer_loss_form: str = flag(
        create_choice_parser("root", "squared"),
        "root (the square root of each step's mean squared error) or squared.",
        "root",
        TOKENIZER_LOSS,
    )
    state_loss_weight: float = flag(
        parse_non_negative_float, "Weight of the state loss." + MODE_DEFAULT_HELP, required_part=EXPLICIT_STATE
    )
    # A resumed run compares `ExtraLosses.identity` in place of these values, whose paths may change.
    extra_loss: tuple[str, ...] = runtime_flag(
        normalize_extra_loss, f"Add your own loss: {SYNTAX}. Repeatable.", (), DIT, is_repeatable=True
    )
    use_gradient_checkpointing: str = runtime_flag(
        parse_auto_or_boolean, "true, false, or auto (as few blocks as memory allows).", "auto", DIT
    )
    sharding: str = runtime_flag(
        create_choice_parser("none", "fsdp"), "none (DDP), or fsdp to shard the blocks.", "none", DIT
    )
    output_path: str = runtime_flag(parse_path, "The run's directory. Default: outputs/COMMAND.")
    resume_state: str | None = runtime_flag(
        parse_path, "Continue from this state-N directory.", None, replaces="resume_from_ckpt"
    )
    dry_run: bool = runtime_flag(
        parse_boolean, "Run a few steps, print what the run will cost, and write nothing.", False
    )
    log_steps: int = runtime_flag(parse_positive_int, "Steps between logged lines.", 10)
    log_with: str = runtime_flag(create_choice_parser("none", "tensorboard", "wandb"), "tensorboard or wandb.", "none")
    save_steps: int = runtime_flag(parse_positive_int, "Steps between saves." + MODE_DEFAULT_HELP)
    keep_checkpoints: int | None = runtime_flag(
        parse_positive_int, "Keep the newest N, the best, the final, and those that other runs need.", None
    )
    val_steps: int = runtime_flag(parse_positive_int, "Steps between validations. Default: --save_steps.")
    val_max_clips: int = runtime_flag(parse_positive_int, "Maximum number of validation clips." + MODE_DEFAULT_HELP)
    preview_steps: int = runtime_flag(parse_non_negative_int, "Steps between previews; 0 disables them.", 1000, DIT)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The values of the weight flags, by the name of their loss term."""
        return {name: getattr(self, f"{name}_weight") for name in STANDARD_LOSSES}
