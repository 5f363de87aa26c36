"""Carrying errors forward along a weight's rows too, as GPTQ does along its columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pipeline.lazy import torch

STAGES = 8
OWN_DAMPING, MEAN_DAMPING = 0.3, 0.01  # the shares of its own diagonal, and of the mean one, that G gains


def in_row_stages(
    weights: torch.Tensor,
    steps: torch.Tensor,
    moments: Sequence[torch.Tensor],
    solve_rows: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Levels and steps for weights [B, K, N]. Rows are solved in stages, each after making up for those before it.

    `moments` [B, runs, length, length] are of the gradients, for each of the members that N is made of.
    """
    heights = [each.shape[1] * each.shape[2] for each in moments]
    members = [_Member(*each) for each in zip(weights.split(heights, 2), steps.split(heights, 2), moments, strict=True)]
    for stage in range(STAGES):
        aims, own_steps = zip(*(member.problem(stage) for member in members), strict=True)
        if sum(counts := [aim.shape[2] for aim in aims]):
            found = solve_rows(torch.cat(aims, 2), torch.cat(own_steps, 2))
            for member, *own in zip(members, *(each.split(counts, 2) for each in found), strict=True):
                member.take(stage, *own)
    levels, steps = (torch.cat(each, 2) for each in zip(*(member.solution() for member in members), strict=True))
    return levels, steps


class _Member:
    """Holds [B, runs, length, K], with the rows of each run in processing order: the most important first."""

    def __init__(self, weights: torch.Tensor, steps: torch.Tensor, moments: torch.Tensor) -> None:
        rising = moments.diagonal(dim1=2, dim2=3).argsort(dim=-1, stable=True)
        moments = moments.take_along_dim(rising[..., None], 2).take_along_dim(rising[..., None, :], 3)
        diagonal = moments.diagonal(dim1=2, dim2=3)
        diagonal += OWN_DAMPING * diagonal + MEAN_DAMPING * diagonal.mean(-1, keepdim=True) + 1e-30
        self._factor = torch.linalg.cholesky_ex(moments)[0].flip(2, 3)  # G = R R', with R upper triangular
        self._order = rising.flip(-1)[..., None]
        self._weights, self._steps = (
            each.mT.unflatten(1, rising.shape[1:]).take_along_dim(self._order, 2) for each in (weights, steps)
        )
        self._levels, self._errors = torch.empty_like(self._weights), torch.empty_like(self._weights)

    def problem(self, stage: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._rows(stage)
        shares = torch.linalg.solve_triangular(
            self._factor[:, :, rows, rows], self._factor[:, :, : rows.start, rows], upper=True, left=False
        )
        aims = self._weights[:, :, rows] + shares.mT @ self._errors[:, :, : rows.start]
        return aims.flatten(1, 2).mT, self._steps[:, :, rows].flatten(1, 2).mT

    def take(self, stage: int, levels: torch.Tensor, steps: torch.Tensor) -> None:
        rows = self._rows(stage)
        for whole, own in ((self._levels, levels), (self._steps, steps)):
            whole[:, :, rows] = own.mT.reshape(whole[:, :, rows].shape)
        self._errors[:, :, rows] = self._weights[:, :, rows] - self._levels[:, :, rows] * self._steps[:, :, rows]

    def solution(self) -> list[torch.Tensor]:
        return [each.take_along_dim(self._order.argsort(2), 2).flatten(1, 2).mT for each in (self._levels, self._steps)]

    def _rows(self, stage: int) -> slice:
        length = self._weights.shape[2]
        return slice(stage * length // STAGES, (stage + 1) * length // STAGES)
