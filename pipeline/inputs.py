"""The files and folders that a run reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.digest import remembered_digest, stamp
from pipeline.errors import UserError


@dataclass(frozen=True)
class Input:
    stage: str
    stamp: tuple[int, ...] | None  # None for a folder


@dataclass
class Inputs:
    digest_folder: Path | None  # where the digests of large files are remembered between runs
    declared: dict[Path, Input] = field(default_factory=dict)
    _digests: dict[Path, str] = field(default_factory=dict)

    def add(self, path: Path, stage: str) -> None:
        self.declared.setdefault(path, Input(stage, stamp(path) if path.is_file() else None))

    def digest(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = remembered_digest(path, self.digest_folder)
        return self._digests[path]

    def name(self, path: Path) -> str:
        """Within the folder that it was read from. It decides how a file is read, and a link is not published."""
        folder = next((each for each in path.parents if each in self.declared), path.parent)
        return f"{path.relative_to(folder).as_posix()}{'@' * path.is_symlink()}"

    def refuse_changes(self) -> None:
        for path, declared in self.declared.items():
            if declared.stamp and not (path.exists() and stamp(path) == declared.stamp):
                raise UserError(
                    f"{path} changed during the run, so the result was not kept. Run again."
                )
