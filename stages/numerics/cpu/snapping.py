"""`Grid.snap_` inside kernels."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stages.numerics.cpu.lanes import nearest_whole, power_of_two_below, repeated, where_less
from stages.numerics.cpu.launching import compiled
from stages.numerics.grids import IQ4_LEVELS, Grid

_UNIFORM, _FLOAT, _NONLINEAR = range(3)
_KINDS = {"int": _UNIFORM, "unsigned": _UNIFORM, "float": _FLOAT, "nonlinear": _NONLINEAR}
_LEVELS = np.array(IQ4_LEVELS, np.float32)
# The middles between neighbouring levels, as heights above the lowest level.
_BORDERS = (_LEVELS[:-1] + _LEVELS[1:]) / 2 - _LEVELS[0]


class KernelGrid(NamedTuple):
    """A grid as plain numbers, which numba can take."""

    kind: int
    low: float
    high: float
    least_normal: float  # of a float grid
    relative_spacing: float


@cache
def kernel_grid(grid: Grid, low: int) -> KernelGrid:
    return KernelGrid(_KINDS[grid.kind], float(low), float(grid.high), *grid.float_format)


@compiled
def clamped(values: Any, low: float, high: float) -> Any:
    raised = where_less(values, low, low, values)
    return where_less(high, raised, high, raised)


@compiled
def snapped(values: Any, grid: KernelGrid) -> Any:
    """Returns the nearest level in each lane."""
    values = clamped(values, grid.low, grid.high)
    if grid.kind == _UNIFORM:
        return nearest_whole(values)
    if grid.kind == _FLOAT:
        power = power_of_two_below(values)
        normal_power = where_less(power, grid.least_normal, grid.least_normal, power)
        spacing = normal_power * grid.relative_spacing
        return nearest_whole(values / spacing) * spacing
    # On the nonlinear grid, a value takes the level above the last border that it reaches.
    heights = values - _LEVELS[0]
    levels = repeated(_LEVELS[0])
    for border in range(len(_BORDERS)):
        levels = where_less(heights, _BORDERS[border], levels, _LEVELS[border + 1])
    return levels
