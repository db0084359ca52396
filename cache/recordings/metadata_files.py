"""Reading a metadata file, which has a row per recording: its video, table, prompt, group, split and weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cache.format import TRAIN, VALIDATION, SplitName
from cache.io.input_file import InputFile, normalize_name
from cache.recordings.lerobot import LeRobotVideo
from cache.recordings.table_files import read_raw_table
from cache.recordings.tabular import RawTable, is_blank
from stateplay_models.errors import UserError

# Each column with the names that other data sets give it, in order of preference.
COLUMN_ALIASES = {
    "video": ("video", "video_path", "file_name", "path"),
    "action": ("action", "action_path"),
    "prompt": ("prompt", "caption", "cap", "text"),
    "group": ("group",),
    "split": ("split",),
    "weight": ("weight",),
}
KNOWN_COLUMN_NAMES = [name for aliases in COLUMN_ALIASES.values() for name in aliases]
SPLIT_BY_NAME: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "test", "held_out"), VALIDATION),
}
MAX_WEIGHT = 1e12


@dataclass(frozen=True)
class Recording:
    """A video with its action table, and the other columns of a metadata file."""

    video: InputFile
    table: InputFile | None = None
    prompt: str = ""
    group: str | None = None
    split: SplitName | None = None
    weight: float = 1.0
    lerobot_video: LeRobotVideo | None = None  # its `table` is then that of its first episode

    @property
    def source(self) -> str:
        return self.video.name

    @property
    def tables(self) -> list[InputFile]:
        """Every file that holds rows of this recording."""
        if self.lerobot_video:
            return list(dict.fromkeys(episode.table for episode in self.lerobot_video.episodes))
        return [self.table] if self.table else []


def read_metadata_file(path: Path) -> tuple[list[Recording], list[str]]:
    """Return the file's recordings, and notes for the user."""
    raw_table = read_raw_table(InputFile(str(path)), KNOWN_COLUMN_NAMES, json_errors="strict")
    columns = {column: _read_text_column(raw_table, aliases) for column, aliases in COLUMN_ALIASES.items()}
    if not any(columns["video"]):
        raise UserError(f"{path} has no filled `video` column. Its columns are {raw_table.describe_columns()}.")
    raw_table.validate_decimal_separators("weight", columns["weight"])
    list_directory = cache(_list_by_normalized_name)

    def resolve_file(relative_path: str) -> InputFile:
        return InputFile.from_path(_find_stored_path(path.parent / relative_path.replace("\\", "/"), list_directory))

    recordings = []
    for row, video_path in enumerate(columns["video"]):
        table_path = columns["action"][row]
        prompt = columns["prompt"][row]
        if not video_path:
            if table_path or prompt:
                raise UserError(f"{path}: {raw_table.describe_row(row)} names no video.")
            continue
        recording = Recording(
            video=resolve_file(video_path),
            table=resolve_file(table_path) if table_path else None,
            prompt=prompt,
            group=columns["group"][row] or None,
            split=_parse_split(raw_table, columns["split"], row),
            weight=_parse_weight(raw_table, columns["weight"], row),
        )
        recordings.append(recording)
    return recordings, _describe_unread_columns(raw_table, columns)


def _parse_split(raw_table: RawTable, cells: list[str], row: int) -> SplitName | None:
    name = cells[row].lower()
    if name and name not in SPLIT_BY_NAME:
        raise raw_table.make_cell_error("split", cells, row, f"empty or one of {', '.join(SPLIT_BY_NAME)}")
    return SPLIT_BY_NAME.get(name)


def _parse_weight(raw_table: RawTable, cells: list[str], row: int) -> float:
    weight = raw_table.parse_number(cells[row] or "1")
    if not 0 <= weight <= MAX_WEIGHT:
        raise raw_table.make_cell_error("weight", cells, row, f"a number from 0 to {MAX_WEIGHT:g}")
    return weight


def _describe_unread_columns(raw_table: RawTable, columns: dict[str, list[str]]) -> list[str]:
    """Return a note if an unknown column may be the missing `action` or `prompt` under another name."""
    missing_names = [name for name in ("action", "prompt") if not any(columns[name])]
    unread_names = [name for name in raw_table.header if name and name.casefold() not in KNOWN_COLUMN_NAMES]
    if missing_names and unread_names:
        return [
            f"{raw_table.name} gives no {' or '.join(missing_names)}, and its {', '.join(unread_names)} are not read."
        ]
    return []


def _find_stored_path(path: Path, list_directory: Callable[[Path], dict[str, Path]]) -> Path:
    """Return `path` in the Unicode normal form in which it is stored."""
    if str(path).isascii() or path == path.parent or path.exists(follow_symlinks=False):
        return path
    parent = _find_stored_path(path.parent, list_directory)
    return list_directory(parent).get(normalize_name(path.name), parent / path.name)


def _list_by_normalized_name(directory: Path) -> dict[str, Path]:
    return {normalize_name(path.name): path for path in directory.glob("*")}


def normalize_text(text: str) -> str:
    """Convert line endings to LF, and strip surrounding whitespace."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def _read_text_column(raw_table: RawTable, names: tuple[str, ...]) -> list[str]:
    """Return the first column with one of `names` as text, or empty strings if the table has none."""
    for name in names:
        cells = raw_table.find_column(name)
        if cells is not None:
            break
    else:
        return [""] * len(raw_table)
    texts = []
    for row, cell in enumerate(cells):
        if isinstance(cell, list) and len(cell) == 1:  # FastVideo keeps a caption in a list
            cell = cell[0]
        if isinstance(cell, list | dict):
            raise UserError(
                f"{raw_table.name}: the {names[0]} of {raw_table.describe_row(row)} must be text, not {cell!r:.60}."
            )
        texts.append("" if is_blank(cell) else normalize_text(str(cell)))
    return texts
