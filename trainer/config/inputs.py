"""The files that a run's settings depend on: its cache, and the metadata of the weights that it builds on."""

from dataclasses import dataclass

from cache import open_cache
from cache.reader import ClipDataset
from stateplay_models.errors import UserError
from trainer.config.request import RunRequest
from trainer.weights.metadata import CheckpointMetadata, read_metadata, require_metadata


@dataclass(frozen=True)
class RunInputs:
    clips: ClipDataset
    parent: CheckpointMetadata | None  # of --checkpoint or --tokenizer
    start_weights: CheckpointMetadata | None  # of --resume_from_ckpt


def open_run_inputs(request: RunRequest) -> RunInputs:
    """Open the cache and read the metadata. No tensor is loaded."""
    tokenizer_path = request.get_path("transition_tokenizer_ckpt")
    checkpoint_path = request.get_path("checkpoint")
    parent = None
    if checkpoint_path:
        parent = require_metadata(checkpoint_path)
    elif tokenizer_path:
        parent = read_metadata(tokenizer_path)

    cache_location = request.overrides.get("cache")
    if parent:
        clips = parent.open_cache(cache_location)
    elif cache_location:
        clips = open_cache(cache_location)
    else:
        cause = ", because the tokenizer's JSON file is not beside it" if tokenizer_path else ""
        raise UserError(f"{request.mode.command} needs --cache DIR{cause}.")
    if clips.spec.latent_frames < 2:
        raise UserError("The cache's clips are single frames. Build it with --num_frames 5 or more.")

    start_path = request.get_path("resume_from_ckpt")
    start_weights = None
    if start_path and start_path.is_file():  # a resumed run does not need the file
        start_weights = read_metadata(start_path)
    return RunInputs(clips, parent, start_weights)
