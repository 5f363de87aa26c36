"""What the stages of a run declare that it will write, and what they have to tell about it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.tensorfile import Container, safetensors_container
from pipeline.work import Work

Content = bytes | Path | Work[bytes]


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Entry]
    together: Hashable  # files with the same value are written side by side
    lay_out: Callable[[Mapping[str, Entry]], Container] = safetensors_container

    @cached_property
    def container(self) -> Container:
        return self.lay_out(self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())


@dataclass
class Outputs:
    tensor_files: dict[str, TensorFile] = field(default_factory=dict)
    files: dict[str, Content] = field(default_factory=dict)
    beside: dict[Path, bytes] = field(default_factory=dict)  # asked for outside the output
    reports: dict[str, Work[dict[str, Any]]] = field(default_factory=dict)  # metrics, by stage


@dataclass
class Report:
    """Goes into the summary and the manifest."""

    checkpoints: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # by folder: what its files do not say
    commands: list[str] = field(default_factory=list)  # what to do with the result
    warnings: list[str] = field(default_factory=list)
    unless_used: list[tuple[Work[Any], str]] = field(
        default_factory=list
    )  # warnings, if no output needs the work
    details: dict[str, list[str]] = field(default_factory=dict)  # what warnings only count
    private_details: list[str] = field(
        default_factory=list
    )  # those of their keys that are not published
    blockers: list[str] = field(default_factory=list)  # why the job can be planned, but not run
    guesses: list[str] = field(
        default_factory=list
    )  # what a plan only guesses at, and a run finds out
    failures: list[str] = field(
        default_factory=list
    )  # missed bounds: the output is kept, the exit code tells
    as_stored: dict[Entry, Entry] = field(
        default_factory=dict
    )  # tensors that the files round further, for a score
