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
    """Yields the needed cells of each row, by column.

    `lines` reads the file from its start, and `usual` is the separator that its name suggests.
    """
    preamble = list(islice(lines(), PREAMBLE))
    header = _header(preamble, usual, columns, source)
    if not header:
        return
    header_line, separator, names = header
    needed = {name: names.index(name) for name in columns.needed(names, source)}

    def lines_after_header() -> Iterator[str]:
        return islice(lines(), header_line + 1, None)

    for number, row in enumerate(_rows(lines_after_header, separator), 1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise UserError(
                f"Row {number} of {source} has {len(row)} fields and its header has {len(names)}. "
                f"Quote text that holds the separator, or set {columns.separator_key}."
            )
        record = {}
        for name, index in needed.items():
            record[name] = of_cell(row[index]) if index < len(row) else None
        yield record


def _rows(lines: Callable[[], Iterator[str]], separator: str) -> Iterator[list[str]]:
    """Splits lines into cells.

    Spreadsheets put CSV's quotes into a tab-separated file too, but most programs do not. So if
    such a file cannot be parsed with quotes, a quote in it is taken as text.
    """
    if separator == "\t" and not _is_well_quoted(lines(), separator):
        return csv.reader(lines(), delimiter=separator, quoting=csv.QUOTE_NONE)
    return csv.reader(lines(), delimiter=separator, strict=True)


def _is_well_quoted(lines: Iterator[str], separator: str) -> bool:
    """Whether all the lines can be read with quotes as CSV has them."""
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _is_title(row: list[str]) -> bool:
    """Whether a row is a title or prose, and no row of a table.

    A spreadsheet pads a title with empty cells, and prose has a space after its comma.
    """
    return any(not cell or cell.startswith(" ") for cell in row[1:])


def _header(
    lines: list[str], usual: str, columns: Columns, source: str
) -> tuple[int, str, list[str]] | None:
    """Finds the header's line number, separator and names.

    The header is the first line that has a column which `columns` would read. Lines before it are
    skipped as titles. If one of them looks like a row of the same table, the match was only a cell
    of data, and the user is asked to choose a column. An empty file has no header.
    """
    if columns.separator:
        separators = [columns.separator.replace("tab", "\t")]
    else:
        separators = list(dict.fromkeys([usual, *SEPARATORS]))
    split_lines = [_cells_by_separator(line, separators) for line in lines]
    for number, cells in enumerate(split_lines):
        fitting = [separator for separator in separators if columns.candidates(cells[separator])]
        splitting = [separator for separator in fitting if len(cells[separator]) > 1]
        if len(splitting) > 1:
            choices = listed(SEPARATORS[separator] for separator in splitting)
            raise UserError(
                f"The fields of {source} could be separated by {choices}. "
                f"Choose with {columns.separator_key}."
            )
        if splitting:
            separator = splitting[0]
            names = cells[separator]
            for earlier in split_lines[:number]:
                row = earlier[separator]
                if len(row) == len(names) and not _is_title(row):  # the table began there
                    raise columns.undecided(row, source)
            return number, separator, names
        if fitting:  # the table has one column
            return number, fitting[0], cells[fitting[0]]
    # No line names the column, so the error offers the cells of the first that is not empty.
    for line, cells in zip(lines, split_lines, strict=True):
        if line.strip():
            raise columns.undecided(max(cells.values(), key=len), source)
    return None


def _cells_by_separator(line: str, separators: list[str]) -> dict[str, list[str]]:
    """The cells that each of the separators would split a line into."""
    return {
        separator: next(csv.reader([line], delimiter=separator), []) for separator in separators
    }
