"""`quantkiln diff`: what differs between two recipes, revisions or outputs, and what follows."""

from __future__ import annotations

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import listed
from quantkiln.cli import parser_for
from quantkiln.comparing.changes import Pairs, changes
from quantkiln.comparing.sides import side
from quantkiln.showing.checkpoints import by_layers
from quantkiln.showing.markdown import markdown, markdown_table
from quantkiln.showing.terminal import print_json, print_table, say, size_change

SHOWN_TENSORS = 20
_ABSENT = "(absent)"
_Table = tuple[str, list[str], list[list[Any]]]  # its title, its header and its rows


def main(arguments: list[str]) -> int:
    options = _parsed(arguments)
    old = side(options.old, options.overrides, options.trust)
    new = side(options.new, options.overrides, options.trust)
    result = changes(old, new)
    if options.json:
        print_json(result)
    elif options.markdown:
        for line in _sentences(result):
            say(f"- {markdown(line)}")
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


def _parsed(arguments: list[str]) -> Namespace:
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
    return parser.parse_intermixed_args(arguments)


def _sentences(result: dict[str, Any]) -> Iterator[str]:
    """Yields the consequences first, and then the changes that are no keys."""
    for which, why in result["refused"].items():
        yield f"The {which} side is refused: {why}"
    if not result["different"]:
        yield "No differences."
    else:
        if result["recipe"]:
            yield f"The recipe is {result['recipe']}."
        if result["size"]:
            yield f"Size: {_size_before_and_after(result['size'])}."
        if result["engines"]:
            yield f"Loads in: {_before_and_after(result['engines'], _engine_names)}."
    if result["rerun"]:
        yield f"Would run again: {', '.join(result['rerun'])}."
    if result["inputs"]:
        yield f"Inputs with other content: {listed(result['inputs'], 'and')}."
    if result["code"]:
        yield f"Code that changed: {listed(result['code'], 'and')}."
    if result["values"]:
        yield f"Tensors that hold other values: {by_layers(result['values'])}."
    yield from result["remarks"]


def _before_and_after(by_side: dict[str, Any], show: Callable[[Any], str]) -> str:
    """Says what a value is on the old side and on the new. One of them may not have it."""
    if len(by_side) == 1:
        (which,) = by_side
        return f"{show(by_side[which])}, on the {which} side"
    if by_side["old"] == by_side["new"]:
        return f"{show(by_side['new'])}, as before"
    return f"{show(by_side['old'])} before, {show(by_side['new'])} after"


def _size_before_and_after(sizes: dict[str, int]) -> str:
    text = _before_and_after(sizes, size)
    if len(sizes) == 2 and sizes["old"] != sizes["new"]:
        text += f" ({size_change(sizes['new'] - sizes['old'])})"
    return text


def _engine_names(names: list[str]) -> str:
    return listed(names, "and") or "no engine"


def _tables(result: dict[str, Any]) -> list[_Table]:
    """Returns the tables that have any rows."""
    key_rows = []
    for key, old, new in _rows(result["keys"]):
        key_rows += _changed_rules(key, old, new) or [[key, old, new]]
    # A single file's change is that of the whole size, which a sentence has.
    file_rows = _rows(result["bytes"], size) if len(result["bytes"]) > 1 else []
    tables = [
        ("Keys", ["key", "old", "new"], key_rows),
        ("Files", ["file", "old", "new"], file_rows),
        ("Tensors", ["tensor", "old", "new"], _tensor_rows(result["tensors"])),
        ("Metrics", ["metric", "old", "new"], _rows(result["metrics"], "{:.5g}".format)),
    ]
    return [(title, header, rows) for title, header, rows in tables if rows]


def _rows(pairs: Pairs, show: Callable[[Any], Any] = lambda value: value) -> list[list[Any]]:
    rows = []
    for key, pair in pairs.items():
        old = show(pair["old"]) if "old" in pair else _ABSENT
        new = show(pair["new"]) if "new" in pair else _ABSENT
        rows.append([key, old, new])
    return rows


def _tensor_rows(pairs: Pairs) -> list[list[Any]]:
    """Returns one row for a tensor that has changed in the same way in several layers."""
    alike = defaultdict(list)
    for name, old, new in _rows(pairs):
        without_layer = re.sub(r"\.\d+\.", ".", name)
        alike[without_layer, old, new].append(name)
    rows = [[by_layers(names), old, new] for (_, old, new), names in alike.items()]
    if len(rows) <= SHOWN_TENSORS:
        return rows
    return [*rows[:SHOWN_TENSORS], [f"and {len(rows) - SHOWN_TENSORS} more", "", ""]]


def _changed_rules(key: str, old: Any, new: Any) -> list[list[Any]]:
    """Returns a row for each pattern that differs between two lists of rules.

    There are none if the values are no rules, or if only the rules' order has changed.
    """
    if not (_is_rules(old) and _is_rules(new)):
        return []
    before = _by_pattern(old)
    after = _by_pattern(new)
    rows = []
    for pattern in before | after:
        old_options = before.get(pattern, _ABSENT)
        new_options = after.get(pattern, _ABSENT)
        if old_options != new_options:
            rows.append([f"{key}: {pattern}", old_options, new_options])
    return rows


def _is_rules(value: Any) -> bool:
    return isinstance(value, list) and all(type(rule) is dict and "match" in rule for rule in value)


def _by_pattern(rules: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    by_pattern = {}
    for rule in rules:
        options = dict(rule)
        pattern = options.pop("match")
        by_pattern[str(pattern)] = options
    return by_pattern
