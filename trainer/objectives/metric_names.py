"""The names under which a run logs its metrics. Importing this loads no large library."""

STANDARD_LOSSES = ("video_loss", "transition_loss", "tokenizer_loss", "state_loss")  # logged in every mode
TOTAL_LOSS = "total_loss"
STEP_STATISTICS = ("step", "lr", "grad_norm", "applied", "clips_per_second", "data_wait", "peak_gib")

VALIDATION_PREFIX = "val_"
SHUFFLED_ACTIONS = "_shuffled_actions"  # the suffix of a loss with another clip's actions
SHUFFLED_STATE = "_shuffled_state"  # the suffix of a loss with another clip's latent state

_TOKENIZER_SCORES = ("copy_loss", "shuffled_codes_loss", "codes", "code_entropy", "code_perplexity")
_RESERVED_NAMES = {*STANDARD_LOSSES, "action_loss", TOTAL_LOSS, *STEP_STATISTICS, *_TOKENIZER_SCORES, "mode"}


def is_reserved_name(name: str) -> bool:
    """Return whether a user's loss of this name could be confused with a built-in metric."""
    has_reserved_affix = name.startswith(VALIDATION_PREFIX) or name.endswith((SHUFFLED_ACTIONS, SHUFFLED_STATE))
    return has_reserved_affix or name in _RESERVED_NAMES


def is_training_loss(name: str) -> bool:
    """Return whether the logged metric `name` is a loss term or the total loss."""
    return name not in STEP_STATISTICS and not name.startswith(VALIDATION_PREFIX)
