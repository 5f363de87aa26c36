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
PUBLIC = "public"  # the note that has `Plan.for_the_public`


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
    format_version: int
    config: dict[str, Any]
    identity: str  # of the stages' code, options and inputs
    inputs: list[InputRecord]
    libraries: dict[str, str]
    machine: dict[str, Any]
    files: dict[str, FileRecord]
    working_dir: str
    recipe_dir: str | None = None
    folder: str = "."  # where this copy lies within the run's output
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    reused: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    peak_memory: int = 0
    seal: str = ""  # the digest of all the rest

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / NAME
        if not path.is_file():
            raise UserError(f"{folder} has no {NAME}. Name the output folder of a finished run.")
        content = read_json(path)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version!r}, not {FORMAT_VERSION}. Upgrade quantkiln."
            )
        builder = Builder(imports=False)
        manifest: Manifest | None = builder.instance(Manifest, content, "")
        if manifest is None:
            raise UserError(
                f"{path} is damaged: {builder.problems[0][:200]} Restore it, or run the recipe again."
            )
        for name in manifest.files:
            if leaves_its_folder(name) or "\0" in name:
                raise UserError(
                    f"{path} names {name!r}, a file outside its folder. Run the recipe again."
                )
        return manifest

    def write(self, folder: Path) -> None:
        """Each checkpoint in a subfolder gets a copy about itself, so that it can be moved alone."""
        for inner in self.checkpoints.keys() - {"."}:
            prefix = f"{inner}/"
            files = {
                name.removeprefix(prefix): file
                for name, file in self.files.items()
                if name.startswith(prefix)
            }
            replace(
                self, folder=inner, files=files, checkpoints={".": self.checkpoints[inner]}
            ).write(folder / inner)
        write_atomically(folder / NAME, json_bytes(asdict(self.sealed())))

    def damage(self, folder: Path, unread: Collection[str] = ()) -> list[str]:
        """How the files differ from what was written. Reads every byte, but for the files that are `unread`."""
        found = (
            [f"{NAME} has changed since it was written."] if self.seal != self.sealed().seal else []
        )
        for name, record in self.files.items():
            path = folder / name
            if not path.is_file():
                found.append(f"{name} is missing.")
            elif path.stat().st_size != record.size:
                found.append(f"{name} has {path.stat().st_size} bytes; {record.size} were written.")
            elif name not in unread and file_digest(path) != record.digest:
                found.append(f"{name} has changed since it was written: its digest differs.")
        return found

    def sealed(self) -> Manifest:
        return replace(self, seal=digest_of(json.loads(json_bytes(asdict(replace(self, seal=""))))))
