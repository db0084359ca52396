"""A game's buttons, axes, state columns and defaults, and their representation in `game.json`.

Caches and checkpoints store the same JSON. Its keys are string literals here, and must never change.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cache.io.input_file import MAX_PROMPT_BYTES, InputFile
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
lazy from stateplay_models.action_space import ActionSpace

# The keys of each JSON object, with the type of their values.
GAME_KEYS = {
    "name": str,
    "buttons": list,
    "axes": list,
    "state": list,
    "array_columns": list,
    "prompt": str,
    "action_hold_window": int,
}
STATE_COLUMN_KEYS = {"name": str, "min": float, "max": float, "aliases": list}
DELTA_AXIS_KEYS = {"name": str, "kind": str, "scale": float}
LEVEL_AXIS_KEYS = {"name": str, "kind": str, "min": float, "max": float, "rest": float}
TYPE_DESCRIPTIONS = {str: "text", list: "a list", int: "a whole number", float: "a number"}

AXIS_SYNTAX = re.compile(r"(?P<name>.+):\s*(?P<kind>delta|level)\s*(?P<numbers>(?::[^:]+)*)", re.IGNORECASE)


@dataclass(frozen=True)
class StateColumn:
    """A state variable of the game, such as health, with its range in the game's units."""

    name: str
    min: float
    max: float
    aliases: tuple[str, ...] = ()  # other column names that a table may use

    def __post_init__(self) -> None:
        if not (math.isfinite(self.min) and math.isfinite(self.max) and self.min < self.max):
            raise UserError(f"State column {self.name} needs a finite min below its max, not {self.min}, {self.max}.")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "min": self.min, "max": self.max, "aliases": list(self.aliases)}

    @classmethod
    def from_json(cls, value: Any) -> StateColumn:
        values = _validate_object(value, STATE_COLUMN_KEYS, required_keys=("name", "max"))
        return cls(
            name=values["name"].strip(),
            min=float(values.get("min", 0)),
            max=float(values["max"]),
            aliases=_parse_names(values.get("aliases", [])),
        )


@dataclass(frozen=True)
class Game:
    """Which columns of an action table are read, and how."""

    name: str
    buttons: tuple[str, ...]
    state: tuple[StateColumn, ...] = ()
    prompt: str = ""  # the default for recordings without a prompt
    stated_hold_window: int | None = None  # None if unspecified; a table that looks sparse is then an error
    axes: tuple[Axis, ...] = ()
    array_columns: tuple[str, ...] = ()  # the column names of a table without a header; `action_names` if empty

    def __post_init__(self) -> None:
        names = [*self.action_names, *self.state_columns]
        if not all(name.strip() for name in names) or len(set(names)) < len(names):
            raise UserError(f"Buttons, axes and state columns need distinct, non-empty names, not {names}.")
        if self.action_hold_window < 1:
            raise UserError(f"action_hold_window must be at least 1, not {self.action_hold_window}.")

    @property
    def action_hold_window(self) -> int:
        return 1 if self.stated_hold_window is None else self.stated_hold_window

    @property
    def actions(self) -> ActionSpace:
        return ActionSpace(self.buttons, self.axes)

    @property
    def action_names(self) -> tuple[str, ...]:
        return (*self.buttons, *(axis.name for axis in self.axes))

    @property
    def state_columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.state)

    def replace_scales(self, scales: Sequence[float | None]) -> Game:
        """Return a copy whose axes have these scales."""
        axes = tuple(replace(axis, scale=scale) for axis, scale in zip(self.axes, scales, strict=True))
        return replace(self, axes=axes)

    def normalize_state(self, values: np.ndarray) -> np.ndarray:
        """Clamp `values` [..., S] to each column's range, and map that range to float32 [-1, 1]."""
        minima, widths = self._get_state_ranges()
        fractions = np.clip((values - minima) / widths, 0, 1)
        return (fractions * 2 - 1).astype(np.float32)

    def denormalize_state(self, state: np.ndarray) -> np.ndarray:
        """Map `state` [..., S] from [-1, 1] to each column's range."""
        minima, widths = self._get_state_ranges()
        return (state + 1) / 2 * widths + minima

    def _get_state_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        minima = np.array([column.min for column in self.state])
        widths = np.array([column.max - column.min for column in self.state])
        return minima, widths

    def to_json(self) -> dict[str, Any]:
        values = {
            "name": self.name,
            "buttons": list(self.buttons),
            "state": [column.to_json() for column in self.state],
            "prompt": self.prompt,
            "action_hold_window": self.stated_hold_window,
        }
        # Omitted when empty, so that a game without them has the fingerprint that format version 1 gave it.
        if self.axes:
            values["axes"] = [serialize_axis(axis) for axis in self.axes]
        if self.array_columns:
            values["array_columns"] = list(self.array_columns)
        return values

    @classmethod
    def from_json(cls, value: Any) -> Game:
        has_axes = isinstance(value, dict) and bool(value.get("axes"))
        values = _validate_object(value, GAME_KEYS, required_keys=() if has_axes else ("buttons",))
        hold_window = values.get("action_hold_window")
        return cls(
            name=values.get("name", "custom"),
            buttons=_parse_names(values.get("buttons", [])),
            state=tuple(StateColumn.from_json(column) for column in values.get("state", [])),
            prompt=values.get("prompt", ""),
            stated_hold_window=None if hold_window is None else int(hold_window),
            axes=tuple(deserialize_axis(axis) for axis in values.get("axes", [])),
            array_columns=_parse_names(values.get("array_columns", [])),
        )


