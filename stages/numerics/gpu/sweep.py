"""A block of the sweep as one kernel, for each kind of grid.

The plain routine takes many launches for each column. Here a program takes TILE rows of the weight
through the block, and holds their aims as [COLUMNS, TILE].

Tensors arrive as pointers, and are named as in `SweepState`. `width` and `height` are K and N. The
block has `count` columns from `first` on, and `shares` points at its corner of the feedback.

Triton reads annotations as its own types, so the kernels have none.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from stages.numerics import grids
from stages.numerics.sweep_block import BLOCK, SweepState

SCALAR_TILE = 64
VECTOR_TILE = 16
COLUMNS = tl.constexpr(BLOCK)
RUN = tl.constexpr(grids.SIGNED_TOGETHER)
FARTHEST = tl.constexpr(grids.FARTHEST_VALUE)
IQ4_COUNT = tl.constexpr(len(grids.IQ4_LEVELS))
CANDIDATES = tl.constexpr(128)  # rows of a table that are compared at a time


def scalar_block(state: SweepState, first: int, end: int) -> None:
    grid = state.grid
    iq4_levels = grids.level_table(grids.IQ4, state.weights.device)
    grid_arguments = (iq4_levels, float(state.low), float(grid.high), *grid.float_format, grid.kind)
    _launch(_scalar_block, SCALAR_TILE, state, first, end, *grid_arguments)


def vector_block(
    state: SweepState, first: int, end: int, table: torch.Tensor, has_parity: bool
) -> None:
    grid_arguments = (state.roots, table, *table.shape, has_parity)
    _launch(_vector_block, VECTOR_TILE, state, first, end, *grid_arguments)


def _launch(
    kernel: Any, tile: int, state: SweepState, first: int, end: int, *grid_arguments: Any
) -> None:
    batch, width, height = state.weights.shape
    tensors = state.weights, state.steps, state.feedback, state.aims, state.errors
    if height:
        with torch.cuda.device_of(state.weights):
            programs = (triton.cdiv(height, tile), batch)
            kernel[programs](*tensors, width, height, first, end - first, *grid_arguments, tile)


@triton.jit
def _item(values, place):
    """Returns values[place], which Triton cannot index."""
    return tl.sum(tl.where(tl.arange(0, values.shape[0])[:, None] == place, values, 0.0), 0)


@triton.jit
def _begun(aims, feedback, width, height, first, count, TILE: tl.constexpr):
    """Loads this program's tile.

    Returns its places in the block's first column, which of its rows exist, their aims, and a
    pointer to the block's feedback.
    """
    start = tl.program_id(1).to(tl.int64) * width + first
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    places = start * height + rows
    exists = rows < height
    columns = tl.arange(0, COLUMNS)[:, None]
    held = tl.load(
        aims + places[None, :] + columns * height,
        mask=(columns < count) & exists[None, :],
        other=0.0,
    )
    return places, exists, held, feedback + start * width + first


@triton.jit
def _settled(
    held, levels, column, weights, steps, shares, aims, errors, cells, exists, width, count
):
    """Stores a column's levels and errors.

    `cells` are the tile's places in that column. It returns the aims after the later columns have
    taken their shares of those errors.
    """
    weight = tl.load(weights + cells, mask=exists, other=0.0)
    step = tl.load(steps + cells, mask=exists, other=1.0)
    error = weight - levels * step
    tl.store(aims + cells, levels, mask=exists)
    tl.store(errors + cells, error, mask=exists)
    columns = tl.arange(0, COLUMNS)
    is_later = (columns > column) & (columns < count)
    taken = tl.load(shares + columns * width + column, mask=is_later, other=0.0)
    return held + taken[:, None] * error[None, :]


@triton.jit
def _snapped(values, iq4_levels, low, high, least_normal, relative_spacing, KIND: tl.constexpr):
    """Returns the nearest levels, as `Grid.snap_` does but for ties."""
    values = tl.minimum(tl.maximum(values, low), high)
    if KIND == "float":
        exponent_bits = values.to(tl.int32, bitcast=True) & 0x7F800000
        power = exponent_bits.to(tl.float32, bitcast=True)
        spacing = tl.maximum(power, least_normal) * relative_spacing
        levels = tl.floor(values / spacing + 0.5) * spacing
    elif KIND == "nonlinear":
        candidates = tl.load(iq4_levels + tl.arange(0, IQ4_COUNT))
        distances = tl.abs(candidates[:, None] - values[None, :])
        levels = tl.load(iq4_levels + tl.argmin(distances, 0))
    else:
        levels = tl.floor(values + 0.5)
    return levels


@triton.jit(do_not_specialize=["first", "count"])
def _scalar_block(
    weights, steps, feedback, aims, errors, width, height, first, count,
    iq4_levels, low, high, least_normal, relative_spacing, KIND: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    places, exists, held, shares = _begun(aims, feedback, width, height, first, count, TILE)
    for column in range(COLUMNS):
        if column < count:
            cells = places + column * height
            exact = _item(held, column) / tl.load(steps + cells, mask=exists, other=1.0)
            levels = _snapped(exact, iq4_levels, low, high, least_normal, relative_spacing, KIND)
            held = _settled(
                held, levels, column, weights, steps, shares, aims, errors,
                cells, exists, width, count,
            )  # fmt: skip


@triton.jit
def _exact_values(held, weights, steps, shares, places, exists, width, height, column, rest):
    """Returns the values for `rest` columns from `column` on that would leave no error at all.

    They are [RUN, TILE], in steps.
    """
    run = tl.arange(0, RUN)
    exact = tl.zeros([RUN, held.shape[1]], tl.float32)
    pulls = tl.zeros([RUN, held.shape[1]], tl.float32)
    for place in range(RUN):
        if place < rest:
            cells = places + (column + place) * height
            value = _item(held, column + place) + _item(pulls, place)
            error = tl.load(weights + cells, mask=exists, other=0.0) - value
            is_later = (run > place) & (run < rest)
            taken = tl.load(
                shares + (column + run) * width + column + place, mask=is_later, other=0.0
            )
            pulls += taken[:, None] * error[None, :]
            in_steps = value / tl.load(steps + cells, mask=exists, other=1.0)
            exact = tl.where(run[:, None] == place, in_steps[None, :], exact)
    return tl.minimum(tl.maximum(exact, -FARTHEST), FARTHEST)


@triton.jit
def _signs(exact, roots, rest, negatives_before, HAS_PARITY: tl.constexpr):
    """Returns the values' signs, as `VectorGrid.signs` does."""
    run = tl.arange(0, RUN)
    signs = tl.where(exact < 0, -1.0, 1.0)
    if HAS_PARITY:
        root = tl.load(roots + run, mask=run < rest, other=0.0)
        prices = tl.abs(exact) * (root * root)[:, None]
        prices = tl.where((run < rest)[:, None], prices, float("inf"))
        is_odd = (negatives_before + tl.sum((exact < 0).to(tl.int32), 0)) % 2 == 1
        is_cheapest = run[:, None] == tl.argmin(prices, 0)[None, :]
        signs = tl.where(is_cheapest & is_odd[None, :], -signs, signs)
    return signs


