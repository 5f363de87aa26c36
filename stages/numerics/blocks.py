"""Blocks of weights that each share a scale, and the two costly steps of a search for those scales."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.lazy import torch
from stages.numerics.grids import LEAST_VARIANCE, Grid, nonzero


def total(terms: torch.Tensor) -> torch.Tensor:
    """The sum over the last axis, which it overwrites.

    It adds the later half to the earlier one until a single term is left. The order of torch's own sum depends on the
    device, and no kernel could follow it.
    """
    count = terms.shape[-1]
    while count > 1:
        half = count // 2
        count -= half
        terms[..., :half] += terms[..., count : count + half]
    return terms[..., 0].clone()


@dataclass(frozen=True)
class Blocks:
    """Candidates are [candidates, 2, blocks]: a step and an offset for each block, which give level * step + offset."""

    grid: Grid
    values: torch.Tensor  # [blocks, group], float32 and contiguous
    costs: (
        torch.Tensor
    )  # [blocks of a row, group]: of a squared error. Every row of blocks has the same

    def refitted(self, candidates: torch.Tensor, fits_offsets: bool) -> torch.Tensor:
        """Each candidate after a least-squares fit to the levels that it gives."""
        if not self.values.is_cpu:
            return self.plainly_refitted(candidates, fits_offsets)
        from stages.numerics.cpu import scales

        return scales.refitted(self.grid, self.values, self.shares(), candidates, fits_offsets)

    def least_error(self, candidates: torch.Tensor) -> torch.Tensor:
        """[blocks]: the number of the candidate with the least error, and of the first among equals."""
        if not self.values.is_cpu:
            return self.plain_least_error(candidates)
        from stages.numerics.cpu import scales

        return scales.least_error(self.grid, self.values, self.costs, candidates)

    def best(self, candidates: torch.Tensor) -> torch.Tensor:
        """[2, blocks]"""
        if len(candidates) == 1:
            return candidates[0]
        return candidates.take_along_dim(self.least_error(candidates)[None, None], 0)[0]

    def shares(self) -> torch.Tensor:
        """The costs, scaled so that each block's add up to one."""
        return self.costs / nonzero(total(self.costs.clone()))[:, None]

    def plainly_refitted(self, candidates: torch.Tensor, fits_offsets: bool) -> torch.Tensor:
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
        errors = []
        for step, offset in candidates:
            shifted = self.values - offset[:, None]
            gaps = self._levels(shifted, step).mul_(step[:, None]).sub_(shifted)
            errors.append(total(self._by_rows(gaps.square_()).mul_(self.costs)).flatten())
        return torch.stack(errors).nan_to_num_(nan=torch.inf, posinf=torch.inf).argmin(0)

    def _levels(self, shifted: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return self.grid.snap_(shifted / nonzero(step)[:, None])

    def _by_rows(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(-1, *self.costs.shape)
