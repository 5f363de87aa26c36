"""Identities: of bytes, of files, of code, and of everything that a result depends on."""

from __future__ import annotations

import ast
import hashlib
import json
import site
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import xxhash

from pipeline.files import write_atomically
from pipeline.system import changed_ns

LIBRARIES = (
    "quantkiln", "torch", "transformers", "tokenizers", "datasets", "safetensors", "hydra-core", "gguf", "numba",
    "numpy", "triton", "pillow",
)  # fmt: skip
OWN_PACKAGES = ("pipeline", "stages", "quantkiln")
SETTLED_NS = 2 * 10**9  # a younger file could change again within one tick of its clock


def hasher() -> xxhash.xxh3_128:
    """XXH3 keeps up with the disk. It finds accidents, not forgeries; `xxhsum -H2` prints the same value."""
    return xxhash.xxh3_128()


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, hasher).hexdigest()  # type: ignore[arg-type]


def copy_with_digests(source: Path, target: Path, skipped: int, header: bytes) -> tuple[str, str]:
    """The source's digest and the copy's, which has `header` in place of the first `skipped` bytes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    of_source, of_copy = hasher(), hasher()
    with source.open("rb") as reader, target.open("xb") as writer:
        of_source.update(reader.read(skipped))
        of_copy.update(header)
        writer.write(header)
        while block := reader.read(1 << 22):
            of_source.update(block)
            of_copy.update(block)
            writer.write(block)
    return of_source.hexdigest(), of_copy.hexdigest()


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed_ns(path)


def remembered_digest(path: Path, memory: Path | None) -> str:
    """A file's digest, read from the folder `memory` while the file's stamp is what it was."""
    current = stamp(path)
    if memory is None or current[2] < 1 << 24:
        return file_digest(path)
    record = memory / digest_of(str(path.resolve()), current)
    with suppress(OSError, ValueError):
        digest, check = record.read_text("utf-8").split()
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
    """Covers each class's whole package or file, and whatever those import from outside the installed libraries."""
    homes = {base.__module__.partition(".")[0] for cls in classes for base in cls.__mro__} | {
        __package__
    }
    digests: dict[Path, str] = {}
    pending = list(homes - sys.stdlib_module_names)
    for name in pending:  # which grows
        if name in OWN_PACKAGES:
            digests |= _own_digests(name)
            continue
        sources = _sources(name)
        digests |= {file: _source_digest(file, stamp(file)) for file in sources}
        imported = {each for file in sources for each in imports_in(file.read_bytes())}
        pending += [each for each in imported - {*pending, *OWN_PACKAGES} if _is_users(each)]
    return digest_of(sorted((file.name, digest) for file, digest in digests.items()))


@cache
def _own_digests(package: str) -> dict[Path, str]:
    """Read once, as our modules are: a process does not load them again."""
    return {file: xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in _sources(package)}


def _places(name: str) -> list[Path]:
    """A top-level module's file, or a package's folders."""
    spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
    file = getattr(sys.modules.get(name), "__file__", None) or (
        spec.origin if spec and spec.has_location else None
    )
    return [
        Path(each)
        for each in (spec and spec.submodule_search_locations) or ([file] if file else [])
    ]


def _is_users(name: str) -> bool:
    libraries = [
        Path(prefix).resolve()
        for prefix in (sys.prefix, sys.base_prefix, site.getusersitepackages())
    ]
    return any(not any(map(place.resolve().is_relative_to, libraries)) for place in _places(name))


def _sources(name: str) -> list[Path]:
    return [
        file
        for place in _places(name)
        for file in ([place] if place.is_file() else place.rglob("*.py"))
    ]


def imports_in(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # what cannot be imported takes no part in a result
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


@cache
def _source_digest(file: Path, _stamp: tuple[int, ...]) -> str:
    return xxhash.xxh3_128_hexdigest(file.read_bytes())
