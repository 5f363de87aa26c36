"""Arguments in, results out. A user's text stays text in every form."""

from __future__ import annotations

import argparse
import html
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.filesize import decimal as size

from pipeline.errors import UserError, listed
from pipeline.progress import printable
from quantkiln.cli import VERBS

SHOWN_RULES = 12
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2rem; color: #222; background: white }
table { border-collapse: collapse; margin-bottom: 1.5rem }
th, td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #ddd }
td { vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 40rem }
svg { max-width: 100%; height: auto; margin-top: 1.5rem }
"""
Rows = Iterable[Sequence[object]]


def as_path(text: str) -> Path:
    return Path(text).expanduser()


def parser_for(verb: str, results: bool = True, opens_models: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"quantkiln {verb}", description=VERBS[verb], allow_abbrev=False)
    if results:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    if opens_models:
        parser.add_argument("--trust", action="store_true", help="run the model's own code, and its declared family")
    return parser


def names_of(places: Sequence[Path]) -> list[str]:
    """Their last names, or their whole paths if those would not tell them apart."""
    names = [place.resolve().name for place in places]
    return names if len(set(names)) == len(names) else list(map(str, places))


def refuse_other_than_page(path: Path) -> None:
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} exists, and is no page. Give --html a name that ends in .html.")


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return vars(value) if is_dataclass(value) else str(value)

    print(json.dumps(result, indent=2, default=plain))


def cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def size_change(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{size(abs(count))}"


def print_table(header: Sequence[str], rows: Rows, width: int | None = None) -> None:
    """Without a width, it is that of the terminal, or any in a file."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(printable(name)), overflow="fold") for name in header), box=None, pad_edge=False)
    table.show_header = any(header)
    for row in rows:
        table.add_row(*(Text(printable(cell(value))) for value in row))
    console = Console(width=min(Console().width if sys.stdout.isatty() else 10_000, width or 10_000))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


class Markup(str):
    """Markdown already, so that it is not escaped again."""


def markdown_link(file: str) -> Markup:
    return Markup(f"[{markdown(file)}]({quote(file)})")


def markdown(value: object) -> str:
    if isinstance(value, Markup):
        return value
    text = html.escape(" ".join(printable(cell(value)).splitlines()), quote=False).replace("@", "@&#8203;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    lines = [header, ["---"] * len(header), *([markdown(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_code(lines: Iterable[str]) -> str:
    """An indented block, which no text within can end."""
    return "\n".join("    " + " ".join(printable(line).splitlines()) for line in lines)


def html_table(header: Sequence[str], rows: Rows) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(each))}</{tag}>" for each in cells) + "</tr>\n"

    return f"<table>{row('th', header) * any(header)}{''.join(row('td', cells) for cells in rows)}</table>\n"


def html_notes(notes: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(note)}</p>\n" for note in notes)


def html_page(title: str, body: str) -> str:
    """It needs no other file."""
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f"<title>{title}</title><style>{_STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )


def duration(seconds: float) -> str:
    """As roughly as an estimate deserves."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def checkpoint_lines(checkpoints: Mapping[str, Mapping[str, Any]], warnings: Sequence[str]) -> Iterator[str]:
    """What was done to each, which engines load it, and why the others that read its format may not."""
    from stages.data.amount import advice
    from stages.engines.verdict import HEADINGS, answering, main_reasons, title_of
    from stages.models.manifests import recorded
    from stages.models.provenance import ROTATED

    for folder, facts in checkpoints.items():
        done, verdicts = recorded(facts), facts["engines"]
        yield from [f"In {folder}:"] if folder != "." else []
        yield from (f"Left in float ({reason}): {by_layers(names)}" for reason, names in done.floats.items())
        yield from (f"Changed: {step}" for step in done.steps)
        if done.solved_share is not None and done.solved:
            yield f"Solved: {done.solved_share:.1%} of the matrices' weights"
            yield from [f"Only rounded: {by_layers(list(done.only_rounded))}"] if done.only_rounded else []
        if done.pictures:
            yield f"Calibrated on pictures: up to {done.pictures} chats"
        if done.rotation:
            untied = f", which unties the head and adds {done.untied:,} weights" if done.untied else ""
            yield f"Rotated: {ROTATED[done.rotation]}{untied}"
        if done.samples and done.tokens_per_input:
            shortage = advice(done.samples, done.tokens_per_input, done.bounded_samples)
            yield from [f"Short of tokens: {shortage}"] if shortage else []
        yield from [f"Group size: {done.group_size}"] if done.group_size else []
        yield from (f"Chosen for the budget, {each}: {by_layers(names)}" for each, names in done.budgeted.items())
        if len(done.rules) > SHOWN_RULES:
            yield f"There are {len(done.rules)} rules. The manifest has what each matched."
        else:
            yield from (f"The rule {pattern} matched {by_layers(names)}" for pattern, names in done.rules.items())
        yield from [f"Not copied, as no loader reads them: {listed(done.unneeded, 'and')}"] if done.unneeded else []
        for answer, heading in HEADINGS.items():
            if names := answering(verdicts, answer):
                yield f"{heading}: {listed((title_of(name, verdicts[name]) for name in names), 'and')}"
                reasons = (reason for name in names for reason in main_reasons(verdicts[name]))
                yield from (f"  {reason}" for reason in reasons if reason not in " ".join(warnings))


def by_layers(names: Sequence[str]) -> str:
    """Names that differ only in their layer are shown as one, such as layers.{1,10-11}.mlp.gate."""
    layers: dict[tuple[str, str], set[int]] = {}
    for name in names:
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        after = re.sub(r"(?<=\.)\d+(?=\.)", "*", rest[1]) if rest else ""
        layers.setdefault((before, after), set()).update(map(int, rest[:1]))
    shown = (f"{before}{_ranges(numbers)}{after}" for (before, after), numbers in layers.items())
    return f"{listed(shown, 'and', limit=4)}; {len(names)} in all"


def _ranges(numbers: set[int]) -> str:
    firsts, lasts = (sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1))
    text = ",".join(
        f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{{{text}}}" if len(numbers) > 1 else text
