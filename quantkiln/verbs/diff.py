"""`quantkiln diff`"""

from __future__ import annotations

from typing import Any

from pipeline.errors import size
from quantkiln.changes import changes, side
from quantkiln.show import markdown, markdown_table, parser_for, print_json, print_table, say

SHOWN = 20


def main(arguments: list[str]) -> int:
    parser = parser_for("diff")
    parser.add_argument("old", help='a recipe with overrides ("gptq quant.bits=3"), a file, REV:path, or an output')
    parser.add_argument("new", help="likewise")
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE for both recipes, such as model.path=...")
    parser.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if the sides differ, as git does")
    parser.add_argument("--trust", action="store_true", help="import the recipes' own stages, and read their variables")
    options = parser.parse_intermixed_args(arguments)
    result = changes(*(side(text, options.overrides, options.trust) for text in (options.old, options.new)))
    if options.json:
        print_json(result)
    else:
        for title, header, rows in _sections(result):
            if title == "Tensors" and len(rows) > SHOWN:
                rows = [*rows[:SHOWN], [f"and {len(rows) - SHOWN} more", *[""] * (len(header) - 1)]]
            if rows and options.markdown:
                say(f"#### {title}", "", markdown_table(header, rows), "")
            elif rows:
                print_table([title, *header[1:]], rows)
                say("")
        for line in _sentences(result):
            say(f"- {markdown(line)}" if options.markdown else line)
    return int(options.exit_code and result["different"])


def _sections(result: dict[str, Any]) -> list[tuple[str, list[str], list[list[Any]]]]:
    def rows(name: str, show: Any = lambda value: value) -> list[list[Any]]:
        return [
            [key, *(show(pair[each]) if each in pair else "(absent)" for each in ("old", "new"))]
            for key, pair in result[name].items()
        ]

    return [
        ("Keys", ["key", "old", "new"], rows("keys")),
        ("Stages", ["stage", "change"], [list(item) for item in result["stages"].items()]),
        ("Files", ["file", "old", "new"], rows("bytes", size)),
        ("Tensors", ["tensor", "old", "new"], rows("tensors")),
        ("Metrics", ["metric", "old", "new"], rows("metrics", "{:.5g}".format)),
    ]


def _sentences(result: dict[str, Any]) -> list[str]:
    lines = [] if result["different"] else ["No differences."]
    if result["rerun"]:
        lines.append(f"Would run again: {', '.join(result['rerun'])}.")
    if values := result["values"]:
        lines.append(
            f"{len(values)} tensors hold other values: {', '.join(values[:SHOWN])}{', ...' * (len(values) > SHOWN)}"
        )
    lines += [f"The {which} side is refused: {why}" for which, why in result["refused"].items()]
    return lines + result["remarks"]
