"""Turns a composed recipe into checked stage objects, in the order in which they run."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pipeline.digest import OWN_PACKAGES, code_digest
from pipeline.errors import UserError, choices, refuse
from pipeline.options import Builder, locate, parameters
from pipeline.settings import Settings
from pipeline.work import Wishes


@dataclass(frozen=True)
class Job:
    """A composed recipe, as plain data."""

    config: dict[str, Any]
    folder: Path | None = None  # of the recipe's file: its own stages are imported from there
    files: tuple[Path, ...] = ()  # the user's files that it was composed from
    aliases: dict[str, str] = field(default_factory=dict)
    problems: tuple[str, ...] = ()  # found while composing, and reported with the graph's own
    warnings: tuple[str, ...] = ()
    checkpoint_files: str = (
        ""  # a pattern for the names of a checkpoint's own files, which a run may replace
    )
    wishes: Wishes = field(default_factory=dict)  # of the points of its sweep
    trims_cache: bool = True  # or else a later point needs what it leaves there


@dataclass(frozen=True)
class Node:
    name: str
    stage: Any
    needs: tuple[str, ...]
    # What its results depend on, besides its needs:
    classes: frozenset[type]
    paths: tuple[Path, ...]
    options: str
    places: tuple[str, ...]  # the values of its options that are paths or patterns

    @cached_property
    def code(self) -> str:
        return code_digest(self.classes)

    @property
    def is_built_in(self) -> bool:
        return all(cls.__module__.partition(".")[0] in OWN_PACKAGES for cls in self.classes)


def stages_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's stages, without those that were dropped by setting them to null."""
    stages = config.get("stages")
    return (
        {name: spec for name, spec in stages.items() if spec is not None}
        if isinstance(stages, dict)
        else {}
    )


def needs_of(spec: Any) -> tuple[str, ...]:
    needs = (spec.get("needs") if isinstance(spec, dict) else None) or []
    return tuple(map(str, needs if isinstance(needs, list) else [needs]))


def targets_of(value: Any) -> Iterator[str]:
    """Every name in a config that building it would import."""
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, item in items:
        if key == "_target_":
            yield str(item)
        else:
            yield from targets_of(item)


def build(job: Job) -> tuple[Settings, list[Node]]:
    """Everything that is wrong with the graph or an option is raised as one error."""
    if job.folder and str(job.folder) not in sys.path:
        sys.path.append(str(job.folder))  # last, so that a user's file never hides a library
    top = Builder()
    settings = top.instance(
        Settings, {k: job.config[k] for k in parameters(Settings) if k in job.config}, ""
    )
    specs = stages_of(job.config)
    problems = [*job.problems, *top.problems, *_shadowed(job)]
    if not specs:
        problems.append(
            "The recipe has no stages. Start it with `defaults: [base, _self_]`, or add `stages:`."
        )
    order = _order(specs, problems)
    nodes = {name: _node(name, spec, job, problems) for name, spec in specs.items()}
    refuse(problems)
    return settings, [node for name in order if (node := nodes[name])]


def _order(specs: Mapping[str, Any], problems: list[str]) -> list[str]:
    edges = {name: needs_of(spec) for name, spec in specs.items()}
    for name, needs in edges.items():
        unknown = [need for need in needs if need not in specs]
        problems += [
            f"stages.{name} needs {need}, which is no stage. {choices(need, specs)}"
            for need in unknown
        ]
    try:
        return list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        problems.append(
            f"The stages form a cycle: {' -> '.join(error.args[1])}. Remove one of these needs."
        )
        return []


def _node(name: str, spec: Any, job: Job, problems: list[str]) -> Node | None:
    key = f"stages.{name}"
    if not isinstance(spec, dict) or "_target_" not in spec:
        problems.append(f"{key} has no _target_. Name its class, or check the stage's name.")
        return None
    try:
        cls = locate(spec["_target_"])
    except UserError as error:
        problems.append(
            f"{key}._target_: {error}. A stage of your own goes in a file beside the recipe."
        )
        return None
    if not isinstance(cls, type) or not callable(getattr(cls, "run", None)):
        problems.append(
            f"{key}._target_: {spec['_target_']} is not a class with a run(store, ctx) method."
        )
        return None
    builder = Builder(job.aliases)
    stage = builder.instance(
        cls, {k: v for k, v in spec.items() if k not in ("_target_", "needs")}, key
    )
    problems += builder.problems
    options = json.dumps(builder.settings, sort_keys=True)
    classes, paths, places = frozenset(builder.classes), tuple(builder.paths), tuple(builder.places)
    return Node(name, stage, needs_of(spec), classes, paths, options, places)


def _shadowed(job: Job) -> Iterator[str]:
    """Files beside the recipe that a `_target_` means, but that an installed module of the same name hides."""
    from importlib.util import find_spec

    for target in targets_of(stages_of(job.config)):
        module, _, attribute = target.partition(".")
        own = job.folder and job.folder / f"{module}.py"
        if (
            own
            and own.is_file()
            and f"class {attribute}" in own.read_text(encoding="utf-8", errors="replace")
        ):
            found = find_spec(module)
            if found and Path(found.origin or "").resolve() != own.resolve():
                yield f"{own} is hidden by the installed module {module} ({found.origin}). Rename your file."
