"""Resolving a build's game (its buttons, axes and state columns) from the flags, the game files and the cache."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache.builder.cli import BuildSettings
from cache.format import Index
from cache.game import SF3, Game, StateColumn, deserialize_axis, parse_axis, read_game, serialize_axis
from cache.io.input_file import InputFile
from cache.recordings.layouts import detect_game
from cache.recordings.sources import GAME_FILE, PAIRING_HINT, Sources
from cache.spec import ClipSpec
from stateplay_models.errors import UserError

CUSTOM_GAME_NAME = "custom"  # a game that flags describe
FLAGS_KEPT_ACROSS_GAMES = ("axes", "max_log_gap")


def merge_game_flags(settings: BuildSettings, previous: Index | None) -> dict[str, Any]:
    """Return the game flags of earlier builds, overridden by this one's. The index stores them by these keys."""
    game_flags = dict(previous.game_flags) if previous else {}
    requested_game = _read_requested_game(settings)
    if requested_game:
        cached_buttons = previous.spec.game.buttons if previous else ()
        if cached_buttons and cached_buttons != requested_game.buttons:
            game_flags = {key: value for key, value in game_flags.items() if key in FLAGS_KEPT_ACROSS_GAMES}
        game_flags["game"] = requested_game.to_json()

    if settings.axes is not None:
        game_flags["axes"] = [serialize_axis(parse_axis(text)) for text in settings.axes]
    elif settings.game:  # a game lists its own axes
        game_flags.pop("axes", None)

    if settings.state_columns is not None:
        state_columns = list(settings.state_columns)
        if state_columns != game_flags.get("state_columns"):
            game_flags.pop("state_norm_max", None)
        game_flags["state_columns"] = state_columns
    if settings.state_norm_max is not None:
        game_flags["state_norm_max"] = list(settings.state_norm_max)
    if settings.action_hold_window is not None:
        game_flags["action_hold_window"] = settings.action_hold_window
    if settings.max_log_gap is not None:
        game_flags["max_log_gap"] = settings.max_log_gap
    return game_flags


def resolve_game(
    settings: BuildSettings, game_flags: dict[str, Any], cached_spec: ClipSpec | None, sources: Sources
) -> Game:
    """Return the cache's game. Without any action table, it has only a name and a prompt."""
    tables = [recording.table for recording in sources.recordings if recording.table]
    game = _select_base_game(game_flags, cached_spec, sources, tables)
    if "axes" in game_flags:
        game = replace(game, axes=tuple(deserialize_axis(axis) for axis in game_flags["axes"]))
    # Flags select among the columns of an action array, and never reorder them.
    if game.name == CUSTOM_GAME_NAME and not game.array_columns:
        game = replace(game, array_columns=_find_array_columns(game, cached_spec, sources))

    if not tables:
        if game.action_names:
            _validate_no_actions_requested(settings, sources)
        return Game(game.name, (), prompt=game.prompt)
    if not game.action_names:
        raise UserError(
            f"The game {game.name} has no buttons or axes, but {tables[0].name} is an action table. List them."
        )
    hold_window = game_flags.get("action_hold_window", game.stated_hold_window)
    return replace(game, stated_hold_window=hold_window, state=_resolve_state_columns(game, game_flags))


def _read_requested_game(settings: BuildSettings) -> Game | None:
    if settings.buttons is not None:
        return Game(CUSTOM_GAME_NAME, tuple(settings.buttons))
    if settings.game is None:
        return None
    if settings.game.lower() == SF3.name:
        return SF3
    if not Path(settings.game).is_file():
        raise UserError(f"--game {settings.game} is neither {SF3.name} nor a file like {GAME_FILE}.")
    return read_game(InputFile.from_path(settings.game))


def _select_base_game(
    game_flags: dict[str, Any], cached_spec: ClipSpec | None, sources: Sources, tables: Sequence[InputFile]
) -> Game:
    """Take the game from a flag, else from a game file, else from the cache, else from the tables' columns."""
    if "game" in game_flags:
        return Game.from_json(game_flags["game"])
    if sources.game_files:
        return _read_common_game(sources)
    if cached_spec and (cached_spec.game.action_names or not tables):
        return cached_spec.strip_scales().game
    if tables:
        return _infer_game(tables, sources, has_axes_flag=bool(game_flags.get("axes")))
    return Game("none", ())


def _read_common_game(sources: Sources) -> Game:
    path_by_game = {read_game(InputFile(str(path))): path for path in sources.game_files}
    if len(path_by_game) > 1:
        paths = list(path_by_game.values())
        raise UserError(f"{paths[0]} and {paths[1]} differ. A cache has one game: choose it with --game FILE.")
    return next(iter(path_by_game))


def _infer_game(tables: Sequence[InputFile], sources: Sources, has_axes_flag: bool) -> Game:
    game, column_hint = detect_game(tables)
    if game:
        return game
    if has_axes_flag:
        return Game(CUSTOM_GAME_NAME, ())
    for recording in sources.recordings:
        if recording.lerobot_video and recording.lerobot_video.action_names:
            column_hint = f"meta/info.json names the actions {', '.join(recording.lerobot_video.action_names)}."
            break
    raise UserError(
        f"Which columns are buttons? {column_hint} Pass --buttons A,B,C and --axes X:delta,Y:level, or --game sf3 or "
        f"--game FILE, or put a {GAME_FILE} beside the recordings."
    )


def _find_array_columns(game: Game, cached_spec: ClipSpec | None, sources: Sources) -> tuple[str, ...]:
    """Return the array columns of a game file or of the cache, if they include all actions of `game`."""
    array_columns = cached_spec.game.array_columns if cached_spec else ()
    if sources.game_files:
        with suppress(UserError):  # the flags replace that file, so it need not be valid
            array_columns = read_game(InputFile(str(sources.game_files[0]))).array_columns or array_columns
    return array_columns if set(game.action_names) <= set(array_columns) else ()


def _validate_no_actions_requested(settings: BuildSettings, sources: Sources) -> None:
    """For recordings without any table: raise if a flag of this build or a game file names actions."""
    requests = [f"--{name}" for name in ("buttons", "axes", "game") if getattr(settings, name)]
    requests += map(str, sources.game_files)
    if requests:
        cause = f"{requests[0]} names actions, but no recording has an action table."
        remedy = "To cache video alone, for Stage 1, name no buttons or axes."
        raise UserError(" ".join([cause, *sources.notes, PAIRING_HINT, remedy]))


def _resolve_state_columns(game: Game, game_flags: dict[str, Any]) -> tuple[StateColumn, ...]:
    names = game_flags.get("state_columns", game.state_columns)
    maxima = game_flags.get("state_norm_max")
    if maxima is not None and len(maxima) != len(names):
        raise UserError(f"--state_norm_max has {len(maxima)} values for the {len(names)} --state_columns {names}.")

    column_by_name = {name: column for column in game.state for name in column.names}
    columns = []
    for column_index, name in enumerate(names):
        column = column_by_name.get(name)
        if maxima is not None:
            maximum = maxima[column_index]
            column = replace(column, max=maximum) if column else StateColumn(name, 0.0, maximum)
        if column is None:
            raise UserError(f"The state column {name} has no range. Pass --state_norm_max with each one's max.")
        columns.append(column)
    return tuple(columns)
