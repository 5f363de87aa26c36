"""Runs an output's manifest again, and compares what comes out."""

from __future__ import annotations

import glob
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf

from pipeline.digest import file_digest, library_versions
from pipeline.errors import UserError, listed
from pipeline.executor import execute
from pipeline.graph import Job
from pipeline.manifest import InputRecord, Manifest
from pipeline.plan import make_plan
from pipeline.progress import Progress
from pipeline.recipe_file import with_keys
from quantkiln.compose.overrides import parse
from quantkiln.compose.trust import foreign_code
from stages.models.earlier_manifests import is_from_9d0d84a
from stages.models.manifests import PACKAGED, RENAMED, files_folder, manifest_folder


def replayed(place: Path, options: Namespace) -> dict[str, Any]:
    """Runs one output's job again, and returns the finding that `replay` prints."""
    old = Manifest.read(manifest_folder(place))
    folder = files_folder(place)
    config = with_keys(old.config, _new_places(options.places))
    foreign = foreign_code(config)
    if foreign and not options.trust:
        raise UserError(
            f"This manifest would run {listed(foreign, 'and')}. "
            "If you trust that code, add --trust."
        )
    remarks = list(_changed_libraries(old))
    new, differences = _run_again(old, config, files_folder(options.folder).parent)
    if new:
        differences = list(_differences(old, new))
        differences += [f"On disk, {damage}" for damage in old.damage(folder)]
        remarks += _changed_machine(old, new)
        if differences and old.identity != new.identity and not remarks:
            remarks.append("The stages' code or inputs differ.")
    files_of_the_run = old.files.keys() - old.notes.get(PACKAGED, ())
    return {
        "identical": not differences,
        "differences": differences,
        "remarks": remarks,
        "files": len(files_of_the_run),
    }


def _new_places(words: Sequence[str]) -> dict[str, Any]:
    """Parses the KEY=VALUE words that say where the inputs are now."""
    values = {override.key_or_group: override.value() for override in parse(words)}
    places: Any = OmegaConf.create(values)
    return {key: _made_absolute(value) for key, value in places.items()}


def _changed_libraries(old: Manifest) -> Iterator[str]:
    for name, version in library_versions().items():
        old_version = old.libraries.get(name)
        if old_version != version:
            yield f"The library {name} was {old_version}, and is {version}."


def _changed_machine(old: Manifest, new: Manifest) -> Iterator[str]:
    for key, value in old.machine.items():
        if key in new.machine and new.machine[key] != value:
            yield f"The {key} differ: {value}, then {new.machine[key]}."


def _made_absolute(value: Any) -> Any:
    """Anchors a path or pattern that exists here, as the run starts in its own working folder."""
    if isinstance(value, ListConfig):
        return [_made_absolute(item) for item in value]
    if isinstance(value, str) and (glob.glob(value) or glob.glob(glob.escape(value))):
        return os.path.abspath(value)
    return value


def _run_again(
    old: Manifest, config: dict[str, Any], near: Path
) -> tuple[Manifest | None, list[str]]:
    """Runs the job into a scratch folder, within `near` if it can, and returns the new manifest.

    If inputs have changed, it returns a line for each and no manifest: hours of work would only
    confirm that.
    """
    scratch_parent = near if os.access(near, os.W_OK) else None
    working_dir = old.working_dir if Path(old.working_dir).is_dir() else "."
    with (
        tempfile.TemporaryDirectory(prefix=".replay-", dir=scratch_parent) as scratch,
        chdir(working_dir),
    ):
        config = config | {"output": f"{scratch}/out", "overwrite": True}
        config["cache"] = {**(config.get("cache") or {}), "enabled": False}
        job = Job(config, Path(old.recipe_dir or ".").absolute())
        if changed := list(_changed_inputs(old, _inputs_of(job))):
            return None, changed
        outcome = execute(job, Progress(), confined=True)
        return Manifest.read(outcome.folder / old.folder), []


def _inputs_of(job: Job) -> list[InputRecord]:
    """Plans the job, and hashes the files that it would read."""
    try:
        inputs = make_plan(job).session.inputs.declared
    except UserError as error:
        raise UserError(
            f"{error} To say where an input is now, add its key, as in data.path=FILE."
        ) from error
    records = []
    for path, declared in inputs.items():
        if path.is_file():
            records.append(InputRecord(declared.stage, str(path), 0, file_digest(path)))
    return records


def _changed_inputs(old: Manifest, inputs: Sequence[InputRecord]) -> Iterator[str]:
    before = {(record.stage, record.digest) for record in old.inputs}
    for record in inputs:
        if (record.stage, record.digest) not in before:
            yield f"The input {record.path} has changed."


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    yield from _changed_inputs(old, new.inputs)

    # `package` writes files of its own, renames some of the run's, and leaves some out.
    if packaged := old.notes.get(PACKAGED):
        names = old.files.keys() - set(packaged)
    else:
        names = old.files.keys() | new.files.keys()
    renamed = old.notes.get(RENAMED, {})
    for name in sorted(names):
        name_in_the_run = renamed.get(name, name)
        if old.files.get(name) != new.files.get(name_in_the_run):
            yield f"The output {name} differs."

    passed_over = {"name", "text_names"}  # a name may differ, as files move
    if is_from_9d0d84a(old):  # the earliest releases took each layer's error on other tokens
        passed_over.add("layer_error")
    if not _agree(old.metrics, new.metrics, passed_over):
        yield "The metrics differ."


def _agree(old: Any, new: Any, passed_over: set[str]) -> bool:
    """Says whether the new metrics have all the old ones, with nearly the same values.

    Later releases measure more, and may sum in another order.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        old = _with_kinds_in_a_list(old)
        new = _with_kinds_in_a_list(new)
        return all(_agree(old[key], new.get(key), passed_over) for key in old.keys() - passed_over)
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return False
        pairs = zip(old, new, strict=True)
        return all(_agree(before, after, passed_over) for before, after in pairs)
    if type(old) is float and type(new) is float:
        return math.isclose(old, new, rel_tol=1e-5)
    return bool(old == new)


def _with_kinds_in_a_list(metrics: dict[str, Any]) -> dict[str, Any]:
    """Drops the names of the kinds of text. They are named for files, which may have moved."""
    if "kinds" not in metrics:
        return metrics
    return metrics | {"kinds": list(metrics["kinds"].values())}
