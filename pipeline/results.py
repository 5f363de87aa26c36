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
    """A file of tensors to write. `lay_out` gives its header and each tensor's place."""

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
    """What the stages have named for the run to make. Files are by their names in the output."""

    tensor_files: dict[str, TensorFile] = field(default_factory=dict)
    files: dict[str, Content] = field(default_factory=dict)
    beside: dict[Path, bytes] = field(default_factory=dict)  # asked for outside the output
    reports: dict[str, Work[dict[str, Any]]] = field(default_factory=dict)  # metrics, by stage


@dataclass
class Report:
    """What the stages have to tell. It goes into the summary and the manifest."""

    # By a checkpoint's folder within the output: facts such as its format, its provenance and the
    # engines' verdicts.
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Suggested shell commands, such as the one that serves the result.
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Warnings that are given only if no output needs the work.
    unless_used: list[tuple[Work[Any], str]] = field(default_factory=list)
    # By kind: the items that a warning only counts, such as layers. They become manifest notes.
    details: dict[str, list[str]] = field(default_factory=dict)
    # The keys of `details` that are not published.
    private_details: list[str] = field(default_factory=list)
    # Why the job can be planned, but not run.
    blockers: list[str] = field(default_factory=list)
    # What a plan only guesses at, and a run finds out.
    guesses: list[str] = field(default_factory=list)
    # The bounds on a score that were missed. The output is kept, and the exit code tells.
    failures: list[str] = field(default_factory=list)
    # The store's entries that a format rounds as it writes them, each with an entry for the value
    # that its file will hold. `evaluate` scores the latter.
    as_stored: dict[Entry, Entry] = field(default_factory=dict)
