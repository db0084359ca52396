"""The files of one sample: a video, and the tables of actions and state beside it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import xxhash

from cache.io.input_file import InputFile
from cache.io.output_files import Manifest, is_replaceable, require_replaceable
from cache.reader import ClipDataset
from cache.recordings.action_tables import CLIP_MARKER
from cache.video.probe import is_generated
from stateplay_models.errors import UserError

ACTIONS_SUFFIX = ".actions.csv"
STATE_SUFFIX = ".state.csv"
FRAME_COLUMN = "frame"
_FIRST_COLUMN_BY_SUFFIX = {ACTIONS_SUFFIX: CLIP_MARKER, STATE_SUFFIX: FRAME_COLUMN}
_MAX_STEM_BYTES = 80


@dataclass(frozen=True)
class SampleFiles:
    video: Path
    table_suffixes: Sequence[str]  # of the tables that this sample writes
    inputs: Sequence[Path]  # of the command, which are never replaced

    @property
    def tables(self) -> list[Path]:
        return [self.video.with_suffix(suffix) for suffix in self.table_suffixes]

    def validate(self) -> None:
        """Raise UserError if publishing would overwrite a user's file, or leave an earlier video's table behind."""
        for path in (self.video, *self.tables):
            if self._is_input(path):
                raise UserError(
                    f"--output {self.video} would overwrite {path}, an input of this command. Choose another name."
                )
        if not is_replaceable(self.video, is_generated_video):
            raise UserError(
                f"--output would overwrite {self.video}, which is not an earlier sample and may be a recording. "
                "Choose another name, or delete it first."
            )
        for table in self._list_replaced_tables():
            require_replaceable(table, Manifest.locate(self.video).contains)

    def publish(self, staging_directory: Path) -> None:
        """Move this sample's files out of `staging_directory`, and delete the other tables of the earlier video."""
        self.validate()
        staged_tables = [staging_directory / table.name for table in self.tables]
        Manifest.locate(self.video).publish(staged_tables, self._list_replaced_tables())
        (staging_directory / self.video.name).replace(self.video)

    def _list_replaced_tables(self) -> list[Path]:
        """Return the tables that this sample writes, and those that would be stale beside its video."""
        tables = self.tables
        for suffix, first_column in _FIRST_COLUMN_BY_SUFFIX.items():
            table = self.video.with_suffix(suffix)
            if table not in tables and not self._is_input(table) and _has_first_column(table, first_column):
                tables.append(table)
        return tables

    def _is_input(self, path: Path) -> bool:
        return path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in self.inputs)


def is_generated_video(path: Path) -> bool:
    return is_generated(InputFile.from_path(path))


def format_clip_labels(clips: ClipDataset, indices: Sequence[int]) -> dict[int, str]:
    """Return each clip's name in a form for file names: STEM@START_FRAME, where STEM is that of its video.

    A stem that is too long, or that another recording in the cache shares, gets a digest of the video's path.
    """

    def get_short_stem(source: str) -> str:
        return os.fsencode(PurePath(source).stem)[:_MAX_STEM_BYTES].decode(errors="ignore")

    sources = {record.source for record in clips.records}
    stem_counts = Counter(get_short_stem(source).casefold() for source in sources)
    labels = {}
    for index in indices:
        record = clips.records[index]
        stem = get_short_stem(record.source)
        if stem_counts[stem.casefold()] > 1 or stem != PurePath(record.source).stem:
            stem += f"-{xxhash.xxh32_hexdigest(os.fsencode(record.source))}"
        labels[index] = f"{stem}@{record.start_frame}"
    return labels


def _has_first_column(table: Path, column: str) -> bool:
    if not table.is_file():
        return False
    prefix = f"{column},".encode()
    with table.open("rb") as file:
        return file.read(len(prefix)) == prefix