@triton.jit
def _best_rows(exact, signs, shares, roots, width, table, ROWS: tl.constexpr, LENGTH: tl.constexpr):
    """Returns the numbers of the table's rows that `VectorGrid.best` would choose.

    `shares` and `roots` start at the vector.
    """
    chosen = tl.zeros([exact.shape[1]], tl.int32)
    least = tl.full([exact.shape[1]], float("inf"), tl.float32)
    for start in range(0, ROWS, CANDIDATES):
        candidates = table + (start + tl.arange(0, CANDIDATES)) * LENGTH
        costs = tl.zeros([CANDIDATES, exact.shape[1]], tl.float32)
        for place in tl.static_range(LENGTH):
            whitened = tl.zeros([CANDIDATES, exact.shape[1]], tl.float32)
            for earlier in tl.static_range(place + 1):
                levels = tl.load(candidates + earlier)[:, None] * _item(signs, earlier)[None, :]
                gaps = levels - _item(exact, earlier)[None, :]
                if earlier < place:
                    gaps *= tl.load(shares + place * width + earlier)
                whitened += gaps
            whitened *= tl.load(roots + place)
            costs += whitened * whitened
        least_here = tl.min(costs, 0)
        chosen = tl.where(least_here < least, start + tl.argmin(costs, 0), chosen)
        least = tl.minimum(least_here, least)
    return chosen


@triton.jit(do_not_specialize=["first", "count"])
def _vector_block(
    weights, steps, feedback, aims, errors, width, height, first, count,
    roots, table, ROWS: tl.constexpr, LENGTH: tl.constexpr, HAS_PARITY: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    places, exists, held, shares = _begun(aims, feedback, width, height, first, count, TILE)
    roots += tl.program_id(1).to(tl.int64) * width + first
    # The negative levels so far. With a parity, each whole run has an even number of them.
    negatives = tl.zeros([TILE], tl.int32)
    for column in range(0, COLUMNS, LENGTH):
        if column < count:
            rest = RUN - (first + column) % RUN  # the columns that are left of this run
            exact = _exact_values(
                held, weights, steps, shares, places, exists, width, height, column, rest
            )
            signs = _signs(exact, roots + column, rest, negatives, HAS_PARITY)
            corner = shares + column * width + column
            chosen = _best_rows(exact, signs, corner, roots + column, width, table, ROWS, LENGTH)
            for place in range(LENGTH):
                levels = tl.load(table + chosen * LENGTH + place) * _item(signs, place)
                negatives += (levels < 0).to(tl.int32)
                vector_column = column + place
                cells = places + vector_column * height
                held = _settled(
                    held, levels, vector_column, weights, steps, shares, aims, errors,
                    cells, exists, width, count,
                )  # fmt: skip
