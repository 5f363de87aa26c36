"""Records of a CSV or TSV file."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from pipeline.errors import UserError, listed
from stages.data.columns import Columns, of_cell

PREAMBLE = 20  # lines in which a header is looked for
SEPARATORS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}


def table_records(
    lines: Callable[[], Iterator[str]], usual: str, columns: Columns, source: str
) -> Iterator[Any]:
    """`lines` reads the file from its start, and `usual` is the separator that its name suggests."""
    if not (header := _header(list(islice(lines(), PREAMBLE)), usual, columns, source)):
        return
    start, separator, names = header
    needed = {name: names.index(name) for name in columns.needed(names, source)}
    for number, row in enumerate(_rows(lambda: islice(lines(), start + 1, None), separator), 1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise UserError(
                f"Row {number} of {source} has {len(row)} fields and its header has {len(names)}. "
                f"Quote text that holds the separator, or set {columns.separator_key}."
            )
        yield {name: of_cell(row[at]) if at < len(row) else None for name, at in needed.items()}


def _rows(lines: Callable[[], Iterator[str]], separator: str) -> Iterator[list[str]]:
    """Spreadsheets quote a tab-separated file as they do any other. Most programs never do, and a quote is text."""
    try:
        for _ in csv.reader(lines(), delimiter=separator, strict=True) if separator == "\t" else ():
            pass
    except csv.Error:
        return csv.reader(lines(), delimiter=separator, quoting=csv.QUOTE_NONE)
    return csv.reader(lines(), delimiter=separator, strict=True)


def _is_title(row: list[str]) -> bool:
    """A spreadsheet pads a title with empty cells, and prose has a space after its comma."""
    return any(not cell or cell.startswith(" ") for cell in row[1:])


def _header(
    lines: list[str], usual: str, columns: Columns, source: str
) -> tuple[int, str, list[str]] | None:
    """Its line, separator and names. It is the first line that names the column, unless that stands within a table."""
    separators = (
        [columns.separator.replace("tab", "\t")]
        if columns.separator
        else [*dict.fromkeys([usual, *SEPARATORS])]
    )
    tables = [
        {each: next(csv.reader([line], delimiter=each), []) for each in separators}
        for line in lines
    ]
    for number, splits in enumerate(tables):
        fitting = {each: names for each, names in splits.items() if columns.candidates(names)}
        if len(wide := [each for each, names in fitting.items() if len(names) > 1]) > 1:
            raise UserError(
                f"The fields of {source} could be separated by {listed(SEPARATORS[each] for each in wide)}. "
                f"Choose with {columns.separator_key}."
            )
        for separator in wide or fitting:
            names = fitting[separator]
            above = (earlier[separator] for earlier in tables[:number] if wide)
            if first := next(
                (row for row in above if len(row) == len(names) and not _is_title(row)), None
            ):
                raise columns.undecided(first, source)
            return number, separator, names
    if top := next(
        (splits for line, splits in zip(lines, tables, strict=True) if line.strip()), None
    ):
        raise columns.undecided(max(top.values(), key=len), source)
    return None
