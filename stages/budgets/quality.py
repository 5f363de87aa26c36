"""The search for the smallest checkpoint that scores under a bound, with few solves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

SOLVES = 3
USUAL_RATIO = 1.5  # of the worst kind's KL to the predicted one, which is a mean over the calibration text
AIM, NEAR_ENOUGH, LAST_AIM = 0.93, 0.85, 0.7  # shares of the bound


@dataclass(frozen=True)
class Attempt(Generic[T]):
    choice: T
    predicted: float
    scored: float


def attempts_at(
    bound: float, choose: Callable[[float], tuple[T, float]], score: Callable[[T], float]
) -> list[Attempt[T]]:
    """`choose` gives the smallest choice whose predicted KL is at most the given one, with that prediction."""
    made: list[Attempt[T]] = []
    while len(made) < SOLVES and not any(NEAR_ENOUGH * bound <= each.scored <= bound for each in made):
        # If all so far have missed, the last one must not.
        is_last_chance = len(made) == SOLVES - 1 and not any(each.scored <= bound for each in made)
        choice, predicted = choose(_prediction_for((LAST_AIM if is_last_chance else AIM) * bound, made))
        if any(each.choice == choice for each in made):
            if any(each.scored <= bound for each in made):
                break
            choice, predicted = choose(LAST_AIM * min(each.predicted for each in made))
            if any(each.choice == choice for each in made):  # there is none more accurate
                break
        made.append(Attempt(choice, predicted, score(choice)))
    return made


def _prediction_for(kl: float, made: Sequence[Attempt[T]]) -> float:
    """What to ask of the prediction so as to score `kl`: along a line through the attempts, in logarithms."""
    points = [(math.log(each.predicted), math.log(each.scored)) for each in made if each.predicted > 0 < each.scored]
    if not points:
        return kl / USUAL_RATIO
    (x, y), *others = sorted(points, key=lambda point: abs(point[1] - math.log(kl)))
    slope = next(((y - other_y) / (x - other_x) for other_x, other_y in others if other_x != x), 1.0)
    return math.exp(x + (math.log(kl) - y) / min(max(slope, 0.25), 2))  # noise can give any slope
