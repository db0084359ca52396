"""Parsing a `RawTable` with a column per action into validated arrays: buttons, axes, state, times and episodes."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cache.recordings.state_columns import read_state
from cache.recordings.tabular import Cells, RawTable, is_blank
from cache.spec import ClipSpec
from stateplay_models.action_space import ActionSpace
from stateplay_models.errors import UserError

CLIP_MARKER = "clip_frame"  # a table with this column is already aligned with a clip's frames
FRAME_COLUMNS = ("frame_id", "frame_index")
EPISODE_COLUMN = "episode_index"
AXIS_NAME = re.compile(
    r"mouse|stick|axis|camera|wheel|scroll|trigger|steer|throttle|delta|(^|[\W_])d[xy]$", re.IGNORECASE
)
BUTTON_VALUES = {"0": 0, "1": 1, "false": 0, "true": 1}
MAX_FRAME_STEP = 2**32  # keeps the sum of a table's steps within int64
# Presses look sparse if there are this many, and chance would space them so less than once in 10**6 tables.
MIN_SPARSE_PRESSES = 5
MIN_SPARSE_LOG10_ODDS = 6


class HoldWindowError(UserError):
    """An error whose likely cause is --action_hold_window, so it stops the build and not only one recording."""


class PressSpacing(NamedTuple):
    """The evidence that a table fills in only every n-th row."""

    row_count: int = 0  # rows with a press, except each episode's first row
    period: int = 0  # the greatest common divisor of their indices


@dataclass(frozen=True)
class ActionTable:
    """The actions of one recording, before alignment with its frames.

    A per-frame table has a row for each video frame, and `times` is None. A log has a time for each row.
    """

    name: str  # of the file
    actions: ActionSpace
    buttons: np.ndarray  # uint8 [rows, K], with the hold window applied
    axes: np.ndarray | None = None  # [rows, A], or a row for each of `axis_times`
    state: np.ndarray | None = None  # float32 [rows, S] in [-1, 1]
    null_rows: np.ndarray | None = None  # bool [rows]: all actions are blank; None if there is no such row
    episodes: np.ndarray | None = None  # [rows] the episode index; -1 where the video must not be used
    offset: int = 0  # --action_offset, in video frames
    has_fixed_boundaries: bool = False  # the episode boundaries belong to the video, so `offset` does not move them

    # Only in a per-frame table.
    frame_ids: np.ndarray | None = None  # [rows] from 0, continuing across episodes; None if evenly spaced
    blank_lines: Sequence[int] = ()  # see `RawTable.blank_lines`
    extra_rows_fps: float | None = None  # with a video of this frame rate, rows after the last frame are ignored
    spacing: PressSpacing = PressSpacing()

    # Only in a log.
    times: np.ndarray | None = None  # [rows] seconds since the first frame
    axis_times: np.ndarray | None = None  # of an event log, whose axes change far more often than its buttons
    repeated_rows: np.ndarray | None = None  # bool [rows]: no input changes or moves
    stated_gaps: np.ndarray | None = None  # [n, 2] the intervals, in seconds, in which an event log was not recording

    # For the build's report.
    note: str = ""
    missing_state_columns: tuple[str, ...] = ()
    clamp_error: str = ""  # set if too many state values are clamped for training


def parse_action_table(raw_table: RawTable, spec: ClipSpec) -> ActionTable:
    """Parse a table that has a column for each of the game's actions."""
    game = spec.game
    if not len(raw_table):
        raise UserError(f"{raw_table.name} has no rows under a header.")
    action_cells = _select_action_cells(raw_table, game.actions)
    null_rows = _find_null_rows(action_cells)
    buttons, axes = _parse_actions(raw_table, game.actions, action_cells, null_rows)
    state = read_state(raw_table, game, null_rows)
    table = ActionTable(
        raw_table.name,
        game.actions,
        buttons,
        axes=axes,
        state=state.values,
        null_rows=null_rows if null_rows.any() else None,
        blank_lines=raw_table.blank_lines,
        missing_state_columns=state.missing_columns,
        clamp_error=state.clamp_error,
    )
    is_aligned = _read_ascending_column(raw_table, CLIP_MARKER) is not None
    if is_aligned:
        return table
    table = replace(table, offset=spec.action_offset)
    if spec.time_column:
        return _add_log_times(raw_table, table, spec.time_column)
    return _add_frame_ids(raw_table, table, game.stated_hold_window)


