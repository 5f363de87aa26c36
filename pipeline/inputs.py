"""The files and folders that a run reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.digest import Stamp, remembered_digest, stamp
from pipeline.errors import UserError


@dataclass(frozen=True)
class Input:
    stage: str  # the first that declared it
    stamp: Stamp | None  # as it was then; None for a folder


@dataclass
class Inputs:
    digest_folder: Path | None  # where the digests of large files are remembered between runs
    declared: dict[Path, Input] = field(default_factory=dict)
    _digests: dict[Path, str] = field(default_factory=dict)

    def add(self, path: Path, stage: str) -> None:
        current = stamp(path) if path.is_file() else None
        self.declared.setdefault(path, Input(stage, current))

    def digest(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = remembered_digest(path, self.digest_folder)
        return self._digests[path]

    def name(self, path: Path) -> str:
        """Returns a file's name for cache keys: its path within the folder that it was read from.

        The name counts because it decides how a file is read. A link's ends in "@", because a
        link is not published.
        """
        declared_folders = (folder for folder in path.parents if folder in self.declared)
        nearest = next(declared_folders, path.parent)
        name = path.relative_to(nearest).as_posix()
        return f"{name}@" if path.is_symlink() else name

    def refuse_changes(self) -> None:
        """Raises if a file has changed or gone since it was declared."""
        for path, declared in self.declared.items():
            if declared.stamp is None:
                continue
            if not path.exists() or stamp(path) != declared.stamp:
                raise UserError(
                    f"{path} changed during the run, so the result was not kept. Run again."
                )
