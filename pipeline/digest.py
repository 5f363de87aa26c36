"""Identities: of bytes, of files, of code, and of everything that a result depends on."""

from __future__ import annotations

import inspect
import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import xxhash

from pipeline.files import write_atomically

LIBRARIES = ("quantkiln", "torch", "transformers", "tokenizers", "datasets", "safetensors", "hydra-core")
SETTLED_NS = 2 * 10**9  # a younger file could change again within one tick of its clock


def hasher() -> xxhash.xxh3_128:
    """XXH3 keeps up with the disk. It finds accidents, not forgeries; `xxhsum -H2` prints the same value."""
    return xxhash.xxh3_128()


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


def file_digest(path: Path) -> str:
    state, buffer = hasher(), memoryview(bytearray(4 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does: unlike the modification time, the change time cannot be set back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered_digest(path: Path, memory: Path | None) -> str:
    """A file's digest, read from the folder `memory` while the file's stamp is what it was."""
    current = stamp(path)
    if memory is None or current[2] < 1 << 24:
        return file_digest(path)
    record = memory / digest_of(str(path.resolve()), current)
    with suppress(OSError, ValueError):
        digest, check = record.read_text().split()
        if check == digest_of(digest):
            return digest
    settled = time.time_ns() - current[-1] > SETTLED_NS
    digest = file_digest(path)
    if settled and stamp(path) == current:
        with suppress(OSError):
            write_atomically(record, f"{digest} {digest_of(digest)}".encode())
    return digest


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def code_digest(classes: Iterable[type]) -> str:
    """Covers each class's whole package or, for a lone file, the file and what it imports from its own folder."""
    homes = {base.__module__.partition(".")[0] for cls in classes for base in cls.__mro__} | {__package__}
    files = {file for name in homes - sys.stdlib_module_names for file in _sources(name)}
    return digest_of(sorted((file.name, _source_digest(file, stamp(file))) for file in files))


def _sources(name: str) -> list[Path]:
    module = sys.modules[name]
    if hasattr(module, "__path__"):
        folders = (walked for folder in module.__path__ for walked in os.walk(folder))
        return [Path(folder, file) for folder, _, files in folders for file in files if file.endswith(".py")]
    from modulefinder import ModuleFinder

    file = inspect.getfile(module)
    finder = ModuleFinder([os.path.dirname(file)], excludes=[__package__])
    finder.run_script(file)
    return [Path(source) for found in finder.modules.values() if (source := getattr(found, "__file__", None))]


@cache
def _source_digest(file: Path, _stamp: tuple[int, ...]) -> str:
    return xxhash.xxh3_128_hexdigest(file.read_bytes())