SF3 = Game(
    name="sf3",
    buttons=("UP", "DOWN", "LEFT", "RIGHT", "Y", "X", "Z", "A", "B", "C", "D"),
    state=(
        StateColumn("timer", 0.0, 99.0),
        StateColumn("hp1", 0.0, 160.0, ("p1_hp",)),
        StateColumn("hp2", 0.0, 160.0, ("p2_hp",)),
        StateColumn("meter1", 0.0, 104.0, ("p1_meter",)),
        StateColumn("meter2", 0.0, 96.0, ("p2_meter",)),
    ),
    prompt="SF3 Game.",
    stated_hold_window=10,
)


def read_game(file: InputFile) -> Game:
    """Read a `game.json` file."""
    value = file.parse_json(file.read_text(MAX_PROMPT_BYTES))
    try:
        return Game.from_json(value)
    except UserError as error:
        raise UserError(f"{file.name}: {error}") from error


def serialize_axis(axis: Axis) -> dict[str, Any]:
    values: dict[str, Any] = {"name": axis.name, "kind": axis.kind}
    if not axis.is_delta:
        values |= {"min": axis.min, "max": axis.max, "rest": axis.rest}
    elif axis.scale is not None:
        values["scale"] = axis.scale
    return values


def deserialize_axis(value: Any) -> Axis:
    is_delta = isinstance(value, dict) and value.get("kind") == "delta"
    values = _validate_object(value, DELTA_AXIS_KEYS if is_delta else LEVEL_AXIS_KEYS, required_keys=("name", "kind"))
    name = values["name"].strip()
    if is_delta:
        scale = float(values["scale"]) if "scale" in values else None
        return Axis(name, "delta", scale=scale)

    minimum = float(values.get("min", -1))
    maximum = float(values.get("max", 1))
    default_rest = 0 if minimum <= 0 <= maximum else minimum
    return Axis(name, values["kind"], min=minimum, max=maximum, rest=float(values.get("rest", default_rest)))


def parse_axis(text: str) -> Axis:
    """Parse one axis of `--axes`: NAME:delta[:SCALE] or NAME:level[:MIN:MAX[:REST]]."""
    syntax_error = UserError(f"--axes takes NAME:delta, NAME:level or NAME:level:MIN:MAX for each axis, not {text!r}.")
    match = AXIS_SYNTAX.fullmatch(text)
    if not match:
        raise syntax_error
    try:
        numbers = [float(number) for number in match["numbers"].split(":")[1:]]
    except ValueError:
        raise syntax_error from None

    kind = match["kind"].lower()
    keys = ("scale",) if kind == "delta" else ("min", "max", "rest")
    has_min_without_max = kind == "level" and len(numbers) == 1
    if len(numbers) > len(keys) or has_min_without_max:
        raise syntax_error
    number_by_key = dict(zip(keys, numbers, strict=False))
    return deserialize_axis({"name": match["name"], "kind": kind, **number_by_key})


def _validate_object(value: Any, type_by_key: Mapping[str, type], required_keys: Collection[str]) -> dict[str, Any]:
    """Return a JSON object without its nulls. An unknown key is an error, since a misspelling would change the data."""
    known_keys = ", ".join(type_by_key)
    if not isinstance(value, dict):
        raise UserError(f"Expected an object with the keys {known_keys}, not {value!r:.60}.")
    values = {key: item for key, item in value.items() if item is not None}
    for key, item in values.items():
        if key not in type_by_key:
            raise UserError(f"Unknown key {key!r}. The keys are {known_keys}.")
        if not _has_json_type(item, type_by_key[key]):
            raise UserError(f"{key} must be {TYPE_DESCRIPTIONS[type_by_key[key]]}, not {item!r:.60}.")
    for key in required_keys:
        if key not in values:
            raise UserError(f"The key {key!r} is missing.")
    return values


def _has_json_type(value: Any, expected_type: type) -> bool:
    """JSON has one number type, so 2 is a valid float and 2.0 a valid int. A boolean is neither."""
    is_number = type(value) in (int, float)
    if expected_type is float:
        return is_number
    if expected_type is int:
        return is_number and value % 1 == 0
    return type(value) is expected_type


def _parse_names(values: list[Any]) -> tuple[str, ...]:
    if not all(isinstance(value, str) for value in values):
        raise UserError(f"Column names must be text in quotes, not {values}.")
    return tuple(value.strip() for value in values)
