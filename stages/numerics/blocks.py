"""Blocks of weights that each share a scale, and the two costly steps of a search for scales."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.lazy import torch
from stages.numerics.grids import LEAST_VARIANCE, Grid, nonzero


def total(terms: torch.Tensor) -> torch.Tensor:
    """Sums over the last axis, and overwrites the terms in doing so.

    It adds the later half to the earlier one until a single term is left. The order of torch's own
    sum depends on the device, and no kernel could follow it.
    """
    count = terms.shape[-1]
    while count > 1:
        half = count // 2
        count -= half
        terms[..., :half] += terms[..., count : count + half]
    return terms[..., 0].clone()


@dataclass(frozen=True)
class Blocks:
    """The values whose scales are sought, and what an error in each of them costs.

    Candidates are [candidates, 2, blocks]: a step and an offset for each block. A value is rounded
    to level * step + offset.
    """

    grid: Grid
    values: torch.Tensor  # [blocks, group], float32 and contiguous
    # [blocks of a row, group]: what a squared error costs. Every row of blocks has the same.
    costs: torch.Tensor

    def refitted(self, candidates: torch.Tensor, fits_offsets: bool) -> torch.Tensor:
        """Returns each candidate after a least-squares fit to the levels that it gives.

        With those levels held, it minimizes the sum of cost * (level * step + offset - value)^2.
        Unless `fits_offsets`, the offset is zero.
        """
        if not self.values.is_cpu:
            return self.plainly_refitted(candidates, fits_offsets)
        from stages.numerics.cpu import scales

        return scales.refitted(self.grid, self.values, self.shares(), candidates, fits_offsets)

    def least_error(self, candidates: torch.Tensor) -> torch.Tensor:
        """Returns [blocks]: the number of the candidate with the least error, or the first such."""
        if not self.values.is_cpu:
            return self.plain_least_error(candidates)
        from stages.numerics.cpu import scales

        return scales.least_error(self.grid, self.values, self.costs, candidates)

    def best(self, candidates: torch.Tensor) -> torch.Tensor:
        """Returns [2, blocks]: each block's step and offset with the least error."""
        if len(candidates) == 1:
            return candidates[0]
        numbers = self.least_error(candidates)
        return candidates.take_along_dim(numbers[None, None], 0)[0]

    def shares(self) -> torch.Tensor:
        """Returns the costs, scaled so that each block's add up to one."""
        return self.costs / nonzero(total(self.costs.clone()))[:, None]

    def plainly_refitted(self, candidates: torch.Tensor, fits_offsets: bool) -> torch.Tensor:
        """Defines `refitted` in plain torch. The CPU's kernel gives the same bytes."""
        values = self._by_rows(self.values)
        shares = self.shares()
        mean = total(values * shares).flatten()
        fitted = torch.zeros_like(candidates)
        for number, (step, offset) in enumerate(candidates):
            levels = self._by_rows(self._levels(self.values - offset[:, None], step))
            if fits_offsets:
                mean_level = total(levels * shares)
                levels -= mean_level[..., None]
            weighted = levels * shares
            variance = total(weighted * levels).flatten()
            covariance = total(weighted * values).flatten()
            fitted[number, 0] = torch.where(variance > LEAST_VARIANCE, covariance / variance, step)
            if fits_offsets:
                fitted[number, 1] = mean - fitted[number, 0] * mean_level.flatten()
        return fitted

    def plain_least_error(self, candidates: torch.Tensor) -> torch.Tensor:
        """Defines `least_error` in plain torch. The CPU's kernel gives the same bytes."""
        errors = []
        for step, offset in candidates:
            shifted = self.values - offset[:, None]
            gaps = self._levels(shifted, step).mul_(step[:, None]).sub_(shifted)
            self._by_rows(gaps).square_().mul_(self.costs)  # each gap becomes what it costs
            errors.append(total(gaps))
        by_candidate = torch.stack(errors).nan_to_num_(nan=torch.inf, posinf=torch.inf)
        return by_candidate.argmin(0)

    def _levels(self, shifted: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return self.grid.snap_(shifted / nonzero(step)[:, None])

    def _by_rows(self, values: torch.Tensor) -> torch.Tensor:
        """Views [blocks, group] as [rows, blocks of a row, group], to line up with the costs."""
        return values.view(-1, *self.costs.shape)
