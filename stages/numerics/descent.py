"""Coordinate descent from the sweep's solution.

The sweep rounds a column once, before it knows the later ones. The descent comes back to each.
It lowers the same e'He, for each row's errors e = weights - levels * steps. With all others held,
the best value of column j is its present one plus (He)[j] / H[j, j].
"""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.lazy import torch
from stages.numerics.grids import Encoding
from stages.numerics.rounding import storable
from stages.numerics.sweep_block import BLOCK, BlockRoutine, SweepState

PASSES = 3
MOST_BITS = 3  # on finer grids it gains nothing
_MOST_GROWTH = 0.5  # the share by which a scale may grow or shrink in one pass
_LARGEST_SCALE = 6e4  # float16 holds it


@dataclass(frozen=True)
class Descent:
    """Improves a solution by choosing each column, and each group's scale, given all the others.

    Weights, levels, steps and errors are [B, K, N], as the sweep has them.
    """

    encoding: Encoding
    hessian: torch.Tensor  # [B, K, K]: damped, and with the columns in the sweep's order
    # [B, groups, group]: the columns of each group, or None if the scales may not change.
    groups: torch.Tensor | None
    routine: BlockRoutine

    @staticmethod
    def suits(encoding: Encoding) -> bool:
        return encoding.grid.bits <= MOST_BITS and encoding.grid.width == 1

    @staticmethod
    def moves_scales(encoding: Encoding, width: int) -> bool:
        """Whether scales may change: each must be a float of its own, with no offset from it."""
        is_plain = encoding.is_plain_integer and encoding.grid.symmetric
        has_whole_groups = bool(encoding.group) and width % encoding.group == 0
        return is_plain and has_whole_groups

    def improve_(self, weights: torch.Tensor, levels: torch.Tensor, steps: torch.Tensor) -> None:
        """Changes the levels and the steps in place."""
        errors = weights - levels * steps
        for _ in range(PASSES):
            if self.groups is not None:
                self._improve_scales(levels, steps, errors, self.groups)
            self._improve_levels(levels, steps, errors)

    def _improve_levels(
        self, levels: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor
    ) -> None:
        """Gives each column its best levels. Within a block, the sweep's own routine does that."""
        grid = self.encoding.grid
        diagonal = self.hessian.diagonal(dim1=1, dim2=2)[..., None]
        for first in range(0, levels.shape[1], BLOCK):
            block = slice(first, first + BLOCK)
            values = levels[:, block] * steps[:, block]
            shares = self.hessian[:, block] / diagonal[:, block]
            # With the present values as its weights, the routine's errors are the changes.
            state = SweepState(
                weights=values,
                steps=steps[:, block].contiguous(),
                feedback=shares[:, :, block].contiguous(),
                roots=diagonal[:, block, 0].sqrt(),
                aims=torch.baddbmm(values, shares, errors),
                errors=torch.zeros_like(values),
                grid=grid,
                low=grid.low,
            )
            self.routine(state, 0, values.shape[1])
            levels[:, block] = state.aims
            errors[:, block] += state.errors

    def _improve_scales(
        self, levels: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, groups: torch.Tensor
    ) -> None:
        """Gives each group its best scale, as that will be stored."""
        batch = torch.arange(len(levels), device=levels.device)[:, None]
        for columns in groups.unbind(1):
            group_levels = levels[batch, columns]  # [B, group, N]
            hessian_rows = self.hessian[batch, columns]  # [B, group, K]
            group_hessian = hessian_rows.take_along_dim(columns[:, None], 2)  # [B, group, group]
            old_steps = steps[batch, columns[:, :1]]  # [B, 1, N]

            # The error is a parabola in the step, with its least at old_steps * (1 + growth).
            curvature = (group_levels * (group_hessian @ group_levels)).sum(1, keepdim=True)
            slope = (group_levels * (hessian_rows @ errors)).sum(1, keepdim=True)
            growth = slope / (curvature * old_steps).where(curvature > 0, torch.inf)
            growth = growth.clamp(-_MOST_GROWTH, _MOST_GROWTH)

            sizes = (old_steps.abs() * (1 + growth)).clamp(max=_LARGEST_SCALE)
            new_steps = storable(sizes, self.encoding.precision) * old_steps.sign()
            steps[batch, columns] = new_steps.expand_as(group_levels)
            errors[batch, columns] += group_levels * (old_steps - new_steps)
