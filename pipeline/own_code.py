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
        """The file, or those in the folder."""
        return [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()]

    def source(self, path: Path) -> bytes:
        return path.read_bytes()

    def digest(self, path: Path) -> str:
        return file_digest(path)


def stages_code(config: Mapping[str, Any], folder: Path, files: Disk) -> dict[str, dict[str, str]]:
    """For each stage that has any: the digests of its modules and of all that they import, by name in the folder."""
    found: dict[str, dict[str, str]] = {}
    for stage, spec in stages_of(config).items():
        names = list(dict.fromkeys(target.partition(".")[0] for target in targets_of(spec)))
        for name in (
            each for each in names if each.isidentifier() and each not in OWN_PACKAGES
        ):  # which grows
            for path in (*files.listing(folder / f"{name}.py"), *files.listing(folder / name)):
                if path.suffix == ".py":
                    found.setdefault(stage, {})[Path(os.path.relpath(path, folder)).as_posix()] = (
                        files.digest(path)
                    )
                    names += set(imports_in(files.source(path))) - set(names)
    return {stage: dict(sorted(each.items())) for stage, each in found.items()}
