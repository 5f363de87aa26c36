"""GPTQ's loop over the columns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from pipeline.errors import cause
from pipeline.lazy import torch
from stages.numerics.grids import Grid
from stages.numerics.vectors import vector_block

BLOCK = 32  # columns whose errors reach the others in one product
PANEL = 256  # likewise, one level up

BlockRoutine: TypeAlias = (
    "Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Grid, int], None]"
)
"""Takes weights, feedback, steps, aims and errors of one block, the grid and its lowest level. Aims become levels."""


def sweep(
    weights: torch.Tensor,
    feedback: torch.Tensor,
    steps: torch.Tensor,
    grid: Grid,
    balanced: bool = False,
    routine: BlockRoutine | None = None,
) -> torch.Tensor:
    """Levels for weights [B, K, N], a column k at a time, each after making up for the errors of those before it.

    `feedback` [B, K, K] is lower triangular: the share of column i's error that column k takes is at [k, i].
    """
    aims, errors, low = weights.clone(), torch.zeros_like(weights), -grid.high if balanced else grid.low
    for first in range(0, weights.shape[1], BLOCK):
        block, panel = slice(first, first + BLOCK), first - first % PANEL
        if first == panel:
            aims[:, first : first + PANEL] += feedback[:, first : first + PANEL, :first] @ errors[:, :first]
        else:
            aims[:, block] += feedback[:, block, panel:first] @ errors[:, panel:first]
        own = weights[:, block], feedback[:, block, block], steps[:, block], aims[:, block], errors[:, block]
        (routine or plain_block)(*own, grid, low)
    return aims


def plain_block(
    weights: torch.Tensor,
    feedback: torch.Tensor,
    steps: torch.Tensor,
    aims: torch.Tensor,
    errors: torch.Tensor,
    grid: Grid,
    low: int,
) -> None:
    columns = (each.split(1, 1) for each in (weights, feedback, steps, aims, errors))
    for weight, shares, step, aim, error in zip(*columns, strict=True):
        exact = torch.baddbmm(aim, shares, errors).div_(step)
        level = aim.copy_(grid.snap_(exact if low == grid.low else exact.clamp_(min=low)))
        torch.addcmul(weight, level, step, value=-1, out=error)


def block_routine(device: torch.device, grid: Grid) -> tuple[BlockRoutine, str | None]:
    """The fastest for the device and, if that is the plain one where it should not be, the reason."""
    if grid.width > 1:
        return vector_block, None  # type: ignore[return-value]
    return checked_kernel(device) if device.type == "cuda" and grid.is_uniform else (plain_block, None)


@cache
def checked_kernel(device: torch.device) -> tuple[BlockRoutine, str | None]:
    """The fused kernel is used only once it has given the plain routine's levels on this device."""
    generator, grid = torch.Generator().manual_seed(0), Grid("int", 4)
    weights, shares, steps = (torch.randn(2, 2 * BLOCK + 7, size, generator=generator) for size in (150, 71, 150))
    problem = (weights.to(device), (shares / 8).tril().to(device), (steps.abs() / 8 + 0.2).to(device), grid)
    try:
        from stages.numerics.sweep_kernel import fused_block

        # Sums in another order may turn a tie, and with it some of the levels after it.
        if (sweep(*problem, routine=fused_block) == sweep(*problem)).float().mean() > 0.99:
            return fused_block, None
        reason = "gives other levels than the plain routine"
    except Exception as error:
        reason = f"does not run ({cause(error)})"
    return plain_block, f"the fused kernel {reason}, so the plain routine was used"
