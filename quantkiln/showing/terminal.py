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


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return vars(value) if is_dataclass(value) else str(value)

    print(json.dumps(result, indent=2, default=plain))


def print_table(header: Sequence[str], rows: Rows, width: int | None = None) -> None:
    """Without a width, it is that of the terminal, or any in a file."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(printable(name)), overflow="fold") for name in header),
        box=None,
        pad_edge=False,
    )
    table.show_header = any(header)
    for row in rows:
        table.add_row(*(Text(printable(cell(value))) for value in row))
    console = Console(
        width=min(Console().width if sys.stdout.isatty() else 10_000, width or 10_000)
    )
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def names_of(places: Sequence[Path]) -> list[str]:
    """Their last names, or their whole paths if those would not tell them apart."""
    names = [place.resolve().name for place in places]
    return names if len(set(names)) == len(names) else list(map(str, places))


def size_change(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{size(abs(count))}"


def duration(seconds: float) -> str:
    """As roughly as an estimate deserves."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
