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
    aliases: dict[str, str] = field(default_factory=dict)  # for messages; see `Builder`
    problems: tuple[str, ...] = ()  # found while composing, and reported with the graph's own
    warnings: tuple[str, ...] = ()
    # A pattern for the names of a checkpoint's own files, which a run may replace.
    checkpoint_files: str = ""
    wishes: Wishes = field(default_factory=dict)  # of the points of its sweep
    trims_cache: bool = True  # False if a later point needs what this one leaves there


@dataclass(frozen=True)
class Node:
    """One stage of the graph, built from its options."""

    name: str
    stage: Any
    needs: tuple[str, ...]
    # What its results depend on, besides its needs:
    classes: frozenset[type]
    paths: tuple[Path, ...]
    options: str  # as JSON
    places: tuple[str, ...]  # the values of its options that are paths or patterns

    @cached_property
    def code(self) -> str:
        """The digest of the source that the stage and its options are made of."""
        return code_digest(self.classes)

    @property
    def is_built_in(self) -> bool:
        return all(cls.__module__.partition(".")[0] in OWN_PACKAGES for cls in self.classes)


def stages_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recipe's stages, without those that were dropped by setting them to null."""
    stages = config.get("stages")
    if not isinstance(stages, dict):
        return {}
    return {name: spec for name, spec in stages.items() if spec is not None}


def needs_of(spec: Any) -> tuple[str, ...]:
    """Returns the names in a stage's `needs`, which may be a list or a single name."""
    if not isinstance(spec, dict):
        return ()
    needs = spec.get("needs") or []
    if not isinstance(needs, list):
        needs = [needs]
    return tuple(map(str, needs))


def targets_of(value: Any) -> Iterator[str]:
    """Yields every name in a config that building it would import."""
    if isinstance(value, list):
        for item in value:
            yield from targets_of(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key == "_target_":
                yield str(item)
            else:
                yield from targets_of(item)


def build(job: Job) -> tuple[Settings, list[Node]]:
    """Builds the job's settings, and its stages in running order.

    Everything that is wrong with the graph or an option is raised as one error.
    """
    if job.folder and str(job.folder) not in sys.path:
        sys.path.append(str(job.folder))  # last, so that a user's file never hides a library

    builder = Builder()
    options = {key: job.config[key] for key in parameters(Settings) if key in job.config}
    settings = builder.instance(Settings, options, key="")

    specs = stages_of(job.config)
    problems = [*job.problems, *builder.problems, *_shadowed(job)]
    if not specs:
        problems.append(
            "The recipe has no stages. Start it with `defaults: [base, _self_]`, or add `stages:`."
        )
    order = _order(specs, problems)
    nodes = {}
    for name, spec in specs.items():
        if node := _node(name, spec, job, problems):
            nodes[name] = node
    refuse(problems)
    return settings, [nodes[name] for name in order]


def _order(specs: Mapping[str, Any], problems: list[str]) -> list[str]:
    """Returns the stages' names, each after its needs. What is wrong is added to `problems`."""
    edges = {name: needs_of(spec) for name, spec in specs.items()}
    for name, needs in edges.items():
        for need in needs:
            if need not in specs:
                problems.append(
                    f"stages.{name} needs {need}, which is no stage. {choices(need, specs)}"
                )
    try:
        return list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        problems.append(f"The stages form a cycle: {cycle}. Remove one of these needs.")
        return []


def _node(name: str, spec: Any, job: Job, problems: list[str]) -> Node | None:
    """Builds one stage. What is wrong is added to `problems`."""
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

    options = dict(spec)
    del options["_target_"]
    options.pop("needs", None)
    builder = Builder(job.aliases)
    stage = builder.instance(cls, options, key)
    problems.extend(builder.problems)
    return Node(
        name=name,
        stage=stage,
        needs=needs_of(spec),
        classes=frozenset(builder.classes),
        paths=tuple(builder.paths),
        options=json.dumps(builder.settings, sort_keys=True),
        places=tuple(builder.places),
    )


def _shadowed(job: Job) -> Iterator[str]:
    """Yields a problem for each file beside the recipe that an installed module hides.

    Only a file that has the class that a `_target_` names counts.
    """
    from importlib.util import find_spec

    if not job.folder:
        return
    for target in targets_of(stages_of(job.config)):
        module, _, class_name = target.partition(".")
        users_file = job.folder / f"{module}.py"
        if not users_file.is_file():
            continue
        if f"class {class_name}" not in users_file.read_text(encoding="utf-8", errors="replace"):
            continue
        imported = find_spec(module)
        if imported and Path(imported.origin or "").resolve() != users_file.resolve():
            yield (
                f"{users_file} is hidden by the installed module {module} ({imported.origin}). "
                "Rename your file."
            )
