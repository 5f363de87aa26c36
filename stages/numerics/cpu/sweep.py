"""A block of the sweep, as `plain_block` defines it.

Each lane takes one row of the weight through the block. `halves`, `firsts` and `seconds` are the
fields of a table's `Halves`. A *tile* is a copy of the block's columns for LANES rows, which one
thread works on. The other words are those of `SweepState` and `numerics/vectors.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange

from stages.numerics.cpu.lanes import LANES, load, repeated, store, where_less
from stages.numerics.cpu.launching import compiled, kernel
from stages.numerics.cpu.scales import in_whole_lanes
from stages.numerics.cpu.snapping import KernelGrid, clamped, kernel_grid, snapped
from stages.numerics.cpu.vectors import best_levels, signs_of
from stages.numerics.grids import FARTHEST_VALUE, SIGNED_TOGETHER
from stages.numerics.sweep_block import SweepState

_WEIGHT, _STEP, _AIM, _ERROR = range(4)  # a tile is [4, columns, LANES]


def scalar_block(state: SweepState, first: int, end: int) -> None:
    _launch(_scalar_block, state, first, end, kernel_grid(state.grid, state.low))


def vector_block(
    state: SweepState,
    first: int,
    end: int,
    table: torch.Tensor,
    halves: torch.Tensor,
    firsts: torch.Tensor,
    seconds: torch.Tensor,
    has_parity: bool,
) -> None:
    roots = state.roots[:, first:end].contiguous()
    _launch(_vector_block, state, first, end, roots, table, halves, firsts, seconds, has_parity)


def _launch(
    block_kernel: Callable[..., None], state: SweepState, first: int, end: int, *grid_arguments: Any
) -> None:
    """Runs a kernel on a block: in place if the rows fill whole lanes, or else on a padded copy."""
    feedback = state.feedback[:, first:end, first:end].contiguous()
    tensors = state.weights, state.steps, state.aims, state.errors
    rows = state.weights.shape[2]
    if rows % LANES == 0:
        block_kernel(*tensors, first, feedback, *grid_arguments)
        return
    padded = [in_whole_lanes(tensor[:, first:end]) for tensor in tensors]
    block_kernel(*padded, 0, feedback, *grid_arguments)
    state.aims[:, first:end] = padded[_AIM][..., :rows]
    state.errors[:, first:end] = padded[_ERROR][..., :rows]


@compiled
def _read_tile(
    weights: Any, steps: Any, aims: Any, batch: int, first: int, columns: int, row: int
) -> Any:
    """Copies a block's weights, steps and aims into a new tile, for the rows from `row` on."""
    tile = np.empty((4, columns, LANES), np.float32)
    for column in range(columns):
        index = (batch, first + column, row)
        store(tile, (_WEIGHT, column, 0), load(weights, index))
        store(tile, (_STEP, column, 0), load(steps, index))
        store(tile, (_AIM, column, 0), load(aims, index))
    return tile


@compiled
def _write_tile(tile: Any, aims: Any, errors: Any, batch: int, first: int, row: int) -> None:
    """Copies a tile's levels and errors back to where `_read_tile` found its rows."""
    for column in range(tile.shape[1]):
        index = (batch, first + column, row)
        store(aims, index, load(tile, (_AIM, column, 0)))
        store(errors, index, load(tile, (_ERROR, column, 0)))


@compiled
def _settle(tile: Any, feedback: Any, column: int, levels: Any) -> None:
    """Gives a column its levels, and the later ones of the block their shares of its error."""
    errors = load(tile, (_WEIGHT, column, 0)) - levels * load(tile, (_STEP, column, 0))
    store(tile, (_AIM, column, 0), levels)
    store(tile, (_ERROR, column, 0), errors)
    for later in range(column + 1, len(feedback)):
        aim = (_AIM, later, 0)
        store(tile, aim, load(tile, aim) + errors * feedback[later, column])


