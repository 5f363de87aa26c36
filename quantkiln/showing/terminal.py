"""Lines, tables and JSON on standard output, and values as text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline.progress import printable

Rows = Iterable[Sequence[object]]
_ANY_WIDTH = 10_000


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return vars(value) if is_dataclass(value) else str(value)

    print(json.dumps(result, indent=2, default=plain))


def print_table(header: Sequence[str], rows: Rows, width: int | None = None) -> None:
    """Prints a table that fits the terminal and `width`, or only `width` if it is redirected."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(Text(printable(name)), overflow="fold") for name in header]
    table = Table(*columns, box=None, pad_edge=False)
    table.show_header = any(header)
    for row in rows:
        cells = [Text(printable(cell(value))) for value in row]
        table.add_row(*cells)
    available = Console().width if sys.stdout.isatty() else _ANY_WIDTH
    console = Console(width=min(available, width or _ANY_WIDTH))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def cell(value: object) -> str:
    """Returns a text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def names_of(places: Sequence[Path]) -> list[str]:
    """Returns the places' last names, or their whole paths if those would not tell them apart."""
    names = [place.resolve().name for place in places]
    if len(set(names)) == len(names):
        return names
    return [str(place) for place in places]


def size_change(count: int) -> str:
    sign = "-" if count < 0 else "+"
    return f"{sign}{size(abs(count))}"


def duration(seconds: float) -> str:
    """Writes a time as roughly as an estimate deserves."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
