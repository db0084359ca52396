"""Converting the saved description of a tokenizer, checkpoint or policy to the record that this release reads.

A key that a release did not write needs no code here, since its field's default is what that release's files mean.
Format version 1 lacks `float32_norms`, `null_action`, `only_prompt`, `chunk_frames`, `state_history_clips`,
`training_clips` and `latent_state.remembers`. Release 0.2.0 lacks `is_final`.

What remains is to disable optional modules that a run saved without training them.
"""

from pathlib import Path
from typing import Any

from cache.spec import ClipSpec
from stateplay_models.weight_files import read_weights
from trainer.data.training_clips import TrainingClips
from trainer.weights.optional_modules import NULL_ACTION_WEIGHT


def migrate_description(description: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a migrated copy of the description of the weights at `path`. Both use the serialized keys."""
    migrated = dict(description)
    if _has_untrained_corrector(description):
        migrated["latent_state"] = description["latent_state"] | {"remembers": False}
        migrated["state_history_clips"] = 0
    if description.get("null_action") and _has_untrained_null_action(path):
        migrated["null_action"] = False
    return migrated


def _has_untrained_corrector(description: dict[str, Any]) -> bool:
    """Release 0.2.0 saved a random corrector when no training clip had history."""
    latent_state = description.get("latent_state")
    if not latent_state or not latent_state.get("remembers"):
        return False
    return not description.get("state_history_clips") or _has_only_first_clips(description)


def _has_only_first_clips(description: dict[str, Any]) -> bool:
    """Return whether every training clip started at frame 0 of its video, and therefore had no history."""
    if not description.get("training_clips"):
        return False
    spec = ClipSpec.from_json(description["spec"])
    end_times = TrainingClips.from_json(description["training_clips"]).end_seconds_by_video.values()
    last_frames = {round(seconds * spec.fps) for seconds in end_times}
    return last_frames == {spec.num_frames - 1}


def _has_untrained_null_action(path: Path) -> bool:
    """In any release, the null action keeps its initial zeros if it is frozen or no clip's actions are dropped."""
    weight = read_weights(path).get(NULL_ACTION_WEIGHT)
    return weight is not None and not weight.any()
