"""Flattening Minecraft's two layouts, OpenAI's VPT and Matrix-Game's flat JSON Lines, to a column per action."""

from pathlib import Path

import numpy as np

from cache.game import Game
from cache.recordings.action_tables import find_binary_columns
from cache.recordings.tabular import Cells, RawTable
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError

VPT_FPS = 20.0
DEGREES_PER_PIXEL = 0.15
MENU_MOUSE_SCALES = {"5.7": 0.5, "5.8": 0.5, "6.7": 2.0, "6.8": 2.0, "6.9": 2.0}  # by the recorder's version
HOTBAR = tuple(f"hotbar.{slot}" for slot in range(1, 10))
KEYS = {
    **{"forward": "w", "back": "s", "left": "a", "right": "d", "jump": "space", "sneak": "left.shift"},
    **{"sprint": "left.control", "drop": "q", "inventory": "e", "swapHands": "f", "ESC": "escape"},
    **{name: name[-1] for name in HOTBAR},
}
MOTION_AXES = ("camera_pitch", "camera_yaw", "mouse_dx", "mouse_dy")
MOUSE_BUTTONS = ("attack", "use", "pickItem")
VPT = Game(
    "minecraft",
    (*KEYS, *MOUSE_BUTTONS),
    prompt="Minecraft gameplay.",
    stated_hold_window=1,
    axes=(Axis("mouse_dx", "delta"), Axis("mouse_dy", "delta")),
)


def is_vpt(raw_table: RawTable) -> bool:
    is_csv = bool(raw_table.line_numbers)
    if is_csv or not {"keyboard", "mouse"} <= set(raw_table.header):
        return False
    try:
        return any(isinstance(cell, dict) for cell in _read_column(raw_table, "mouse"))
    except UserError:  # a nested Parquet column
        return False


def flatten_vpt(raw_table: RawTable) -> RawTable:
    """Give each action a column. All are NaN in a row whose `mouse` or `keyboard` is null."""
    mice = _read_column(raw_table, "mouse")
    keyboards = _read_column(raw_table, "keyboard")
    null_rows = np.array([mouse is None or keyboard is None for mouse, keyboard in zip(mice, keyboards, strict=True)])
    columns = (
        _read_keys(raw_table, null_rows)
        | _read_mouse_buttons(raw_table, null_rows)
        | _read_motion(raw_table, null_rows)
    )
    return raw_table.replace_columns({name: np.where(null_rows, np.nan, values) for name, values in columns.items()})


def _read_keys(raw_table: RawTable, null_rows: np.ndarray) -> dict[str, np.ndarray]:
    held_keys = _read_list_field(raw_table, "keyboard", "keys", str, null_rows)
    columns = {name: np.array([f"key.keyboard.{key}" in row for row in held_keys]) for name, key in KEYS.items()}

    # The mouse wheel shows only as a change of the selected hotbar slot, which counts as a press of that slot's key.
    hotbar_cells = raw_table.find_column("hotbar")
    if hotbar_cells is not None:
        slots = raw_table.parse_numbers("hotbar", hotbar_cells, null_rows)
        for slot, name in enumerate(HOTBAR):
            columns[name][1:] |= (slots[1:] == slot) & (slots[:-1] != slot) & ~null_rows[:-1]
    return columns


def _read_mouse_buttons(raw_table: RawTable, null_rows: np.ndarray) -> dict[str, np.ndarray]:
    held_buttons = _read_list_field(raw_table, "mouse", "buttons", int, null_rows)
    new_presses = _read_list_field(raw_table, "mouse", "newButtons", int, null_rows, default=[])
    columns = {name: np.array([code in row for row in held_buttons]) for code, name in enumerate(MOUSE_BUTTONS)}

    # If a recording starts with an attack press, the recorder reports it as held until it is pressed again.
    attack_code = MOUSE_BUTTONS.index("attack")
    first_row = int(null_rows.argmin())
    if new_presses[first_row] == [attack_code]:
        later_rows = range(first_row + 1, len(raw_table))
        next_press_row = next((row for row in later_rows if attack_code in new_presses[row]), len(raw_table))
        columns["attack"][:next_press_row] = False
    return columns


def _read_motion(raw_table: RawTable, null_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mouse's motion in pixels, and the camera's in degrees."""
    mouse_scales = _find_mouse_scales(raw_table)
    columns = {}
    for key, camera_name in (("dx", "camera_yaw"), ("dy", "camera_pitch")):
        pixels = raw_table.parse_numbers(f"mouse.{key}", _read_field(raw_table, "mouse", key), null_rows) * mouse_scales
        columns[f"mouse_{key}"] = pixels
        columns[camera_name] = pixels * DEGREES_PER_PIXEL
    return columns


def _find_mouse_scales(raw_table: RawTable) -> np.ndarray:
    """Return [rows]: the factor that turns the logged motion into pixels. Some recorders log other units in a menu."""
    directory_name = Path(raw_table.name).parent.name
    versions = [str(version or directory_name) for version in _read_column(raw_table, "dataVersion")]
    menu_scales = [MENU_MOUSE_SCALES.get(version.removeprefix("v"), 1.0) for version in versions]
    is_menu_open = [bool(cell) for cell in _read_column(raw_table, "isGuiOpen")]
    return np.where(is_menu_open, menu_scales, 1.0)


def _read_column(raw_table: RawTable, name: str) -> Cells:
    cells = raw_table.find_column(name)
    return [None] * len(raw_table) if cells is None else cells


def _read_field(raw_table: RawTable, column: str, key: str, default: object = None) -> list:
    return [cell.get(key, default) if isinstance(cell, dict) else None for cell in _read_column(raw_table, column)]


def _read_list_field(
    raw_table: RawTable, column: str, key: str, item_type: type, null_rows: np.ndarray, default: list | None = None
) -> list[list]:
    values = _read_field(raw_table, column, key, default)
    for row, value in enumerate(values):
        if null_rows[row]:
            values[row] = []
        elif not isinstance(value, list) or any(type(item) is not item_type for item in value):
            expected = "a list of whole numbers" if item_type is int else "a list of names"
            raise raw_table.make_cell_error(f"{column}.{key}", values, row, expected)
    return values


def flatten_camera(raw_table: RawTable, camera: np.ndarray) -> RawTable:
    """Add the camera and mouse axes that the table lacks, from `camera` [rows, 2]: pitch and yaw in degrees."""
    if camera.shape[1] != 2:
        raise UserError(f"{raw_table.name}: camera must be [pitch, yaw], but has {camera.shape[1]} values.")
    pitch, yaw = camera.T
    motion: dict[str, Cells] = {"camera_pitch": pitch, "camera_yaw": yaw}
    motion |= {"mouse_dx": yaw / DEGREES_PER_PIXEL, "mouse_dy": pitch / DEGREES_PER_PIXEL}
    return raw_table.replace_columns({name: cells for name, cells in motion.items() if name not in raw_table.header})


def infer_flat_game(raw_table: RawTable) -> Game:
    """Return a game whose buttons are those of VPT that the table has, then its other binary columns."""
    vpt_buttons = [name for name in VPT.buttons if raw_table.find_column(name) is not None]
    other_buttons = find_binary_columns(raw_table, (*vpt_buttons, *MOTION_AXES))
    axes = (Axis("camera_pitch", "delta"), Axis("camera_yaw", "delta"))
    return Game(VPT.name, (*vpt_buttons, *sorted(other_buttons)), prompt=VPT.prompt, stated_hold_window=1, axes=axes)
