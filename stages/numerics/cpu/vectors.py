"""The searches of a table of vectors, as `VectorGrid` defines them.

Each lane takes one vector. `halves`, `firsts` and `seconds` are the fields of the table's `Halves`.
A *place* is a weight's position in its vector or its run. `numerics/vectors.py` explains those two.
"""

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

# Lanes hold a row's number as a float. Converting each would take as long as comparing its row.
# The largest table, IQ2_S's, has 1024 rows.
_ROW_NUMBERS = np.arange(1024, dtype=np.float32)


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
    """Returns the signs that `VectorGrid.signs` does, for values and costs [places, LANES]."""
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
            # This is the parity in the lanes whose cheapest place is this one, and 1 in the rest.
            turn = where_less(magnitude(cheapest - place), 0.5, parity, 1.0)
            store(signs, (place, 0), load(signs, (place, 0)) * turn)
    return signs


@compiled
def _signed_rows(table: Any, chosen: Any, signs: Any) -> Any:
    """Returns [length, LANES]: the table's row that each lane has chosen, with its signs."""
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
    """Returns [length, LANES]: the nearest levels with these signs, for one vector in each lane."""
    half_length = halves.shape[1]
    half_costs = np.zeros((2, len(halves), LANES), np.float32)
    for side in range(2):
        for within in range(half_length):
            place = side * half_length + within
            wanted = load(values, (place, 0)) * load(signs, (place, 0))
            cost = load(costs, (place, 0))
            for number in range(len(halves)):
                gap = repeated(halves[number, within]) - wanted
                index = (side, number, 0)
                store(half_costs, index, load(half_costs, index) + gap * gap * cost)
    chosen = repeated(0.0)
    least = repeated(np.inf)
    for row in range(len(table)):
        cost = load(half_costs, (0, firsts[row], 0)) + load(half_costs, (1, seconds[row], 0))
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
    """Rounds one run in each lane, and writes the results to `levels` [runs, run length]."""
    for place in range(SIGNED_TOGETHER):
        value = load(values, (place, 0))
        store(values, (place, 0), clamped(value, -FARTHEST_VALUE, FARTHEST_VALUE))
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
        tile_values = across_lanes(runs, first)
        tile_costs = across_lanes(costs, first)
        tile_levels = levels[first : first + LANES]
        _nearest_lanes(
            tile_values, tile_costs, table, halves, firsts, seconds, has_parity, tile_levels
        )


@compiled
def best_levels(
    values: Any, signs: Any, whitening: Any, table: Any, halves: Any, firsts: Any, seconds: Any
) -> Any:
    """Returns the levels that `VectorGrid.best` does, for values and signs [length, LANES]."""
    length = table.shape[1]
    half_length = halves.shape[1]
    # What each choice for either half adds to the whitened error.
    whitened = np.zeros((2, len(halves), length, LANES), np.float32)
    for place in range(length):
        side, within = divmod(place, half_length)
        sign = load(signs, (place, 0))
        value = load(values, (place, 0))
        for number in range(len(halves)):
            gap = sign * halves[number, within] - value
            for later in range(place, length):
                index = (side, number, later, 0)
                store(whitened, index, load(whitened, index) + gap * whitening[later, place])
    # The early places depend on the first half alone, and the later ones on the whole row.
    first_costs = np.empty((len(halves), LANES), np.float32)
    for number in range(len(halves)):
        cost = repeated(0.0)
        for place in range(half_length):
            error = load(whitened, (0, number, place, 0))
            cost = cost + error * error
        store(first_costs, (number, 0), cost)
    chosen = repeated(0.0)
    least = repeated(np.inf)
    for row in range(len(table)):
        cost = load(first_costs, (firsts[row], 0))
        for place in range(half_length, length):
            from_first = load(whitened, (0, firsts[row], place, 0))
            from_second = load(whitened, (1, seconds[row], place, 0))
            error = from_first + from_second
            cost = cost + error * error
        chosen = where_less(cost, least, _ROW_NUMBERS[row], chosen)
        least = where_less(least, cost, least, cost)
    return _signed_rows(table, chosen, signs)
