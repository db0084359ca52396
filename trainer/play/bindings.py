"""Binding each action to keys or to a mouse motion. Keys have the names of the browser's KeyboardEvent.code."""

import re
import string
from collections.abc import Sequence

from stateplay_models.action_space import ActionSpace
from stateplay_models.errors import UserError

# By action name: a button's keys, any of which presses it; an axis's motion; or its keys to decrease and increase it.
Bindings = dict[str, tuple[str, ...]]

MOTIONS = ("MouseX", "MouseY", "Wheel")
FALLBACK_KEYS = (
    *(f"Key{letter}" for letter in "JKLUIOHNMPZXCVBFGRTYQEWASD"),
    *(f"{prefix}{digit}" for prefix in ("Digit", "Numpad") for digit in string.digits),
)
VALID_KEYS = (
    *FALLBACK_KEYS,
    *("ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "Space", "Enter", "Tab", "Backspace", "Backquote"),
    *(modifier + side for modifier in ("Shift", "Control", "Alt") for side in ("Left", "Right")),
    *("Comma", "Period", "Slash", "Semicolon", "Quote", "Minus", "Equal", "BracketLeft", "BracketRight"),
    *(f"Mouse{button}" for button in range(5)),
)
CONVENTIONAL_KEYS = {  # by a pattern of the button's name; an earlier entry has priority
    r"(move_)?forward|up": ("ArrowUp", "KeyW"),
    r"(move_)?back(ward)?|down": ("ArrowDown", "KeyS"),
    r"turn_left": ("ArrowLeft",),
    r"turn_right": ("ArrowRight",),
    r"(move_)?left": ("ArrowLeft", "KeyA"),
    r"(move_)?right": ("ArrowRight", "KeyD"),
    r"jump|space": ("Space",),
    r"attack|fire|shoot": ("Space", "Mouse0"),
    r"mouse_1": ("Mouse0",),
    r"use|mouse_2": ("Mouse2",),
    r"sneak|speed|l?shift": ("ShiftLeft",),
    r"inventory": ("KeyE",),
    r"drop": ("KeyQ",),
}
AXIS_KEY_PAIRS = (("KeyA", "KeyD"), ("KeyS", "KeyW"), ("ArrowLeft", "ArrowRight"), ("ArrowDown", "ArrowUp"))
KEYS_PER_AXIS = 2


def bind_actions(space: ActionSpace, overrides: Sequence[str]) -> Bindings:
    """Bind every action: first by `overrides`, the values of --bind, then by its name, then to any free keys."""
    bindings = dict(_parse_binding(space, text) for text in overrides)
    for name in space.buttons:
        _bind_if_free(bindings, name, _get_literal_keys(name))
    for pattern, keys in CONVENTIONAL_KEYS.items():
        for name in space.buttons:
            if re.fullmatch(pattern, name.lower()):
                _bind_if_free(bindings, name, keys)
    for axis in space.axes:
        if axis.is_delta:
            _bind_if_free(bindings, axis.name, [_choose_motion(axis.name)])
        for keys in AXIS_KEY_PAIRS:
            _bind_if_free(bindings, axis.name, keys, KEYS_PER_AXIS)
    for name in space.names:
        _bind_if_free(bindings, name, FALLBACK_KEYS, 1 if name in space.buttons else KEYS_PER_AXIS)
    return {name: bindings.get(name, ()) for name in space.names}


def _bind_if_free(bindings: Bindings, name: str, candidates: Sequence[str], key_count: int | None = None) -> None:
    """Bind `name`, unless it is bound, to exactly `key_count` unused `candidates`, or by default to all of them."""
    if name in bindings:
        return
    used_keys = {key for keys in bindings.values() for key in keys}
    free_keys = tuple(key for key in candidates if key not in used_keys)
    if len(free_keys) >= (key_count or 1):
        bindings[name] = free_keys[:key_count]


def _get_literal_keys(button: str) -> list[str]:
    """Return the key that a button such as `W`, `3` or `hotbar.3` is named after, if any."""
    if re.fullmatch(r"[a-z]", button.lower()):
        return [f"Key{button.upper()}"]
    if re.fullmatch(r"(hotbar\.)?\d", button.lower()):
        return [f"Digit{button[-1]}"]
    return []


def _choose_motion(axis_name: str) -> str:
    if re.search("wheel|scroll", axis_name.lower()):
        return "Wheel"
    if re.search("y$|pitch|up_down", axis_name.lower()):
        return "MouseY"
    return "MouseX"


def _parse_binding(space: ActionSpace, text: str) -> tuple[str, tuple[str, ...]]:
    """Parse NAME=KEY/KEY into the action's name and its keys."""
    name, _, value = text.rpartition("=")
    if name not in space.names:
        raise UserError(f"--bind {text} names no action. The actions are {', '.join(space.names)}.")
    keys = tuple(value.split("/"))
    is_valid = set(keys) <= set(VALID_KEYS)
    if name not in space.buttons:
        is_valid = value in MOTIONS or (is_valid and len(keys) == KEYS_PER_AXIS)
    if not is_valid:
        raise UserError(
            f"--bind {text}: a button takes keys such as KeyW, ArrowUp, Space or Mouse0. An axis takes two, as "
            f"KeyA/KeyD, or one of {', '.join(MOTIONS)}."
        )
    return name, keys
