"""quantkiln.json: what a run was asked, what it read and what it wrote."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.digest import digest_of, file_digest
from pipeline.errors import UserError
from pipeline.files import json_bytes, read_json, write_atomically
from pipeline.options import Builder
from pipeline.text import leaves_its_folder

TENSOR_FILES = (".safetensors", ".gguf")
NAME = "quantkiln.json"
ANSWERS = "quantkiln.answers.json"  # which `quantkiln ask` puts beside it later
FORMAT_VERSION = 1
# A key of `Manifest.notes`. Under it a run saves what `quantkiln package` needs to publish the
# manifest without local paths: the public forms of the warnings and commands, and which notes and
# config values are private. `Plan.for_the_public` makes that dict, and lists its keys.
PUBLIC = "public"


@dataclass(frozen=True)
class FileRecord:
    size: int
    digest: str  # XXH3-128


@dataclass(frozen=True)
class InputRecord:
    stage: str
    path: str
    size: int
    digest: str


@dataclass(frozen=True)
class Manifest:
    """The content of quantkiln.json.

    `checkpoints`, `commands`, `warnings` and `failures` come from the `Report` in results.py.
    """

    format_version: int
    config: dict[str, Any]
    identity: str  # the digest of the stages' code, options and inputs, and of library versions
    inputs: list[InputRecord]
    libraries: dict[str, str]
    machine: dict[str, Any]
    files: dict[str, FileRecord]  # that the run wrote, by their names in this folder
    working_dir: str
    recipe_dir: str | None = None
    folder: str = "."  # where this copy lies within the run's output
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # `Report.details`, PUBLIC, the digests of the user's own stages, and what `package` adds.
    notes: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    # By kind of result: how many parts came from the cache of an earlier run.
    reused: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    peak_memory: int = 0
    seal: str = ""  # the digest of all the other fields, by which `damage` notices an edit

    @staticmethod
    def read(folder: Path) -> Manifest:
        """Reads and checks the manifest of an output."""
        path = folder / NAME
        if not path.is_file():
            raise UserError(f"{folder} has no {NAME}. Name the output folder of a finished run.")
        content = read_json(path)
        version = content.get("format_version")
        if version != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version!r}, not {FORMAT_VERSION}. Upgrade quantkiln."
            )
        builder = Builder(imports=False)
        manifest: Manifest | None = builder.instance(Manifest, content, key="")
        if manifest is None:
            problem = builder.problems[0][:200]
            raise UserError(f"{path} is damaged: {problem} Restore it, or run the recipe again.")
        for name in manifest.files:
            if leaves_its_folder(name) or "\0" in name:
                raise UserError(
                    f"{path} names {name!r}, a file outside its folder. Run the recipe again."
                )
        return manifest

    def write(self, folder: Path) -> None:
        """Writes the manifest, sealed, into an output.

        Each checkpoint in a subfolder gets a copy about itself, so that it can be moved alone.
        """
        for subfolder in self.checkpoints.keys() - {"."}:
            self._about(subfolder).write(folder / subfolder)
        write_atomically(folder / NAME, json_bytes(asdict(self.sealed())))

    def _about(self, subfolder: str) -> Manifest:
        """Returns a copy that has only the checkpoint in that subfolder, and its files."""
        prefix = f"{subfolder}/"
        files = {}
        for name, record in self.files.items():
            if name.startswith(prefix):
                files[name.removeprefix(prefix)] = record
        checkpoints = {".": self.checkpoints[subfolder]}
        return replace(self, folder=subfolder, files=files, checkpoints=checkpoints)

    def damage(self, folder: Path, unread: Collection[str] = ()) -> list[str]:
        """Returns a sentence for each file that differs from what was written.

        It reads every byte, except of the files that are `unread`.
        """
        problems = []
        if self.seal != self.sealed().seal:
            problems.append(f"{NAME} has changed since it was written.")
        for name, record in self.files.items():
            path = folder / name
            if not path.is_file():
                problems.append(f"{name} is missing.")
                continue
            size = path.stat().st_size
            if size != record.size:
                problems.append(f"{name} has {size} bytes; {record.size} were written.")
            elif name not in unread and file_digest(path) != record.digest:
                problems.append(f"{name} has changed since it was written: its digest differs.")
        return problems

    def sealed(self) -> Manifest:
        """Returns a copy whose `seal` is the digest of all the rest."""
        unsealed = asdict(replace(self, seal=""))
        as_read_back = json.loads(json_bytes(unsealed))
        return replace(self, seal=digest_of(as_read_back))
