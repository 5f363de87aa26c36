"""Runs and plans recipes from Python. The command line goes through the same functions."""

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
from pipeline.plan import Plan as PipelinePlan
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
    """Runs a recipe, by name or file, with keys as the command line has them.

    `model` is a loaded model of transformers or PEFT. `data` is a Dataset, or a list of texts or
    chats. Progress goes to standard error.
    """
    overrides = overrides or {}
    job = _job(recipe, overrides)
    if model is None and tokenizer is None and data is None:
        return run_job(job, Progress(quiet))
    from quantkiln.in_memory import NO_TOKENIZER, saved

    with saved(model, tokenizer, data, overrides, job.config) as keys:
        job = _job(recipe, {**overrides, **keys})
        if model is not None and tokenizer is None:
            job = replace(job, warnings=(*job.warnings, NO_TOKENIZER))
        return run_job(job, Progress(quiet))


def plan(recipe: Recipe, overrides: Mapping[str, object] | None = None) -> Plan:
    """Checks all that can be known without reading a weight, and writes no output."""
    return plan_job(_job(recipe, overrides or {}))


def _job(recipe: Recipe, overrides: Mapping[str, object]) -> Job:
    if not isinstance(overrides, Mapping):
        raise UserError('Give the keys as a mapping, such as {"model.path": "my-model"}.')
    keys = {"recipe": os.fspath(recipe), **overrides}
    words = [f"{key}={typed(value)}" for key, value in keys.items()]
    composed = compose(parse(words))
    still_swept = [word for word in composed.sweep if word.partition("=")[0] not in overrides]
    if still_swept:
        raise UserError(
            f"The recipe sweeps {' '.join(still_swept)}. "
            "Give each of those keys one value, and call it in a loop."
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
    """Plans a job, and returns what it would do. Its estimates are also added to `totals`."""
    started = time.monotonic()
    with seeded(job.config.get("seed")):
        planned = make_plan(job)
    planning_seconds = time.monotonic() - started
    estimates = Estimates(planned)
    planned.check_paths()

    session = planned.session
    report = session.report
    stages = _stage_rows(planned)
    warnings = [*report.warnings, *report.blockers, *report.guesses]
    warnings += _obstacles_here(planned, estimates)

    labels = sorted({work.label for work in planned.work if work.cost.memory})
    seconds_by_piece = estimates.seconds_by_piece() | {
        ("plan", session.output.path): planning_seconds
    }
    if totals:
        totals.seconds |= seconds_by_piece
        totals.disk |= estimates.disk_by_piece

    files = {}
    for name, file in session.outputs.tensor_files.items():
        files[name] = {"tensors": len(file.tensors), "bytes": file.nbytes}
    served: dict[str, Any] = next(iter(report.checkpoints.values()), {})
    return Plan(
        stages=stages,
        files=files,
        small_files=list(session.outputs.files),
        output=session.output.path,
        bytes=planned.output_bytes(),
        work=labels,
        work_keys={label: _work_keys(planned, label) for label in labels},
        seconds=sum(seconds_by_piece.values()),
        gpu_operations=estimates.assumed_operations(),
        peak_memory=estimates.memory(),
        gpu_memory=estimates.gpu_memory(),
        disk=sum(count for _, count in estimates.disk()),
        kv_bytes_per_token=served.get("kv_bytes_per_token", 0),
        kv_bytes_in_windows=served.get("kv_bytes_in_windows", 0),
        kv_window=served.get("kv_window", 0),
        context=served.get("provenance", {}).get("context") or USUAL_CONTEXT,
        expert_bytes=served.get("expert_bytes", 0),
        checkpoints=report.checkpoints,
        warnings=warnings,
        config=_planned_config(session.outputs.files),
    )


def _stage_rows(planned: PipelinePlan) -> list[dict[str, Any]]:
    """Describes each stage, and counts how often it runs."""
    stages: dict[str, dict[str, Any]] = {}
    for ctx in planned.contexts:
        node = ctx.node
        if node.name not in stages:
            stages[node.name] = {
                "name": node.name,
                "class": type(node.stage).__name__,
                "needs": node.needs,
                "runs": 0,
            }
        if not ctx.is_idle:
            stages[node.name]["runs"] += 1
    return list(stages.values())


def _obstacles_here(planned: PipelinePlan, estimates: Estimates) -> list[str]:
    """Lists what would stop the run on this machine, but perhaps not where it will run."""

    def check_gpu() -> None:
        if estimates.gpu_memory():
            _ = planned.session.device  # asking for a device that is not here raises

    obstacles = []
    for check in (estimates.check_disk, lambda: check_vacant(planned), check_gpu):
        try:
            check()
        except UserError as error:
            obstacles.append(str(error))
    return obstacles


def _work_keys(planned: PipelinePlan, label: str) -> list[str]:
    keys = set()
    for work in planned.work:
        if work.label == label and work.key:
            keys.add(work.key())
    return sorted(keys)


def _planned_config(files: Mapping[str, object]) -> dict[str, Any] | None:
    """Returns the first config.json among the small files, if its content is known already."""
    for name, content in files.items():
        if name.rpartition("/")[2] == "config.json":
            return json.loads(content) if isinstance(content, bytes) else None
    return None
