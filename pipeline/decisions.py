"""What a plan cannot know.

A stage plans with a guess, and the job is planned again once more is known.
"""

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
    """The decisions of one plan: those that are made, and those that it guesses at."""

    # By the decision's name: the results that earlier plans have found.
    made: dict[str, Any] = field(default_factory=dict)
    # By stage: how many of its guesses could not be planned.
    refused: dict[str, int] = field(default_factory=dict)
    # By the decision's name: the work that will make each one that is not made yet.
    open: dict[str, Work[Any]] = field(default_factory=dict)
    # The stages that have another guess, should their present one be refused.
    with_further_guesses: set[str] = field(default_factory=set)
    # By stage: the work of its decisions, made or open.
    works: dict[str, list[Work[Any]]] = field(default_factory=lambda: defaultdict(list))
    is_deciding: bool = False  # whether the work of a decision is running

    def guess(self, stage: str, guesses: Sequence[T]) -> T:
        """Returns the stage's first guess that has not been refused, or else its last."""
        last = len(guesses) - 1
        number = min(self.refused.get(stage, 0), last)
        if number < last:
            self.with_further_guesses.add(stage)
        return guesses[number]

    def make(self, name: str, work: Work[Any]) -> None:
        """Does the work of a decision, and keeps its result."""
        self.is_deciding = True
        self.made[name] = work.result()

    @property
    def first(self) -> dict[str, Work[Any]]:
        """The open decisions that the rest of the plan stands on, such as fetching an input."""
        first = {}
        for name, work in self.open.items():
            if work.cost.download or work.cost.comes_first:
                first[name] = work
        return first


@dataclass(frozen=True)
class Decided:
    """The work behind a store's decisions.

    The store's tensors depend on that work, though none has it as an input.
    """

    works: tuple[Work[Any], ...] = ()

    def merged(self, other: Decided, base: Decided | None) -> Decided:
        return Decided(self.works + other.works)


DECIDED = Fact[Decided]("decisions", "any")
