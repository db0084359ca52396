"""Reading an action table in any supported layout, and detecting a game from its tables.

The layout is identified by the table's columns. An event log has its own parser. Every other layout is first
flattened to one column per action.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cache.game import SF3, Game
from cache.io.input_file import InputFile
from cache.io.progress import map_with_progress
from cache.recordings import event_logs, lerobot, minecraft
from cache.recordings.action_tables import AXIS_NAME, CLIP_MARKER, ActionTable, find_binary_columns, parse_action_table
from cache.recordings.event_rows import Events
from cache.recordings.lerobot import LeRobotVideo
from cache.recordings.table_files import read_raw_table
from cache.recordings.tabular import ARRAY_COLUMN, EVENT_COLUMNS, RawTable
from cache.spec import ClipSpec
from cache.video.timing import Timing
from stateplay_models.errors import UserError

MAX_TABLES_SEARCHED = 100  # for a known layout
MAX_ROWS_SEARCHED = 10_000  # for the values of an axis
MAX_LIST_WIDTH = 64  # a column of longer lists is not treated as axes


def read_table(
    file: InputFile, spec: ClipSpec, video: Timing | None = None, lerobot_video: LeRobotVideo | None = None
) -> ActionTable:
    """Read the action table of `video`, which is None for a video that is yet to be generated."""
    if video and lerobot_video:
        raw_table = lerobot.read_video_rows(lerobot_video, len(video.times), video.rate)
    else:
        raw_table = read_raw_action_table(file, spec)
    if len(raw_table) and event_logs.is_event_log(raw_table):
        video_duration = video.times[-1] + 1 / video.rate if video else None
        return event_logs.parse_event_log(raw_table, spec, video_duration)

    flat_table = _flatten_columns(raw_table, spec.game, lerobot_video)
    table = parse_action_table(flat_table, spec)
    if minecraft.is_vpt(raw_table):
        return replace(table, extra_rows_fps=minecraft.VPT_FPS)
    is_lerobot_layout = flat_table is not raw_table and ARRAY_COLUMN in raw_table.header
    return replace(table, note=_describe_unread_buttons(raw_table, spec.game), has_fixed_boundaries=is_lerobot_layout)


def read_raw_action_table(file: InputFile, spec: ClipSpec) -> RawTable:
    """Read a file whose header is expected to name the actions of `spec`, or the columns of an event log."""
    return read_raw_table(file, [*spec.game.action_names, spec.time_column or CLIP_MARKER, *EVENT_COLUMNS])


def _flatten_columns(
    raw_table: RawTable, game: Game, lerobot_video: LeRobotVideo | None, expand_all: bool = False
) -> RawTable:
    """Give each of the game's actions its own column. With `expand_all`, also expand the lists that it ignores."""
    if not len(raw_table):
        return raw_table
    if minecraft.is_vpt(raw_table):
        return minecraft.flatten_vpt(raw_table)
    missing_actions = _find_missing_actions(raw_table, game)
    if expand_all or missing_actions.intersection(minecraft.MOTION_AXES):
        camera = raw_table.read_list_column("camera")
        if camera is not None:
            return minecraft.flatten_camera(raw_table, camera)
    if expand_all or missing_actions:
        raw_table = _expand_list_columns(raw_table)
    if _find_missing_actions(raw_table, game):
        return _expand_array_column(raw_table, game, lerobot_video)
    return raw_table


def _find_missing_actions(raw_table: RawTable, game: Game) -> set[str]:
    column_names = {name.casefold() for name in raw_table.header} - {ARRAY_COLUMN}
    return {name.casefold() for name in game.action_names} - column_names


def _expand_list_columns(raw_table: RawTable) -> RawTable:
    """Add NAME_x, NAME_y and NAME_z for a column of two or three numbers, and NAME_0 and so on for other lists."""
    existing_names = {name.casefold() for name in raw_table.header}
    new_columns = {}
    for name in raw_table.header:
        if name == ARRAY_COLUMN:
            continue
        try:
            values = raw_table.read_list_column(name)
        except UserError:  # lists of unequal lengths
            continue
        if values is None or values.shape[1] > MAX_LIST_WIDTH:
            continue
        width = values.shape[1]
        suffixes = "xyz"[:width] if width in (2, 3) else range(width)
        for suffix, column in zip(suffixes, values.T, strict=True):
            new_name = f"{name}_{suffix}"
            if new_name.casefold() not in existing_names:
                new_columns[new_name] = column
    return raw_table.replace_columns(new_columns) if new_columns else raw_table


