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
from typing import NamedTuple

import xxhash

from pipeline.files import write_atomically
from pipeline.system import changed_ns

LIBRARIES = (
    "quantkiln", "torch", "transformers", "tokenizers", "datasets", "safetensors", "hydra-core",
    "gguf", "numba", "numpy", "triton", "pillow",
)  # fmt: skip
OWN_PACKAGES = ("pipeline", "stages", "quantkiln")
SETTLED_NS = 2 * 10**9  # a younger file could change again within one tick of its clock
_REMEMBERED_FROM = 1 << 24  # bytes; a smaller file's digest is computed each time
_BLOCK_BYTES = 1 << 22  # that are copied at a time


def hasher() -> xxhash.xxh3_128:
    """Returns a new XXH3-128 hasher, which keeps up with the disk.

    It finds accidents, not forgeries. `xxhsum -H2` prints the same value.
    """
    return xxhash.xxh3_128()


def digest_of(*parts: object) -> str:
    """Returns the digest of some values as JSON. What JSON cannot hold counts by its repr."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return xxhash.xxh3_128_hexdigest(text.encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, hasher).hexdigest()  # type: ignore[arg-type]


def copy_with_digests(source: Path, target: Path, skipped: int, header: bytes) -> tuple[str, str]:
    """Copies a file, with `header` in place of its first `skipped` bytes.

    Returns the source's digest and the copy's.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    source_hasher = hasher()
    copy_hasher = hasher()
    with source.open("rb") as reader, target.open("xb") as writer:
        source_hasher.update(reader.read(skipped))
        copy_hasher.update(header)
        writer.write(header)
        while block := reader.read(_BLOCK_BYTES):
            source_hasher.update(block)
            copy_hasher.update(block)
            writer.write(block)
    return source_hasher.hexdigest(), copy_hasher.hexdigest()


class Stamp(NamedTuple):
    """What the file system says of a file. It changes whenever the file does."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(
        device=status.st_dev,
        inode=status.st_ino,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
        changed_ns=changed_ns(path, status),
    )


def remembered_digest(path: Path, memory: Path | None) -> str:
    """Returns a file's digest. The folder `memory` keeps a large file's until its stamp changes."""
    current = stamp(path)
    if memory is None or current.size < _REMEMBERED_FROM:
        return file_digest(path)

    # A record holds the digest, and a digest of that to tell whether the record is whole.
    record = memory / digest_of(str(path.resolve()), current)
    with suppress(OSError, ValueError):
        digest, check = record.read_text("utf-8").split()
        if check == digest_of(digest):
            return digest

    is_settled = time.time_ns() - current.changed_ns > SETTLED_NS
    digest = file_digest(path)
    if is_settled and stamp(path) == current:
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
    """Returns a digest of the source of the classes, their bases and this framework.

    It covers each class's whole package or file, and whatever those import from outside the
    installed libraries. Imports of `stages` and `quantkiln` are not followed: those packages count
    only if a class or one of its bases is defined in them.
    """
    top_modules = {__package__}
    for cls in classes:
        top_modules.update(base.__module__.partition(".")[0] for base in cls.__mro__)

    digests: dict[Path, str] = {}
    modules = list(top_modules - sys.stdlib_module_names)
    for module in modules:  # the list grows as it is walked
        if module in OWN_PACKAGES:
            digests |= _own_digests(module)
            continue
        imported: set[str] = set()
        for file in _sources(module):
            digests[file] = _source_digest(file, stamp(file))
            imported.update(imports_in(file.read_bytes()))
        unseen = imported - {*modules, *OWN_PACKAGES}
        modules.extend(filter(_is_users, unseen))
    return digest_of(sorted((file.name, digest) for file, digest in digests.items()))


@cache
def _own_digests(package: str) -> dict[Path, str]:
    """Returns the digest of each file of one of our packages.

    They are read once, as our modules are: a process does not load them again.
    """
    return {file: xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in _sources(package)}


def _places(module: str) -> list[Path]:
    """Returns a top-level module's file, or a package's folders, without importing it."""
    spec = sys.modules[module].__spec__ if module in sys.modules else find_spec(module)
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file and spec and spec.has_location:
        file = spec.origin
    return [Path(file)] if file else []


def _is_users(module: str) -> bool:
    """Whether any of a top-level module lies outside Python and its installed libraries."""
    prefixes = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    libraries = [Path(prefix).resolve() for prefix in prefixes]
    for place in _places(module):
        resolved = place.resolve()
        if not any(resolved.is_relative_to(library) for library in libraries):
            return True
    return False


def _sources(module: str) -> list[Path]:
    """Returns the source files of a top-level module or package."""
    files = []
    for place in _places(module):
        if place.is_file():
            files.append(place)
        else:
            files.extend(place.rglob("*.py"))
    return files


def imports_in(source: bytes) -> Iterator[str]:
    """Yields the top-level module of each absolute import in a file's source."""
    with suppress(SyntaxError, ValueError):  # what cannot be imported takes no part in a result
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield alias.name.partition(".")[0]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


@cache
def _source_digest(file: Path, _stamp: Stamp) -> str:
    """Returns a source file's digest. The stamp is there so that a changed file is read again."""
    return xxhash.xxh3_128_hexdigest(file.read_bytes())
