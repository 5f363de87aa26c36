"""GPTQ's loop over the columns."""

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
    """Levels for the weights, a column at a time, each after making up for the errors of those before it.

    The arguments are as in `SweepState`.
    """
    aims, errors = weights.clone(), torch.empty_like(weights)
    state = SweepState(weights, steps, feedback, roots, aims, errors, grid, low)
    width = weights.shape[1]
    for first in range(0, width, BLOCK):
        panel = first - first % PANEL
        if first == panel:
            takers, givers = slice(first, first + PANEL), slice(0, first)
        else:
            takers, givers = slice(first, first + BLOCK), slice(panel, first)
        if first:
            aims[:, takers].baddbmm_(feedback[:, takers, givers], errors[:, givers])
        routine(state, first, min(first + BLOCK, width))
    return aims


def plain_block(state: SweepState, first: int, end: int) -> None:
    """The definition of a block routine, against which the kernels are tested."""
    if isinstance(state.grid, VectorGrid):
        for column in range(first, end, state.grid.length):
            _round_vector(state, state.grid, column, end)
        return
    for column in range(first, end):
        exact = state.aims[:, column] / state.steps[:, column]
        _settle(state, column, end, state.grid.snap_(exact.clamp_(min=state.low)))


def _settle(state: SweepState, column: int, end: int, levels: torch.Tensor) -> None:
    """Gives a column its levels, and the later ones of the block their shares of its error."""
    errors = state.weights[:, column] - levels * state.steps[:, column]
    later = slice(column + 1, end)
    state.aims[:, column] = levels
    state.errors[:, column] = errors
    state.aims[:, later] += state.feedback[:, later, column, None] * errors[:, None]


def _round_vector(state: SweepState, grid: VectorGrid, first: int, end: int) -> None:
    start = first - first % grid.width
    stop = start + grid.width  # of the columns that are signed together
    # The values for the rest of those columns that would leave no error at all.
    exact = state.aims[:, first:stop].clone()
    for place, column in enumerate(range(first, stop)):
        errors = state.weights[:, column] - exact[:, place]
        exact[:, place + 1 :] += (
            state.feedback[:, column + 1 : stop, column, None] * errors[:, None]
        )
    exact = exact.div_(state.steps[:, first:stop]).clamp_(-FARTHEST_VALUE, FARTHEST_VALUE).mT
    signed_before = state.aims[:, start:first].sign().prod(1)[..., None]
    signs = grid.signs(exact, state.roots[:, None, first:stop].square(), signed_before)
    own = slice(first, first + grid.length)
    unit = state.feedback[:, own, own].tril(-1) + torch.eye(grid.length, device=exact.device)
    levels = grid.best(
        exact[..., : grid.length], signs[..., : grid.length], unit * state.roots[:, own, None]
    )
    for place in range(grid.length):
        _settle(state, first + place, end, levels[..., place])


def compiled_block(state: SweepState, first: int, end: int) -> None:
    """The CPU's kernel for the grid."""
    from stages.numerics.cpu import sweep as kernels

    grid, device = state.grid, state.weights.device
    if isinstance(grid, VectorGrid):
        kernels.vector_block(
            state, first, end, grid.table(device), *grid.halves(device), grid.has_parity
        )
    else:
        kernels.scalar_block(state, first, end)


def fused_block(state: SweepState, first: int, end: int) -> None:
    """Triton's kernel for the grid."""
    from stages.numerics.gpu import sweep as kernels

    grid = state.grid
    if isinstance(grid, VectorGrid):
        kernels.vector_block(state, first, end, grid.table(state.weights.device), grid.has_parity)
    else:
        kernels.scalar_block(state, first, end)


def block_routine(device: torch.device, grid: Grid) -> tuple[BlockRoutine, str | None]:
    """The fastest for the device and, if its own kernel cannot be used, the reason. MPS has none."""
    if device.type == "cuda":
        return checked_kernel(device, grid)
    return (compiled_block if device.type == "cpu" else plain_block), None


@cache
def checked_kernel(device: torch.device, grid: Grid) -> tuple[BlockRoutine, str | None]:
    """The fused kernel is used only once it has given the plain routine's levels on this device."""
    generator, width = torch.Generator().manual_seed(0), BLOCK + 8
    weights = torch.randn(2, width, 70, generator=generator) * grid.high / 8
    steps = (torch.rand(2, 1, 70, generator=generator) / 8 + 0.2).repeat(1, width, 1)
    feedback = torch.randn(2, width, width, generator=generator).tril(-1) / 8
    roots = torch.rand(2, width, generator=generator) + 0.5
    weights, steps, feedback, roots = (
        tensor.to(device) for tensor in (weights, steps, feedback, roots)
    )
    try:
        fused = sweep(weights, steps, feedback, roots, grid, grid.low, fused_block)
        plain = sweep(weights, steps, feedback, roots, grid, grid.low, plain_block)
        # Sums in another order may turn a tie, and with it some of the levels after it.
        if (fused == plain).float().mean() > 0.99:
            return fused_block, None
        reason = "gives other levels than the plain routine"
    except Exception as error:
        reason = f"does not run ({cause(error)})"
    return plain_block, f"the fused kernel for {grid} {reason}, so the plain routine was used"