def find_binary_columns(raw_table: RawTable, excluded_names: Iterable[str]) -> dict[str, bool]:
    """Return the columns that hold only 0 and 1, each mapped to whether it has a 1."""
    excluded = {name.casefold() for name in (*excluded_names, *FRAME_COLUMNS, EPISODE_COLUMN)}
    has_press_by_name = {}
    for index, name in enumerate(raw_table.header):
        if name.casefold() in excluded:
            continue
        try:
            values = set(map(raw_table.parse_number, raw_table.read_column(index)))
        except UserError:  # a column of lists
            continue
        if values <= {0, 1}:
            has_press_by_name[name] = 1 in values
    return has_press_by_name


def validate_press_spacing(spacings: Sequence[PressSpacing], table_description: str) -> None:
    """Raise if all presses fall on every n-th row, which suggests a hold window that the user has not specified."""
    row_count = sum(spacing.row_count for spacing in spacings)
    period = math.gcd(*(spacing.period for spacing in spacings))
    if period > 1 and row_count >= MIN_SPARSE_PRESSES and row_count * math.log10(period) >= MIN_SPARSE_LOG10_ODDS:
        raise HoldWindowError(
            f"In {table_description}, every press is on a row that is a multiple of {period}. "
            f"Pass --action_hold_window {period} if each holds for {period} frames, "
            "or --action_hold_window 1 if they are one-frame taps."
        )


def _select_action_cells(raw_table: RawTable, actions: ActionSpace) -> list[Cells]:
    cells_by_name = {name: raw_table.find_column(name) for name in actions.names}
    missing_names = [name for name, cells in cells_by_name.items() if cells is None]
    if missing_names:
        kind = "buttons" if missing_names[-1] in actions.buttons else "columns"
        raise UserError(
            f"{raw_table.name} lacks the {kind} {', '.join(missing_names)}. It has {raw_table.describe_columns()}."
        )
    return [cells for cells in cells_by_name.values() if cells is not None]


def _find_null_rows(action_cells: Sequence[Cells]) -> np.ndarray:
    """Return bool [rows]: whether every action is blank. If all rows are, they are reported as invalid cells."""
    is_null = np.ones(len(action_cells[0]), bool)
    for cells in action_cells:
        if isinstance(cells, np.ndarray):
            is_null &= np.isnan(cells)
        else:
            candidate_rows = np.flatnonzero(is_null)
            is_null[candidate_rows] = [is_blank(cells[row]) for row in candidate_rows.tolist()]
    return np.zeros_like(is_null) if is_null.all() else is_null


