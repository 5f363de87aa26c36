"""The search for the smallest checkpoint that scores under a bound, with few solves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

SOLVES = 3
USUAL_RATIO = 1.5  # of the worst kind's KL to the prediction, before any is known. A high guess makes a safe first try
LIKELY_FACTOR = 3  # a later attempt's prediction is seldom further than this from an earlier one's
AIM, NEAR_ENOUGH, LAST_AIM = 0.93, 0.85, 0.7  # shares of the bound
FLAT = 0.5  # a power under which the score hardly follows the prediction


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
    while len(made) < SOLVES and not any(
        NEAR_ENOUGH * bound <= each.scored <= bound for each in made
    ):
        # If all so far have missed, the last one must not.
        is_last_chance = len(made) == SOLVES - 1 and not any(each.scored <= bound for each in made)
        choice, predicted = choose(
            _prediction_for((LAST_AIM if is_last_chance else AIM) * bound, made)
        )
        if any(each.choice == choice for each in made):
            if any(each.scored <= bound for each in made):
                break
            choice, predicted = choose(LAST_AIM * min(each.predicted for each in made))
            if any(each.choice == choice for each in made):  # there is none more accurate
                break
        made.append(Attempt(choice, predicted, score(choice)))
    return made


def _prediction_for(kl: float, made: Sequence[Attempt[T]]) -> float:
    """What to ask of the prediction so as to score `kl`, by a power law through the attempts."""
    usable = (each for each in made if each.predicted > 0 < each.scored)
    if not (by_distance := sorted(usable, key=lambda each: abs(math.log(each.scored / kl)))):
        return kl / USUAL_RATIO
    near, far, power = by_distance[0], by_distance[-1], 1.0
    if near.predicted != far.predicted:
        power = math.log(near.scored / far.scored) / math.log(near.predicted / far.predicted)
    if (
        0 < power < FLAT and kl < near.scored
    ):  # a straight line sees an error that no choice removes, as a KV cache's
        return near.predicted + (kl - near.scored) * (near.predicted - far.predicted) / (
            near.scored - far.scored
        )
    return float(
        near.predicted * (kl / near.scored) ** (1 / min(max(power, FLAT), 2))
    )  # noise can give any power
