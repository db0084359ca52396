"""Wrapping a Gymnasium environment as a game with frames, named controls and state."""

import tempfile
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from importlib import import_module
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
lazy import vizdoom

from recorder.controls import Action, ButtonMap, ControlHints, build_controls
from recorder.turret import Turret, TurretMemory
from stateplay_models.errors import UserError

DEFAULT_FPS = 30
MIN_HOLD_FRAMES = 4
MAX_HOLD_FRAMES = 16
DOOM_DELTA_STDS = {  # degrees or map units per frame
    "TURN_LEFT_RIGHT_DELTA": 2.5,
    "LOOK_UP_DOWN_DELTA": 0.5,
    "MOVE_FORWARD_BACKWARD_DELTA": 20.0,
    "MOVE_LEFT_RIGHT_DELTA": 20.0,
}
ATARI_BUTTONS = ("UP", "DOWN", "LEFT", "RIGHT", "FIRE")


class Observation(NamedTuple):
    frame: np.ndarray  # uint8 [H, W, 3]
    state: list[float]  # a value for each of `GameEnv.state_names`


class GameEnv:
    """Any environment that renders RGB arrays.

    It may define `state_names` with `read_state`, `get_action_meanings`, `axis_spreads` and `scripted_action`.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.fps = float(env.metadata.get("render_fps") or DEFAULT_FPS)
        self.state_names: tuple[str, ...] = ()
        if self._get_env_attribute("read_state"):
            self.state_names = self._get_env_attribute("state_names")
        hints = self._build_control_hints()
        self._button_map = hints.button_map
        self.controls = build_controls(env.action_space, hints)

    def sample_action(self, rng: np.random.Generator) -> tuple[Action, int]:
        """Return the random player's next action, and the number of frames to hold it."""
        scripted_action = self._get_env_attribute("scripted_action")
        if scripted_action and self._button_map:
            index, hold_frames = scripted_action(rng)
            return Action(index, buttons=self._button_map.pressed[index].tolist(), axes=[]), hold_frames
        action = self.controls.sample_action(rng)
        hold_frames = int(rng.integers(MIN_HOLD_FRAMES, MAX_HOLD_FRAMES + 1))
        return action, hold_frames

    def read_observation(self) -> Observation | None:
        """Return the current frame and state, or None if the episode has ended without a last frame."""
        frame = self.env.render()
        if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] != 3:
            raise UserError("This --env does not render RGB images (render_mode rgb_array).")
        state = self._get_env_attribute("read_state")() if self.state_names else []
        return Observation(frame.astype(np.uint8), state)

    def _build_control_hints(self) -> ControlHints:
        hints = ControlHints()
        delta_stds = self._get_env_attribute("axis_spreads")
        if delta_stds:
            hints.axis_names = iter(delta_stds)
            hints.delta_stds = delta_stds
        get_action_meanings = self._get_env_attribute("get_action_meanings")
        if get_action_meanings:
            buttons_by_action = [_parse_atari_action(meaning) for meaning in get_action_meanings()]
            buttons = tuple(dict.fromkeys(button for action_buttons in buttons_by_action for button in action_buttons))
            pressed = [[button in action_buttons for button in buttons] for action_buttons in buttons_by_action]
            hints.button_map = ButtonMap(buttons, np.array(pressed, int))
        return hints

    def _get_env_attribute(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None


class DoomEnv(GameEnv):
    """A ViZDoom scenario, whose state is its game variables."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._doom = cast(Any, env.unwrapped)
        super().__init__(env)
        self.fps /= self._doom.frame_skip
        self.state_names = tuple(variable.name.lower() for variable in self._doom.game.get_available_game_variables())

    def read_observation(self) -> Observation | None:
        doom_state = self._doom.state
        if doom_state is None:  # the episode has ended, and Gymnasium's observation is all zeros
            return None
        state = doom_state.game_variables.tolist() if self.state_names else []
        return Observation(doom_state.screen_buffer.copy(), state)

    def _build_control_hints(self) -> ControlHints:
        names = [button.name for button in self._doom.game.get_available_buttons()]
        delta_names = names[: self._doom.num_delta_buttons]
        button_names = names[self._doom.num_delta_buttons :]
        hints = ControlHints(binary_names=iter(button_names), axis_names=iter(delta_names), delta_stds=DOOM_DELTA_STDS)
        if self._doom.max_buttons_pressed and button_names:  # the discrete actions are not in the buttons' order
            hints.button_map = ButtonMap(button_names, np.array(self._doom.button_map))
        return hints


@contextmanager
def open_game_env(env_id: str, resolution: str, mouse_look: bool) -> Iterator[GameEnv]:
    """Start the environment `env_id`, and close it on exit. `resolution` applies only to ViZDoom."""
    is_doom = env_id.rpartition(":")[2].startswith("Vizdoom")
    if mouse_look and not (is_doom or env_id == "Turret-v0"):
        raise UserError(f"--mouse_look would do nothing: {env_id} is neither Turret-v0 nor ViZDoom.")
    try:
        if env_id == "Turret-v0":
            yield GameEnv(Turret(mouse_look=mouse_look))
        elif env_id == "TurretMemory-v0":
            yield GameEnv(TurretMemory())
        elif is_doom:
            with _open_doom_env(env_id, resolution, mouse_look) as game_env:
                yield game_env
        else:
            with closing(gymnasium.make(env_id, render_mode="rgb_array")) as env:
                yield GameEnv(env)
    except ImportError as error:
        raise UserError(f"Cannot start --env {env_id}: {error}. Install it; ViZDoom is in the record extra.") from error
    except gymnasium.error.Error as error:
        raise UserError(f"Cannot start --env {env_id}: {error}") from error


@contextmanager
def _open_doom_env(env_id: str, resolution: str, mouse_look: bool) -> Iterator[DoomEnv]:
    import_module("vizdoom.gymnasium_wrapper")  # registers the scenarios with Gymnasium
    resolutions = {
        name.removeprefix("RES_").lower(): value for name, value in vizdoom.ScreenResolution.__members__.items()
    }
    if resolution.lower() not in resolutions:
        raise UserError(f"ViZDoom has no --resolution {resolution}. It has {', '.join(resolutions)}.")
    settings: dict[str, Any] = {
        "screen_resolution": resolutions[resolution.lower()],
        "screen_format": vizdoom.ScreenFormat.RGB24,
        "render_hud": True,  # it shows the state columns
    }
    if mouse_look:
        with closing(gymnasium.make(env_id)) as default_env:
            default_buttons = cast(Any, default_env.unwrapped).game.get_available_buttons()
        other_buttons = [button for button in default_buttons if not button.name.startswith("TURN_")]
        settings["available_buttons"] = [vizdoom.Button.TURN_LEFT_RIGHT_DELTA, *other_buttons]
    # The engine writes _vizdoom.ini and _vizdoom/ into the working directory.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory,
        chdir(temporary_directory),
        closing(gymnasium.make(env_id, **settings)) as env,
    ):
        yield DoomEnv(env)


def _parse_atari_action(meaning: str) -> list[str]:
    """Split a name such as UPRIGHTFIRE into its buttons. An unknown name is one button."""
    if meaning == "NOOP":
        return []
    buttons = [button for button in ATARI_BUTTONS if button in meaning]
    return buttons if "".join(buttons) == meaning else [meaning]
