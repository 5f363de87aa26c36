"""Rows of local data files.

Each reader yields rows as the sampler takes them: a text, a list of token ids, a `Chat` or a
`PictureRow`. None and the empty text are blank rows, which it passes over.
"""

from __future__ import annotations

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from pipeline.errors import UserError, listed, reading
from pipeline.system import listing
from pipeline.tensorfile import refuse_pointer
from stages.data.columns import ROWS_TOGETHER, Columns
from stages.data.tables import table_records

LINE = 1 << 16  # characters of a text file's line that are read at a time
ROW_LIMIT = 200_000_000  # characters of a line that has to be parsed whole
_REMEDY = "Check that it is whole, UTF-8, and of the type that its name says."


def kind_of(path: Path) -> str | None:
    """The suffix by which a file is read, before any .gz, or None if it is no data file."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def is_of_split(path: Path, split: str) -> bool:
    """Whether the path has the split's name as a word of its own."""
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", str(path).lower()))


def data_files(path: Path, pattern: str | None, key: str) -> list[Path]:
    """The file, or those of a folder that match the pattern."""
    # This is empty if the path is a file.
    inside = [file for file in listing(path, "**/*") if not _is_hidden(file.relative_to(path))]
    files = [file for file in inside or [path] if file.is_file() and kind_of(file)]
    if pattern and inside:
        files = [file for file in files if fnmatchcase(file.relative_to(path).as_posix(), pattern)]
        if not files:
            raise UserError(
                f"{key}.files={pattern} matches no data file in {path}. "
                "Correct it, or set it to null."
            )
    # A folder with Arrow files comes from datasets' save_to_disk, and its JSON files are no data.
    if arrow_files := [file for file in files if kind_of(file) == ".arrow"]:
        files = arrow_files
    if not files:
        raise UserError(
            f"{key}.path={path} is no data that can be read. "
            f"Give a file of type {listed(SUFFIXES, limit=20)}."
        )
    return files


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def read_rows(path: Path, columns: Columns) -> Iterator[Any]:
    with reading(path, _REMEDY):
        refuse_pointer(path)
        yield from _READERS[kind_of(path) or ""](path, columns)


def text_prefix(path: Path, characters: int) -> str:
    with reading(path, _REMEDY), _open(path) as file:
        refuse_pointer(path)
        return file.read(characters)


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[str] = opener(path, "rt", encoding="utf-8-sig")
    return file


class Unfinished(str):
    """A piece of a line of text, which the next row continues."""


def _lines(path: Path, columns: Columns) -> Iterator[str]:
    """Yields a text file's lines, a long one in pieces. An empty row then finishes the last."""
    columns.refuse_without_columns(str(path))
    with _open(path) as file:
        while piece := file.readline(LINE):
            is_cut = len(piece) == LINE and not piece.endswith("\n")
            yield Unfinished(piece) if is_cut else piece
    yield ""


def _whole_lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(ROW_LIMIT + 1):
        if len(line) > ROW_LIMIT:
            raise UserError(
                f"{path} has a line over the limit of {ROW_LIMIT:,} characters. "
                "Split it, or use a .txt file."
            )
        yield line


def _json(path: Path, columns: Columns) -> Iterator[Any]:
    """Reads one value on each line, or one array for the whole file, under either extension."""
    with _open(path) as file:
        numbered = enumerate(_whole_lines(file, path), 1)
        lines = ((number, line) for number, line in numbered if not line.isspace())
        yield from columns.of_records(_json_records(lines), str(path))


def _json_records(lines: Iterator[tuple[int, str]]) -> Iterator[Any]:
    """The records in numbered lines. The first two tell whether each line is a record."""
    head = list(islice(lines, 2))
    if not head:
        return iter([None])  # an empty file is as one blank row, which the sampler passes over
    all_lines = chain(head, lines)
    _, first_line = head[0]
    try:
        value = json.loads(first_line)
    except json.JSONDecodeError:  # one value spans the lines
        value = json.loads("".join(line for _, line in all_lines))
    else:
        if len(head) > 1:
            return (_parsed(number, line) for number, line in all_lines)
    # The file is one value: either its first line is no JSON by itself, as in an indented file, or
    # it has only one line that is not blank. An array holds the records, unless it is one row of
    # token ids.
    if isinstance(value, list) and not all(type(item) is int for item in value):
        return iter(value)
    return iter([value])


def _parsed(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _table(path: Path, columns: Columns) -> Iterator[Any]:
    """Reads a CSV or TSV file."""

    def lines() -> Iterator[str]:
        """Reads from the start at each call: finding the header takes a reading of its own."""
        with _open(path) as file:
            yield from _whole_lines(file, path)

    csv.field_size_limit(ROW_LIMIT)
    usual = "\t" if kind_of(path) == ".tsv" else ","
    return columns.of_records(table_records(lines, usual, columns, str(path)), str(path))


def _columnar(path: Path, columns: Columns) -> Iterator[Any]:
    """Reads the needed columns of a Parquet or Arrow file, a batch of rows at a time."""
    import pyarrow.ipc
    import pyarrow.parquet

    with path.open("rb") as file:
        if kind_of(path) == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
            names = columns.needed(batches.schema.names, str(path))
        else:
            table = pyarrow.parquet.ParquetFile(file)
            names = columns.needed(table.schema_arrow.names, str(path))
            batches = table.iter_batches(ROWS_TOGETHER, columns=names)
        records = chain.from_iterable(batch.select(names).to_pylist() for batch in batches)
        yield from columns.of_records(records, str(path))


_READERS: dict[str, Callable[[Path, Columns], Iterator[Any]]] = {
    ".txt": _lines,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _columnar,
    ".arrow": _columnar,
}
SUFFIXES = tuple(_READERS)
