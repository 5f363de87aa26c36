"""`quantkiln diff`"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import listed
from quantkiln.cli import parser_for
from quantkiln.comparing.changes import changes
from quantkiln.comparing.sides import side
from quantkiln.showing.checkpoints import by_layers
from quantkiln.showing.markdown import markdown, markdown_table
from quantkiln.showing.terminal import print_json, print_table, say, size_change

SHOWN = 20


def main(arguments: list[str]) -> int:
    parser = parser_for("diff")
    parser.add_argument(
        "old", help='a recipe with overrides ("gptq quant.bits=3"), a file, REV:path, or an output'
    )
    parser.add_argument("new", help="likewise")
    parser.add_argument(
        "overrides", nargs="*", help="KEY=VALUE for both recipes, such as model.path=..."
    )
    parser.add_argument(
        "--markdown",
        action="store_true",
        help="print Markdown for a pull request, and fail if a side is refused",
    )
    parser.add_argument(
        "--exit-code", action="store_true", help="exit with 1 if the sides differ, as git does"
    )
    parser.add_argument(
        "--trust",
        action="store_true",
        help="import the recipes' own stages, and read their variables",
    )
    options = parser.parse_intermixed_args(arguments)
    result = changes(
        *(side(text, options.overrides, options.trust) for text in (options.old, options.new))
    )
    if options.json:
        print_json(result)
    elif options.markdown:
        say(*(f"- {markdown(line)}" for line in _sentences(result)))
        for title, header, rows in _tables(result):
            say("", f"#### {title}", "", markdown_table(header, rows))
        if result["refused"]:
            return 2
    else:
        say(*_sentences(result))
        for title, header, rows in _tables(result):
            say("")
            print_table([title, *header[1:]], rows)
    return int(options.exit_code and result["different"])


def _sentences(result: dict[str, Any]) -> Iterator[str]:
    """The consequences first, and then the changes that are no keys."""
    yield from (f"The {which} side is refused: {why}" for which, why in result["refused"].items())
    if not result["different"]:
        yield "No differences."
    else:
        yield from [f"The recipe is {result['recipe']}."] if result["recipe"] else []
        yield from _consequence("Size", result["size"], size)
        yield from _consequence(
            "Loads in", result["engines"], lambda names: listed(names, "and") or "no engine"
        )
    if result["rerun"]:
        yield f"Would run again: {', '.join(result['rerun'])}."
    for what, names in (
        ("Inputs with other content", result["inputs"]),
        ("Code that changed", result["code"]),
    ):
        yield from [f"{what}: {listed(names, 'and')}."] if names else []
    if values := result["values"]:
        yield f"Tensors that hold other values: {by_layers(values)}."
    yield from result["remarks"]


def _consequence(what: str, sides: dict[str, Any], show: Callable[[Any], str]) -> Iterator[str]:
    if len(sides) == 2 and sides["old"] != sides["new"]:
        change = f" ({size_change(sides['new'] - sides['old'])})" if show is size else ""
        yield f"{what}: {show(sides['old'])} before, {show(sides['new'])} after{change}."
    elif sides:
        which, value = list(sides.items())[-1]
        yield f"{what}: {show(value)}, {'as before' if len(sides) == 2 else f'on the {which} side'}."


def _by_rule(key: str, old: Any, new: Any) -> list[list[Any]]:
    """A list of rules as a row for each pattern that changed. A change of their order alone is shown whole."""
    if not all(
        isinstance(side, list) and all(type(r) is dict and "match" in r for r in side)
        for side in (old, new)
    ):
        return [[key, old, new]]
    before, after = (
        {str(r["match"]): {k: r[k] for k in r if k != "match"} for r in side} for side in (old, new)
    )
    changed = (match for match in before | after if before.get(match) != after.get(match))
    return [
        [f"{key}: {m}", before.get(m, "(absent)"), after.get(m, "(absent)")] for m in changed
    ] or [[key, old, new]]


def _tables(result: dict[str, Any]) -> list[tuple[str, list[str], list[list[Any]]]]:
    def rows(name: str, show: Any = lambda value: value) -> list[list[Any]]:
        return [
            [key, *(show(pair[each]) if each in pair else "(absent)" for each in ("old", "new"))]
            for key, pair in result[name].items()
        ]

    alike = defaultdict(list)  # one tensor of every layer, changed in one way
    for name, *forms in rows("tensors"):
        alike[re.sub(r"\.\d+\.", ".", name), *forms].append(name)
    tensors = [[by_layers(names), *forms] for (_, *forms), names in alike.items()]
    tensors[SHOWN:] = [[f"and {len(tensors) - SHOWN} more", "", ""]] * (len(tensors) > SHOWN)
    tables = [
        ("Keys", ["key", "old", "new"], [each for row in rows("keys") for each in _by_rule(*row)]),
        ("Files", ["file", "old", "new"], rows("bytes", size) if len(result["bytes"]) > 1 else []),
        ("Tensors", ["tensor", "old", "new"], tensors),
        ("Metrics", ["metric", "old", "new"], rows("metrics", "{:.5g}".format)),
    ]
    return [table for table in tables if table[2]]
