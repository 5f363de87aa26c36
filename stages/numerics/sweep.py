"""GPTQ's loop over the columns.

Column j is rounded to the level nearest to its *aim*, over its step:

    aim[j] = weight[j] + the sum over i < j of feedback[j, i] * error[i]

An error is weight - level * step. It is taken from the weight itself and not from its aim, so the
feedback is a factor of the Hessian, where GPTQ's paper has one of the inverse.

A *block* here is BLOCK columns that one call of a routine rounds. It has nothing to do with scales.
"""

from __future__ import annotations

from functools import cache

from pipeline.errors import cause
from pipeline.lazy import torch
from stages.numerics.grids import FARTHEST_VALUE, Grid
from stages.numerics.sweep_block import BLOCK, BlockRoutine, SweepState
from stages.numerics.vectors import VectorGrid

PANEL = 256  # columns that get the errors of all earlier ones in one product


def sweep(
    weights: torch.Tensor,
    steps: torch.Tensor,
    feedback: torch.Tensor,
    roots: torch.Tensor,
    grid: Grid,
    low: int,
    routine: BlockRoutine,
) -> torch.Tensor:
    """Returns levels for the weights, which it rounds a column at a time.

    Each column first makes up for the errors of those before it. The arguments are as in
    `SweepState`.
    """
    aims = weights.clone()
    errors = torch.empty_like(weights)
    state = SweepState(weights, steps, feedback, roots, aims, errors, grid, low)
    width = weights.shape[1]
    for first in range(0, width, BLOCK):
        panel_start = first - first % PANEL
        if first == panel_start:  # the whole panel takes the errors of all earlier panels
            takers = slice(first, first + PANEL)
            givers = slice(0, first)
        else:  # the block takes those of the panel's earlier blocks
            takers = slice(first, first + BLOCK)
            givers = slice(panel_start, first)
        if first > 0:
            aims[:, takers].baddbmm_(feedback[:, takers, givers], errors[:, givers])
        routine(state, first, min(first + BLOCK, width))
    return aims  # the routine has put the levels in their place


def plain_block(state: SweepState, first: int, end: int) -> None:
    """Rounds a block in plain torch. This is the definition that the kernels are tested against."""
    if isinstance(state.grid, VectorGrid):
        for column in range(first, end, state.grid.length):
            _round_vector(state, state.grid, column, end)
        return
    for column in range(first, end):
        exact = state.aims[:, column] / state.steps[:, column]
        levels = state.grid.snap_(exact.clamp_(min=state.low))
        _settle(state, column, end, levels)


def _settle(state: SweepState, column: int, end: int, levels: torch.Tensor) -> None:
    """Gives a column its levels, and the later ones of the block their shares of its error."""
    errors = state.weights[:, column] - levels * state.steps[:, column]
    later = slice(column + 1, end)
    state.aims[:, column] = levels
    state.errors[:, column] = errors
    state.aims[:, later] += state.feedback[:, later, column, None] * errors[:, None]


def _round_vector(state: SweepState, grid: VectorGrid, first: int, end: int) -> None:
    """Rounds the columns of one vector, from `first` on, to a row of the grid's table."""
    # The vector lies in a run of eight columns, whose signs may have to have an even parity. If it
    # is the run's second vector, the aims of the first are levels by now.
    run_start = first - first % grid.width
    run_stop = run_start + grid.width
    exact = _exact_values(state, first, run_stop)
    costs = state.roots[:, None, first:run_stop].square()
    signed_before = state.aims[:, run_start:first].sign().prod(1)[..., None]
    signs = grid.signs(exact, costs, signed_before)

    length = grid.length
    vector = slice(first, first + length)
    feedback = state.feedback[:, vector, vector].tril(-1) + torch.eye(length, device=exact.device)
    whitening = feedback * state.roots[:, vector, None]
    levels = grid.best(exact[..., :length], signs[..., :length], whitening)
    for place in range(length):
        _settle(state, first + place, end, levels[..., place])


def _exact_values(state: SweepState, first: int, stop: int) -> torch.Tensor:
    """Returns [B, N, columns], in steps: the values that would leave no error in these columns."""
    exact = state.aims[:, first:stop].clone()
    for place, column in enumerate(range(first, stop)):
        errors = state.weights[:, column] - exact[:, place]
        shares = state.feedback[:, column + 1 : stop, column, None]
        exact[:, place + 1 :] += shares * errors[:, None]
    exact.div_(state.steps[:, first:stop])
    return exact.clamp_(-FARTHEST_VALUE, FARTHEST_VALUE).mT


def compiled_block(state: SweepState, first: int, end: int) -> None:
    """Rounds a block with the CPU's kernel for the grid."""
    from stages.numerics.cpu import sweep as kernels

    grid = state.grid
    if isinstance(grid, VectorGrid):
        table = grid.table(state.weights.device)
        halves = grid.halves(state.weights.device)
        kernels.vector_block(state, first, end, table, *halves, grid.has_parity)
    else:
        kernels.scalar_block(state, first, end)


def fused_block(state: SweepState, first: int, end: int) -> None:
    """Rounds a block with Triton's kernel for the grid."""
    from stages.numerics.gpu import sweep as kernels

    grid = state.grid
    if isinstance(grid, VectorGrid):
        kernels.vector_block(state, first, end, grid.table(state.weights.device), grid.has_parity)
    else:
        kernels.scalar_block(state, first, end)


def block_routine(device: torch.device, grid: Grid) -> tuple[BlockRoutine, str | None]:
    """Returns the device's fastest routine and, if its own kernel cannot be used, the reason."""
    if device.type == "cuda":
        return checked_kernel(device, grid)
    if device.type == "cpu":
        return compiled_block, None
    return plain_block, None  # MPS has no kernel


@cache
def checked_kernel(device: torch.device, grid: Grid) -> tuple[BlockRoutine, str | None]:
    """Returns the fused kernel if it gives the plain routine's levels on this device.

    If not, it returns the plain routine and the reason.
    """
    generator = torch.Generator().manual_seed(0)
    batch = 2
    width = BLOCK + 8  # a whole block, and a short one
    height = 70
    weights = torch.randn(batch, width, height, generator=generator) * grid.high / 8
    row_steps = torch.rand(batch, 1, height, generator=generator) / 8 + 0.2
    steps = row_steps.repeat(1, width, 1)
    feedback = torch.randn(batch, width, width, generator=generator).tril(-1) / 8
    roots = torch.rand(batch, width, generator=generator) + 0.5
    weights, steps, feedback, roots = (
        tensor.to(device) for tensor in (weights, steps, feedback, roots)
    )
    try:
        fused = sweep(weights, steps, feedback, roots, grid, grid.low, fused_block)
        plain = sweep(weights, steps, feedback, roots, grid, grid.low, plain_block)
        # Sums in another order may turn a tie, and with it some of the levels after it.
        agreement = (fused == plain).float().mean()
        if agreement > 0.99:
            return fused_block, None
        reason = "gives other levels than the plain routine"
    except Exception as error:
        reason = f"does not run ({cause(error)})"
    return plain_block, f"the fused kernel for {grid} {reason}, so the plain routine was used"
