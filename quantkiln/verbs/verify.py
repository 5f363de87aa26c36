"""`quantkiln verify`: whether a checkpoint is whole, obeys its format, and matches its source."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from quantkiln.checking.in_engines import CHECKS
from quantkiln.checking.places import check_each, conclude
from quantkiln.checking.verifying import verified
from quantkiln.cli import as_path, parser_for
from quantkiln.showing.terminal import say
from stages.models.manifests import without_manifests
from stages.sources import hub

SHOWN_PROBLEMS = 12


def main(arguments: list[str]) -> int:
    parser = parser_for("verify", opens_models=True)
    parser.add_argument("folder", type=lambda text: hub.with_its_folder(Path(text).expanduser()))
    parser.add_argument("--against", metavar="MODEL", help="the float model: a folder or a Hub id")
    parser.add_argument(
        "--adapter", help="a PEFT adapter to merge into that, for another tool's checkpoint"
    )
    parser.add_argument(
        "--gpu-arch", help="the GPU that rank files are laid out for, if they have no manifest"
    )
    parser.add_argument(
        "--engine", choices=list(CHECKS), help="load it there, and compare log-probabilities"
    )
    parser.add_argument(
        "--engine-path", type=as_path, metavar="BIN", help="the folder of its python or programs"
    )
    parser.add_argument(
        "--engine-timeout", type=float, default=1800, metavar="SECONDS", help="(default: 1800)"
    )
    options = parser.parse_args(arguments)
    if options.engine_path and not options.engine:
        raise UserError(f"--engine-path needs --engine {listed(CHECKS)}.")
    if options.adapter and not options.against:
        raise UserError("--adapter is merged into --against. Name its base there.")
    options.engine_check = None
    if options.engine:
        make_check = CHECKS[options.engine]
        options.engine_check = make_check(options.engine_path, options.engine_timeout)

    lines_of = None if options.json else _lines
    findings = check_each(options.folder, partial(verified, options=options), lines_of)
    for name in without_manifests(options.folder):
        problem = (
            f"{name} is missing, or has no manifest. "
            "Copy it again, or name it alone to check it without one."
        )
        findings[name] = {"ok": False, "problems": [problem]}
        if not options.json:
            say(f"Problem: {problem}")
    return conclude(options.folder, findings, "ok", options.json)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield from result["remarks"]
    problems = result["problems"]
    for problem in problems[:SHOWN_PROBLEMS]:
        yield f"Problem: {problem}"
    if errors := result.get("layer_error"):
        yield (
            "On random tokens, rounding moves a layer's output "
            f"by {min(errors):.2%} to {max(errors):.2%}."
        )
    if problems:
        yield f"FAILED, with {len(problems)} problems."
    else:
        yield f"OK: checked {listed(result['checked'], 'and')}."
