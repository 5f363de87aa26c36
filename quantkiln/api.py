"""Running and planning recipes from Python. The command line does the same through these functions."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.errors import UserError
from pipeline.estimates import Estimates
from pipeline.executor import check_vacant, execute, seeded
from pipeline.graph import Job
from pipeline.plan import make_plan
from pipeline.progress import Progress
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse, typed
from quantkiln.results import BoundMissed, Plan, Result
from stages.models.kv_size import USUAL_CONTEXT

Recipe = str | os.PathLike[str]


@dataclass
class Totals:
    """The estimates of several plans, by piece, so that what they share counts once."""

    seconds: dict[Any, float] = field(default_factory=dict)
    disk: dict[Any, int] = field(default_factory=dict)


def run(
    recipe: Recipe,
    overrides: Mapping[str, object] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    quiet: bool = False,
) -> Result:
    """Runs a recipe, by name or file, with keys as the command line has them. Progress goes to standard error.

    `model` is a loaded model of transformers or PEFT. `data` is a Dataset, or a list of texts or chats.
    """
    job = _job(recipe, overrides := overrides or {})
    if model is None and tokenizer is None and data is None:
        return run_job(job, Progress(quiet))
    from quantkiln.in_memory import NO_TOKENIZER, saved

    with saved(model, tokenizer, data, overrides, job.config) as keys:
        job = _job(recipe, {**overrides, **keys})
        warnings = [NO_TOKENIZER] * (model is not None and tokenizer is None)
        return run_job(replace(job, warnings=(*job.warnings, *warnings)), Progress(quiet))


def plan(recipe: Recipe, overrides: Mapping[str, object] | None = None) -> Plan:
    """Checks all that can be known without reading a weight, and writes no output."""
    return plan_job(_job(recipe, overrides or {}))


def _job(recipe: Recipe, overrides: Mapping[str, object]) -> Job:
    if not isinstance(overrides, Mapping):
        raise UserError('Give the keys as a mapping, such as {"model.path": "my-model"}.')
    keys = {"recipe": os.fspath(recipe), **overrides}
    composed = compose(parse([f"{key}={typed(value)}" for key, value in keys.items()]))
    if left := [word for word in composed.sweep if word.partition("=")[0] not in overrides]:
        raise UserError(
            f"The recipe sweeps {' '.join(left)}. Give each of those keys one value, and call it in a loop."
        )
    return composed.job


def run_job(job: Job, progress: Progress) -> Result:
    outcome = execute(job, progress)
    manifest = outcome.manifest
    result = Result(outcome.folder, manifest.metrics, manifest.warnings, manifest, outcome.fresh)
    if manifest.failures:
        raise BoundMissed(result)
    return result


def plan_job(job: Job, totals: Totals | None = None) -> Plan:
    """Its estimates are also added to `totals`."""
    started = time.monotonic()
    with seeded(job.config.get("seed")):
        planned = make_plan(job)
    planning, estimates = time.monotonic() - started, Estimates(planned)
    planned.check_paths()
    session, stages = planned.session, dict[str, dict[str, Any]]()
    for ctx in planned.contexts:
        stage = {
            "name": ctx.node.name,
            "class": type(ctx.node.stage).__name__,
            "needs": ctx.node.needs,
            "runs": 0,
        }
        stages.setdefault(ctx.node.name, stage)["runs"] += 0 if ctx.is_idle else 1
    outputs, report = session.outputs, session.report
    warnings = [*report.warnings, *report.blockers, *report.guesses]
    checks = (
        estimates.check_disk,
        lambda: check_vacant(planned),
        lambda: estimates.gpu_memory() and session.device,
    )
    for check in checks:  # true here, but perhaps not where it will run
        try:
            check()
        except UserError as error:
            warnings.append(str(error))
    configs = [
        content
        for name, content in outputs.files.items()
        if name.rpartition("/")[2] == "config.json"
    ]
    labels = sorted({work.label for work in planned.work if work.cost.memory})
    pieces = estimates.seconds_by_piece() | {("plan", session.output.path): planning}
    if totals:
        totals.seconds |= pieces
        totals.disk |= estimates.disk_by_piece
    served: dict[str, Any] = next(iter(report.checkpoints.values()), {})
    return Plan(
        stages=list(stages.values()),
        files={
            name: {"tensors": len(f.tensors), "bytes": f.nbytes}
            for name, f in outputs.tensor_files.items()
        },
        small_files=list(outputs.files),
        output=session.output.path,
        bytes=planned.output_bytes(),
        work=labels,
        work_keys={
            label: sorted({w.key() for w in planned.work if w.label == label and w.key})
            for label in labels
        },
        seconds=sum(pieces.values()),
        gpu_operations=estimates.assumed_operations(),
        peak_memory=estimates.memory(),
        gpu_memory=estimates.gpu_memory(),
        disk=sum(count for _, count in estimates.disk()),
        **{
            key: served.get(key, 0)
            for key in ("kv_bytes_per_token", "kv_bytes_in_windows", "kv_window")
        },
        context=served.get("provenance", {}).get("context") or USUAL_CONTEXT,
        expert_bytes=served.get("expert_bytes", 0),
        checkpoints=session.report.checkpoints,
        warnings=warnings,
        config=json.loads(configs[0]) if configs and isinstance(configs[0], bytes) else None,
    )
