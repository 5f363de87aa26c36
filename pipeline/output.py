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
    """The output's path, and the hidden folders beside it that a run works in."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._work = self.path.parent / f".{self.path.name}.quantkiln"
        self.staging = self._work / "new"  # becomes the output
        self.scratch = self._work / "scratch"
        self._old = self._work / "old"  # has the earlier output while that is being replaced
        self._inputs_folder = self._work.with_name(f"{self._work.name}.given")
        self.log = self.path.parent / f"{self.path.name}{LOG}"

    @property
    def occupied(self) -> bool:
        return self.path.is_dir() and bool(system.listing(self.path))

    def check(self, inputs: Iterable[Path], precious: Iterable[Path]) -> None:
        """Refuses an output path that no `overwrite` allows.

        The output may not lie inside one of the `inputs`. Nor may it be or hold one of those or of
        the `precious` paths, as replacing the output would delete them.
        """
        names_below_root = "".join(self.path.parts[1:])
        if character := system.forbidden_in(names_below_root):
            raise UserError(
                f"output={self.path} has a {character}, which no name can hold here. "
                "Choose another."
            )
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output={self.path} is a file. Name a folder.")
        if os.path.ismount(self.path):
            raise UserError(
                f"output={self.path} is a mount point, which cannot be replaced. "
                "Name a folder inside it."
            )
        inputs = list(inputs)
        for kept in (*inputs, *precious):
            if any(system.lies_in(step.resolve(), self.path) for step in _route(kept)):
                raise UserError(
                    f"output={self.path} is or holds {kept}, which this run needs. "
                    "Choose another output."
                )
        for folder in inputs:
            if system.lies_in(self.path, folder.resolve()):
                raise UserError(
                    f"output={self.path} lies inside the input {folder}. "
                    "Choose an output outside it."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away, and leave nothing of this one, or of a killed one, behind."""
        with self._alone_in(self._work):
            self._clear_abandoned_inputs()
            try:
                self._tidy()
                self.staging.mkdir(parents=True)
                # Windows may have kept a file that was still mapped, and with it this folder.
                self.scratch.mkdir(exist_ok=True)
                yield
            finally:
                self._tidy()

    @contextmanager
    def room_for_inputs(self) -> Iterator[Path]:
        """Provides an empty folder where the Python API saves inputs that it got in memory.

        It is on the output's disk, as /tmp is often small, or is RAM.
        """
        with self._alone_in(self._inputs_folder):
            try:
                shutil.rmtree(self._inputs_folder, ignore_errors=True)
                self._inputs_folder.mkdir()
                yield self._inputs_folder
            finally:
                shutil.rmtree(self._inputs_folder, ignore_errors=True)

    def _clear_abandoned_inputs(self) -> None:
        """Removes the inputs that a killed run left. A live run, like this one, locks its own."""
        if self._inputs_folder.exists():
            with suppress(UserError), self._alone_in(self._inputs_folder):
                shutil.rmtree(self._inputs_folder, ignore_errors=True)

    def _alone_in(self, folder: Path) -> AbstractContextManager[None]:
        """Returns a lock on the folder, which refuses to wait for another run."""
        busy = f"Another run is writing {self.path}. Wait for it, or choose another output."
        return locked_without_trace(folder.with_name(f"{folder.name}.lock"), busy)

    def commit(self) -> None:
        """Puts the staging folder in the output's place.

        The old output is deleted after this, so a power cut must find the new one on the disk.
        """
        for path in (*self.staging.rglob("*"), self.staging):
            # Links and read-only files are a user's, and only carried over.
            if not path.is_symlink() and os.access(path, os.W_OK):
                system.flush(path)
        if self.path.exists():
            self._replace_earlier()
        else:
            system.rename(self.staging, self.path)
        system.flush(self.path.parent)

    def _replace_earlier(self) -> None:
        """Swaps the staging folder with the earlier output, in one step if the system can."""
        if system.exchange(self.staging, self.path):
            return
        self._move_aside()  # if the run dies here, the next one puts it back
        system.rename(self.staging, self.path)
        # From here on, the earlier output must not be put back, so it loses its name.
        system.rename(self._old, self._work / uuid.uuid4().hex)

    def _move_aside(self) -> None:
        try:
            system.rename(self.path, self._old)
        except PermissionError as error:
            raise UserError(
                f"{self.path} cannot be replaced ({cause(error)}), and is as it was. "
                "Close any program that has its files open, and run again."
            ) from error

    def _tidy(self) -> None:
        """Removes the work folder, after putting back an output that a killed run moved aside."""
        if not self._work.exists():
            return
        if self._old.exists() and not self.path.exists():
            self._old.rename(self.path)
        # The JSON files go first, so that no half-deleted folder looks whole.
        for description in list(self._work.rglob("*.json")):
            with suppress(OSError):
                description.unlink()
        shutil.rmtree(self._work, ignore_errors=True)


def _route(path: Path) -> list[Path]:
    """Returns the path, and the folder and the target of every link on the way to it."""
    links = [step for step in (path, *path.parents) if step.is_symlink()]
    if not path.exists():
        return [path]
    route = [path]
    for link in links:
        target = link.parent / link.readlink()
        route.append(link.parent)
        route.extend(_route(target))
    return route
