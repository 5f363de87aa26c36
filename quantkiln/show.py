"""Arguments in, results out. A user's text stays text in every form."""

from __future__ import annotations

import argparse
import html
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.errors import listed, size
from pipeline.progress import printable
from quantkiln.cli import VERBS

SHOWN_RULES = 12
Rows = Iterable[Sequence[object]]


def parser_for(verb: str, results: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"quantkiln {verb}", description=VERBS[verb], allow_abbrev=False)
    if results:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def size_change(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{size(abs(count))}"


def print_table(header: Sequence[str], rows: Rows) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(printable(name)), overflow="fold") for name in header), box=None, pad_edge=False)
    table.show_header = any(header)
    for row in rows:
        table.add_row(*(Text(printable(cell(value))) for value in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def markdown(value: object) -> str:
    text = html.escape(" ".join(printable(cell(value)).splitlines()), quote=False).replace("@", "@&#8203;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    lines = [header, ["---"] * len(header), *([markdown(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def layer_lines(notes: Mapping[str, Any]) -> list[str]:
    """What a run leaves in float and why, what it rotates, its groups, and what its budget or rules give."""
    lines = [f"Left in float ({reason}): {by_layers(names)}" for reason, names in notes.get("float", {}).items()]
    lines += [f"Rotated: {rotated}" for rotated in [notes.get("rotated")] if rotated]
    lines += [f"Group size: {group}" for group in [notes.get("group_size")] if group]
    if choices := notes.get("chosen"):
        return lines + [f"Chosen for the budget, {encoding}: {by_layers(names)}" for encoding, names in choices.items()]
    if len(notes.get("rules", {})) > SHOWN_RULES:
        return [*lines, f"There are {len(notes['rules'])} rules. The manifest has what each matched."]
    return lines + [
        f"The rule {pattern} matched {by_layers(names)}" for pattern, names in notes.get("rules", {}).items()
    ]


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


def engine_lines(checkpoints: Mapping[str, Mapping[str, Any]], warnings: Sequence[str]) -> list[str]:
    """Which engines take each checkpoint, and why the others that read its format do not."""
    from stages.engines import ENGINES

    lines = []
    for folder, facts in checkpoints.items():
        verdicts, where = facts.get("engines", {}), "" if folder == "." else f" ({folder})"
        if takers := [ENGINES[name].title for name, objections in verdicts.items() if not objections]:
            lines.append(f"Loads in{where}: {listed(takers, 'and')}")
        lines += [
            f"  {objections[0]}" for objections in verdicts.values() if objections and objections[0] not in warnings
        ]
    return lines
