"""`quantkiln replay`"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from pipeline.digest import file_digest, library_versions
from pipeline.errors import UserError, listed
from pipeline.executor import execute
from pipeline.graph import Job
from pipeline.manifest import Manifest
from pipeline.progress import Progress
from quantkiln.compose.trust import foreign_code
from quantkiln.show import parser_for, print_json, say


def main(arguments: list[str]) -> int:
    parser = parser_for("replay")
    parser.add_argument("folder", type=lambda text: Path(text).expanduser().resolve())
    parser.add_argument(
        "--trust", action="store_true", help="run code that the manifest names and quantkiln does not ship"
    )
    options = parser.parse_args(arguments)
    old = Manifest.read(options.folder)
    if (foreign := foreign_code(old.config)) and not options.trust:
        raise UserError(f"This manifest would run {listed(foreign, 'and')}. If you trust that code, add --trust.")
    remarks = [
        f"The library {name} was {old.libraries.get(name)}, and is {version}."
        for name, version in library_versions().items()
        if old.libraries.get(name) != version
    ]
    differences = [
        f"The input {record.path} has changed."
        for record in old.inputs
        if Path(record.path).is_file() and file_digest(Path(record.path)) != record.digest
    ]
    if not differences:  # or else hours of work would only confirm it
        new = _again(old, options.folder)
        differences = [*_differences(old, new), *(f"On disk, {each}" for each in old.damage(options.folder))]
        remarks += [
            f"The {key} differ: {value}, then {new.machine[key]}."
            for key, value in old.machine.items()
            if new.machine.get(key, value) != value
        ]
        if differences and old.identity != new.identity and not remarks:
            remarks.append("The stages' code or inputs differ.")
    if options.json:
        print_json({"identical": not differences, "differences": differences, "remarks": remarks})
    else:
        say(*([*differences, *remarks, "DIFFERENT."] if differences else [f"Identical: all {len(old.files)} files."]))
    return int(bool(differences))


def _again(old: Manifest, folder: Path) -> Manifest:
    beside = folder.parent if os.access(folder.parent, os.W_OK) else None
    start = old.working_dir if Path(old.working_dir).is_dir() else "."
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=beside) as scratch, chdir(start):
        cache = old.config.get("cache") if isinstance(old.config.get("cache"), dict) else None
        config = old.config | {
            "output": f"{scratch}/out",
            "overwrite": True,
            "cache": (cache or {}) | {"enabled": False},
        }
        outcome = execute(Job(config, Path(old.recipe_dir) if old.recipe_dir else None), Progress(), confined=True)
        return Manifest.read(outcome.folder / old.folder)


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    before = {(record.stage, record.digest) for record in old.inputs}
    yield from (
        f"The input {record.path} has changed." for record in new.inputs if (record.stage, record.digest) not in before
    )
    for name in sorted(old.files.keys() | new.files.keys()):
        if old.files.get(name) != new.files.get(name):
            yield f"The output {name} differs."
    if old.metrics != new.metrics:
        yield "The metrics differ."
