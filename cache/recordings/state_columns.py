"""Reading a table's state columns, and validating them against the game's ranges."""

from typing import NamedTuple

import numpy as np

from cache.game import Game, StateColumn
from cache.recordings.tabular import Cells, RawTable, is_blank
from stateplay_models.errors import UserError

RANGE_TOLERANCE = 0.05  # of a range's width; clamping loses little this near a limit
MAX_CLAMPED_FRACTION = 0.05
MIN_CLAMPED_ROWS = 5


class State(NamedTuple):
    values: np.ndarray | None  # float32 [rows, S] in [-1, 1]
    missing_columns: tuple[str, ...]
    clamp_error: str = ""  # why the values are unfit for training, if many are clamped


def read_state(raw_table: RawTable, game: Game, null_rows: np.ndarray) -> State:
    """Return the normalized state. Rows in the mask `null_rows` may be blank, and repeat the previous values."""
    cells_by_column = {}
    for column in game.state:
        cells = raw_table.find_column(*column.names)
        if cells is not None and not all(map(is_blank, cells)):
            cells_by_column[column] = cells
    missing_columns = tuple(column.name for column in game.state if column not in cells_by_column)
    if missing_columns or not game.state:
        return State(None, missing_columns)

    columns = [_read_values(raw_table, column, cells, null_rows) for column, cells in cells_by_column.items()]
    values = np.stack(columns, axis=1)
    clamp_error = _validate_ranges(raw_table.name, game, values)
    return State(game.normalize_state(values), (), clamp_error)


def _validate_ranges(file_name: str, game: Game, values: np.ndarray) -> str:
    """Raise if a column of `values` [rows, S] is entirely out of range. Return `State.clamp_error`."""
    clamp_error = ""
    for column, column_values in zip(game.state, values.T, strict=True):
        excess = np.maximum(column.min - column_values, column_values - column.max)
        if _is_safe_to_clamp(column, column_values):
            continue
        span = f"{file_name}: {column.name} runs from {column_values.min():g} to {column_values.max():g}"
        limits = f"its range of {column.min:g} to {column.max:g}"
        remedy = _describe_remedy(game, values)
        if (excess > 0).all():
            raise UserError(f"{span}, wholly outside {limits}, so it would be a constant. {remedy}")
        is_clamped = excess > RANGE_TOLERANCE * (column.max - column.min)
        if is_clamped.sum() >= MIN_CLAMPED_ROWS and is_clamped.mean() > MAX_CLAMPED_FRACTION:
            clamp_error = f"{span}, so {is_clamped.mean():.0%} of its rows would be clamped to {limits}. {remedy}"
    return clamp_error


def _read_values(raw_table: RawTable, column: StateColumn, cells: Cells, null_rows: np.ndarray) -> np.ndarray:
    raw_table.validate_decimal_separators(column.name, cells)
    values = raw_table.parse_numbers(column.name, cells, null_rows)
    is_number = np.isfinite(values)
    if not is_number.any():
        raise raw_table.make_cell_error(column.name, cells, 0, "a number")
    source_rows = np.where(is_number, np.arange(len(values)), is_number.argmax())
    return values[np.maximum.accumulate(source_rows)]


def _is_safe_to_clamp(column: StateColumn, values: np.ndarray) -> bool:
    """Return whether at most one value is out of range, and it is a sentinel such as a health of -1, or a constant."""
    outliers = np.unique(values[(values < column.min) | (values > column.max)])
    if len(outliers) != 1:
        return len(outliers) == 0
    (outlier,) = outliers
    width = column.max - column.min
    is_constant = (values == outlier).all()
    max_excess = width if is_constant else RANGE_TOLERANCE * width
    return bool(column.min - width <= outlier <= column.max + max_excess)


def _describe_remedy(game: Game, values: np.ndarray) -> str:
    maxima = np.maximum(values.max(axis=0), [column.max for column in game.state])
    minima = np.array([column.min for column in game.state])
    if (maxima == [column.max for column in game.state]).all() and (values < minima).any():
        return 'Lower the column\'s min in game.json, or ignore state with --state_columns "".'
    flag = "--state_norm_max " + ",".join(f"{maximum:g}" for maximum in maxima)
    return f'Pass {flag} or more, set min and max in game.json, or ignore state with --state_columns "".'
