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
    old, folder = Manifest.read(manifest_folder(place)), files_folder(place)
    given: Any = OmegaConf.create(
        {each.key_or_group: each.value() for each in parse(options.places)}
    )
    config = with_keys(old.config, {key: _from_here(value) for key, value in given.items()})
    if (foreign := foreign_code(config)) and not options.trust:
        raise UserError(
            f"This manifest would run {listed(foreign, 'and')}. If you trust that code, add --trust."
        )
    remarks = [
        f"The library {name} was {old.libraries.get(name)}, and is {version}."
        for name, version in library_versions().items()
        if old.libraries.get(name) != version
    ]
    new, differences = _again(old, config, files_folder(options.folder).parent)
    if new:
        differences = [
            *_differences(old, new),
            *(f"On disk, {each}" for each in old.damage(folder)),
        ]
        remarks += [
            f"The {key} differ: {value}, then {new.machine[key]}."
            for key, value in old.machine.items()
            if new.machine.get(key, value) != value
        ]
        if differences and old.identity != new.identity and not remarks:
            remarks.append("The stages' code or inputs differ.")
    count = len(old.files.keys() - old.notes.get(PACKAGED, ()))
    return {
        "identical": not differences,
        "differences": differences,
        "remarks": remarks,
        "files": count,
    }


def _from_here(value: Any) -> Any:
    """The run starts in its own working folder."""
    if isinstance(value, ListConfig):
        return list(map(_from_here, value))
    is_here = isinstance(value, str) and glob.glob(value) + glob.glob(glob.escape(value))
    return os.path.abspath(value) if is_here else value


def _again(old: Manifest, config: dict[str, Any], near: Path) -> tuple[Manifest | None, list[str]]:
    """Or else the inputs that have changed, which hours of work would only confirm."""
    beside = near if os.access(near, os.W_OK) else None
    start = old.working_dir if Path(old.working_dir).is_dir() else "."
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=beside) as scratch, chdir(start):
        config = config | {"output": f"{scratch}/out", "overwrite": True}
        config["cache"] = {**(config.get("cache") or {}), "enabled": False}
        job = Job(config, Path(old.recipe_dir or ".").absolute())
        try:
            inputs = make_plan(job).session.inputs.declared
        except UserError as error:
            raise UserError(
                f"{error} To say where an input is now, add its key, as in data.path=FILE."
            ) from error
        files = [
            InputRecord(each.stage, str(path), 0, file_digest(path))
            for path, each in inputs.items()
            if path.is_file()
        ]
        if changed := list(_changed_inputs(old, files)):
            return None, changed
        return Manifest.read(execute(job, Progress(), confined=True).folder / old.folder), []


def _changed_inputs(old: Manifest, inputs: Sequence[InputRecord]) -> Iterator[str]:
    before = {(record.stage, record.digest) for record in old.inputs}
    return (
        f"The input {record.path} has changed."
        for record in inputs
        if (record.stage, record.digest) not in before
    )


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    yield from _changed_inputs(old, new.inputs)
    packaged = old.notes.get(PACKAGED)  # the files that `package` wrote. It also leaves some out
    for name in sorted(old.files.keys() - set(packaged) if packaged else old.files | new.files):
        if old.files.get(name) != new.files.get(old.notes.get(RENAMED, {}).get(name, name)):
            yield f"The output {name} differs."
    # A name may differ, as files move. The earliest releases took each layer's error on other tokens.
    passed_over = {"name", "text_names", *(["layer_error"] if is_from_9d0d84a(old) else [])}
    if not _agree(old.metrics, new.metrics, passed_over):
        yield "The metrics differ."


def _agree(old: Any, new: Any, passed_over: set[str]) -> bool:
    """Later releases measure more, and may sum in another order."""
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = _with_kinds_in_a_list(old), _with_kinds_in_a_list(new)
        return all(_agree(old[key], new.get(key), passed_over) for key in old.keys() - passed_over)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(
            _agree(a, b, passed_over) for a, b in zip(old, new, strict=True)
        )
    return (
        math.isclose(old, new, rel_tol=1e-5)
        if type(old) is type(new) is float
        else bool(old == new)
    )


def _with_kinds_in_a_list(metrics: dict[str, Any]) -> dict[str, Any]:
    """Kinds are named for files too."""
    return metrics | {"kinds": list(metrics["kinds"].values())} if "kinds" in metrics else metrics
