"""`quantkiln plan`"""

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
        overrides = [
            each
            for each in parse(words, sweeping=True)
            if not each.key_or_group.startswith("hydra")
        ]
        return _sweep(points(overrides), options.json)
    composed = compose(parse(words))
    result = asdict(plan := plan_job(composed.job))
    if composed.sweep:
        result["warnings"].append(
            f"The recipe sweeps {' '.join(composed.sweep)}. This is its plan without the sweep. -m plans that."
        )
    if options.config and result["config"] is None:
        raise UserError("This recipe writes no config.json.")
    if options.json or options.config:
        print_json(result["config"] if options.config else result)
        return 0
    print_table(
        ["stage", "class", "needs", "runs"],
        [[s["name"], s["class"], ", ".join(s["needs"]), s["runs"]] for s in result["stages"]],
    )
    say("")
    if result["files"]:
        print_table(
            ["file", "tensors", "size"],
            [[name, f["tensors"], size(f["bytes"])] for name, f in result["files"].items()],
        )
    say(
        f"Also: {', '.join([*result['small_files'][:12], 'quantkiln.json'])}",
        *(f"{what}: {text}" for what, text in plan_rows(plan)),
        *checkpoint_lines(result["checkpoints"], result["warnings"]),
        *(f"Warning: {warning}" for warning in result["warnings"]),
    )
    return 0


def _sweep(every: Sequence[Point], as_json: bool) -> int:
    plans, refusals = dict[int, Plan](), dict[int, str]()
    totals = Totals()
    for number, point in enumerate(every, 1):
        try:
            if isinstance(point.job, UserError):
                raise point.job
            plans[number] = plan_job(point.job, totals)
        except UserError as error:
            refusals[number] = str(error)
    users = defaultdict(list)
    for number, plan in plans.items():
        for label, keys in plan.work_keys.items():
            for key in keys:
                users[label, key].append(number)
    results, rows = list[dict[str, object]](), []
    for number, point in enumerate(every, 1):
        if number in refusals:
            results.append({"name": point.name, "refused": refusals[number]})
            rows.append(
                [
                    number,
                    point.name,
                    "",
                    "",
                    "",
                    "",
                    f"refused: {' '.join(refusals[number].split())}",
                ]
            )
            continue
        plan = plans[number]
        shared = {
            label: [each for each in some if each != number]
            for (label, _), some in users.items()
            if number in some and len(some) > 1
        }
        results.append({"name": point.name, "shared": shared, **asdict(plan)})
        sharing = "; ".join(
            f"{label} with {listed(others, 'and')}" for label, others in shared.items()
        )
        figures = size(plan.bytes), duration(plan.seconds), size(plan.peak_memory)
        rows.append([number, point.name, *figures, ", ".join(plan.work), sharing])
    if as_json:
        print_json(results)
    else:
        print_table(["#", "point", "size", "time", "memory", "costly work", "shared"], rows)
        seconds, disk = sum(totals.seconds.values()), sum(totals.disk.values())
        say(
            "Each time is that of the point by itself.",
            f"In all, with shared work done once: about {duration(seconds)}, and at most {size(disk)} of disk.",
            *([ASSUMED_RATE] if any(plan.gpu_operations for plan in plans.values()) else []),
            *_warnings(plans),
        )
    return int(bool(refusals))


def _warnings(plans: Mapping[int, Plan]) -> Iterator[str]:
    """Each once, with the points that have it unless all do."""
    numbers = defaultdict(list)
    for number, plan in plans.items():
        for warning in dict.fromkeys(plan.warnings):
            numbers[warning].append(number)
    for warning, some in numbers.items():
        yield (
            f"Warning: {warning}"
            if len(some) == len(plans)
            else f"Warning for {listed(some, 'and')}: {warning}"
        )