def _parse_actions(
    raw_table: RawTable, actions: ActionSpace, action_cells: Sequence[Cells], null_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the buttons [rows, K] and the axes [rows, A]. Both have their neutral values in `null_rows`."""
    button_count = len(actions.buttons)
    buttons = np.empty((len(raw_table), button_count), np.uint8)
    axes = np.empty((len(raw_table), len(actions.axes)))
    output_columns = [*buttons.T, *axes.T]
    for index, (name, cells) in enumerate(zip(actions.names, action_cells, strict=True)):
        if index < button_count:
            values = np.where(null_rows, 0, _parse_button_cells(raw_table, cells))
        else:
            raw_table.validate_decimal_separators(name, cells)
            rest = actions.axes[index - button_count].rest
            values = np.where(null_rows, rest, raw_table.parse_numbers(name, cells, null_rows))
        is_invalid = ~actions.is_valid(index, values)
        if is_invalid.any():
            raise raw_table.make_cell_error(name, cells, int(is_invalid.argmax()), actions.describe_valid_values(index))
        output_columns[index][:] = values
    return buttons, axes if actions.axes else None


def _parse_button_cells(raw_table: RawTable, cells: Cells) -> np.ndarray:
    """Return the cells as numbers, with 1 for TRUE, 0 for FALSE, and NaN for other text."""
    if isinstance(cells, np.ndarray):
        return cells
    texts = list(map(str, cells))
    value_by_text = {text: BUTTON_VALUES.get(text.strip().lower(), raw_table.parse_number(text)) for text in set(texts)}
    return np.fromiter(map(value_by_text.__getitem__, texts), float, len(texts))


def _add_log_times(raw_table: RawTable, table: ActionTable, time_column: str) -> ActionTable:
    """Return `table` with the times, episodes and repeated rows of a log."""
    is_boundary = _find_episode_boundaries(raw_table)
    times = _read_ascending_column(raw_table, time_column)
    if times is None:
        raise UserError(f"{raw_table.name} has no --time_column {time_column}, only {raw_table.describe_columns()}.")
    repeated_rows = _find_repeated_rows(raw_table, table, time_column)
    return replace(table, times=times, episodes=_accumulate_from_zero(is_boundary), repeated_rows=repeated_rows)


def _find_repeated_rows(raw_table: RawTable, table: ActionTable, time_column: str) -> np.ndarray:
    """Return bool [rows]: whether no input changes or moves in the row, including inputs that the game ignores."""
    has_input = np.ones(len(raw_table), bool)
    has_input[1:] = np.diff(table.buttons, axis=0).any(axis=1)
    if table.axes is not None:
        for axis, values in zip(table.actions.axes, table.axes.T, strict=True):
            idle_values = 0 if axis.is_delta else values[:-1]
            has_input[1:] |= values[1:] != idle_values

    parsed_names = {name.casefold() for name in (*table.actions.names, time_column)}
    for index, name in enumerate(raw_table.header):
        if name.casefold() in parsed_names:
            continue
        try:
            values = np.nan_to_num(_parse_button_cells(raw_table, raw_table.read_column(index)))
        except UserError:  # a column of lists
            continue
        is_axis = AXIS_NAME.search(name) is not None
        if is_axis and values.min() <= 0:  # a delta; a position, such as the cursor's, stays positive
            has_input |= values != 0
        elif is_axis or np.isin(values, (0, 1)).all():
            has_input[1:] |= values[1:] != values[:-1]
    return ~has_input


def _add_frame_ids(raw_table: RawTable, table: ActionTable, hold_window: int | None) -> ActionTable:
    """Return `table` with the frame ids and episodes of a per-frame table, and with its hold window applied."""
    frame_steps, is_boundary = _read_frame_steps(raw_table, _find_episode_boundaries(raw_table))
    episodes = _accumulate_from_zero(is_boundary)
    frame_ids = _accumulate_from_zero(frame_steps)
    skips_frames = (frame_steps != 1).any()
    table = replace(table, episodes=episodes, frame_ids=frame_ids if skips_frames else None)

    ids_count_frames = len(frame_steps) > 0 and np.median(frame_steps) == 1
    row_ids = frame_ids if ids_count_frames else np.arange(len(raw_table))
    episode_first_rows = np.searchsorted(episodes, episodes)
    ids_in_episode = row_ids - row_ids[episode_first_rows]
    if hold_window is not None:
        source_rows = _find_window_starts(raw_table, row_ids, ids_in_episode, hold_window)
        return _apply_hold_window(raw_table, table, source_rows, hold_window)

    pressed_ids = ids_in_episode[table.buttons.any(axis=1) & (ids_in_episode > 0)]
    spacing = PressSpacing(row_count=len(pressed_ids), period=int(np.gcd.reduce(pressed_ids)))
    validate_press_spacing([spacing], raw_table.name)
    return replace(table, spacing=spacing)


def _find_episode_boundaries(raw_table: RawTable) -> np.ndarray:
    """Return bool [rows - 1]: whether `episode_index` changes in the next row."""
    cells = raw_table.find_column(EPISODE_COLUMN)
    if cells is None:
        return np.zeros(len(raw_table) - 1, bool)
    if isinstance(cells, np.ndarray):
        return (cells[1:] != cells[:-1]) & ~np.isnan(cells[1:])
    labels = np.array([str(cell).strip() for cell in cells], object)
    return labels[1:] != labels[:-1]


def _read_frame_steps(raw_table: RawTable, is_boundary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame count from each row to the next, and `is_boundary` plus the frame counter's restarts.

    Both are [rows - 1].
    """
    frame_steps = np.ones(len(is_boundary), np.int64)
    for name in FRAME_COLUMNS:
        cells = raw_table.find_column(name)
        if cells is None:
            continue
        ids = raw_table.parse_numbers(name, cells)
        id_steps = np.diff(ids)
        is_restart = (id_steps < 0) & (ids[1:] <= 1) & (ids[1:] == ids.min())
        is_boundary = is_boundary | is_restart
        _validate_order(raw_table, name, (id_steps < 0) & ~is_boundary, "goes backwards")

        # A constant step skips no frame: the ids count something else, such as the game's ticks.
        is_uneven = len(np.unique(id_steps[~is_boundary])) > 1
        if is_uneven:
            _validate_order(raw_table, name, (id_steps == 0) & ~is_boundary, "repeats a frame")
            rounded_steps = np.rint(np.clip(id_steps, 1, MAX_FRAME_STEP))
            frame_steps = np.where(is_boundary, 1, rounded_steps).astype(np.int64)
    return frame_steps, is_boundary


def _find_window_starts(
    raw_table: RawTable, row_ids: np.ndarray, ids_in_episode: np.ndarray, hold_window: int
) -> np.ndarray:
    """Return [rows]: the index of the first row of each row's hold window."""
    expected_ids = row_ids - ids_in_episode % hold_window
    start_rows = np.searchsorted(row_ids, expected_ids)
    is_missing = row_ids[start_rows] != expected_ids
    if is_missing.any():
        location = raw_table.describe_row(int(is_missing.argmax()))
        raise UserError(f"{raw_table.name}: the first row of the hold window of {location} is missing. Restore it.")
    return start_rows


def _apply_hold_window(
    raw_table: RawTable, table: ActionTable, source_rows: np.ndarray, hold_window: int
) -> ActionTable:
    """Copy each row's buttons and levels from `source_rows` [rows]. A delta happens once, so it stays in its row."""
    buttons = table.buttons[source_rows]
    is_discarded = table.buttons > buttons
    axes = None
    if table.axes is not None:
        axes = np.where(table.actions.delta_mask, table.axes, table.axes[source_rows])
        is_level_discarded = (table.axes != axes) & (table.axes != table.actions.axis_rests)
        is_discarded = np.hstack([is_discarded, is_level_discarded])
    if is_discarded.any():
        row, column = np.argwhere(is_discarded)[0]
        raise HoldWindowError(
            f"{raw_table.name}: --action_hold_window {hold_window} would discard the press of "
            f"{table.actions.names[column]} in {raw_table.describe_row(int(row))}. "
            "Pass --action_hold_window 1 if every row is filled in."
        )
    null_rows = None if table.null_rows is None else table.null_rows[source_rows]
    return replace(table, buttons=buttons, axes=axes, null_rows=null_rows)


def _read_ascending_column(raw_table: RawTable, name: str) -> np.ndarray | None:
    """Return a column of numbers that must not decrease, or None if the table has no such column."""
    cells = raw_table.find_column(name)
    if cells is None:
        return None
    values = raw_table.parse_numbers(name, cells)
    _validate_order(raw_table, name, np.diff(values) < 0, "goes backwards")
    return values


def _validate_order(raw_table: RawTable, column_name: str, is_invalid_step: np.ndarray, problem: str) -> None:
    """Raise for the first True in `is_invalid_step` [rows - 1]."""
    if is_invalid_step.any():
        location = raw_table.describe_row(int(is_invalid_step.argmax()) + 1)
        raise UserError(
            f"{raw_table.name}: column {column_name} {problem} at {location}. Put the rows in the video's order."
        )


def _accumulate_from_zero(steps: np.ndarray) -> np.ndarray:
    """Return the cumulative sum of `steps` [n], after a leading 0, as [n + 1]."""
    return np.append(0, steps.cumsum())
