"""Parsing OWL Control's event logs, which have a row for each press, release and motion, with Unix timestamps."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from cache.game import Game
from cache.recordings.action_tables import ActionTable
from cache.recordings.event_markers import LogExtent, read_extent
from cache.recordings.event_rows import DELTA_AXES, KEY_NAMES, NAME_PREFIXES, Events, InputEvents, get_key_name, is_axis
from cache.recordings.tabular import EVENT_COLUMNS, RawTable
from cache.spec import ClipSpec
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError

MODIFIER_KEYS = ("SHIFT", "CTRL", "ALT")
MAX_MOUSE_DELTA = 8192  # in one event. Windows reports an absolute device's position from 0 to 65,535.
MIN_TABLET_EVENTS = 3
MIN_PIXEL_POSITION = 100
MIN_PIXEL_EVENTS = 10


def is_event_log(raw_table: RawTable) -> bool:
    return set(EVENT_COLUMNS) <= {column_name.casefold() for column_name in raw_table.header}


def build_game(input_names: Iterable[str]) -> Game:
    """Return a game with a button or an axis for each of these inputs."""
    names = sorted(set(input_names))
    buttons = tuple(name for name in names if not is_axis(name))
    deltas = [Axis(name, "delta") for name in DELTA_AXES if name in names]
    sticks = [Axis(name, "level", min=-1.0) for name in names if name.startswith("pad_axis_")]
    triggers = [Axis(name, "level", min=0.0) for name in names if name.startswith("pad_value_")]
    return Game("custom", buttons, stated_hold_window=1, axes=(*deltas, *sticks, *triggers))


def parse_event_log(raw_table: RawTable, spec: ClipSpec, video_duration: float | None) -> ActionTable:
    """Convert the events to rows that each give the value of every action."""
    actions = spec.game.actions
    button_count = len(actions.buttons)
    events = Events(raw_table)
    extent = read_extent(events, raw_table.name, video_duration)
    names = [_normalize_name(raw_table, name, column >= button_count) for column, name in enumerate(actions.names)]
    _validate_devices(raw_table, events, names)

    inputs = []
    button_axes = [None] * button_count  # in this module, an axis of None means a button
    for column, (name, axis) in enumerate(zip(names, [*button_axes, *actions.axes], strict=True)):
        input_events = events.select_input(name)
        is_invalid = ~actions.is_valid(column, input_events.values)
        if is_invalid.any():
            first_invalid = is_invalid.argmax()
            location = raw_table.describe_row(int(events.rows[input_events.indices[first_invalid]]))
            raise UserError(
                f"{raw_table.name}: column event_args, {location} sets {name} to "
                f"{input_events.values[first_invalid]:g}, but it must be {actions.describe_valid_values(column)}."
            )
        if axis is None or not axis.is_delta:
            input_events = _insert_missed_releases(input_events, axis, events, extent)
        inputs.append(input_events)

    times = (events.times - extent.origin).round(6)
    last_index = len(times) - 1
    extent_indices = np.searchsorted(times, [extent.begin, extent.end]).clip(max=last_index)
    extra_indices = [0, last_index, *extent_indices.tolist()]
    button_times, buttons = _build_rows(times, inputs[:button_count], button_axes, extra_indices, np.uint8)
    buttons[button_times >= extent.end] = 0
    is_outside = (button_times < extent.begin) | (button_times >= extent.end)
    axis_times, axes = _build_rows(times, inputs[button_count:], actions.axes, [], np.float32)

    notes = list(extent.notes)
    unread_inputs = sorted(set(events.used_inputs) - set(names))
    if unread_inputs:
        notes.append(f"its inputs {', '.join(unread_inputs):.200} are not among the game's, and are not read.")
    return ActionTable(
        raw_table.name,
        actions,
        buttons,
        missing_state_columns=spec.game.state_columns,
        times=button_times,
        offset=spec.action_offset,
        episodes=np.where(is_outside, -1, 0),
        axes=axes if actions.axes else None,
        axis_times=axis_times if actions.axes else None,
        has_fixed_boundaries=True,
        note=" Also, ".join(notes),
        stated_gaps=extent.gaps,
    )


def _insert_missed_releases(
    input_events: InputEvents, axis: Axis | None, events: Events, extent: LogExtent
) -> InputEvents:
    """Return a button or a level to rest where recording resumes, unless the log shows that it is still held."""
    indices, values = input_events
    for resume_index in extent.resume_indices:
        next_index = np.searchsorted(indices, resume_index)
        has_next_event = next_index < len(indices)
        if next_index == 0 or (has_next_event and indices[next_index] == resume_index):
            continue
        is_snapshot = events.kinds[resume_index] in events.snapshot_kinds
        is_released_later = axis is None and has_next_event and values[next_index] == 0
        if is_snapshot or not is_released_later:
            indices = np.insert(indices, next_index, resume_index)
            values = np.insert(values, next_index, axis.rest if axis else 0.0)
    return InputEvents(indices, values)


def _build_rows(
    times: np.ndarray, inputs: Sequence[InputEvents], axes: Sequence[Axis | None], extra_indices: list[int], dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """Return the time [rows] of each event in `inputs` or `extra_indices`, and the values after it [rows, inputs]."""
    index_arrays = [np.array(extra_indices, int), *(input_events.indices for input_events in inputs)]
    row_indices = np.unique(np.concatenate(index_arrays))
    row_times = times[row_indices]
    rows: np.ndarray = np.zeros((len(row_indices), len(inputs)), dtype)
    for column, (indices, values), axis in zip(rows.T, inputs, axes, strict=True):
        if axis is None or not axis.is_delta:
            held_values = np.concatenate([[axis.rest if axis else 0], values])
            column[:] = held_values[np.searchsorted(times[indices], row_times, "right")]
        # Events of one instant act together, but a press that is released in that instant is still a tap.
        column[np.searchsorted(row_indices, indices)] = values
    return row_times, rows


def _validate_devices(raw_table: RawTable, events: Events, names: Sequence[str]) -> None:
    """Raise if the log's devices would give the inputs in `names` wrong values."""
    if len(events.pads) > 1 and any(name.lower().startswith("pad_") for name in names):
        raise UserError(f"{raw_table.name} has the gamepads {' and '.join(sorted(events.pads))}. Keep one pad's rows.")
    if {"mouse_dx", "mouse_dy"} & set(names):
        _validate_relative_mouse(raw_table, events)
    used_inputs = set(events.used_inputs)
    for key in MODIFIER_KEYS:
        if key not in used_inputs or key in names:
            continue
        for sided_key in (f"L{key}", f"R{key}"):
            if sided_key in names and sided_key not in used_inputs:
                raise UserError(
                    f"{raw_table.name} logs {sided_key} as {key}, for either side. Name {key} in --buttons."
                )


