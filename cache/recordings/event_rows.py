"""The rows of an OWL Control event log, parsed into the values that they give each input."""

import json
import math
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cache.recordings.tabular import EVENT_COLUMNS, RawTable

KEY_NAMES = {  # by Windows' virtual-key code
    **{ord(letter): letter for letter in string.digits + string.ascii_uppercase},
    **{0x70 + number: f"F{number + 1}" for number in range(12)},
    **{8: "BACKSPACE", 9: "TAB", 13: "ENTER", 16: "SHIFT", 17: "CTRL", 18: "ALT", 20: "CAPSLOCK", 27: "ESC"},
    **{32: "SPACE", 37: "LEFT", 38: "UP", 39: "RIGHT", 40: "DOWN"},
    **{160: "LSHIFT", 161: "RSHIFT", 162: "LCTRL", 163: "RCTRL", 164: "LALT", 165: "RALT"},
}
MAX_UNIX_SECONDS = 1e11  # a larger timestamp is in milliseconds, or finer
DELTA_AXES = ("mouse_dx", "mouse_dy", "scroll")
MARKER_TYPES = ("START", "END", "VIDEO_START", "VIDEO_END", "HOOK_START", "UNFOCUS", "FOCUS", "REFOCUS")
NAME_PREFIXES = {
    "MOUSE_BUTTON": "MOUSE_",
    "GAMEPAD_BUTTON": "PAD_",
    "GAMEPAD_BUTTON_VALUE": "pad_value_",
    "GAMEPAD_AXIS": "pad_axis_",
}
INPUT_EVENT_TYPES = ("KEYBOARD", "MOUSE_MOVE", "SCROLL", *NAME_PREFIXES)


class InputUpdate(NamedTuple):
    """The value that an event gives one input."""

    name: str
    value: float
    pad: str | None = None


class InputEvents(NamedTuple):
    """The events of one input."""

    indices: np.ndarray  # ascending, into `Events`
    values: np.ndarray


class Events:
    """A log's events, sorted by time.

    A *kind* is the index of a distinct (event_type, event_args) pair. Each kind is parsed once, since a mouse repeats
    a few hundred of them millions of times.
    """

    def __init__(self, raw_table: RawTable) -> None:
        header = [name.casefold() for name in raw_table.header]
        cells = {name: raw_table.read_column(header.index(name)) for name in EVENT_COLUMNS}
        row_times = raw_table.parse_numbers("timestamp", cells["timestamp"])
        is_too_large = row_times > MAX_UNIX_SECONDS
        if is_too_large.any():
            raise raw_table.make_cell_error("timestamp", cells["timestamp"], int(is_too_large.argmax()), "in seconds")

        kind_by_pair: dict[tuple[Any, Any], int] = {}
        pairs = zip(cells["event_type"], cells["event_args"], strict=True)
        row_kinds = np.fromiter((kind_by_pair.setdefault(pair, len(kind_by_pair)) for pair in pairs), np.int64)
        self.rows = np.argsort(row_times, kind="stable")  # [events] each event's row in the table
        self.times = row_times[self.rows]  # [events] Unix seconds
        self.kinds = row_kinds[self.rows]  # [events]
        self.types = np.array([str(event_type).strip().upper() for event_type, _ in kind_by_pair])  # [kinds]

        updates: list[tuple[int, InputUpdate]] = []
        self.snapshot_kinds: set[int] = set()  # START events that list every input which is not at rest
        for (_, arguments), kind in kind_by_pair.items():
            event_type = str(self.types[kind])
            try:
                updates += [(kind, update) for update in _parse_event(event_type, arguments)]
                if event_type == "START" and _parse_snapshot(arguments):
                    self.snapshot_kinds.add(kind)
            except KeyError:
                row = int((row_kinds == kind).argmax())
                expected = f"one of {', '.join(INPUT_EVENT_TYPES)}, or have no arguments"
                raise raw_table.make_cell_error("event_type", cells["event_type"], row, expected) from None
            except ValueError, TypeError, AttributeError, OverflowError, RecursionError:
                row = int((row_kinds == kind).argmax())
                expected = f"the JSON arguments of {event_type}"
                raise raw_table.make_cell_error("event_args", cells["event_args"], row, expected) from None

        self.pads = self._find_pads_in_use(updates)
        self.values: dict[str, dict[int, float]] = {}  # by input name, then by kind
        for kind, update in updates:
            if update.pad is None or update.pad in self.pads or not self.pads:
                self.values.setdefault(update.name, {})[kind] = update.value

    def _find_pads_in_use(self, updates: list[tuple[int, InputUpdate]]) -> set[str]:
        """Return the gamepads with any input. Stick drift in a START snapshot counts only if no pad has other input."""
        active_pads = set()
        drifting_pads = set()
        for kind, update in updates:
            if update.pad is None or not update.value:
                continue
            if kind in self.snapshot_kinds and is_axis(update.name):
                drifting_pads.add(update.pad)
            else:
                active_pads.add(update.pad)
        return active_pads or drifting_pads

    def find_indices(self, *event_types: str) -> np.ndarray:
        """Return the indices of the events of these types."""
        return np.flatnonzero(np.isin(self.types, event_types)[self.kinds])

    def get_type(self, index: int) -> str:
        return str(self.types[self.kinds[index]])

    def select_input(self, name: str) -> InputEvents:
        values = self.values.get(name, {})
        value_by_kind = np.full(len(self.types), np.nan)
        value_by_kind[list(values)] = list(values.values())
        indices = np.flatnonzero(~np.isnan(value_by_kind)[self.kinds])
        return InputEvents(indices, value_by_kind[self.kinds[indices]])

    @property
    def used_inputs(self) -> list[str]:
        """The names of the inputs that are ever non-zero."""
        return [name for name, values in self.values.items() if any(values.values())]


