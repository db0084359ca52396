"""LeRobot data sets: which rows belong to a video, and what the values of `action` are called."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cache.io.input_file import MAX_PROMPT_BYTES, InputFile
from cache.recordings.action_tables import EPISODE_COLUMN
from cache.recordings.alignment import RATE_TOLERANCE
from cache.recordings.table_files import read_raw_table
from cache.recordings.tabular import ARRAY_COLUMN, Cells, RawTable
from stateplay_models.errors import UserError

# Version 3 puts the camera before the chunk, and version 2 after it.
VIDEO_PATH = re.compile(
    r"(?P<root>.*)/videos/(?:(?P<camera>[^/]+)/)?(?P<chunk>chunk-\d+)/(?:[^/]+/)?(?P<stem>[^/]+)\.\w+"
)
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"


class Episode(NamedTuple):
    """Where one episode is stored, in a table and in one camera's video."""

    name: str  # equal for all views of the episode
    table: InputFile
    episode_index: int | None = None  # selects its rows in `table`; None for all rows
    start_seconds: float = 0.0  # in the video
    length: int = 0  # in frames


@dataclass(frozen=True)
class LeRobotVideo:
    """What a data set's metadata states about one of its video files."""

    episodes: tuple[Episode, ...]  # in the video's order
    action_names: tuple[str, ...]  # empty if the data set gives none
    fps: float | None


class LeRobotIndex:
    """Finds the episodes of videos, and reads each data set's metadata once."""

    def __init__(self, archive_members: Iterable[InputFile]) -> None:
        self._archive_members = {Path(member.name).as_posix(): member for member in archive_members}
        self._data_sets: dict[str, _DataSet] = {}

    def find_video(self, source: str) -> LeRobotVideo | None:
        """Return the metadata of the video at the path `source`, or None if it is in no LeRobot data set."""
        match = VIDEO_PATH.fullmatch(Path(source).as_posix())
        if not match:
            return None
        root = match["root"]
        if root not in self._data_sets:
            self._data_sets[root] = _DataSet(root, self._archive_members)
        return self._data_sets[root].find_video(match["camera"], match["chunk"], match["stem"])


class _DataSet:
    """One data set. Version 3 lists its episodes in meta/episodes, and version 2 has a table for each video."""

    def __init__(self, root: str, archive_members: Mapping[str, InputFile]) -> None:
        self._root = root
        self._archive_members = archive_members
        self._episodes_by_camera: dict[str, dict[tuple[int, int], list[Episode]]] = {}

    def find_video(self, camera: str | None, chunk: str, stem: str) -> LeRobotVideo | None:
        file_match = re.fullmatch(r"file-(\d+)", stem)
        if camera and file_match and self._episode_tables:
            if camera not in self._episodes_by_camera:
                self._episodes_by_camera[camera] = self._read_episodes(camera)
            video_key = (int(chunk.removeprefix("chunk-")), int(file_match[1]))
            episodes = self._episodes_by_camera[camera].get(video_key)
            if not episodes:
                raise UserError(f"{self._root}/meta/episodes lists no episode in it. Restore the data set's metadata.")
        else:
            table = self._find_file(f"data/{chunk}/{stem}.parquet")
            if table is None:
                return None
            episodes = [Episode(f"{self._root}/{chunk}/{stem}", table)]
        ordered_episodes = tuple(sorted(episodes, key=lambda episode: episode.start_seconds))
        return LeRobotVideo(ordered_episodes, self._action_names, self._info.get("fps"))

    def _find_file(self, relative_path: str) -> InputFile | None:
        name = f"{self._root}/{relative_path}"
        if name in self._archive_members:
            return self._archive_members[name]
        return InputFile.from_path(name) if Path(name).is_file() or Path(name).is_symlink() else None

    @cached_property
    def _info(self) -> dict[str, Any]:
        file = self._find_file("meta/info.json")
        if file is None:
            return {}
        info = file.parse_json(file.read_text(MAX_PROMPT_BYTES))
        if not isinstance(info, dict) or not isinstance(info.get("fps", 1), int | float):
            raise UserError(f"{file.name} must be a JSON object whose fps is a number. Restore it.")
        return info

    @cached_property
    def _action_names(self) -> tuple[str, ...]:
        match self._info:
            case {"features": {"action": {"names": names}}}:
                return tuple(_flatten_names(names))
        return ()

    @cached_property
    def _episode_tables(self) -> list[RawTable]:
        directory = f"{self._root}/meta/episodes/"
        files = [InputFile.from_path(path) for path in Path(directory).glob("*/[!.]*.parquet")]
        for name, member in self._archive_members.items():
            if name.startswith(directory) and member.suffix == ".parquet":
                files.append(member)
        return [read_raw_table(file) for file in sorted(files)]

    def _read_episodes(self, camera: str) -> dict[tuple[int, int], list[Episode]]:
        """Return the episodes in each of a camera's videos, by its chunk index and file index."""
        index_columns = [EPISODE_COLUMN, "length", "data/chunk_index", "data/file_index"]
        index_columns += [f"videos/{camera}/chunk_index", f"videos/{camera}/file_index"]
        episodes = defaultdict(list)
        for raw_table in self._episode_tables:
            index_rows = np.stack([_read_numbers(raw_table, name) for name in index_columns], 1).astype(int).tolist()
            start_times = _read_numbers(raw_table, f"videos/{camera}/from_timestamp").tolist()
            for index_row, start_seconds in zip(index_rows, start_times, strict=True):
                index, length, data_chunk, data_file, video_chunk, video_file = index_row
                path = DATA_PATH.format(chunk_index=data_chunk, file_index=data_file)
                table = self._archive_members.get(f"{self._root}/{path}") or InputFile.from_path(f"{self._root}/{path}")
                episode = Episode(f"{self._root}/episode {index}", table, index, start_seconds, length)
                episodes[video_chunk, video_file].append(episode)
        return episodes


