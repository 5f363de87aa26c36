"""Coordinate descent from the sweep's solution. The sweep rounds a column once, before it knows the later ones."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.lazy import torch
from stages.numerics.grids import Encoding
from stages.numerics.rounding import storable
from stages.numerics.sweep_block import BLOCK, BlockRoutine, SweepState

PASSES, MOST_BITS = 3, 3  # on finer grids it gains nothing


@dataclass(frozen=True)
class Descent:
    """Weights, levels and steps are [B, K, N], as the sweep has them."""

    encoding: Encoding
    hessian: torch.Tensor  # [B, K, K]
    groups: (
        torch.Tensor | None
    )  # [B, groups, group]: each one's columns, if their scales may change
    routine: BlockRoutine

    @staticmethod
    def suits(encoding: Encoding) -> bool:
        return encoding.grid.bits <= MOST_BITS and encoding.grid.width == 1

    @staticmethod
    def moves_scales(encoding: Encoding, width: int) -> bool:
        """Only where each is a float of its own, and no offset follows from it."""
        is_plain = encoding.is_plain_integer and encoding.grid.symmetric
        return is_plain and bool(encoding.group) and not width % encoding.group

    def improve_(self, weights: torch.Tensor, levels: torch.Tensor, steps: torch.Tensor) -> None:
        errors = weights - levels * steps
        for _ in range(PASSES):
            if self.groups is not None:
                self._scales(levels, steps, errors, self.groups)
            self._levels(levels, steps, errors)

    def _levels(self, levels: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor) -> None:
        """Each column's best, given all the others. Within a block that is the sweep's own routine."""
        grid, diagonal = self.encoding.grid, self.hessian.diagonal(dim1=1, dim2=2)[..., None]
        for first in range(0, levels.shape[1], BLOCK):
            block = slice(first, first + BLOCK)
            values, shares = (
                levels[:, block] * steps[:, block],
                self.hessian[:, block] / diagonal[:, block],
            )
            aims, changes = torch.baddbmm(values, shares, errors), torch.zeros_like(values)
            own_steps, feedback = steps[:, block].contiguous(), shares[:, :, block].contiguous()
            roots = diagonal[:, block, 0].sqrt()
            self.routine(
                SweepState(values, own_steps, feedback, roots, aims, changes, grid, grid.low),
                0,
                len(roots[0]),
            )
            levels[:, block] = aims
            errors[:, block] += changes

    def _scales(
        self, levels: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, groups: torch.Tensor
    ) -> None:
        """Each group's best as it will be stored, given all the others."""
        batch = torch.arange(len(levels), device=levels.device)[:, None]
        for columns in groups.unbind(1):
            own, rows, old = (
                levels[batch, columns],
                self.hessian[batch, columns],
                steps[batch, columns[:, :1]],
            )
            curvature = (own * (rows.take_along_dim(columns[:, None], 2) @ own)).sum(
                1, keepdim=True
            )
            growth = (own * (rows @ errors)).sum(1, keepdim=True) / (curvature * old).where(
                curvature > 0, torch.inf
            )
            new = storable(
                (old.abs() * (1 + growth.clamp(-0.5, 0.5))).clamp(max=6e4), self.encoding.precision
            )
            steps[batch, columns] = (new := new * old.sign()).expand_as(own)
            errors[batch, columns] += own * (old - new)
