"""An engine as data: the formats that it reads, and its limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from stages.engines.written import KernelCall, Written

Test = Callable[[Written], object]


@dataclass(frozen=True)
class Limit:
    """Reads as a sentence: the engine, the outcome, and `what`. A note objects to nothing, and `what` has its verb."""

    outcome: Literal["refuses", "misreads", "note"]
    what: str
    remedy: str
    source: str  # the file of the engine that says so
    applies: Test
    formats: str = ""  # separated by spaces; empty for all that the engine reads

    def sentence(self, engine: Engine) -> str:
        verb = "" if self.outcome == "note" else f"{self.outcome} "
        return f"{engine.title} {verb}{self.what}."


@dataclass(frozen=True)
class Engine:
    name: str  # the value of the key `engine`
    title: str
    version: str  # whose source the limits were read from
    formats: Sequence[str]
    limits: Sequence[Limit]
    command: Callable[[Written], str]  # with DIR for the folder

    def limits_on(self, written: Written) -> list[Limit]:
        if written.format not in self.formats:
            return [
                Limit(
                    "refuses", f"export={written.format}", f"Use export={self.formats[0]}, or another engine.", "", bool
                )
            ]
        own = (limit for limit in self.limits if not limit.formats or written.format in limit.formats.split())
        return [limit for limit in own if limit.applies(written)]

    def objections(self, written: Written) -> list[Limit]:
        return [limit for limit in self.limits_on(written) if limit.outcome != "note"]


def any_layer(test: Callable[[KernelCall], object]) -> Test:
    return lambda written: any(map(test, written.calls))


def flags(**values: object) -> str:
    """Command-line flags, each after a space. True is a switch, and False and None are left out."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return "".join(f" {flag}" if value is True else f" {flag} {value}" for flag, value in given.items())


def above_one(size: int) -> int | None:
    return size if size > 1 else None
