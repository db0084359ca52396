"""Reading a CSV, Parquet, JSON, JSON Lines or NumPy file into a `RawTable`. The extension decides the format."""

import array
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pyarrow
lazy import pyarrow.compute
lazy import pyarrow.parquet

from cache.io.input_file import MAX_PROMPT_BYTES, MAX_TABLE_BYTES, MEBIBYTE, InputFile
from cache.recordings.tabular import ARRAY_COLUMN, EVENT_COLUMNS, Cells, RawTable
from stateplay_models.errors import UserError

MAX_ROWS = 10_000_000  # two days at 60 fps
UNSUPPORTED_SUFFIXES = (".mcap", ".bk2", ".pt", ".pkl", ".npz", ".xlsx")
FORMAT_REMEDY = "Save the table as CSV (UTF-8), Parquet or JSON Lines."
NUMERIC_DTYPE_KINDS = "biuf"
DEDUPLICATION_ROWS = 2**14
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 30
HEADER_SEARCH_CHARACTERS = 2**16
# A row of an event log whose last cell is quoted JSON that contains quotes.
EVENT_ROW_WITH_QUOTES = re.compile(r"""^([^,\n]*+,[^,\n]*+,")([\[{][^"\n]*+".*[\]}])(?="[ \t\r]*$)""", re.MULTILINE)


def read_raw_table(file: InputFile, expected_columns: Collection[str] = (), json_errors: str = "replace") -> RawTable:
    """Read a table file. A file with an unknown extension is read as CSV.

    `expected_columns` locates a CSV file's header below any title rows. `json_errors` is the `bytes.decode` policy for
    JSON: VPT logs have invalid UTF-8 in `keyboard.chars`, which is never read.
    """
    if file.suffix in UNSUPPORTED_SUFFIXES:
        raise UserError(f"{file.name} has the unsupported format {file.suffix}. {FORMAT_REMEDY}")
    if file.suffix == ".parquet":
        return _read_parquet(file)
    if file.suffix == ".npy":
        return _read_npy(file)
    if file.suffix in (".json", ".jsonl"):
        return _read_json(file, json_errors)
    return _read_csv(file, expected_columns)


def _read_csv(file: InputFile, expected_columns: Collection[str]) -> RawTable:
    text = file.read_text(MAX_TABLE_BYTES)
    _validate_row_count(file, text.count("\n") - 1)
    if ",".join(EVENT_COLUMNS) in text[:HEADER_SEARCH_CHARACTERS]:
        text = EVENT_ROW_WITH_QUOTES.sub(_escape_quotes, text)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PROMPT_BYTES))
    delimiter, header_index = _find_header(text, expected_columns)
    reader = csv.reader(_iterate_lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)

    cells: list[str] = []  # in row-major order, which takes far less memory than a list per row
    line_numbers = array.array("q")
    blank_lines = []
    try:
        header = [name.strip() for name in next(itertools.islice(reader, header_index, None), [])]
        while header and not header[-1]:
            header.pop()
        width = len(header)
        for row in reader:
            if not "".join(row).strip():
                if len(row) > 1 or width == 1:  # it may be a row without values, and not only an empty line
                    blank_lines.append(reader.line_num)
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise UserError(
                        f"{file.name}, line {reader.line_num}: {len(row)} cells under {width} column names. "
                        f"Put quotes around text that contains {delimiter!r}."
                    )
                row = (row + [""] * width)[:width]
            cells += row
            line_numbers.append(reader.line_num)
            if len(line_numbers) % DEDUPLICATION_ROWS == 0:
                _deduplicate_last_cells(cells, DEDUPLICATION_ROWS * width)
    except csv.Error as error:
        raise UserError(f"{file.name}, line {reader.line_num}: {error}. Check its quotes.") from error

    last_line = line_numbers[-1] if line_numbers else 0
    return RawTable(
        file.name,
        header,
        row_count=len(line_numbers),
        read_column=lambda index: cells[index::width],
        line_numbers=line_numbers,
        blank_lines=[line for line in blank_lines if line < last_line],
        has_decimal_comma=delimiter == ";",
    )


