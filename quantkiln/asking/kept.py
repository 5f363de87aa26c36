"""The answers that are kept beside an output's manifest, and what is published of them."""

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
    """How a model was asked. Answers compare only where these are the same."""

    engine: str  # its title
    questions: str  # their digest
    is_shipped: bool
    max_tokens: int
    context: int | None  # the model's

    def __str__(self) -> str:
        whose = "quantkiln's model-written questions" if self.is_shipped else "custom questions"
        text = f"{self.engine} answered {whose}, greedily, "
        text += f"with up to {self.max_tokens:,} tokens for each"
        if self.context:
            text += f", as far as a context of {self.context:,} has room"
        return text


@dataclass(frozen=True)
class Summary:
    """What is published of an asking. It has no question and no answer, as those may be private."""

    conditions: Conditions
    tally: Tally


@dataclass(frozen=True)
class Asking:
    """The answers of one `quantkiln ask` for one model."""

    conditions: Conditions
    server_key: str  # the digest of how the server was reached or started
    answers: list[Answer]


@dataclass(frozen=True)
class AnswerFile:
    """The askings that an output keeps. One that was stopped does not displace a whole one."""

    finished: Asking | None = None
    unfinished: Asking | None = None

    @staticmethod
    def read(folder: Path) -> AnswerFile:
        path = folder / ANSWERS
        return _built(AnswerFile, read_json(path), path) if path.is_file() else AnswerFile()

    def to_go_on_from(self, conditions: Conditions, server_key: str) -> dict[int, Answer]:
        """Returns, by number, the answers of an unfinished asking of the very same kind.

        Errors and empty answers are left out, so that those questions are asked again.
        """
        asking = self.unfinished
        if not asking or (asking.conditions, asking.server_key) != (conditions, server_key):
            return {}
        usable = [answer for answer in asking.answers if answer.shown and not answer.error]
        return {answer.number: answer for answer in usable}

    def write(self, folder: Path) -> None:
        write_atomically(folder / ANSWERS, json_bytes(asdict(self)))


def summary_of(folder: Path, manifest: Manifest) -> Summary | None:
    """Sums up the answers of the output or package whose manifest lies in the folder, if any."""
    if NOTE in manifest.notes:
        return published_summary(manifest)
    asking = AnswerFile.read(folder).finished
    return Summary(asking.conditions, Tally.of(asking.answers)) if asking else None


def published_summary(manifest: Manifest) -> Summary | None:
    if NOTE not in manifest.notes:
        return None
    return _built(Summary, manifest.notes[NOTE], Path(NAME))


def how_asked(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """Yields the sentences that go under a table of the summaries, which are by name."""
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
    """Builds a dataclass from the JSON that was read at `path`, and checks its fields."""
    builder = Builder(imports=False)
    value: Kept = builder.instance(kind, content, "")
    if builder.problems:
        raise UserError(
            f"The answers in {path} are damaged: {builder.problems[0][:200]} "
            "Delete them, and ask again."
        )
    return value
