"""The tensor names of a world model's optional modules, which a checkpoint may contain untrained."""

CORRECTOR_PREFIX = "latent_state_rollout.corrector."
NULL_ACTION_WEIGHT = "null_action.weight"
