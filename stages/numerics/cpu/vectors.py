"""The searches of a table of vectors, as `VectorGrid` defines them. Each lane takes one vector."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import prange

from stages.numerics.cpu.lanes import LANES, load, magnitude, repeated, store, where_less
from stages.numerics.cpu.launching import compiled, kernel
from stages.numerics.cpu.scales import across_lanes
from stages.numerics.cpu.snapping import clamped
from stages.numerics.grids import FARTHEST_VALUE, SIGNED_TOGETHER

_ROW_NUMBERS = np.arange(
    1024, dtype=np.float32
)  # converting each one would take as long as comparing its row


def nearest(
    runs: torch.Tensor,
    costs: torch.Tensor,
    table: torch.Tensor,
    halves: torch.Tensor,
    firsts: torch.Tensor,
    seconds: torch.Tensor,
    has_parity: bool,
) -> torch.Tensor:
    levels = torch.empty_like(runs)
    _nearest(runs, costs, table, halves, firsts, seconds, has_parity, levels)
    return levels


@compiled
def signs_of(values: Any, costs: Any, before: Any, has_parity: bool) -> Any:
    """As `VectorGrid.signs`, for values and costs [places, LANES]."""
    signs = np.empty_like(values)
    parity = before
    cheapest = repeated(0.0)
    least = repeated(np.inf)
    for place in range(len(values)):
        value = load(values, (place, 0))
        sign = where_less(value, 0.0, -1.0, 1.0)
        store(signs, (place, 0), sign)
        parity = parity * sign
        price = magnitude(value) * load(costs, (place, 0))
        cheapest = where_less(price, least, place, cheapest)
        least = where_less(price, least, price, least)
    if has_parity:
        for place in range(len(values)):
            turn = where_less(magnitude(cheapest - place), 0.5, parity, 1.0)
            store(signs, (place, 0), load(signs, (place, 0)) * turn)
    return signs


@compiled
def _signed_rows(table: Any, chosen: Any, signs: Any) -> Any:
    """[length, LANES]: the table's row that each lane has chosen."""
    numbers = np.empty(LANES, np.float32)
    store(numbers, (0,), chosen)
    levels = np.empty((table.shape[1], LANES), np.float32)
    for place in range(table.shape[1]):
        for lane in range(LANES):
            levels[place, lane] = table[int(numbers[lane]), place] * signs[place, lane]
    return levels


@compiled
def _nearest_levels(
    values: Any, signs: Any, costs: Any, table: Any, halves: Any, firsts: Any, seconds: Any
) -> Any:
    half = halves.shape[1]
    of_halves = np.zeros((2, len(halves), LANES), np.float32)
    for side in range(2):
        for within in range(half):
            place = side * half + within
            wanted = load(values, (place, 0)) * load(signs, (place, 0))
            cost = load(costs, (place, 0))
            for number in range(len(halves)):
                gap = repeated(halves[number, within]) - wanted
                store(
                    of_halves,
                    (side, number, 0),
                    load(of_halves, (side, number, 0)) + gap * gap * cost,
                )
    chosen = repeated(0.0)
    least = repeated(np.inf)
    for row in range(len(table)):
        cost = load(of_halves, (0, firsts[row], 0)) + load(of_halves, (1, seconds[row], 0))
        chosen = where_less(cost, least, _ROW_NUMBERS[row], chosen)
        least = where_less(least, cost, least, cost)
    return _signed_rows(table, chosen, signs)


@compiled
def _nearest_lanes(
    values: Any,
    costs: Any,
    table: Any,
    halves: Any,
    firsts: Any,
    seconds: Any,
    has_parity: bool,
    levels: Any,
) -> None:
    for place in range(SIGNED_TOGETHER):
        store(
            values, (place, 0), clamped(load(values, (place, 0)), -FARTHEST_VALUE, FARTHEST_VALUE)
        )
    signs = signs_of(values, costs, repeated(1.0), has_parity)
    length = table.shape[1]
    for start in range(0, SIGNED_TOGETHER, length):
        vector = _nearest_levels(
            values[start:], signs[start:], costs[start:], table, halves, firsts, seconds
        )
        for lane in range(len(levels)):
            for place in range(length):
                levels[lane, start + place] = vector[place, lane]


@kernel
def _nearest(
    runs: Any,
    costs: Any,
    table: Any,
    halves: Any,
    firsts: Any,
    seconds: Any,
    has_parity: bool,
    levels: Any,
) -> None:
    for tile in prange((len(runs) + LANES - 1) // LANES):
        first = np.int64(tile) * LANES
        values = across_lanes(runs, first)
        own_costs = across_lanes(costs, first)
        _nearest_lanes(
            values,
            own_costs,
            table,
            halves,
            firsts,
            seconds,
            has_parity,
            levels[first : first + LANES],
        )


@compiled
def best_levels(
    values: Any, signs: Any, whitening: Any, table: Any, halves: Any, firsts: Any, seconds: Any
) -> Any:
    """As `VectorGrid.best`, for values and signs [length, LANES]."""
    length, half = table.shape[1], halves.shape[1]
    whitened = np.zeros((2, len(halves), length, LANES), np.float32)
    for place in range(length):
        side, within = divmod(place, half)
        sign = load(signs, (place, 0))
        value = load(values, (place, 0))
        for number in range(len(halves)):
            gap = sign * halves[number, within] - value
            for later in range(place, length):
                at = (side, number, later, 0)
                store(whitened, at, load(whitened, at) + gap * whitening[later, place])
    of_first = np.empty((len(halves), LANES), np.float32)
    for number in range(len(halves)):
        cost = repeated(0.0)
        for place in range(half):
            error = load(whitened, (0, number, place, 0))
            cost = cost + error * error
        store(of_first, (number, 0), cost)
    chosen = repeated(0.0)
    least = repeated(np.inf)
    for row in range(len(table)):
        cost = load(of_first, (firsts[row], 0))
        for place in range(half, length):
            error = load(whitened, (0, firsts[row], place, 0)) + load(
                whitened, (1, seconds[row], place, 0)
            )
            cost = cost + error * error
        chosen = where_less(cost, least, _ROW_NUMBERS[row], chosen)
        least = where_less(least, cost, least, cost)
    return _signed_rows(table, chosen, signs)