def _validate_relative_mouse(raw_table: RawTable, events: Events) -> None:
    """Raise if MOUSE_MOVE holds coordinates: they are never negative, and exceed a mouse's motion in one event."""
    indices, dx = events.select_input("mouse_dx")
    dy = events.select_input("mouse_dy").values
    if not len(indices):
        return
    is_non_negative = (dx >= 0) & (dy >= 0)
    magnitudes = np.where(is_non_negative, np.maximum(dx, dy), 0)
    has_tablet_positions = np.count_nonzero(magnitudes >= MAX_MOUSE_DELTA) >= min(MIN_TABLET_EVENTS, len(indices))
    has_pixel_positions = (
        len(indices) >= MIN_PIXEL_EVENTS
        and is_non_negative.all()
        and np.ptp(magnitudes) > 0
        and np.median(np.minimum(dx, dy)) >= MIN_PIXEL_POSITION
    )
    if has_tablet_positions or has_pixel_positions:
        index = magnitudes.argmax()
        raise UserError(
            f"{raw_table.name}: MOUSE_MOVE holds absolute positions, as a tablet, touch screen or remote desktop logs "
            f"them, and not relative motion: {raw_table.describe_row(int(events.rows[indices[index]]))} is "
            f"[{dx[index]:g}, {dy[index]:g}]. Record with a mouse, or leave mouse_dx and mouse_dy out of --axes."
        )


def _normalize_name(raw_table: RawTable, name: str, is_axis_name: bool) -> str:
    """Return the canonical spelling of an input's name. An unknown name is an error, since it would always be 0."""
    normalized = name.lower() if is_axis_name else name.upper()
    if normalized in (DELTA_AXES if is_axis_name else KEY_NAMES.values()):
        return normalized
    prefix, _, number = normalized.rpartition("_")
    with suppress(ValueError):
        if prefix == "KEY":
            return get_key_name(int(number))
        if f"{prefix}_" in NAME_PREFIXES.values():
            return f"{prefix}_{int(number)}"
    examples = (
        f"{', '.join(DELTA_AXES)}, pad_axis_N and pad_value_N" if is_axis_name else "W, SPACE, KEY_N, MOUSE_N and PAD_N"
    )
    kind = "axes" if is_axis_name else "buttons"
    raise UserError(f"{raw_table.name} is an event log, which has no {name}. Its {kind} are named like {examples}.")
