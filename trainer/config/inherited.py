"""The settings that a run inherits from its tokenizer, its checkpoint and its starting weights."""

from dataclasses import replace
from typing import Any

from trainer.checkpoint.migration import get_inherited_split_settings
from trainer.config.inputs import RunInputs
from trainer.config.modes import Mode
from trainer.parts import ACTION_HEAD, CHUNKS, DIT, LATENT_STATE, TOKENIZER
from trainer.weights.metadata import CheckpointMetadata
from trainer.weights.settings import STATE_FLAG_PREFIX, TOKENIZER_FLAG_PREFIX, get_size_flags


def get_inherited_settings(mode: Mode, inputs: RunInputs, has_tokenizer_file: bool) -> dict[str, Any]:
    """Return the inherited values by flag name."""
    values = get_start_sizes(mode, inputs.start_weights, has_tokenizer_file)
    parent = inputs.parent
    if parent:
        values |= get_inherited_split_settings(parent)
    if parent and parent.tokenizer and TOKENIZER in mode.parts:
        values |= get_size_flags(TOKENIZER_FLAG_PREFIX, parent.tokenizer)
        values["transition_tokenizer_dropout"] = parent.tokenizer.dropout
        if LATENT_STATE in mode.parts:
            values["latent_state_num_tokens"] = parent.tokenizer.num_tokens
    return values | _get_conditioning_settings(mode, inputs)


def get_start_sizes(mode: Mode, start_weights: CheckpointMetadata | None, has_tokenizer_file: bool) -> dict[str, Any]:
    """Return the values of the size flags for the modules that the run loads from --resume_from_ckpt."""
    sizes: dict[str, Any] = {}
    if start_weights is None:
        return sizes
    if LATENT_STATE in mode.parts:
        sizes |= get_size_flags(STATE_FLAG_PREFIX, start_weights.latent_state)
    if TOKENIZER in mode.parts and not has_tokenizer_file:
        sizes |= get_size_flags(TOKENIZER_FLAG_PREFIX, start_weights.tokenizer)
    return sizes


def _get_conditioning_settings(mode: Mode, inputs: RunInputs) -> dict[str, Any]:
    """A world model keeps the chunk size, the history length and the axis scales that it was trained with."""
    if ACTION_HEAD in mode.parts and inputs.parent:
        parent_axes = tuple(map(str, inputs.parent.spec.game.axes))
        return {"axes": parent_axes, "state_history_clips": inputs.parent.state_history_clips}

    cache_axes = inputs.clips.spec.game.axes
    start_weights = inputs.start_weights
    if not (DIT in mode.parts and start_weights and start_weights.dit_digest):
        return {"axes": tuple(map(str, cache_axes))}

    trained_scales = {axis.name: axis.scale for axis in start_weights.spec.game.axes}
    axes = [replace(axis, scale=trained_scales.get(axis.name) or axis.scale) for axis in cache_axes]
    values: dict[str, Any] = {"axes": tuple(map(str, axes))}
    if CHUNKS in mode.parts:
        values["chunk_frames"] = start_weights.chunk_frames
    if LATENT_STATE in mode.parts:
        values["state_history_clips"] = start_weights.state_history_clips
    return values
