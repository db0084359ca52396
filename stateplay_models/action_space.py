"""A game's actions: their names, valid values, pooling in time, scaling, and the null action ("unknown").

A row [N] holds the K buttons, then the A axes in the table's units. A table has a row per video frame, and latent
frame i > 0 covers video frames 4i-3 … 4i. Networks read *encoded* rows, which `ActionSpace.encode` returns.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, Axis
from stateplay_models.errors import UserError

NULL_ACTION = -1.0  # each button's value in the null action; it is no valid press, and max pooling preserves it
NULL_AXIS = -4.0  # each axis's encoded value in the null action; before encoding it is NaN, which pooling preserves
MU = 10.0  # of the µ-law that compresses deltas, as in VPT
AXIS_LIMIT = 3.0  # the largest encoded delta, reached at 133 times its scale
SCALE_QUANTILE = 0.99  # of a delta's magnitude, over the frames with motion
MAX_DELTA = 1e30  # so that sums stay finite in float32
LEVEL_TOLERANCE = 1e-6  # relative, for a level's limit that was saved as float32


@dataclass(frozen=True)
class ActionSpace:
    """Buttons are pooled by their maximum, so that no tap is lost; deltas by their sum; levels by their mean."""

    buttons: tuple[str, ...]
    axes: tuple[Axis, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.buttons, *(axis.name for axis in self.axes))

    @property
    def size(self) -> int:
        return len(self.buttons) + len(self.axes)

    @property
    def delta_mask(self) -> np.ndarray:
        """bool [A]: whether each axis is a delta."""
        return np.array([axis.is_delta for axis in self.axes], bool)

    @property
    def axis_rests(self) -> list[float]:
        """The neutral value of each axis."""
        return [axis.rest for axis in self.axes]

    @property
    def rest(self) -> Tensor:
        """The neutral row [N]: no button is pressed, and every axis is at rest."""
        return torch.tensor([0.0] * len(self.buttons) + self.axis_rests)

    @property
    def null(self) -> Tensor:
        """The row [N] that means "unknown", for action dropout and guidance."""
        return torch.tensor([NULL_ACTION] * len(self.buttons) + [math.nan] * len(self.axes))

    def is_valid(self, column: int, values: np.ndarray) -> np.ndarray:
        """Return whether each of `values` is valid for the action with the index `column`."""
        if column < len(self.buttons):
            return (values == 0) | (values == 1)
        axis = self.axes[column - len(self.buttons)]
        if axis.is_delta:
            return np.abs(values) < MAX_DELTA
        tolerance = LEVEL_TOLERANCE * max(abs(axis.min), abs(axis.max))
        return (values >= axis.min - tolerance) & (values <= axis.max + tolerance)

    def describe_valid_values(self, column: int) -> str:
        if column < len(self.buttons):
            return "0 or 1"
        axis = self.axes[column - len(self.buttons)]
        return "a number" if axis.is_delta else f"a number from {axis.min:g} to {axis.max:g}"

    def validate_rows(self, rows: np.ndarray) -> None:
        """Raise a UserError for the first invalid value in `rows` [T, N]."""
        for column, name in enumerate(self.names):
            is_valid = self.is_valid(column, rows[:, column])
            if not is_valid.all():
                row = int(is_valid.argmin())
                expected = self.describe_valid_values(column)
                raise UserError(f"{name} is {rows[row, column]:g} in row {row}, but must be {expected}.")

    def build_row(self, values: Mapping[str, float]) -> Tensor:
        """Return a row [N] from values by name. Actions missing from `values` get their neutral value."""
        row = self.rest
        for name, value in values.items():
            if name not in self.names:
                raise UserError(f"There is no action {name!r}. The actions are {', '.join(self.names)}.")
            try:
                row[self.names.index(name)] = float(value)
            except (TypeError, ValueError) as error:
                raise UserError(f"{name} must be one number, not {value!r:.40}.") from error
        return row

    def pool_buttons(self, rows: np.ndarray, start_rows: np.ndarray, stop_rows: np.ndarray) -> np.ndarray:
        """Return uint8 [n, K]: the maximum of `rows` [T, K] over each of n ranges [start_rows, stop_rows)."""
        press_counts = np.zeros((len(rows) + 1, rows.shape[1]), np.int32)
        np.cumsum(rows, 0, dtype=np.int32, out=press_counts[1:])
        return (press_counts[stop_rows] > press_counts[start_rows]).astype(np.uint8)

    def pool_axes(self, rows: np.ndarray, times: np.ndarray, edges: np.ndarray, delta_edges: np.ndarray) -> np.ndarray:
        """Pool `rows` [T, A] at ascending `times` [T] into n time bins, as float32 [n, A].

        A delta happens at its time, and is summed between `delta_edges` [n + 1]. A level holds from its time until
        the next, is at rest before the first, and is averaged between `edges` [n + 1].
        """
        pooled = np.empty((len(edges) - 1, len(self.axes)), np.float32)
        bin_durations = np.diff(edges)
        delta_bins = np.searchsorted(delta_edges, times, "right")  # bin 0 is before the first edge

        # Split time at every edge and every row, into segments that each have one bin and one level.
        inner_times = times[(times > edges[0]) & (times < edges[-1])]
        segment_edges = np.union1d(edges, inner_times)
        segment_rows = np.searchsorted(times, segment_edges[:-1], "right")
        segment_bins = np.searchsorted(edges, segment_edges[:-1], "right")

        for column, axis in enumerate(self.axes):
            if axis.is_delta:
                pooled[:, column] = np.bincount(delta_bins, rows[:, column], len(edges) + 1)[1:-1]
                continue
            levels = np.concatenate([[axis.rest], rows[:, column]], dtype=np.float64)
            integrals = np.bincount(segment_bins, levels[segment_rows] * np.diff(segment_edges), len(edges))[1:]
            start_levels = levels[np.searchsorted(times, edges[:-1], "right")]  # for bins of zero duration
            means = np.divide(integrals, bin_durations, out=start_levels, where=bin_durations > 0)
            pooled[:, column] = means.clip(axis.min, axis.max)
        return pooled

    def encode(self, rows: Tensor) -> Tensor:
        """Map `rows` [..., N] from the table's units to about [-1, 1], with 0 at rest."""
        if not self.axes:
            return rows
        buttons, axes = self._split_columns(rows)
        columns = [buttons]
        for axis, values in zip(self.axes, axes.unbind(-1), strict=True):
            encoded = (values - axis.rest) / _get_unit(axis)
            if axis.is_delta:
                compressed = encoded.sign() * torch.log1p(MU * encoded.abs()) / math.log1p(MU)
                encoded = compressed.clamp(-AXIS_LIMIT, AXIS_LIMIT)
            columns.append(encoded.where(~values.isnan(), NULL_AXIS)[..., None])
        return torch.cat(columns, -1)

    def to_signed(self, encoded: Tensor) -> Tensor:
        """Map `encoded` [..., N] to an action head's targets: buttons as ±1, and axes clamped to [-1, 1]."""
        buttons, axes = self._split_columns(encoded)
        return torch.cat([buttons * 2 - 1, axes.clamp(-1, 1)], -1)

    def from_signed(self, signed: Tensor) -> Tensor:
        """Map an action head's outputs [..., N] to the row to repeat for each video frame of a latent frame."""
        buttons, axes = self._split_columns(signed)
        columns = [(buttons > 0).float()]
        for axis, encoded in zip(self.axes, axes.clamp(-1, 1).unbind(-1), strict=True):
            if axis.is_delta:
                values = encoded.sign() * torch.expm1(encoded.abs() * math.log1p(MU)) / MU * _get_unit(axis)
            else:
                values = (axis.rest + encoded * _get_unit(axis)).clamp(axis.min, axis.max)
            columns.append(values[..., None])
        return torch.cat(columns, -1)

    def pool_per_latent_frame(self, actions: Tensor) -> Tensor:
        """Pool `actions` [B, 1+4k, N] to encoded [B, 1+k, N].

        Entry i is A_i, the pooled rows that lead from latent frame i to i + 1. The last entry is zero.
        """
        grouped_rows = actions[:, :-1].unflatten(1, (-1, FRAMES_PER_LATENT_FRAME))  # [B, k, 4, N]
        buttons, axes = self._split_columns(grouped_rows)
        # A delta's scale is per video frame, so its mean is its sum relative to the scale of four frames.
        pooled = torch.cat([buttons.amax(2), axes.mean(2)], -1)
        return F.pad(self.encode(pooled), (0, 0, 0, 1))

    def stack_per_latent_frame(self, actions: Tensor) -> Tensor:
        """Stack `actions` [B, 1+4k, N] to encoded [B, 1+k, 4N].

        Entry i is the four rows that lead into latent frame i, in order. The first entry is zero.
        """
        grouped_rows = self.encode(actions[:, :-1]).unflatten(1, (-1, FRAMES_PER_LATENT_FRAME))  # [B, k, 4, N]
        return F.pad(grouped_rows.flatten(2), (0, 0, 1, 0))

    def adaptive_pool(self, rows: Tensor, latent_frames: int) -> Tensor:
        """Pool `rows` [T, N] to encoded [f, N] for the baseline. StatePlay's bins are off by up to three frames."""
        button_count = len(self.buttons)
        pooled = F.adaptive_max_pool1d(rows.T, latent_frames).T
        pooled[:, button_count:] = F.adaptive_avg_pool1d(rows.T, latent_frames).T[:, button_count:]
        return self.encode(pooled)

    def is_null(self, encoded: Tensor) -> Tensor:
        """Return bool [..., 1]: whether `encoded` [..., N or 4N] is the null action."""
        return encoded[..., :1] == (NULL_ACTION if self.buttons else NULL_AXIS)

    def _split_columns(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Split `rows` [..., N] into the buttons [..., K] and the axes [..., A]."""
        button_count = len(self.buttons)
        return rows[..., :button_count], rows[..., button_count:]


def fit_scale(deltas: np.ndarray) -> float | None:
    """Return the scale for a delta with these per-frame values, to three digits, or None if all are zero."""
    magnitudes = np.abs(deltas[deltas != 0])
    if not len(magnitudes):
        return None
    return float(f"{np.quantile(magnitudes, SCALE_QUANTILE):.3g}")


def find_saturated(deltas: np.ndarray, scale: float) -> np.ndarray:
    """Return where `encode` clamps a delta that has this scale."""
    max_magnitude = scale * math.expm1(AXIS_LIMIT * math.log1p(MU)) / MU
    return np.abs(deltas) > max_magnitude


def _get_unit(axis: Axis) -> float:
    """Return the distance from rest that is encoded as 1."""
    if axis.is_delta:
        return axis.scale or 1.0
    return max(axis.max - axis.rest, axis.rest - axis.min)


class NullActionEmbedding(nn.Module):
    """The learned vector that each block adds for the null action. A zero embedding already means "no input"."""

    def __init__(self, blocks: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(blocks, dim))
