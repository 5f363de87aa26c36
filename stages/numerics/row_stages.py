"""Carrying errors forward along a weight's rows too, as GPTQ does along its columns."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.lazy import torch

STAGES = 8
# G is a run's moments of the gradients. Each entry of its diagonal gains these:
OWN_DAMPING = 0.3  # a share of itself
MEAN_DAMPING = 0.01  # a share of the mean entry
_LEAST_DAMPING = 1e-30  # so that moments of zero have a factor too


def in_row_stages(
    weights: torch.Tensor,
    steps: torch.Tensor,
    moments: torch.Tensor,
    solve_rows: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns levels and steps for weights [B, K, N], whose rows are solved in stages.

    Each stage first makes up for the errors of those before it. `moments` [B, runs, length, length]
    are of the gradients at the outputs, for each run of rows.
    """
    order, factor = _factorized(moments)
    runs, length = order.shape[1:3]

    def by_run(matrices: torch.Tensor) -> torch.Tensor:
        """Views [B, K, N] as [B, runs, rows of a run, K]."""
        return matrices.mT.unflatten(1, (runs, -1))

    def by_column(matrices: torch.Tensor) -> torch.Tensor:
        """Reverses `by_run`."""
        return matrices.flatten(1, 2).mT

    # From here on they are [B, runs, length, K], with the rows of each run in processing order.
    weights = by_run(weights).take_along_dim(order, 2)
    steps = by_run(steps).take_along_dim(order, 2)
    levels = torch.empty_like(weights)
    errors = torch.empty_like(weights)
    for stage in range(STAGES):
        first = stage * length // STAGES
        end = (stage + 1) * length // STAGES
        if first == end:
            continue
        rows = slice(first, end)
        within_stage = factor[..., rows, rows]
        from_earlier = factor[..., :first, rows]
        shares = torch.linalg.solve_triangular(within_stage, from_earlier, upper=True, left=False)
        aims = weights[:, :, rows] + shares.mT @ errors[:, :, :first]

        stage_levels, stage_steps = solve_rows(by_column(aims), by_column(steps[:, :, rows]))
        levels[:, :, rows] = by_run(stage_levels)
        steps[:, :, rows] = by_run(stage_steps).clone()  # it may be a view of these very steps
        errors[:, :, rows] = weights[:, :, rows] - levels[:, :, rows] * steps[:, :, rows]
    places = order.argsort(2)
    return by_column(levels.take_along_dim(places, 2)), by_column(steps.take_along_dim(places, 2))


def _factorized(moments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows' order and, for the damped G in that order, the upper triangular R of R R'.

    The order is [B, runs, length, 1], with the most important row first.
    """
    rising = moments.diagonal(dim1=2, dim2=3).argsort(dim=-1, stable=True)
    moments = moments.take_along_dim(rising[..., None], 2)
    moments = moments.take_along_dim(rising[..., None, :], 3)
    diagonal = moments.diagonal(dim1=2, dim2=3)
    mean = diagonal.mean(-1, keepdim=True)
    diagonal += OWN_DAMPING * diagonal + MEAN_DAMPING * mean + _LEAST_DAMPING
    lower, _ = torch.linalg.cholesky_ex(moments)
    falling = rising.flip(-1)
    return falling[..., None], lower.flip(2, 3)
