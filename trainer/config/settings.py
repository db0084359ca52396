"""All settings of a training run. Each group is declared beside the code that reads it, and `resolve` fills them."""

from dataclasses import dataclass

from cache.runtime.flags import DeviceSettings, Flag, create_choice_parser, flag, get_flags, parse_boolean
from trainer.config.modes import MODE_BY_NAME
from trainer.training.settings import TrainingSettings
from trainer.weights.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class Settings(DeviceSettings, TrainingSettings, ModelSettings):
    """A field's name is its flag, and its key in config.json and state.json. It must never change."""

    # These record the mode in files and trackers. Code reads `Mode.parts`, from which they are derived.
    train_mode: str = flag(create_choice_parser(*MODE_BY_NAME), "The same as a command:\n" + "\n".join(MODE_BY_NAME))
    use_latent_state: bool = flag(parse_boolean, "Set by the mode. In stage2, false conditions on the actions only.")
    use_explicit_state: bool = flag(parse_boolean, "Set by the mode.")
    use_transition_tokenizer: bool = flag(parse_boolean, "Set by the mode.")
    freeze_transition_tokenizer: bool = flag(parse_boolean, "Set by the mode.")
    use_transition_loss: bool = flag(
        parse_boolean, "Set by the mode. In stage2, false drops the predictor and its loss."
    )


def get_fixed_flags() -> dict[str, Flag]:
    """Return the flags that must not change when a run resumes, by name."""
    return {name: option for name, option in get_flags(Settings).items() if not option.may_change_on_resume}
