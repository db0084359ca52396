"""`RawTable`, the named columns of a table file in any format, and writing CSV files."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cache.io.atomic import write_atomically
from stateplay_models.errors import UserError

ARRAY_COLUMN = "action"  # holds a list of numbers in each row
EVENT_COLUMNS = ("timestamp", "event_type", "event_args")  # the header of an event log
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1.200 may mean 1.2 or 1200

Cells = list[Any] | np.ndarray  # one column; an array holds only numbers


@dataclass(frozen=True)
class RawTable:
    """A table whose cells are not yet parsed or validated. Columns are read on demand."""

    name: str  # of the file, for error messages
    header: list[str]
    row_count: int
    read_column: Callable[[int], Cells]  # by its index in `header`
    # By name, a column with a list of numbers in each row, as [rows, width]. None if there is no such column.
    read_list_column: Callable[[str], np.ndarray | None] = lambda name: None
    line_numbers: Sequence[int] | None = None  # [rows], in a CSV file
    blank_lines: Sequence[int] = ()  # the line numbers of skipped CSV rows whose cells are all empty
    has_decimal_comma: bool = False

    def __len__(self) -> int:
        return self.row_count

    def find_column(self, *names: str) -> Cells | None:
        """Return the first column with one of `names`. An exact match wins over one that ignores case and spaces."""
        candidate_names = [*names, *map(escape_formula, names)]
        for normalize in (str, _normalize_column_name):
            header = [normalize(column_name) for column_name in self.header]
            for name in candidate_names:
                match_count = header.count(normalize(name))
                if match_count > 1:
                    raise UserError(f"{self.name} has {match_count} columns named {name}. Rename or delete one.")
                if match_count == 1:
                    return self.read_column(header.index(normalize(name)))
        return None

    def replace_columns(self, columns: Mapping[str, Cells]) -> RawTable:
        """Return a copy with `columns` added. They replace existing columns of the same name."""
        added_columns = list(columns.values())
        added_names = {name.casefold() for name in columns}
        kept_indices = [index for index, name in enumerate(self.header) if name.casefold() not in added_names]

        def read_column(index: int) -> Cells:
            if index < len(added_columns):
                return added_columns[index]
            return self.read_column(kept_indices[index - len(added_columns)])

        header = [*columns, *(self.header[index] for index in kept_indices)]
        return replace(self, header=header, read_column=read_column)

    def parse_number(self, cell: Any) -> float:
        """Return the cell's number, or NaN if it holds none."""
        try:
            return float(cell.replace(",", ".") if self.has_decimal_comma else cell)
        except TypeError, ValueError, OverflowError:
            return math.nan

    def parse_numbers(self, column_name: str, cells: Cells, optional_rows: np.ndarray | None = None) -> np.ndarray:
        """Return float64 [rows]. Every cell must be finite, except where the mask `optional_rows` is True."""
        if isinstance(cells, np.ndarray):
            values = cells.astype(float)
        else:
            values = np.fromiter(map(self.parse_number, cells), float)
        is_valid = np.isfinite(values)
        if optional_rows is not None:
            is_valid |= optional_rows
        if not is_valid.all():
            raise self.make_cell_error(column_name, cells, int(is_valid.argmin()), "a number")
        return values

    def validate_decimal_separators(self, column_name: str, cells: Cells) -> None:
        """In a file with decimal commas, reject a column whose separators could all be thousands separators."""
        if not self.has_decimal_comma:
            return
        rows = [row for row, cell in enumerate(cells) if "." in cell or "," in cell]
        if rows and all(AMBIGUOUS_NUMBER.fullmatch(cells[row].strip()) for row in rows):
            raise self.make_cell_error(column_name, cells, rows[0], "written without what may be a thousands separator")

    def make_cell_error(self, column_name: str, cells: Cells, row: int, expected: str) -> UserError:
        cell = cells[row].item() if isinstance(cells, np.ndarray) else cells[row]
        actual = "empty" if is_blank(cell) else f"{cell!r:.40}"
        location = self.describe_row(row)
        return UserError(f"{self.name}: column {column_name}, {location} is {actual}, but must be {expected}.")

    def describe_row(self, row: int) -> str:
        if self.line_numbers:
            return f"row {row} (line {self.line_numbers[row]})"
        return f"row {row}"

    def describe_columns(self) -> str:
        names = ", ".join(name for name in self.header if name)
        return names[:500] or "none"


def is_blank(cell: Any) -> bool:
    """Return whether the cell is None, NaN or whitespace."""
    if isinstance(cell, str):
        return not cell.strip()
    is_nan = cell != cell
    return cell is None or is_nan


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file atomically."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        for row in itertools.chain([header], rows):
            writer.writerow([escape_formula(cell) if isinstance(cell, str) else cell for cell in row])


def _normalize_column_name(name: str) -> str:
    return name.casefold().replace(" ", "_")
