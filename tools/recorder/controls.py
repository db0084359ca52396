"""Describing a Gymnasium action space as buttons and axes, with a function that samples random actions from it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stateplay_models.configs import Axis
from stateplay_models.errors import UserError

REST_PROBABILITY = 0.25  # that a sampled axis is at rest
MAX_LEVEL_RANGE = 1e9  # a Box dimension with a wider range counts as unbounded


class Action(NamedTuple):
    env_action: Any  # the argument of `env.step`
    buttons: list[int]
    axes: list[float]


class Controls(NamedTuple):
    buttons: tuple[str, ...]
    axes: tuple[Axis, ...]
    sample_action: Callable[[np.random.Generator], Action]


class ButtonMap(NamedTuple):
    """The buttons that each action of a Discrete space presses."""

    buttons: Sequence[str]
    pressed: np.ndarray  # [actions, buttons] of 0 and 1


def _generate_names(prefix: str) -> Iterator[str]:
    return (f"{prefix}_{index}" for index in itertools.count())


@dataclass
class ControlHints:
    """What an environment tells about its controls. The names are consumed in the order of its action space."""

    binary_names: Iterator[str] = field(default_factory=lambda: _generate_names("BUTTON"))
    discrete_names: Iterator[str] = field(default_factory=lambda: _generate_names("ACTION"))
    axis_names: Iterator[str] = field(default_factory=lambda: _generate_names("AXIS"))
    delta_stds: dict[str, float] = field(default_factory=dict)  # standard deviations by axis name; the default is 1
    button_map: ButtonMap | None = None  # by default, each discrete action is its own button


def build_controls(space: spaces.Space[Any], hints: ControlHints) -> Controls:
    if isinstance(space, spaces.Discrete):
        return _build_discrete_controls(int(space.n), int(space.start), hints)
    if isinstance(space, spaces.MultiBinary):
        return _build_binary_controls(space, hints)
    if isinstance(space, spaces.MultiDiscrete):
        return _build_multi_discrete_controls(space, hints)
    if isinstance(space, spaces.Box):
        return _build_box_controls(space, hints)
    if isinstance(space, spaces.Dict):
        parts = [build_controls(subspace, hints) for subspace in space.values()]
        return _combine_controls(parts, lambda env_actions: dict(zip(space, env_actions, strict=True)))
    if isinstance(space, spaces.Tuple):
        return _combine_controls([build_controls(subspace, hints) for subspace in space], tuple)
    raise UserError(f"The recorder takes discrete, binary and continuous actions, and this --env has {space}.")


def _build_discrete_controls(action_count: int, first_action: int, hints: ControlHints) -> Controls:
    button_map = hints.button_map
    if button_map is None:
        names = [next(hints.discrete_names) for _ in range(action_count)]
        button_map = ButtonMap(names, np.eye(action_count, dtype=int))

    def sample_action(rng: np.random.Generator) -> Action:
        index = int(rng.integers(action_count))
        return Action(first_action + index, buttons=button_map.pressed[index].tolist(), axes=[])

    return Controls(tuple(button_map.buttons), (), sample_action)


def _build_binary_controls(space: Any, hints: ControlHints) -> Controls:
    button_count = int(np.prod(space.shape))
    buttons = tuple(next(hints.binary_names) for _ in range(button_count))

    def sample_action(rng: np.random.Generator) -> Action:
        pressed = rng.integers(2, size=button_count)
        return Action(pressed.reshape(space.shape).astype(space.dtype), buttons=pressed.tolist(), axes=[])

    return Controls(buttons, (), sample_action)


def _build_multi_discrete_controls(space: spaces.MultiDiscrete, hints: ControlHints) -> Controls:
    is_binary = (space.nvec == 2).all() and not space.start.any()
    if is_binary:
        return _build_binary_controls(space, hints)
    parts = [
        _build_discrete_controls(int(action_count), int(first_action), hints)
        for action_count, first_action in zip(space.nvec.flat, space.start.flat, strict=True)
    ]
    return _combine_controls(parts, lambda env_actions: np.array(env_actions, space.dtype).reshape(space.shape))


def _build_box_controls(space: spaces.Box, hints: ControlHints) -> Controls:
    """A bounded dimension becomes a level, and an unbounded one a delta."""
    axes = []
    for low, high in zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True):
        name = next(hints.axis_names)
        if high - low < MAX_LEVEL_RANGE:
            axes.append(Axis(name, "level", min=low, max=high, rest=0.0 if low <= 0 <= high else low))
        else:
            axes.append(Axis(name, "delta"))

    def sample_value(axis: Axis, rng: np.random.Generator) -> float:
        if rng.random() < REST_PROBABILITY:
            return axis.rest
        if axis.is_delta:
            return rng.normal(0, hints.delta_stds.get(axis.name, 1))
        return rng.uniform(axis.min, axis.max)

    def sample_action(rng: np.random.Generator) -> Action:
        values = [sample_value(axis, rng) for axis in axes]
        env_action = np.reshape(values, space.shape).clip(space.low, space.high).astype(space.dtype)
        return Action(env_action, buttons=[], axes=env_action.ravel().tolist())

    return Controls((), tuple(axes), sample_action)


def _combine_controls(parts: list[Controls], combine_env_actions: Callable[[list[Any]], Any]) -> Controls:
    """Concatenate the controls of a composite space's subspaces."""

    def sample_action(rng: np.random.Generator) -> Action:
        actions = [part.sample_action(rng) for part in parts]
        return Action(
            combine_env_actions([action.env_action for action in actions]),
            buttons=[value for action in actions for value in action.buttons],
            axes=[value for action in actions for value in action.axes],
        )

    buttons = tuple(name for part in parts for name in part.buttons)
    axes = tuple(axis for part in parts for axis in part.axes)
    return Controls(buttons, axes, sample_action)
