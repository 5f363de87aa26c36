"""The answers that are kept beside an output's manifest, and the little that is published of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import UserError, listed
from pipeline.files import json_bytes, read_json, write_atomically
from pipeline.manifest import ANSWERS, NAME, Manifest
from pipeline.options import Builder
from quantkiln.asking.answer import Answer
from quantkiln.asking.tally import INTERVALS, Tally

NOTE = "answers"  # in a package's manifest, its `Summary`
Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Conditions:
    """Answers compare only where these are the same."""

    engine: str  # its title
    questions: str  # their digest
    is_shipped: bool
    max_tokens: int
    context: int | None  # the model's

    def __str__(self) -> str:
        whose = "quantkiln's model-written questions" if self.is_shipped else "custom questions"
        text = f"{self.engine} answered {whose}, greedily, with up to {self.max_tokens:,} tokens for each"
        return f"{text}, as far as a context of {self.context:,} has room" if self.context else text


@dataclass(frozen=True)
class Summary:
    """It holds no question and no answer, as those may be private."""

    conditions: Conditions
    tally: Tally


@dataclass(frozen=True)
class Asking:
    conditions: Conditions
    server_key: str  # the digest of how the server was reached or started
    answers: list[Answer]


@dataclass(frozen=True)
class AnswerFile:
    """An asking that was stopped does not displace the last whole one."""

    finished: Asking | None = None
    unfinished: Asking | None = None

    @staticmethod
    def read(folder: Path) -> AnswerFile:
        path = folder / ANSWERS
        return _built(AnswerFile, read_json(path), path) if path.is_file() else AnswerFile()

    def to_go_on_from(self, conditions: Conditions, server_key: str) -> dict[int, Answer]:
        """By number, those of an unfinished asking of the very same kind. Errors and empty ones are asked again."""
        asking = self.unfinished
        if not asking or (asking.conditions, asking.server_key) != (conditions, server_key):
            return {}
        return {
            answer.number: answer for answer in asking.answers if answer.shown and not answer.error
        }

    def write(self, folder: Path) -> None:
        write_atomically(folder / ANSWERS, json_bytes(asdict(self)))


def summary_of(folder: Path, manifest: Manifest) -> Summary | None:
    """Of the output or the package whose manifest lies in the folder. None if it was never asked."""
    if NOTE in manifest.notes:
        return published_summary(manifest)
    asking = AnswerFile.read(folder).finished
    return Summary(asking.conditions, Tally.of(asking.answers)) if asking else None


def published_summary(manifest: Manifest) -> Summary | None:
    return _built(Summary, manifest.notes[NOTE], Path(NAME)) if NOTE in manifest.notes else None


def how_asked(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """The sentences under a table of these, which are by name."""
    names = defaultdict(list)
    for name, summary in summaries.items():
        names[summary.conditions].append(name)
    if len(names) > 1:
        yield "These were asked in different ways, so their answers compare only within each group."
        for conditions, group in names.items():
            yield f"For {listed(group, 'and')}: {conditions}."
    else:
        yield from (f"{conditions}." for conditions in names)
    if names:
        yield INTERVALS


def _built(kind: type[Kept], content: Any, path: Path) -> Kept:
    builder = Builder(imports=False)
    value: Kept = builder.instance(kind, content, "")
    if builder.problems:
        raise UserError(
            f"The answers in {path} are damaged: {builder.problems[0][:200]} Delete them, and ask again."
        )
    return value
