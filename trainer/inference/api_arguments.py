"""Validating the Python API's arguments, and converting them to tensors. Every invalid value raises UserError."""

import operator
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cache.recordings.alignment import ClipTable
from cache.recordings.clip_tables import read_clip_table
from cache.runtime.flags import parse_values
from cache.spec import ClipSpec
from cache.video.frames import fit_image, read_image
from stateplay_models.action_space import ActionSpace
from stateplay_models.errors import UserError
from trainer.inference.settings import SampleSettings

type ImageLike = np.ndarray | Tensor | str | PathLike[str]
type ActionRows = np.ndarray | Tensor | Sequence[float] | Sequence[Sequence[float]]

MAX_SEED = 2**64 - 1  # the limit of torch's generators


class TableReadError(UserError, OSError):
    """An action table cannot be opened. Callers may catch either base class."""


def validate_seed(seed: int) -> int:
    message = f"seed must be an integer from 0 to {MAX_SEED}, not {seed!r:.40}."
    try:
        seed = operator.index(seed)
    except TypeError as error:
        raise UserError(message) from error
    if not 0 <= seed <= MAX_SEED:
        raise UserError(message)
    return seed


def convert_first_frame(image: ImageLike, spec: ClipSpec) -> Tensor:
    """Return uint8 [1, H, W, 3], resized as the clips of `spec` were."""
    if isinstance(image, str | PathLike):
        return read_image(Path(image), spec)
    requirement = "The first frame must be uint8 RGB [H, W, 3]"
    pixels = _convert_to_array(image, requirement)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise UserError(f"{requirement}, not {pixels.dtype} {list(pixels.shape)}.")
    return fit_image(torch.from_numpy(pixels), spec)


def convert_actions(actions: ActionRows, space: ActionSpace, allow_single_row: bool = False) -> Tensor:
    """Return float32 [T, N]. A dictionary of columns, a DataFrame or one of its rows is read by the actions' names."""
    if _has_keys(actions):
        actions = _stack_columns(actions, space.names)
    rows = _convert_to_array(actions, "Actions must be numbers, in rows of equal length", np.float32)
    if allow_single_row and rows.ndim == 1:
        rows = rows[None]
    if rows.ndim != 2 or rows.shape[1] != space.size:
        raise UserError(f"Actions must be [T, {space.size}], for {', '.join(space.names)}, not {list(rows.shape)}.")
    space.validate_rows(rows)
    return torch.from_numpy(rows)


def read_action_table(path: Path, spec: ClipSpec, actions_fps: float | None) -> ClipTable:
    rate = parse_values(SampleSettings, {"actions_fps": actions_fps}).get("actions_fps")
    try:
        return read_clip_table(path, spec, rate=rate)
    except OSError as error:
        raise TableReadError(f"The action table {path} cannot be read: {error.strerror or error}.") from error


def convert_state(state: Mapping[str, float], spec: ClipSpec) -> Tensor:
    """Convert a baseline's `state` from the game's units to the model's, [S]."""
    columns = spec.game.state_columns
    requirement = f"state must be a dictionary with one finite number for each of {', '.join(columns)}"
    if not _has_keys(state) or set(state.keys()) != set(columns):
        raise UserError(f"{requirement}, not {state!r:.200}.")
    row = _convert_to_array([state[name] for name in columns], requirement, np.float64)
    if row.ndim != 1 or not np.isfinite(row).all():
        raise UserError(f"{requirement}, not {state!r:.200}.")
    return torch.from_numpy(spec.game.normalize_state(row))


def _has_keys(value: Any) -> bool:
    """Return whether `value` is indexed by name. A DataFrame and a Series are, though neither is a Mapping."""
    return callable(getattr(value, "keys", None))


def _stack_columns(table: Any, names: Sequence[str]) -> np.ndarray:
    missing_names = [name for name in names if name not in table]
    if missing_names:
        raise UserError(f"The actions lack {', '.join(missing_names)}.")
    columns = {name: _convert_to_array(table[name], f"The action {name} must be numbers", np.float32) for name in names}
    if len({column.shape for column in columns.values()}) > 1:
        shapes = ", ".join(f"{name} {list(column.shape)}" for name, column in columns.items())
        raise UserError(f"The actions' columns must have equal lengths, but their shapes are {shapes}.")
    return np.transpose(list(columns.values()))


def _convert_to_array(values: Any, requirement: str, dtype: type[np.floating] | None = None) -> np.ndarray:
    """Return a copy of `values` as an array, or raise a UserError that starts with `requirement`."""
    if isinstance(values, Tensor):
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16
        values = values.numpy(force=True)
    try:
        return np.array(values, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{requirement}: {error}") from error
