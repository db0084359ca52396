"""Turret, a first-person game that is small enough for `tiny` to learn on a CPU, and its variant with hidden state."""

from functools import cache
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

# In pixels.
HEIGHT = 96
WIDTH = 128
PANORAMA_WIDTH = 512
HORIZON_ROW = 58
TURN_SPEED = 3  # per frame

FRAMES_PER_TICK = 4  # the frames for which TurretMemory holds each action
FULL_METER = 3  # shots
COMET_TICKS = 5
COMET_PROBABILITY = 0.08  # per tick

Color = tuple[int, int, int]
WEAPON_COLORS: tuple[Color, ...] = ((255, 30, 30), (30, 60, 255))
COMET_COLORS: tuple[Color, ...] = ((20, 255, 40), (255, 20, 255))
BURST_COLOR: Color = (255, 255, 0)

# Bounding boxes, as left, top, right and bottom.
BEAM_BOX = (48, 24, 80, 72)
BURST_BOX = (80, 0, 128, 48)
SHIELD_BOX = (0, 72, 128, 96)
COMET_BOX = (0, 0, 48, 32)


class Tower(NamedTuple):
    left: int
    width: int
    top: int
    color: Color


TOWERS = (
    Tower(14, 22, 16, (190, 70, 55)),
    Tower(84, 30, 34, (235, 230, 215)),
    Tower(140, 16, 26, (30, 35, 45)),
    Tower(214, 28, 20, (225, 165, 50)),
    Tower(284, 18, 10, (235, 230, 215)),
    Tower(338, 34, 38, (140, 60, 130)),
    Tower(408, 20, 22, (40, 175, 175)),
    Tower(462, 24, 32, (30, 35, 45)),
)


