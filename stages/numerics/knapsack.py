"""The cheapest choice of one option for each item, under a limit on their sizes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

Option = tuple[int, float]  # size and cost


def cheapest(items: Sequence[Sequence[Option]], room: float) -> list[int]:
    """From the smallest options up, always the step that saves most for its size among those that still fit."""
    chosen = [min(range(len(options)), key=options.__getitem__) for options in items]
    room -= sum(options[index][0] for options, index in zip(items, chosen, strict=True))
    steps: list[tuple[float, int, int]] = []

    def offer(item: int) -> None:
        size, cost = items[item][chosen[item]]
        fitting = [
            ((other_cost - cost) / (other - size), item, index)
            for index, (other, other_cost) in enumerate(items[item])
            if 0 < other - size <= room and other_cost < cost
        ]
        if fitting:
            heapq.heappush(steps, min(fitting))

    for item in range(len(items)):
        offer(item)
    while steps:
        _, item, index = heapq.heappop(steps)
        if (growth := items[item][index][0] - items[item][chosen[item]][0]) <= room:
            room, chosen[item] = room - growth, index
        offer(item)
    return chosen


def undominated(options: Sequence[Option]) -> list[int]:
    """The places of the options that cost less than every smaller one. No other is ever chosen."""
    places: list[int] = []
    for place in sorted(range(len(options)), key=options.__getitem__):
        if not places or options[place][1] < options[places[-1]][1]:
            places.append(place)
    return places
