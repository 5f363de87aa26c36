"""Costly results, kept by content, a part (a layer, or less) at a time."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.digest import file_digest
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.files import locked
from pipeline.lazy import torch
from pipeline.ownership import cached_files, remove_cached_files
from pipeline.peers import Peers
from pipeline.tensorfile import TensorWriter, open_with_metadata, safetensors_container

RESULTS, DIGESTS, LOCK = "results", "digests", "in-use.lock"
CACHED_NAME_LENGTH = 140  # allowed for results/KIND/KEY/PART.DIGEST.safetensors
_USERS = "users"  # each job that uses a result holds a lock on this file, and its time is that of the last use


@dataclass(frozen=True)
class Part:
    tensors: dict[str, Entry]
    notes: Any


@dataclass(frozen=True)
class CachedResult:
    """The parts of one result. A file's name holds its digest, so that a damaged one is simply not found."""

    folder: Path
    peers: Peers
    reused: Counter[str]
    kept: set[Path]
    check_inputs: Callable[[], None]  # raises if what the key stands for has changed

    def get(self, name: str) -> Part | None:
        file = self.peers.by_leader(lambda: self._find(name))
        if file is None:
            return None
        if self.folder / file not in self.kept:  # or else this very run has made it, or counted it
            self.reused[self.folder.parent.name] += 1
        self.kept.add(self.folder / file)
        return _open(self.folder / file)

    def has(self, name: str) -> bool:
        """Without reading it, so it may yet turn out to be damaged."""
        return self.peers.by_leader(lambda: name in self._files)

    def put(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> Part:
        file = self.peers.by_leader(lambda: self._write(name, tensors, notes))
        self.kept.add(self.folder / file)
        return _open(self.folder / file)

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """By part, as they were when it was first asked. Nobody else writes here while we hold the result's lock."""
        files = defaultdict(list)
        for path in sorted(self.folder.glob("*.safetensors")):
            files[path.name.partition(".")[0]].append(path)
        return dict(files)

    def _find(self, name: str) -> str | None:
        for path in self._files.get(name, ()):
            if file_digest(path) == path.name.split(".")[-2]:
                return path.name
        return None

    def _write(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any) -> str:
        self.check_inputs()
        partial = self.folder / "partial"  # the result's lock makes this name ours
        entries = {key: Entry.of(tensor) for key, tensor in tensors.items()}
        try:
            with closing(
                TensorWriter(partial, safetensors_container(entries, {"notes": json.dumps(notes)}))
            ) as writer:
                for key, tensor in tensors.items():
                    writer.append(key, tensor)
                digest = writer.finish()
            return partial.replace(self.folder / f"{name}.{digest}.safetensors").name
        finally:
            partial.unlink(missing_ok=True)


def _open(path: Path) -> Part:
    tensors, metadata = open_with_metadata(path)
    return Part(tensors, json.loads(metadata["notes"]))


class Cache:
    def __init__(self, root: Path, peers: Peers, check_inputs: Callable[[], None]) -> None:
        self.root, self.peers, self._check_inputs = root, peers, check_inputs
        self.reused: Counter[str] = Counter()
        self.kept: set[Path] = set()  # the parts that this run has found or stored
        self.in_use = ExitStack()  # results are read until the job ends, and that closes this

    @contextmanager
    def cached_result(self, kind: str, key: str) -> Iterator[CachedResult]:
        """A run that wants the same result as another waits here, and then finds it done."""
        folder = self.root / RESULTS / kind / self.peers.gather(key)[0]
        with ExitStack() as held:
            if self.peers.leads:
                self.in_use.enter_context(locked(folder / _USERS, shared=True))
                (folder / _USERS).touch()
                held.enter_context(locked(folder / "lock"))
            yield CachedResult(folder, self.peers, self.reused, self.kept, self._check_inputs)


def contents(root: Path) -> dict[str, dict[str, int]]:
    """For each kind of result: how many there are, their parts, and their bytes."""
    kinds = defaultdict(list)
    for path in sorted(cached_files(root)):
        if path.suffix == ".safetensors":
            kinds[path.parent.parent.name].append(path)
    return {
        kind: {
            "results": len({part.parent for part in parts}),
            "parts": len(parts),
            "bytes": sum(part.stat().st_size for part in parts),
        }
        for kind, parts in kinds.items()
    }


def trim(root: Path, limit: float) -> None:
    """Drops the least recently used results until the rest fit in `limit` bytes, but none that a job is using."""
    parts, sizes, last_uses = defaultdict(list), Counter[Path](), dict[Path, int]()
    for path in cached_files(root):
        with suppress(FileNotFoundError):  # another run may be trimming too
            status, folder = path.stat(), path.parent
            last_uses[folder] = max(status.st_mtime_ns, last_uses.get(folder, 0))
            if folder.name != DIGESTS and status.st_size:
                parts[folder].append(path)
                sizes[folder] += status.st_size
    total = sizes.total()
    for folder in sorted(parts, key=last_uses.__getitem__):
        if total > limit:
            with suppress(UserError), locked(folder / _USERS, busy="A job is using it."):
                for path in parts[folder]:
                    path.unlink(missing_ok=True)
                total -= sizes[folder]


def clear(root: Path) -> None:
    """Removes only what a cache puts there."""
    if not (root / LOCK).exists():
        return
    with locked(
        root / LOCK, busy=f"A run is using the cache in {root}. Clear it when that has ended."
    ):
        remove_cached_files(root)
