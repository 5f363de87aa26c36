"""An output folder that is whole or absent: built in a sibling, and swapped in with one rename."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from pipeline import system
from pipeline.errors import UserError, cause
from pipeline.files import locked_without_trace

LOG = ".quantkiln.log"  # after the output's name


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._work = self.path.parent / f".{self.path.name}.quantkiln"
        self.staging, self.scratch, self._old = (
            self._work / "new",
            self._work / "scratch",
            self._work / "old",
        )
        self._given = self._work.with_name(f"{self._work.name}.given")
        self.log = self.path.parent / f"{self.path.name}{LOG}"

    @property
    def occupied(self) -> bool:
        return self.path.is_dir() and bool(system.listing(self.path))

    def check(self, inputs: Iterable[Path], precious: Iterable[Path]) -> None:
        """Refuse what no `overwrite` allows. Nothing may be written into `inputs`; `precious` must survive."""
        if character := system.forbidden_in("".join(self.path.parts[1:])):
            raise UserError(
                f"output={self.path} has a {character}, which no name can hold here. Choose another."
            )
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output={self.path} is a file. Name a folder.")
        if os.path.ismount(self.path):
            raise UserError(
                f"output={self.path} is a mount point, which cannot be replaced. Name a folder inside it."
            )
        inputs = list(inputs)
        for kept in (*inputs, *precious):
            if any(system.lies_in(step.resolve(), self.path) for step in _route(kept)):
                raise UserError(
                    f"output={self.path} is or holds {kept}, which this run needs. Choose another output."
                )
        for folder in inputs:
            if system.lies_in(self.path, folder.resolve()):
                raise UserError(
                    f"output={self.path} lies inside the input {folder}. Choose an output outside it."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away, and leave nothing of this one, or of a killed one, behind."""
        with self._alone_in(self._work):
            self._clear_abandoned_inputs()
            try:
                self._tidy()
                self.staging.mkdir(parents=True)
                self.scratch.mkdir(
                    exist_ok=True
                )  # Windows may have kept a file that was still mapped
                yield
            finally:
                self._tidy()

    @contextmanager
    def room_for_inputs(self) -> Iterator[Path]:
        """An empty folder for what the run is given in memory. It is on this disk, as /tmp is often small, or RAM."""
        with self._alone_in(self._given):
            try:
                shutil.rmtree(self._given, ignore_errors=True)
                self._given.mkdir()
                yield self._given
            finally:
                shutil.rmtree(self._given, ignore_errors=True)

    def _clear_abandoned_inputs(self) -> None:
        """Those of a run that is alive, such as this one, are locked."""
        if self._given.exists():
            with suppress(UserError), self._alone_in(self._given):
                shutil.rmtree(self._given, ignore_errors=True)

    def _alone_in(self, folder: Path) -> AbstractContextManager[None]:
        busy = f"Another run is writing {self.path}. Wait for it, or choose another output."
        return locked_without_trace(folder.with_name(f"{folder.name}.lock"), busy)

    def commit(self) -> None:
        """The old output is deleted after this, so a power cut must find the new one on the disk."""
        for path in (*self.staging.rglob("*"), self.staging):
            if not path.is_symlink() and os.access(
                path, os.W_OK
            ):  # the others are a user's, and only carried over
                system.flush(path)
        if not self.path.exists():
            system.rename(self.staging, self.path)
        elif not system.exchange(self.staging, self.path):
            self._move_aside()  # if the run dies here, the next one puts it back
            system.rename(self.staging, self.path)
            system.rename(
                self._old, self._work / uuid.uuid4().hex
            )  # from here on, it must not be put back
        system.flush(self.path.parent)

    def _move_aside(self) -> None:
        try:
            system.rename(self.path, self._old)
        except PermissionError as error:
            raise UserError(
                f"{self.path} cannot be replaced ({cause(error)}), and is as it was. "
                "Close any program that has its files open, and run again."
            ) from error

    def _tidy(self) -> None:
        if not self._work.exists():
            return
        if self._old.exists() and not self.path.exists():
            self._old.rename(self.path)
        for description in list(
            self._work.rglob("*.json")
        ):  # first, so that no half-deleted folder looks whole
            with suppress(OSError):
                description.unlink()
        shutil.rmtree(self._work, ignore_errors=True)


def _route(path: Path) -> list[Path]:
    """The path, and the folder of every link that is followed to reach it."""
    links = [step for step in (path, *path.parents) if step.is_symlink()]
    if not path.exists():
        return [path]
    return [
        path,
        *(step for link in links for step in (link.parent, *_route(link.parent / link.readlink()))),
    ]
