"""`quantkiln plan`"""

from __future__ import annotations

import json
from typing import Any

from pipeline.errors import UserError, size
from pipeline.executor import check_vacant
from pipeline.plan import Plan, make_plan
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from quantkiln.show import engine_lines, layer_lines, parser_for, print_json, print_table, say


def main(arguments: list[str]) -> None:
    parser = parser_for("plan")
    parser.usage = "quantkiln plan recipe=NAME [KEY=VALUE ...] [--config] [--json]"
    parser.add_argument("--config", action="store_true", help="print the config.json that would be written")
    options, words = parser.parse_known_args(arguments)
    composed = compose(parse(words))
    plan = make_plan(composed.job)
    plan.check_paths()
    result = described(plan)
    if composed.sweep:
        result["warnings"].append(f"The recipe sweeps {' '.join(composed.sweep)}. This is its plan without the sweep.")
    if options.config and result["config"] is None:
        raise UserError("This recipe writes no config.json.")
    if options.json or options.config:
        print_json(result["config"] if options.config else result)
        return
    print_table(
        ["stage", "class", "needs", "runs"],
        [[s["name"], s["class"], ", ".join(s["needs"]), s["runs"]] for s in result["stages"]],
    )
    say("")
    if result["files"]:
        print_table(
            ["file", "tensors", "size"], [[name, f["tensors"], size(f["bytes"])] for name, f in result["files"].items()]
        )
    say(
        f"Also: {', '.join([*result['small_files'][:12], 'quantkiln.json'])}",
        f"Output: {size(result['bytes'])} in {result['output']}",
        f"Costly work: {', '.join(result['work']) or 'none'}",
        f"Peak memory: about {size(result['peak_memory'])}",
        *layer_lines(result),
        *engine_lines(result["checkpoints"], result["warnings"]),
        *(f"Warning: {warning}" for warning in result["warnings"]),
    )


def described(plan: Plan) -> dict[str, Any]:
    session, stages = plan.session, dict[str, dict[str, Any]]()
    for ctx in plan.contexts:
        stage = {"name": ctx.node.name, "class": type(ctx.node.stage).__name__, "needs": ctx.node.needs, "runs": 0}
        stages.setdefault(ctx.node.name, stage)["runs"] += 0 if ctx.node.idle else 1
    warnings = [*session.report.warnings, *session.blockers]
    for check in (plan.check_disk, lambda: check_vacant(plan)):  # true here and now, but perhaps not where it will run
        try:
            check()
        except UserError as error:
            warnings.append(str(error))
    configs = [content for name, content in session.outputs.files.items() if name.rpartition("/")[2] == "config.json"]
    return {
        "stages": list(stages.values()),
        "files": {
            name: {"tensors": len(file.tensors), "bytes": file.nbytes}
            for name, file in session.outputs.tensor_files.items()
        },
        "small_files": list(session.outputs.files),
        "output": session.output.path,
        "bytes": plan.output_bytes(),
        "work": sorted({work.label for work in plan.work if work.memory}),
        "peak_memory": plan.peak_memory(),
        "float": session.report.notes.get("float", {}),
        "rules": session.report.notes.get("rules", {}),
        "rotated": session.report.notes.get("rotated"),
        "checkpoints": session.report.checkpoints,
        "warnings": warnings,
        "config": json.loads(configs[0]) if configs and isinstance(configs[0], bytes) else None,
    }
