"""`quantkiln plan`: checks a recipe or a sweep, and shows its files, time, memory and disk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from rich.filesize import decimal as size

from pipeline.errors import UserError, listed
from quantkiln.api import Totals, plan_job
from quantkiln.cli import parser_for
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from quantkiln.compose.sweeps import Point, points
from quantkiln.results import ASSUMED_RATE, Plan, plan_rows
from quantkiln.showing.checkpoints import checkpoint_lines
from quantkiln.showing.terminal import duration, print_json, print_table, say

SHOWN_SMALL_FILES = 12


def main(arguments: list[str]) -> int:
    parser = parser_for("plan")
    parser.usage = "quantkiln plan [-m] recipe=NAME [KEY=VALUE ...] [--config] [--json]"
    parser.add_argument(
        "--config", action="store_true", help="print the config.json that would be written"
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="plan each point of a sweep, in one table"
    )
    options, words = parser.parse_known_args(arguments)
    if options.multirun:
        if options.config:
            raise UserError("--config is for one point. Leave -m out, or use --json.")
        overrides = parse(words, sweeping=True)
        ours = [override for override in overrides if not override.key_or_group.startswith("hydra")]
        return _sweep(points(ours), options.json)
    composed = compose(parse(words))
    plan = plan_job(composed.job)
    if composed.sweep:
        plan.warnings.append(
            f"The recipe sweeps {' '.join(composed.sweep)}. "
            "This is its plan without the sweep. -m plans that."
        )
    if options.config:
        if plan.config is None:
            raise UserError("This recipe writes no config.json.")
        print_json(plan.config)
    elif options.json:
        print_json(asdict(plan))
    else:
        _print_plan(plan)
    return 0


def _print_plan(plan: Plan) -> None:
    stage_rows = []
    for stage in plan.stages:
        stage_rows.append([stage["name"], stage["class"], ", ".join(stage["needs"]), stage["runs"]])
    print_table(["stage", "class", "needs", "runs"], stage_rows)
    say("")
    if plan.files:
        rows = [[name, file["tensors"], size(file["bytes"])] for name, file in plan.files.items()]
        print_table(["file", "tensors", "size"], rows)
    small_files = [*plan.small_files[:SHOWN_SMALL_FILES], "quantkiln.json"]
    say(f"Also: {', '.join(small_files)}")
    for label, text in plan_rows(plan):
        say(f"{label}: {text}")
    say(*checkpoint_lines(plan.checkpoints, plan.warnings))
    for warning in plan.warnings:
        say(f"Warning: {warning}")


def _sweep(all_points: Sequence[Point], as_json: bool) -> int:
    """Plans each point, prints them all, and returns the exit code."""
    plans: dict[int, Plan] = {}  # by the point's number, as the refusals are
    refusals: dict[int, str] = {}
    totals = Totals()
    for number, point in enumerate(all_points, 1):
        try:
            if isinstance(point.job, UserError):
                raise point.job
            plans[number] = plan_job(point.job, totals)
        except UserError as error:
            refusals[number] = str(error)

    shared = _shared_work(plans)
    results: list[dict[str, object]] = []
    rows = []
    for number, point in enumerate(all_points, 1):
        if number in refusals:
            results.append({"name": point.name, "refused": refusals[number]})
            reason = " ".join(refusals[number].split())
            cells = ["", "", "", "", f"refused: {reason}"]
        else:
            results.append({"name": point.name, "shared": shared[number], **asdict(plans[number])})
            cells = _cells(plans[number], shared[number])
        rows.append([number, point.name, *cells])

    if as_json:
        print_json(results)
    else:
        print_table(["#", "point", "size", "time", "memory", "costly work", "shared"], rows)
        say(*_notes(plans, totals))
    return int(bool(refusals))


def _shared_work(plans: Mapping[int, Plan]) -> dict[int, dict[str, list[int]]]:
    """Returns for each point, by the label of a costly work, the other points that share it."""
    users = defaultdict(list)
    for number, plan in plans.items():
        for label, keys in plan.work_keys.items():
            for key in keys:
                users[label, key].append(number)
    shared: dict[int, dict[str, list[int]]] = {number: {} for number in plans}
    for (label, _), numbers in users.items():
        if len(numbers) > 1:
            for number in numbers:
                shared[number][label] = [other for other in numbers if other != number]
    return shared


def _cells(plan: Plan, shared: Mapping[str, list[int]]) -> list[str]:
    sharing = [f"{label} with {listed(others, 'and')}" for label, others in shared.items()]
    return [
        size(plan.bytes),
        duration(plan.seconds),
        size(plan.peak_memory),
        ", ".join(plan.work),
        "; ".join(sharing),
    ]


def _notes(plans: Mapping[int, Plan], totals: Totals) -> Iterator[str]:
    time = duration(sum(totals.seconds.values()))
    disk = size(sum(totals.disk.values()))
    yield "Each time is that of the point by itself."
    yield f"In all, with shared work done once: about {time}, and at most {disk} of disk."
    if any(plan.gpu_operations for plan in plans.values()):
        yield ASSUMED_RATE
    yield from _warnings(plans)


def _warnings(plans: Mapping[int, Plan]) -> Iterator[str]:
    """Yields each warning once, with the points that have it unless all do."""
    numbers = defaultdict(list)
    for number, plan in plans.items():
        for warning in dict.fromkeys(plan.warnings):
            numbers[warning].append(number)
    for warning, concerned in numbers.items():
        if len(concerned) == len(plans):
            yield f"Warning: {warning}"
        else:
            yield f"Warning for {listed(concerned, 'and')}: {warning}"
