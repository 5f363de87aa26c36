"""The cheapest choice of one option for each item, under a limit on their sizes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

Option = tuple[int, float]  # size and cost


def cheapest(items: Sequence[Sequence[Option]], room: float) -> list[int]:
    """Returns the index of the option that is chosen for each item, with sizes that fit in `room`.

    It starts from the smallest options. Then it always takes the step to a larger option that saves
    most for its growth, among those that still fit. That is greedy, and may miss the optimum. If
    even the smallest options do not fit, it returns those.
    """
    chosen = [options.index(min(options)) for options in items]

    def chosen_size(item: int) -> int:
        size, _ = items[item][chosen[item]]
        return size

    room -= sum(chosen_size(item) for item in range(len(items)))
    # A heap of each item's best step: the change in cost for its growth, the item and the option.
    steps: list[tuple[float, int, int]] = []

    def offer_best_step(item: int) -> None:
        size, cost = items[item][chosen[item]]
        fitting = []
        for index, (other_size, other_cost) in enumerate(items[item]):
            growth = other_size - size
            if 0 < growth <= room and other_cost < cost:
                fitting.append(((other_cost - cost) / growth, item, index))
        if fitting:
            heapq.heappush(steps, min(fitting))

    for item in range(len(items)):
        offer_best_step(item)
    while steps:
        _, item, index = heapq.heappop(steps)
        new_size, _ = items[item][index]
        growth = new_size - chosen_size(item)
        if growth <= room:  # other steps may have taken the room since this one was offered
            room -= growth
            chosen[item] = index
        offer_best_step(item)
    return chosen


def undominated(options: Sequence[Option]) -> list[int]:
    """Returns the places of the options that cost less than every smaller one.

    No other is ever chosen.
    """
    places: list[int] = []
    smallest_first = sorted(range(len(options)), key=lambda place: options[place])
    costs = [cost for _, cost in options]
    for place in smallest_first:
        if not places or costs[place] < costs[places[-1]]:
            places.append(place)
    return places
