"""The two steps of a search for scales, as `Blocks` defines them. Each lane takes one block.

`values` are [blocks, group]. `candidates` are [candidates, 2, blocks]: a step and an offset for
each block. `costs` are [blocks of a row, group], and weigh each value's squared error. `shares` are
the costs, scaled so that each block's add up to one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import prange

from stages.numerics.cpu.lanes import LANES, load, magnitude, repeated, store, where_less
from stages.numerics.cpu.launching import compiled, kernel
from stages.numerics.cpu.snapping import KernelGrid, kernel_grid, snapped
from stages.numerics.grids import LEAST_VARIANCE, TINY_STEP, Grid


def refitted(
    grid: Grid,
    values: torch.Tensor,
    shares: torch.Tensor,
    candidates: torch.Tensor,
    fits_offsets: bool,
) -> torch.Tensor:
    """Returns each candidate after a weighted least-squares fit to the levels that it gives."""
    candidates = in_whole_lanes(candidates)
    fitted = torch.zeros_like(candidates)
    _refit(kernel_grid(grid, grid.low), values, shares, candidates, fits_offsets, fitted)
    return fitted[..., : len(values)]


def least_error(
    grid: Grid, values: torch.Tensor, costs: torch.Tensor, candidates: torch.Tensor
) -> torch.Tensor:
    """Returns [blocks]: the number of the candidate with the least weighted squared error."""
    candidates = in_whole_lanes(candidates)
    choices = torch.empty(candidates.shape[-1])  # floats, as lanes hold nothing else
    _choose(kernel_grid(grid, grid.low), values, costs, candidates, choices)
    return choices[: len(values)].long()


def in_whole_lanes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor contiguous, with ones after its last axis up to a multiple of LANES."""
    spare = -tensor.shape[-1] % LANES
    if spare:
        tensor = torch.nn.functional.pad(tensor, (0, spare), value=1.0)
    return tensor.contiguous()


@compiled
def across_lanes(rows: Any, first: int) -> Any:
    """Returns [columns, LANES]: the rows from `first` on, one to a lane.

    After the last row, it goes on with the first. That fills spare lanes, and repeats the costs,
    which are given for only one row of the weight's blocks.
    """
    tile = np.empty((rows.shape[1], LANES), np.float32)
    row = first % len(rows)
    for lane in range(LANES):
        for column in range(rows.shape[1]):
            tile[column, lane] = rows[row, column]
        row = row + 1 if row + 1 < len(rows) else 0
    return tile


@compiled
def _total(terms: Any) -> Any:
    """Sums the terms in the order of `blocks.total`, and overwrites them."""
    count = len(terms)
    while count > 1:
        half = count // 2
        count -= half
        for row in range(half):
            store(terms, (row, 0), load(terms, (row, 0)) + load(terms, (count + row, 0)))
    return load(terms, (0, 0))


@compiled
def _sum_of_products(left: Any, right: Any, terms: Any) -> Any:
    """Sums left * right in each lane. `terms` is scratch space."""
    for row in range(len(terms)):
        store(terms, (row, 0), load(left, (row, 0)) * load(right, (row, 0)))
    return _total(terms)


@compiled
def _nonzero(steps: Any) -> Any:
    return where_less(0.0, magnitude(steps), steps, TINY_STEP)


@compiled
def _refit_lanes(
    grid: KernelGrid,
    values: Any,
    shares: Any,
    candidates: Any,
    fits_offsets: bool,
    fitted: Any,
    first: int,
) -> None:
    """Refits the candidates of the blocks from `first` on. Values and shares are [group, LANES]."""
    levels = np.empty_like(values)
    weighted = np.empty_like(values)
    terms = np.empty_like(values)
    mean = _sum_of_products(values, shares, terms)
    for number in range(len(candidates)):
        step = load(candidates, (number, 0, first))
        offset = load(candidates, (number, 1, first))
        divisor = _nonzero(step)
        for row in range(len(values)):
            shifted = load(values, (row, 0)) - offset
            store(levels, (row, 0), snapped(shifted / divisor, grid))
        mean_level = _sum_of_products(levels, shares, terms) if fits_offsets else repeated(0.0)
        for row in range(len(values)):
            centred = load(levels, (row, 0)) - mean_level
            store(levels, (row, 0), centred)
            store(weighted, (row, 0), centred * load(shares, (row, 0)))
        variance = _sum_of_products(weighted, levels, terms)
        covariance = _sum_of_products(weighted, values, terms)
        step = where_less(LEAST_VARIANCE, variance, covariance / variance, step)
        store(fitted, (number, 0, first), step)
        if fits_offsets:
            store(fitted, (number, 1, first), mean - step * mean_level)


@kernel
def _refit(
    grid: KernelGrid, values: Any, shares: Any, candidates: Any, fits_offsets: bool, fitted: Any
) -> None:
    for tile in prange(candidates.shape[2] // LANES):
        first = np.int64(tile) * LANES
        tile_values = across_lanes(values, first)
        tile_shares = across_lanes(shares, first)
        _refit_lanes(grid, tile_values, tile_shares, candidates, fits_offsets, fitted, first)


@compiled
def _choose_lanes(grid: KernelGrid, values: Any, costs: Any, candidates: Any, first: int) -> Any:
    """Returns the number of the best candidate for each of the blocks from `first` on."""
    terms = np.empty_like(values)
    choice = repeated(0.0)
    least = repeated(np.inf)
    for number in range(len(candidates)):
        step = load(candidates, (number, 0, first))
        offset = load(candidates, (number, 1, first))
        divisor = _nonzero(step)
        for row in range(len(values)):
            shifted = load(values, (row, 0)) - offset
            gap = snapped(shifted / divisor, grid) * step - shifted
            store(terms, (row, 0), gap * gap * load(costs, (row, 0)))
        error = _total(terms)
        choice = where_less(error, least, number, choice)
        least = where_less(error, least, error, least)
    return choice


@kernel
def _choose(grid: KernelGrid, values: Any, costs: Any, candidates: Any, choices: Any) -> None:
    for tile in prange(len(choices) // LANES):
        first = np.int64(tile) * LANES
        tile_values = across_lanes(values, first)
        tile_costs = across_lanes(costs, first)
        choice = _choose_lanes(grid, tile_values, tile_costs, candidates, first)
        store(choices, (first,), choice)
