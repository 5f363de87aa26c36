"""Markdown in which a user's text stays text."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from pipeline.progress import printable
from quantkiln.showing.terminal import Rows, cell

# The characters that Markdown may take as markup. An underscore within a word is none.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_ZERO_WIDTH_SPACE = "&#8203;"


class Markup(str):
    """Text that is Markdown already, and so is not escaped again."""


def markdown(value: object) -> str:
    """Escapes a value, so that it shows as plain text on one line."""
    if isinstance(value, Markup):
        return value
    text = html.escape(_one_line(cell(value)), quote=False)
    text = text.replace("@", f"@{_ZERO_WIDTH_SPACE}")  # so that it mentions nobody
    return _SPECIAL.sub(r"\\\g<0>", text)


def markdown_link(file: str) -> Markup:
    return Markup(f"[{markdown(file)}]({quote(file)})")


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    """Makes a table. The rows' values are escaped, and the header's are not."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([markdown(value) for value in row])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_code(lines: Iterable[str]) -> str:
    """Makes an indented block of code, which no text within can end."""
    return "\n".join(f"    {_one_line(line)}" for line in lines)


def _one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())