def _expand_array_column(raw_table: RawTable, game: Game, lerobot_video: LeRobotVideo | None) -> RawTable:
    """Add a named column for each value of the list column `action`, if the table has one."""
    values = raw_table.read_list_column(ARRAY_COLUMN)
    if values is None and lerobot_video and ARRAY_COLUMN in raw_table.header:  # LeRobot stores one value as a scalar
        cells = raw_table.read_column(raw_table.header.index(ARRAY_COLUMN))
        values = np.array([[raw_table.parse_number(cell)] for cell in cells])
    if values is None:
        return raw_table

    width = values.shape[1]
    names: Sequence[str] = game.array_columns or game.action_names
    if lerobot_video and not game.array_columns and len(lerobot_video.action_names) == width:
        names = lerobot.select_action_names(raw_table, lerobot_video.action_names, names)
    if width != len(names):
        raise UserError(
            f"{raw_table.name} has {width} values in each row, but the game names {len(names)}: "
            f"{', '.join(names)}. List every column, in order, as array_columns in game.json."
        )
    return raw_table.replace_columns(dict(zip(names, values.T, strict=True)))


def _describe_unread_buttons(raw_table: RawTable, game: Game) -> str:
    """Return a note on the binary columns that the game ignores, unless the user has chosen its buttons."""
    user_chose_buttons = bool(game.buttons) and game.name != minecraft.VPT.name
    if user_chose_buttons:
        return ""
    consumed_names = [*game.action_names, *minecraft.MOTION_AXES, *_list_state_names(game)]
    has_press_by_name = find_binary_columns(raw_table, consumed_names)
    names = ", ".join(name for name, has_press in has_press_by_name.items() if has_press)
    return f"its columns {names:.200} look like buttons, and are not read. See --buttons." if names else ""


def _list_state_names(game: Game) -> list[str]:
    return [name for column in game.state for name in column.names]


def detect_game(tables: Sequence[InputFile]) -> tuple[Game | None, str]:
    """Return the game of the first table in a known layout, or else None and a description of the first table."""
    descriptions = []
    error_count = 0
    for file in tables[:MAX_TABLES_SEARCHED]:
        try:
            raw_table = read_raw_table(file, [*SF3.buttons, *EVENT_COLUMNS])
            game = _detect_table_game(raw_table, other_files=[other for other in tables if other != file])
            if game:
                return game, ""
            descriptions.append(_describe_table(raw_table))
        except (UserError, OSError) as error:
            descriptions.append(str(error))
            error_count += 1
    if error_count == len(tables):  # no flag would help
        raise UserError(descriptions[0])
    return None, descriptions[0]


def _detect_table_game(raw_table: RawTable, other_files: Sequence[InputFile]) -> Game | None:
    """Return the game that the table's layout implies. That of an event log includes the inputs of `other_files`."""
    if not len(raw_table):
        raise UserError(f"{raw_table.name} has no rows under a header.")
    if minecraft.is_vpt(raw_table):
        return minecraft.VPT
    camera = raw_table.read_list_column("camera")
    if camera is not None and camera.shape[1] == 2:
        return minecraft.infer_flat_game(raw_table)
    if event_logs.is_event_log(raw_table):
        input_names = Events(raw_table).used_inputs
        for names in map_with_progress(_list_used_inputs, other_files, "Finding inputs"):
            input_names += names
        return event_logs.build_game(input_names)
    if all(raw_table.find_column(button) is not None for button in SF3.buttons):
        return SF3
    return None


def _describe_table(raw_table: RawTable) -> str:
    values = raw_table.read_list_column(ARRAY_COLUMN)
    if values is not None:
        return f"{raw_table.name} has {values.shape[1]} columns without names: buttons first, then axes."
    return f"{raw_table.name} has the columns {_expand_list_columns(raw_table).describe_columns()}."


def _list_used_inputs(file: InputFile) -> list[str]:
    try:
        raw_table = read_raw_table(file, EVENT_COLUMNS)
        return Events(raw_table).used_inputs if event_logs.is_event_log(raw_table) else []
    except UserError, OSError:  # reported when its recording is planned
        return []


def find_axis_like_columns(file: InputFile, spec: ClipSpec, lerobot_video: LeRobotVideo | None) -> list[str]:
    """Return the continuous columns that are named like an axis, take both signs or come from a list column."""
    try:
        raw_table = read_raw_action_table(file, spec)
        original_names = set(raw_table.header)
        if not event_logs.is_event_log(raw_table):
            raw_table = _flatten_columns(raw_table, spec.game, lerobot_video, expand_all=True)
    except UserError, OSError:  # reported when its recording is planned
        return []

    consumed_names = [*spec.game.buttons, *_list_state_names(spec.game), spec.time_column or ""]
    excluded_names = {name.casefold() for name in consumed_names}
    axis_names = []
    for index, name in enumerate(raw_table.header):
        if name.casefold() in excluded_names:
            continue
        try:
            cells = raw_table.read_column(index)[:MAX_ROWS_SEARCHED]
        except UserError:  # a column of lists
            continue
        values = np.array([raw_table.parse_number(cell) for cell in cells])
        is_continuous = (np.isfinite(values) & (values != 0) & (values != 1)).any()
        has_both_signs = (values < 0).any() and (values > 0).any()
        is_from_list = name not in original_names
        if is_continuous and (AXIS_NAME.search(name) or has_both_signs or is_from_list):
            axis_names.append(name)
    return axis_names