def is_axis(name: str) -> bool:
    return name in DELTA_AXES or name.startswith("pad_")


def get_key_name(code: int) -> str:
    return KEY_NAMES.get(code, f"KEY_{int(code)}")


def _parse_event(event_type: str, text: str) -> Iterator[InputUpdate]:
    """Parse the JSON arguments in `text`. An unknown `event_type` with arguments raises KeyError."""
    if event_type == "START":
        yield from _list_snapshot_updates(_parse_snapshot(text))
    elif event_type in ("MOUSE_MOVE", "SCROLL"):
        names = ("mouse_dx", "mouse_dy") if event_type == "MOUSE_MOVE" else ("scroll",)
        for name, value in zip(names, json.loads(text), strict=True):
            yield InputUpdate(name, _require_finite(value))
    elif event_type == "KEYBOARD" or event_type in NAME_PREFIXES:
        code, value, *pad = json.loads(text)
        name = get_key_name(code) if event_type == "KEYBOARD" else f"{NAME_PREFIXES[event_type]}{int(code)}"
        yield InputUpdate(name, _require_finite(value), str(pad[0]) if pad else None)
    elif event_type not in MARKER_TYPES and str(text).strip() not in ("", "[]", "{}"):
        raise KeyError(event_type)  # it may be an input


def _parse_snapshot(text: str) -> dict[str, Any]:
    arguments = json.loads(text or "[]") or {}
    return arguments.get("inputs", {})


def _list_snapshot_updates(inputs: dict[str, Any]) -> Iterator[InputUpdate]:
    for code in inputs.get("keyboard", []):
        yield InputUpdate(get_key_name(code), 1)
    for button in inputs.get("mouse", []):
        yield InputUpdate(f"MOUSE_{int(button)}", 1)
    for pad, pad_inputs in inputs.get("gamepads", {}).items():
        for button in pad_inputs.get("digital", []):
            yield InputUpdate(f"PAD_{int(button)}", 1, pad)
        for key, prefix in (("analog", "pad_value_"), ("axis", "pad_axis_")):
            for code, value in dict(pad_inputs.get(key, {})).items():
                yield InputUpdate(f"{prefix}{int(code)}", _require_finite(value), pad)


def _require_finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)
