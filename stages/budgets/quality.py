"""The search for the smallest checkpoint that scores under a bound, with few solves.

A choice of encodings has two KLs. The *predicted* one is cheap: it is the sum of the measured costs
of its encodings. The *scored* one takes a solve and an evaluation: it is the KL on the worst kind
of text, and the bound is on that. Each attempt shows better how the two are related.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

SOLVES = 3  # the most attempts that are made
# The worst kind's KL over the prediction, before any is known. A high guess makes a safe first try.
USUAL_RATIO = 1.5
# A later attempt's prediction is seldom further than this factor from an earlier one's. The fit
# stage asks for the choices within it to be solved in the same walk.
LIKELY_FACTOR = 3

# Shares of the bound.
AIM = 0.93  # what an attempt aims to score
NEAR_ENOUGH = 0.85  # a score between this and the bound ends the search
LAST_AIM = 0.7  # for an attempt that must not miss

# The score is taken to be a power of the prediction. Noise can give any power, so it is clamped.
FLAT = 0.5  # under this, the score hardly follows the prediction
STEEP = 2


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """A choice that was solved, with its predicted KL and the KL that it scored."""

    choice: T
    predicted: float
    scored: float


def attempts_at(
    bound: float, choose: Callable[[float], tuple[T, float]], score: Callable[[T], float]
) -> list[Attempt[T]]:
    """Scores choices until one is just under the bound, or `SOLVES` have been tried.

    `choose` gives the smallest choice whose predicted KL is at most the given one, with that
    prediction.
    """
    attempts: list[Attempt[T]] = []
    while len(attempts) < SOLVES:
        tried = [attempt.choice for attempt in attempts]
        is_met = any(attempt.scored <= bound for attempt in attempts)
        # If all so far have missed, the last one must not.
        is_last_chance = len(attempts) == SOLVES - 1 and not is_met
        aim = LAST_AIM if is_last_chance else AIM
        choice, predicted = choose(_prediction_for(aim * bound, attempts))
        if choice in tried:
            if is_met:
                break
            lowest_prediction = min(attempt.predicted for attempt in attempts)
            choice, predicted = choose(LAST_AIM * lowest_prediction)
            if choice in tried:  # there is none more accurate
                break
        scored = score(choice)
        attempts.append(Attempt(choice, predicted, scored))
        if NEAR_ENOUGH * bound <= scored <= bound:
            break
    return attempts


def _prediction_for(kl: float, attempts: Sequence[Attempt[T]]) -> float:
    """The predicted KL that is likely to score `kl`, by a power law through the attempts.

    It takes scored = c * predicted ** power, through the attempt that scored nearest to `kl`. The
    power comes from that attempt and the furthest one, and is 1 while there is only one.
    """
    usable = [attempt for attempt in attempts if attempt.predicted > 0 and attempt.scored > 0]
    if not usable:
        return kl / USUAL_RATIO
    by_distance = sorted(usable, key=lambda attempt: abs(math.log(attempt.scored / kl)))
    near = by_distance[0]
    far = by_distance[-1]
    power = 1.0
    if near.predicted != far.predicted:
        power = math.log(near.scored / far.scored) / math.log(near.predicted / far.predicted)
    if 0 < power < FLAT and kl < near.scored:
        # So flat a curve suggests an error that no choice removes, such as a KV cache's. A straight
        # line through the two attempts allows for such a constant, and a power law does not.
        predicted_gap = near.predicted - far.predicted
        scored_gap = near.scored - far.scored
        return near.predicted + (kl - near.scored) * predicted_gap / scored_gap
    power = min(max(power, FLAT), STEEP)
    return float(near.predicted * (kl / near.scored) ** (1 / power))