class Turret(gymnasium.Env[np.ndarray, Any]):
    """The player turns on the spot among towers and hills, and fires. With `mouse_look`, an axis turns the view."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 24}  # noqa: RUF012
    ACTION_NAMES: tuple[str, ...] = ("NOOP", "LEFT", "RIGHT", "FIRE", "LEFTFIRE", "RIGHTFIRE")

    def __init__(self, render_mode: str = "rgb_array", mouse_look: bool = False) -> None:
        self.render_mode = render_mode
        self._mouse_look = mouse_look
        self.observation_space = spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
        self.action_space = spaces.Discrete(len(self.get_action_meanings()))
        if mouse_look:
            self.action_space = spaces.Tuple([self.action_space, spaces.Box(-np.inf, np.inf, (1,))])
        self.axis_spreads = {"mouse_dx": TURN_SPEED}  # the random player's standard deviation

    def get_action_meanings(self) -> tuple[str, ...]:
        return ("NOOP", "FIRE") if self._mouse_look else self.ACTION_NAMES

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._heading = float(self.np_random.integers(PANORAMA_WIDTH))
        self._action_name = "NOOP"
        return self.render(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action_index = action[0] if self._mouse_look else action
        self._action_name = self.get_action_meanings()[action_index]
        if self._mouse_look:
            self._heading += action[1][0]
        elif "RIGHT" in self._action_name:
            self._heading += TURN_SPEED
        elif "LEFT" in self._action_name:
            self._heading -= TURN_SPEED
        return self.render(), 0.0, False, False, {}

    def render(self) -> Any:
        visible_columns = round(self._heading) + np.arange(WIDTH)
        image = Image.fromarray(draw_panorama().take(visible_columns, axis=1, mode="wrap"))
        draw = ImageDraw.Draw(image)
        self._draw_effects(draw)
        draw.polygon([(48, 96), (56, 72), (72, 72), (80, 96)], (35, 35, 45))  # the gun
        return np.asarray(image)

    def _draw_effects(self, draw: ImageDraw.ImageDraw) -> None:
        if "FIRE" in self._action_name:
            draw.ellipse((46, 44, 82, 80), (255, 110, 0))
            draw.ellipse((54, 54, 74, 76), (255, 250, 170))


class TurretMemory(Turret):
    """Turret with three state variables that decide what its buttons do, and that a single frame does not show.

    - weapon: RED and BLUE select it, and it is the color of FIRE's beam.
    - meter: it counts shots. SPECIAL empties it, and gives a burst only if it was full.
    - comet: one passes at random, and its color is SHIELD's from then on.
    """

    ACTION_NAMES = ("NOOP", "LEFT", "RIGHT", "FIRE", "RED", "BLUE", "SPECIAL", "SHIELD")
    ACTION_PROBABILITIES = (
        0.1,
        0.13,
        0.13,
        0.3,
        0.04,
        0.04,
        0.1,
        0.16,
    )  # the random player's probability of each action
    state_names = ("weapon", "meter", "comet")

    def __init__(self, render_mode: str = "rgb_array") -> None:
        super().__init__(render_mode)

    def scripted_action(self, rng: np.random.Generator) -> tuple[int, int]:
        """Return the random player's next action, and the number of frames to hold it."""
        return int(rng.choice(len(self.ACTION_PROBABILITIES), p=self.ACTION_PROBABILITIES)), FRAMES_PER_TICK

    def read_state(self) -> list[float]:
        return [self._weapon, self._meter, self._comet]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._frame_index = 0
        self._meter = 0
        self._remaining_comet_ticks = 0  # the ticks for which the comet stays visible
        self._is_bursting = False
        result = super().reset(seed=seed)
        self._weapon, self._comet = self.np_random.integers(2, size=2).tolist()
        return result

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._frame_index % FRAMES_PER_TICK == 0:
            self._tick_action = action
            self._update_state(self.ACTION_NAMES[action])
        self._frame_index += 1
        return super().step(self._tick_action)

    def _update_state(self, action_name: str) -> None:
        self._is_bursting = action_name == "SPECIAL" and self._meter == FULL_METER
        match action_name:
            case "RED":
                self._weapon = 0
            case "BLUE":
                self._weapon = 1
            case "FIRE":
                self._meter = min(FULL_METER, self._meter + 1)
            case "SPECIAL":
                self._meter = 0
        self._remaining_comet_ticks = max(0, self._remaining_comet_ticks - 1)
        if self._remaining_comet_ticks == 0 and self.np_random.random() < COMET_PROBABILITY:
            self._comet = int(self.np_random.integers(2))
            self._remaining_comet_ticks = COMET_TICKS

    def _draw_effects(self, draw: ImageDraw.ImageDraw) -> None:
        if self._remaining_comet_ticks:
            draw.ellipse(COMET_BOX, COMET_COLORS[self._comet])
        if self._action_name == "FIRE":
            draw.rectangle(BEAM_BOX, WEAPON_COLORS[self._weapon])
        if self._action_name == "SHIELD":
            draw.rectangle(SHIELD_BOX, COMET_COLORS[self._comet])
        if self._is_bursting:
            draw.ellipse(BURST_BOX, BURST_COLOR)


@cache
def draw_panorama() -> np.ndarray:
    """Return the 360° landscape, uint8 [HEIGHT, PANORAMA_WIDTH, 3]. It looks different at every heading."""
    angles = np.linspace(0, 2 * np.pi, PANORAMA_WIDTH, endpoint=False)
    rows = np.arange(HEIGHT)[:, None]
    sunset_weight = ((1 + np.cos(angles - 2.2)) / 2 * rows / HORIZON_ROW)[..., None].clip(0, 1)
    pixels = (1 - sunset_weight) * (95, 150, 215) + sunset_weight * (250, 205, 150)
    hilltop_rows = 36 + 9 * np.sin(3 * angles) + 6 * np.sin(7 * angles + 1)
    pixels[rows > hilltop_rows] = (70, 80, 115)
    is_grass = np.sin(8 * angles + np.sin(3 * angles)) > 0
    pixels[HORIZON_ROW:] = np.where(is_grass[:, None], (70, 125, 60), (150, 145, 75))

    image = Image.fromarray(pixels.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    draw.ellipse((166, 6, 188, 28), (255, 250, 225))  # the sun
    for left, width, top, color in TOWERS:
        draw.rectangle((left, top + 8, left + width, HORIZON_ROW + 8), color)
        roof = [(left - 3, top + 8), (left + width / 2, top - 4), (left + width + 3, top + 8)]
        draw.polygon(roof, (90, 45, 35))
    return np.asarray(image)
