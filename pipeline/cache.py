"""Costly results, kept by content, a part (a layer, or less) at a time.

A result is the folder results/KIND/KEY, and each of its parts is a safetensors file there. Of a
run's processes, only the leader takes locks and writes. There are three locks:

- `lock`, in a result's folder, is exclusive, and held while the result is open.
- `users`, beside it, is shared, and held until the job ends, as parts are read lazily. `trim` skips
  a result on which it is held.
- `in-use.lock`, at the root, is shared by all runs. `clear` refuses while it is held.
"""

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

# What the cache's root holds.
RESULTS = "results"
DIGESTS = "digests"
LOCK = "in-use.lock"

CACHED_NAME_LENGTH = 140  # allowed for results/KIND/KEY/PART.DIGEST.safetensors
# Each job that uses a result holds a lock on this file, whose time is that of the last use.
_USERS = "users"


@dataclass(frozen=True)
class Part:
    """One file of a result: its tensors, read lazily, and the JSON data stored with them."""

    tensors: dict[str, Entry]
    notes: Any


@dataclass(frozen=True)
class CachedResult:
    """The parts of one result.

    A file's name holds its digest, so that a damaged one is simply not found.
    """

    folder: Path
    peers: Peers
    # These two are `Cache.reused` and `Cache.kept` themselves, which all results add to.
    reused: Counter[str]
    kept: set[Path]
    check_inputs: Callable[[], None]  # raises if what the key stands for has changed

    def get(self, name: str) -> Part | None:
        """Returns the part, or None if it is missing or damaged."""
        file_name = self.peers.by_leader(lambda: self._find(name))
        if file_name is None:
            return None
        path = self.folder / file_name
        if path not in self.kept:  # a kept part was made by this very run, or is counted already
            kind = self.folder.parent.name
            self.reused[kind] += 1
        self.kept.add(path)
        return _open(path)

    def has(self, name: str) -> bool:
        """Whether the part has a file. That is not read, so it may yet turn out to be damaged."""
        return self.peers.by_leader(lambda: name in self._files)

    def put(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> Part:
        """Stores a part, and returns it as `get` would."""
        file_name = self.peers.by_leader(lambda: self._write(name, tensors, notes))
        path = self.folder / file_name
        self.kept.add(path)
        return _open(path)

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """The files of each part, as they were when this was first asked.

        Nobody else writes here while we hold the result's lock. Our own later `put` is not added,
        so its caller keeps the `Part` that it returns.
        """
        files = defaultdict(list)
        for path in sorted(self.folder.glob("*.safetensors")):
            part_name = path.name.partition(".")[0]
            files[part_name].append(path)
        return dict(files)

    def _find(self, name: str) -> str | None:
        """Returns the name of an undamaged file of the part, if it has one."""
        for path in self._files.get(name, ()):
            digest_in_name = path.name.split(".")[-2]
            if file_digest(path) == digest_in_name:
                return path.name
        return None

    def _write(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any) -> str:
        """Writes a part's file, and returns the name that it got."""
        self.check_inputs()
        partial = self.folder / "partial"  # the result's lock makes this name ours
        entries = {key: Entry.of(tensor) for key, tensor in tensors.items()}
        try:
            container = safetensors_container(entries, {"notes": json.dumps(notes)})
            with closing(TensorWriter(partial, container)) as writer:
                for key, tensor in tensors.items():
                    writer.append(key, tensor)
                digest = writer.finish()
            file_name = f"{name}.{digest}.safetensors"
            partial.replace(self.folder / file_name)
            return file_name
        finally:
            partial.unlink(missing_ok=True)


def _open(path: Path) -> Part:
    tensors, metadata = open_with_metadata(path)
    return Part(tensors, json.loads(metadata["notes"]))


class Cache:
    """One run's access to the cache's folder."""

    def __init__(self, root: Path, peers: Peers, check_inputs: Callable[[], None]) -> None:
        self.root = root
        self.peers = peers
        self._check_inputs = check_inputs
        self.reused: Counter[str] = Counter()  # by kind: how many parts came from earlier runs
        self.kept: set[Path] = set()  # the parts that this run has found or stored
        # Holds the `users` lock of each opened result. The executor closes it when the job ends.
        self.in_use = ExitStack()

    @contextmanager
    def cached_result(self, kind: str, key: str) -> Iterator[CachedResult]:
        """Opens a result, and keeps other runs out of it for the length of the block.

        A run that wants the same result as another waits here, and then finds it done.
        """
        leaders_key = self.peers.gather(key)[0]
        folder = self.root / RESULTS / kind / leaders_key
        with ExitStack() as held:
            if self.peers.leads:
                self.in_use.enter_context(locked(folder / _USERS, shared=True))
                (folder / _USERS).touch()
                held.enter_context(locked(folder / "lock"))
            yield CachedResult(folder, self.peers, self.reused, self.kept, self._check_inputs)


def contents(root: Path) -> dict[str, dict[str, int]]:
    """Counts the results of each kind, their parts, and their bytes."""
    parts_by_kind = defaultdict(list)
    for path in sorted(cached_files(root)):
        if path.suffix == ".safetensors":
            kind = path.parent.parent.name
            parts_by_kind[kind].append(path)

    counts = {}
    for kind, parts in parts_by_kind.items():
        counts[kind] = {
            "results": len({part.parent for part in parts}),
            "parts": len(parts),
            "bytes": sum(part.stat().st_size for part in parts),
        }
    return counts


def trim(root: Path, limit: float) -> None:
    """Drops the least recently used results until the rest fit in `limit` bytes.

    A result that a job is using stays.
    """
    # These three are by the result's folder.
    parts: dict[Path, list[Path]] = defaultdict(list)
    sizes: Counter[Path] = Counter()
    last_uses: dict[Path, int] = {}
    for path in cached_files(root):
        with suppress(FileNotFoundError):  # another run may be trimming too
            status = path.stat()
            folder = path.parent
            last_uses[folder] = max(status.st_mtime_ns, last_uses.get(folder, 0))
            # Lock files are empty, and stay. So do the remembered digests of inputs.
            if folder.name != DIGESTS and status.st_size:
                parts[folder].append(path)
                sizes[folder] += status.st_size

    total = sizes.total()
    for folder in sorted(parts, key=lambda folder: last_uses[folder]):
        if total <= limit:
            break
        with suppress(UserError), locked(folder / _USERS, busy="A job is using it."):
            for path in parts[folder]:
                path.unlink(missing_ok=True)
            total -= sizes[folder]


def clear(root: Path) -> None:
    """Empties the cache. It removes only what a cache puts there."""
    if not (root / LOCK).exists():
        return
    busy = f"A run is using the cache in {root}. Clear it when that has ended."
    with locked(root / LOCK, busy=busy):
        remove_cached_files(root)
