"""Rows of local data files."""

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
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def is_of_split(path: Path, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", str(path).lower()))


def data_files(path: Path, pattern: str | None, key: str) -> list[Path]:
    """The file, or those of a folder that match the pattern."""
    inside = [
        file
        for file in listing(path, "**/*")
        if not any(p.startswith(".") for p in file.relative_to(path).parts)
    ]
    files = [file for file in inside or [path] if file.is_file() and kind_of(file)]
    if (
        pattern
        and inside
        and not (
            files := [
                file for file in files if fnmatchcase(file.relative_to(path).as_posix(), pattern)
            ]
        )
    ):
        raise UserError(
            f"{key}.files={pattern} matches no data file in {path}. Correct it, or set it to null."
        )
    if any(
        kind_of(file) == ".arrow" for file in files
    ):  # what save_to_disk wrote; its JSON files are no data
        files = [file for file in files if kind_of(file) == ".arrow"]
    if not files:
        raise UserError(
            f"{key}.path={path} is no data that can be read. Give a file of type {listed(SUFFIXES, limit=20)}."
        )
    return files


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
    columns.refuse_without_columns(str(path))
    with _open(path) as file:
        while piece := file.readline(LINE):
            yield Unfinished(piece) if len(piece) == LINE and not piece.endswith("\n") else piece
    yield ""


def _whole_lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(ROW_LIMIT + 1):
        if len(line) > ROW_LIMIT:
            raise UserError(
                f"{path} has a line over the limit of {ROW_LIMIT:,} characters. Split it, or use a .txt file."
            )
        yield line


def _json(path: Path, columns: Columns) -> Iterator[Any]:
    """One value on each line, or one array for the whole file, under either extension."""
    with _open(path) as file:
        lines = (
            (number, line)
            for number, line in enumerate(_whole_lines(file, path), 1)
            if not line.isspace()
        )
        head = list(islice(lines, 2))
        try:
            first = json.loads(head[0][1]) if head else None
        except json.JSONDecodeError:
            first, head = json.loads("".join(line for _, line in chain(head, lines))), []
        records: Iterator[Any]
        if len(head) > 1:
            records = (_parsed(number, line) for number, line in chain(head, lines))
        else:
            records = iter(
                first
                if isinstance(first, list) and not all(type(n) is int for n in first)
                else [first]
            )
        yield from columns.of_records(records, str(path))


def _parsed(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _table(path: Path, columns: Columns) -> Iterator[Any]:
    def lines() -> Iterator[str]:
        with _open(path) as file:
            yield from _whole_lines(file, path)

    csv.field_size_limit(ROW_LIMIT)
    usual = "\t" if kind_of(path) == ".tsv" else ","
    return columns.of_records(table_records(lines, usual, columns, str(path)), str(path))


def _columnar(path: Path, columns: Columns) -> Iterator[Any]:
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
        yield from columns.of_records(
            (row for batch in batches for row in batch.select(names).to_pylist()), str(path)
        )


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