@compiled
def _round_scalars(tile: Any, feedback: Any, grid: KernelGrid) -> None:
    for column in range(len(feedback)):
        exact = load(tile, (_AIM, column, 0)) / load(tile, (_STEP, column, 0))
        _settle(tile, feedback, column, snapped(exact, grid))


@kernel
def _scalar_block(
    weights: Any, steps: Any, aims: Any, errors: Any, first: int, feedback: Any, grid: Any
) -> None:
    tiles = weights.shape[2] // LANES
    for number in prange(len(weights) * tiles):
        batch, place = divmod(np.int64(number), tiles)
        row = place * LANES
        tile = _read_tile(weights, steps, aims, batch, first, feedback.shape[1], row)
        _round_scalars(tile, feedback[batch], grid)
        _write_tile(tile, aims, errors, batch, first, row)


@compiled
def _exact_values(tile: Any, feedback: Any, first: int, stop: int) -> Any:
    """Returns the values for these columns, in steps, that would leave no error at all."""
    exact = np.empty((stop - first, LANES), np.float32)
    errors = np.empty_like(exact)
    for column in range(first, stop):
        value = load(tile, (_AIM, column, 0))
        for earlier in range(first, column):
            value = value + load(errors, (earlier - first, 0)) * feedback[column, earlier]
        store(errors, (column - first, 0), load(tile, (_WEIGHT, column, 0)) - value)
        in_steps = value / load(tile, (_STEP, column, 0))
        store(exact, (column - first, 0), clamped(in_steps, -FARTHEST_VALUE, FARTHEST_VALUE))
    return exact


@compiled
def _whitening(feedback: Any, roots: Any, first: int, length: int) -> Any:
    """Returns the matrix that `VectorGrid.best` takes, for the vector from column `first` on."""
    whitening = np.empty((length, length), np.float32)  # only its lower triangle is read
    for place in range(length):
        root = roots[first + place]
        for earlier in range(place):
            whitening[place, earlier] = feedback[first + place, first + earlier] * root
        whitening[place, place] = root
    return whitening


@compiled
def _round_vectors(
    tile: Any,
    feedback: Any,
    roots: Any,
    table: Any,
    halves: Any,
    firsts: Any,
    seconds: Any,
    has_parity: bool,
) -> None:
    """Rounds a tile's columns a vector at a time."""
    length = table.shape[1]
    costs = np.empty((len(roots), LANES), np.float32)
    for column in range(len(roots)):
        store(costs, (column, 0), repeated(roots[column] * roots[column]))
    for first in range(0, len(feedback), length):
        run_start = first - first % SIGNED_TOGETHER
        exact = _exact_values(tile, feedback, first, run_start + SIGNED_TOGETHER)
        signed_before = repeated(1.0)
        for column in range(run_start, first):
            level = load(tile, (_AIM, column, 0))
            signed_before = signed_before * where_less(level, 0.0, -1.0, 1.0)
        signs = signs_of(exact, costs[first:], signed_before, has_parity)
        whitening = _whitening(feedback, roots, first, length)
        levels = best_levels(exact, signs, whitening, table, halves, firsts, seconds)
        for place in range(length):
            _settle(tile, feedback, first + place, load(levels, (place, 0)))


@kernel
def _vector_block(
    weights: Any,
    steps: Any,
    aims: Any,
    errors: Any,
    first: int,
    feedback: Any,
    roots: Any,
    table: Any,
    halves: Any,
    firsts: Any,
    seconds: Any,
    has_parity: bool,
) -> None:
    tiles = weights.shape[2] // LANES
    for number in prange(len(weights) * tiles):
        batch, place = divmod(np.int64(number), tiles)
        row = place * LANES
        tile = _read_tile(weights, steps, aims, batch, first, feedback.shape[1], row)
        _round_vectors(
            tile, feedback[batch], roots[batch], table, halves, firsts, seconds, has_parity
        )
        _write_tile(tile, aims, errors, batch, first, row)
