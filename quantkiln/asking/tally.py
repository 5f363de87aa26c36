"""The shares of answers that end, loop and are right."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkiln.asking.answer import Answer

STANDARD_ERRORS = 1.96  # for an interval of 95%
HEADER = ("answers", "end by themselves", "loop", "are right")
INTERVALS = (
    "In brackets is each share's 95% interval. "
    "Only answers that a program can check count as right or wrong."
)


@dataclass(frozen=True)
class Share:
    count: int
    total: int

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Its 95% interval by Wilson's formula, which holds near 0 and 1 too."""
        if not self.total:
            return None
        padding = STANDARD_ERRORS**2
        centre = (self.count + padding / 2) / (self.total + padding)
        variance = self.count * (self.total - self.count) / self.total + padding / 4
        reach = STANDARD_ERRORS * math.sqrt(variance) / (self.total + padding)
        return max(centre - reach, 0), min(centre + reach, 1)

    def __str__(self) -> str:
        if not self.interval:
            return ""
        low, high = self.interval
        return f"{self.value:.0%} ({100 * low:.0f}-{100 * high:.0f})"


@dataclass(frozen=True)
class Tally:
    """The shares of one model's answers. An error in place of an answer is in none of them."""

    ended: Share
    looped: Share
    right: Share
    errors: int

    @staticmethod
    def of(answers: Sequence[Answer]) -> Tally:
        answered = [answer for answer in answers if not answer.error]
        checked = [answer.right for answer in answered if answer.right is not None]
        return Tally(
            ended=Share(sum(answer.ended for answer in answered), len(answered)),
            looped=Share(sum(answer.looped for answer in answered), len(answered)),
            right=Share(sum(checked), len(checked)),
            errors=len(answers) - len(answered),
        )

    @property
    def shares(self) -> dict[str, Share]:
        return {"ended": self.ended, "looped": self.looped, "right": self.right}

    def cells(self) -> list[str]:
        """Returns a table's row, to go under HEADER."""
        count = str(self.ended.total)
        if self.errors:
            count += f", and {self.errors} errors"
        return [count, *map(str, self.shares.values())]