def read_video_rows(video: LeRobotVideo, frame_count: int, video_rate: float) -> RawTable:
    """Return a row for each of the video's frames. Those of frames that belong to no episode are null."""
    tables = list(dict.fromkeys(episode.table for episode in video.episodes))
    raw_tables = [read_raw_table(table) for table in tables]
    if video.episodes[0].episode_index is None:  # version 2: the table is the video's own
        return raw_tables[0]
    if video.fps and abs(video_rate / video.fps - 1) > RATE_TOLERANCE:
        raise UserError(f"it runs at {video_rate:.4g} fps, but meta/info.json says {video.fps:g}. Restore the video.")

    row_episodes = np.concatenate([_read_numbers(raw_table, EPISODE_COLUMN) for raw_table in raw_tables])
    source_rows = np.full(frame_count, -1)
    frame_episodes = np.full(frame_count, -1)
    for episode in video.episodes:
        rows = np.flatnonzero(row_episodes == episode.episode_index)
        if len(rows) != episode.length:
            raise UserError(
                f"{episode.table.name} has {len(rows)} rows of episode {episode.episode_index}, but meta/episodes "
                f"gives it the length {episode.length}. Restore the data set."
            )
        start_frame = round(episode.start_seconds * (video.fps or video_rate))
        frames = slice(start_frame, start_frame + episode.length)
        if start_frame < 0 or frames.stop > frame_count or (source_rows[frames] >= 0).any():
            raise UserError(
                f"meta/episodes puts episode {episode.episode_index} at its frames {start_frame} to "
                f"{frames.stop - 1}, which belong to another episode or are not among its {frame_count}. "
                "Restore the data set."
            )
        source_rows[frames] = rows
        frame_episodes[frames] = episode.episode_index
    return _gather_rows(raw_tables, source_rows).replace_columns({EPISODE_COLUMN: frame_episodes})


def select_action_names(raw_table: RawTable, stated_names: Sequence[str], game_names: Sequence[str]) -> Sequence[str]:
    """Name the values of `action` as the data set does, or else by the game's actions in order."""
    stated_keys = [name.casefold() for name in stated_names]
    requested_keys = [name.casefold() for name in game_names]
    if set(requested_keys) <= {*stated_keys, *(column_name.casefold() for column_name in raw_table.header)}:
        return stated_names or game_names
    if any(name in stated_keys and stated_keys.index(name) != index for index, name in enumerate(requested_keys)):
        raise UserError(
            f"meta/info.json names the values of {ARRAY_COLUMN} in {raw_table.name} {', '.join(stated_names)}, but the "
            f"game has {', '.join(game_names)}. Use those names, or list others as array_columns in game.json."
        )
    return game_names


def _flatten_names(names: Any) -> list[str]:
    """Return the names in ["x", "y"], [["x", "y"]], {"motors": ["x", "y"]} or {"x": 0, "y": 1}, in index order."""
    if isinstance(names, dict):
        if all(isinstance(index, int) for index in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [] if names is None else [str(names)]


def _gather_rows(raw_tables: Sequence[RawTable], source_rows: np.ndarray) -> RawTable:
    """Select rows of the concatenated `raw_tables`, with a null row for each -1."""
    # Without `frame_index`, row r is aligned with frame r.
    header = [column_name for column_name in raw_tables[0].header if column_name != "frame_index"]

    def select_rows(parts: Sequence[Cells]) -> np.ndarray:
        values = np.concatenate(parts)
        null_row = np.full((1, *values.shape[1:]), np.nan)
        return np.concatenate([values, null_row])[source_rows]

    def read_column(index: int) -> Cells:
        return select_rows([_read_floats(raw_table, header[index]) for raw_table in raw_tables])

    def read_list_column(name: str) -> np.ndarray | None:
        optional_parts = [raw_table.read_list_column(name) for raw_table in raw_tables]
        parts = [part for part in optional_parts if part is not None]
        if len(parts) < len(raw_tables) or len({part.shape[1] for part in parts}) > 1:
            return None
        return select_rows(parts)

    return RawTable(raw_tables[0].name, header, len(source_rows), read_column, read_list_column=read_list_column)


def _read_floats(raw_table: RawTable, name: str) -> np.ndarray:
    """Return a column with NaN for each cell that holds no number."""
    return raw_table.parse_numbers(name, _require_column(raw_table, name), np.ones(len(raw_table), bool))


def _read_numbers(raw_table: RawTable, name: str) -> np.ndarray:
    return raw_table.parse_numbers(name, _require_column(raw_table, name))


def _require_column(raw_table: RawTable, name: str) -> Cells:
    cells = raw_table.find_column(name)
    if cells is None:
        raise UserError(f"{raw_table.name} lacks the column {name}. It has {raw_table.describe_columns()}.")
    return cells
