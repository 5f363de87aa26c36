"""A block of the sweep, as `plain_block` defines it. Each lane takes one row of the weight through the block."""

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
    block_kernel: Callable[..., None], state: SweepState, first: int, end: int, *of_grid: Any
) -> None:
    feedback = state.feedback[:, first:end, first:end].contiguous()
    tensors = state.weights, state.steps, state.aims, state.errors
    rows = state.weights.shape[2]
    if rows % LANES == 0:
        block_kernel(*tensors, first, feedback, *of_grid)
        return
    padded = [in_whole_lanes(tensor[:, first:end]) for tensor in tensors]
    block_kernel(*padded, 0, feedback, *of_grid)
    state.aims[:, first:end] = padded[_AIM][..., :rows]
    state.errors[:, first:end] = padded[_ERROR][..., :rows]


@compiled
def _read_tile(
    weights: Any, steps: Any, aims: Any, batch: int, first: int, columns: int, row: int
) -> Any:
    tile = np.empty((4, columns, LANES), np.float32)
    for column in range(columns):
        at = (batch, first + column, row)
        store(tile, (_WEIGHT, column, 0), load(weights, at))
        store(tile, (_STEP, column, 0), load(steps, at))
        store(tile, (_AIM, column, 0), load(aims, at))
    return tile


@compiled
def _write_tile(tile: Any, aims: Any, errors: Any, batch: int, first: int, row: int) -> None:
    for column in range(tile.shape[1]):
        at = (batch, first + column, row)
        store(aims, at, load(tile, (_AIM, column, 0)))
        store(errors, at, load(tile, (_ERROR, column, 0)))


@compiled
def _settle(tile: Any, feedback: Any, column: int, levels: Any) -> None:
    errors = load(tile, (_WEIGHT, column, 0)) - levels * load(tile, (_STEP, column, 0))
    store(tile, (_AIM, column, 0), levels)
    store(tile, (_ERROR, column, 0), errors)
    for later in range(column + 1, len(feedback)):
        at = (_AIM, later, 0)
        store(tile, at, load(tile, at) + errors * feedback[later, column])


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
        tile = _read_tile(weights, steps, aims, batch, first, feedback.shape[1], place * LANES)
        _round_scalars(tile, feedback[batch], grid)
        _write_tile(tile, aims, errors, batch, first, place * LANES)


@compiled
def _exact_values(tile: Any, feedback: Any, first: int, stop: int) -> Any:
    """In steps: the values for these columns that would leave no error at all."""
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
    whitening = np.empty((length, length), np.float32)  # only its lower triangle is read
    for place in range(length):
        for earlier in range(place):
            whitening[place, earlier] = (
                feedback[first + place, first + earlier] * roots[first + place]
            )
        whitening[place, place] = roots[first + place]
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
    length = table.shape[1]
    costs = np.empty((len(roots), LANES), np.float32)
    for column in range(len(roots)):
        store(costs, (column, 0), repeated(roots[column] * roots[column]))
    for first in range(0, len(feedback), length):
        start = first - first % SIGNED_TOGETHER
        exact = _exact_values(tile, feedback, first, start + SIGNED_TOGETHER)
        signed_before = repeated(1.0)
        for column in range(start, first):
            signed_before = signed_before * where_less(
                load(tile, (_AIM, column, 0)), 0.0, -1.0, 1.0
            )
        signs = signs_of(exact, costs[first:], signed_before, has_parity)
        levels = best_levels(
            exact, signs, _whitening(feedback, roots, first, length), table, halves, firsts, seconds
        )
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
        tile = _read_tile(weights, steps, aims, batch, first, feedback.shape[1], place * LANES)
        _round_vectors(
            tile, feedback[batch], roots[batch], table, halves, firsts, seconds, has_parity
        )
        _write_tile(tile, aims, errors, batch, first, place * LANES)
