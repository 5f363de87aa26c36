"""Markdown in which a user's text stays text."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from pipeline.progress import printable
from quantkiln.showing.terminal import Rows, cell


class Markup(str):
    """Markdown already, so that it is not escaped again."""


def markdown(value: object) -> str:
    if isinstance(value, Markup):
        return value
    text = html.escape(" ".join(printable(cell(value)).splitlines()), quote=False).replace(
        "@", "@&#8203;"
    )
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def markdown_link(file: str) -> Markup:
    return Markup(f"[{markdown(file)}]({quote(file)})")


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    lines = [header, ["---"] * len(header), *([markdown(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_code(lines: Iterable[str]) -> str:
    """An indented block, which no text within can end."""
    return "\n".join("    " + " ".join(printable(line).splitlines()) for line in lines)
