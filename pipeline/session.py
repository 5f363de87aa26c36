"""The state of one run: what its stages declared, and the services that their lazy work uses."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.cache import DIGESTS, Cache
from pipeline.digest import remembered_digest, stamp
from pipeline.entry import Entry, Work
from pipeline.lazy import torch
from pipeline.output import Output
from pipeline.peers import Peers
from pipeline.progress import Progress
from pipeline.settings import Settings

Content = bytes | Path | Work[bytes]


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Entry]
    together: Hashable  # files with the same value are written side by side

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())


@dataclass(frozen=True)
class Input:
    stage: str
    stamp: tuple[int, ...] | None  # None for a folder


@dataclass
class Session:
    settings: Settings
    peers: Peers
    progress: Progress
    may_download: bool
    awaits_download: bool = False  # a stage planned without files that a run will fetch
    blockers: list[str] = field(default_factory=list)  # why the job can be planned, but not run
    inputs: dict[Path, Input] = field(default_factory=dict)
    tensor_files: dict[str, TensorFile] = field(default_factory=dict)
    files: dict[str, Content] = field(default_factory=dict)
    beside: dict[Path, bytes] = field(default_factory=dict)  # asked for outside the output
    reports: dict[str, Work[dict[str, Any]]] = field(default_factory=dict)
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)  # by folder: what its files do not say
    commands: list[str] = field(default_factory=list)  # what to do with the result
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # missed bounds: the output is kept, the exit code tells
    _digests: dict[Path, str] = field(default_factory=dict)

    @cached_property
    def output(self) -> Output:
        return Output(self.settings.output)

    @cached_property
    def device(self) -> torch.device:
        return self.peers.device(self.settings.device)

    @cached_property
    def cache(self) -> Cache:
        """With the cache off, results still go to disk, but among the run's scratch files."""
        return Cache(self.settings.cache.root if self.settings.cache.enabled else self.output.scratch, self.peers)

    def add_input(self, path: Path, stage: str) -> None:
        self.inputs.setdefault(path, Input(stage, stamp(path) if path.is_file() else None))

    def digest(self, path: Path) -> str:
        if path not in self._digests:
            memory = self.settings.cache.root / DIGESTS if self.settings.cache.enabled else None
            self._digests[path] = remembered_digest(path, memory)
        return self._digests[path]

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.progress.say(f"Warning: {message}")
