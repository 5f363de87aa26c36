"""Self-contained HTML in which a user's text stays text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.errors import UserError
from quantkiln.showing.terminal import Rows

_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2rem; color: #222; background: white }
table { border-collapse: collapse; margin-bottom: 1.5rem }
th, td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #ddd }
td { vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 40rem }
svg { max-width: 100%; height: auto; margin-top: 1.5rem }
"""


def html_page(title: str, body: str) -> str:
    """Makes a whole page, which needs no other file."""
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f"<title>{title}</title><style>{_STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )


def html_table(header: Sequence[str], rows: Rows) -> str:
    """Makes a table. A header without any text is left out."""
    lines = [_row("th", header)] if any(header) else []
    lines += [_row("td", cells) for cells in rows]
    return f"<table>{''.join(lines)}</table>\n"


def _row(tag: str, values: Sequence[object]) -> str:
    cells = [f"<{tag}>{html.escape(str(value))}</{tag}>" for value in values]
    return f"<tr>{''.join(cells)}</tr>\n"


def html_notes(notes: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(note)}</p>\n" for note in notes)


def refuse_other_than_page(path: Path) -> None:
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} exists, and is no page. Give --html a name that ends in .html.")