def _deduplicate_last_cells(cells: list[str], cell_count: int) -> None:
    """Make equal cells share one string object, or a log of millions of rows would take gigabytes."""
    last_cells = cells[-cell_count:]
    unique_cells: dict[str, str] = {}
    cells[-cell_count:] = map(unique_cells.setdefault, last_cells, last_cells, strict=True)


def _find_header(text: str, expected_columns: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the index of the first row with the most expected names, then the most names."""
    expected_names = {name.casefold() for name in expected_columns}
    scores = {}
    for delimiter in DELIMITERS:
        rows = csv.reader(_iterate_lines(text[:HEADER_SEARCH_CHARACTERS]), delimiter=delimiter, skipinitialspace=True)
        for row_index, row in enumerate(itertools.islice(rows, HEADER_SEARCH_ROWS)):
            names = {cell.strip().casefold() for cell in row} - {""}
            scores[delimiter, row_index] = (len(names & expected_names), len(names), -row_index)
    return max(scores, key=lambda candidate: scores[candidate], default=(",", 0))


def _escape_quotes(match: re.Match[str]) -> str:
    """Double the quotes inside an event's arguments, as CSV requires. OWL Control 1.1 and later do not."""
    prefix, arguments = match.groups()
    is_escaped = '"' not in arguments.replace('""', "")
    return prefix + (arguments if is_escaped else arguments.replace('"', '""'))


def _iterate_lines(text: str) -> Iterator[str]:
    """Split at LF, CRLF and CR, and keep the line endings. `io.StringIO` would take four bytes per character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")


def _read_json(file: InputFile, errors: str) -> RawTable:
    text = file.read_text(MAX_TABLE_BYTES, errors)
    objects = _parse_json_lines(file, text) if file.suffix == ".jsonl" else _parse_json_document(file, text)
    if not isinstance(objects, list) or not all(isinstance(item, dict | None) for item in objects):
        raise UserError(
            f"{file.name} must hold an object for each row: in a list in a .json file, or on each line of a .jsonl "
            "file. Other layouts, such as an object of columns or GameFactory's, are not supported."
        )
    _validate_row_count(file, len(objects))
    rows = [{key.strip().casefold(): value for key, value in (item or {}).items()} for item in objects]
    header = list(dict.fromkeys(key for row in rows for key in row))

    def read_column(index: int) -> Cells:
        return [row.get(header[index]) for row in rows]

    table = RawTable(file.name, header, len(rows), read_column)

    def read_list_column(name: str) -> np.ndarray | None:
        cells = [row.get(name) for row in rows]
        first_cell = next((cell for cell in cells if cell is not None), None)
        if not isinstance(first_cell, list):
            return None
        lists = [cell if isinstance(cell, list) else [] for cell in cells]
        lengths = np.array([len(cell) for cell in lists])
        values = np.array([table.parse_number(value) for cell in lists for value in cell])
        return _stack_lists(file, name, lengths, values)

    return replace(table, read_list_column=read_list_column)


def _parse_json_document(file: InputFile, text: str) -> Any:
    try:
        return file.parse_json(text)
    except UserError as error:
        raise UserError(f"{error} A file with an object on each line needs the extension .jsonl.") from error


def _parse_json_lines(file: InputFile, text: str) -> list[Any]:
    values = []
    for line_number, line in enumerate(_iterate_lines(text), start=1):
        try:
            if line.strip():
                values.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{file.name}: line {line_number} is not valid JSON ({error}). Each line must be one JSON object. "
                "Python literals, as MineWorld's logs have, are not supported."
            ) from error
    return values


def _read_parquet(file: InputFile) -> RawTable:
    """Parquet may compress a thousandfold, so columns are read on demand and text stays dictionary-encoded."""
    content = pyarrow.BufferReader(file.read_bytes(MAX_TABLE_BYTES))
    with _convert_parquet_errors(file):
        fields = list(pyarrow.parquet.ParquetFile(content).schema_arrow)
        text_columns = [field.name for field in fields if field.type in (pyarrow.string(), pyarrow.large_string())]
        parquet = pyarrow.parquet.ParquetFile(content, read_dictionary=text_columns)
    _validate_row_count(file, parquet.metadata.num_rows)
    return RawTable(
        file.name,
        header=[field.name.strip() for field in fields],
        row_count=parquet.metadata.num_rows,
        read_column=lambda index: _read_parquet_column(file, parquet, fields[index]),
        read_list_column=lambda name: _read_parquet_list_column(file, parquet, name),
    )


def _read_parquet_column(file: InputFile, parquet: pyarrow.parquet.ParquetFile, field: pyarrow.Field) -> Cells:
    if pyarrow.types.is_nested(field.type):
        raise UserError(f"{file.name}: column {field.name} holds lists or objects, but must hold single values.")
    with _convert_parquet_errors(file):
        column = parquet.read([field.name], use_threads=False).column(0)
    if not pyarrow.types.is_dictionary(column.type):
        values = column.to_numpy()
        return values if values.dtype.kind in NUMERIC_DTYPE_KINDS else column.to_pylist()

    cells: list[Any] = []
    for chunk in column.chunks:
        dictionary = [*chunk.dictionary.to_pylist(), None]  # index -1 is null
        cells += [dictionary[index] for index in chunk.indices.fill_null(-1).to_pylist()]
    return cells


def _read_parquet_list_column(file: InputFile, parquet: pyarrow.parquet.ParquetFile, name: str) -> np.ndarray | None:
    column_type = next((field.type for field in parquet.schema_arrow if field.name == name), None)
    item_type = getattr(column_type, "value_type", None)
    is_list = item_type is not None and pyarrow.types.is_nested(column_type)
    if not is_list or not pyarrow.types.is_primitive(item_type):
        return None

    leaf_names = [leaf.path.partition(".")[0] for leaf in parquet.schema]
    leaf_index = leaf_names.index(name)
    row_groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    value_count = sum(row_group.column(leaf_index).num_values for row_group in row_groups)
    if value_count * np.dtype(np.float64).itemsize > MAX_TABLE_BYTES:
        raise UserError(f"{file.name}: column {name} is over the limit of {MAX_TABLE_BYTES // MEBIBYTE} MiB.")

    with _convert_parquet_errors(file):
        column = parquet.read([name], use_threads=False).column(0).combine_chunks()
    lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
    values = column.flatten().cast(pyarrow.float64()).to_numpy(zero_copy_only=False)
    return _stack_lists(file, name, lengths, values)


@contextmanager
def _convert_parquet_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file.name} is not a readable Parquet file: {error}") from error


def _read_npy(file: InputFile) -> RawTable:
    """Return a table whose only column is the list column `action`."""
    content = io.BytesIO(file.read_bytes(MAX_TABLE_BYTES))
    requirement = "a NumPy array of numbers with the shape [frames, columns], and not a pickle"
    try:
        values = np.load(content, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise UserError(f"{file.name} cannot be loaded. It must be {requirement}.") from error
    if not isinstance(values, np.ndarray) or values.ndim not in (1, 2) or values.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise UserError(f"{file.name} must be {requirement}.")
    _validate_row_count(file, len(values))
    columns: list[Cells] = []
    list_columns = {ARRAY_COLUMN: values if values.ndim == 2 else values[:, None]}
    return RawTable(file.name, [], len(values), read_column=columns.__getitem__, read_list_column=list_columns.get)


def _stack_lists(file: InputFile, column_name: str, lengths: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Reshape the concatenated lists in `values` to [rows, width], with NaN in rows whose list is null or empty."""
    is_filled = lengths > 0
    first_row = int(is_filled.argmax())
    width = lengths[first_row]
    is_ragged = is_filled & (lengths != width)
    if is_ragged.any():
        row = int(is_ragged.argmax())
        raise UserError(
            f"{file.name}: column {column_name} has {lengths[row]} values in row {row}, but {width} in row {first_row}."
        )
    rows = np.full((len(lengths), width), np.nan)
    rows[is_filled] = values.reshape(np.count_nonzero(is_filled), width)
    return rows


def _validate_row_count(file: InputFile, row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise UserError(f"{file.name} has {row_count:,} rows, over the limit of {MAX_ROWS:,}. Split the recording.")
