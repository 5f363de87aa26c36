"""`quantkiln replay`: runs an output's manifest again, and compares the bytes."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from quantkiln.checking.places import Finding, check_each, conclude
from quantkiln.checking.replaying import replayed
from quantkiln.cli import parser_for


def main(arguments: list[str]) -> int:
    parser = parser_for("replay")
    parser.add_argument("folder", type=lambda text: Path(text).expanduser().resolve())
    parser.add_argument(
        "--trust",
        action="store_true",
        help="run code that the manifest names and quantkiln does not ship",
    )
    parser.add_argument(
        "places", nargs="*", help="where the inputs are now, such as data.path=FILE"
    )
    options = parser.parse_intermixed_args(arguments)
    lines_of = None if options.json else _lines
    findings = check_each(options.folder, partial(replayed, options=options), lines_of)
    return conclude(options.folder, findings, "identical", options.json)


def _lines(finding: Finding) -> list[str]:
    if finding["identical"]:
        return [f"Identical: all {finding['files']} files."]
    return [*finding["differences"], *finding["remarks"], "DIFFERENT."]
