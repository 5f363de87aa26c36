"""What a plan cannot know. A stage plans with a guess, and the job is planned again once more is known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pipeline.store import Fact
from pipeline.work import Work

T = TypeVar("T")


@dataclass
class Decisions:
    """Of one plan."""

    made: dict[str, Any] = field(
        default_factory=dict
    )  # by name: the results that earlier plans have found
    refused: dict[str, int] = field(
        default_factory=dict
    )  # by stage: how many of its guesses could not be planned
    open: dict[str, Work[Any]] = field(
        default_factory=dict
    )  # by name: the work that will make each of the others
    with_further_guesses: set[str] = field(default_factory=set)  # stages
    works: dict[str, list[Work[Any]]] = field(
        default_factory=lambda: defaultdict(list)
    )  # made or open, by stage
    is_deciding: bool = False  # such work is running

    def guess(self, stage: str, guesses: Sequence[T]) -> T:
        """The first that has not been refused."""
        number = min(self.refused.get(stage, 0), len(guesses) - 1)
        if number + 1 < len(guesses):
            self.with_further_guesses.add(stage)
        return guesses[number]

    def make(self, name: str, work: Work[Any]) -> None:
        self.is_deciding = True
        self.made[name] = work.result()

    @property
    def first(self) -> dict[str, Work[Any]]:
        """The open ones that the rest of the plan stands on, such as fetching an input."""
        return {
            name: work
            for name, work in self.open.items()
            if work.cost.download or work.cost.comes_first
        }


@dataclass(frozen=True)
class Decided:
    """The work behind a store's decisions. Its tensors depend on that, though none has it as an input."""

    works: tuple[Work[Any], ...] = ()

    def merged(self, other: Decided, base: Decided | None) -> Decided:
        return Decided(self.works + other.works)


DECIDED = Fact[Decided]("decisions", "any")
