"""What a plan cannot know.

A stage plans with a guess, and the job is planned again once more is known.

Each attempt at a plan gets a new `Decisions`, which its stages fill through `Context.decided`. The
executor calls `make` on open decisions, and then drops that plan for a new one. So nothing ever
clears `open` or `is_deciding`. Only `made` is carried into the new plan, where the same call of
`Context.decided` finds its result by name: a digest of the stage, the work's label and its key.

`refused` lasts for one call of `make_plan`, which starts the stages again after each refusal.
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

    # By the decision's name: the results so far, with those of the run's earlier plans.
    made: dict[str, Any] = field(default_factory=dict)
    # By stage: how many of its guesses could not be planned.
    refused: dict[str, int] = field(default_factory=dict)
    # By the decision's name: the work for each one that this plan had to guess at.
    open: dict[str, Work[Any]] = field(default_factory=dict)
    # The stages that have another guess, should their present one be refused.
    with_further_guesses: set[str] = field(default_factory=set)
    # By stage: the work of its decisions, made or open.
    works: dict[str, list[Work[Any]]] = field(default_factory=lambda: defaultdict(list))
    # Whether `make` has been called. A decision's work may itself plan, as a budget's search does,
    # and the decisions that it meets there are then made at once instead of guessed.
    is_deciding: bool = False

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
        """The open decisions that the rest of the plan stands on, such as fetching an input.

        A run makes them before it claims its output, and the others after.
        """
        first = {}
        for name, work in self.open.items():
            if work.cost.download or work.cost.comes_first:
                first[name] = work
        return first


@dataclass(frozen=True)
class Decided:
    """The work behind a store's decisions.

    The store's tensors depend on that work, though none has it as an input. `samples_behind` reads
    this to tell whether the tensors depend on the calibration samples.
    """

    works: tuple[Work[Any], ...] = ()

    def merged(self, other: Decided, base: Decided | None) -> Decided:
        """Joins the works of two branches, for `store.merge`.

        What both inherited from `base` is then listed twice. That is harmless, as the works are
        only the roots of a walk by `upstream`, which visits each once.
        """
        return Decided(self.works + other.works)


# The planner sets this after any stage that has given `Context.decided` a work. "any" stands where
# a fact names that stage for the error of `Fact.require`, which is never called for this one.
DECIDED = Fact[Decided]("decisions", "any")
