"""The files beside a recipe that its stages are made of, found without importing any."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.digest import OWN_PACKAGES, file_digest, imports_in
from pipeline.graph import stages_of, targets_of


class Disk:
    """Files as they are. A subclass gives them as a git revision has them."""

    def listing(self, path: Path) -> list[Path]:
        """Returns the path if it is a file, or else all the files under it."""
        candidates = [path, *sorted(path.rglob("*"))]
        return [candidate for candidate in candidates if candidate.is_file()]

    def source(self, path: Path) -> bytes:
        return path.read_bytes()

    def digest(self, path: Path) -> str:
        return file_digest(path)


def stages_code(config: Mapping[str, Any], folder: Path, files: Disk) -> dict[str, dict[str, str]]:
    """Returns the digests of each stage's files in the folder, for the stages that have any."""
    by_stage = {}
    for stage, spec in stages_of(config).items():
        if digests := _digests_of(spec, folder, files):
            by_stage[stage] = digests
    return by_stage


def _digests_of(spec: Any, folder: Path, files: Disk) -> dict[str, str]:
    """Returns the digests of a stage's modules and all that they import, by name in the folder."""
    digests = {}
    top_modules = (target.partition(".")[0] for target in targets_of(spec))
    modules = list(dict.fromkeys(top_modules))
    for module in modules:  # the list grows as it is walked
        if not module.isidentifier() or module in OWN_PACKAGES:
            continue
        for path in (*files.listing(folder / f"{module}.py"), *files.listing(folder / module)):
            if path.suffix != ".py":
                continue
            name = Path(os.path.relpath(path, folder)).as_posix()
            digests[name] = files.digest(path)
            imported = set(imports_in(files.source(path)))
            modules.extend(imported - set(modules))
    return dict(sorted(digests.items()))
