"""Carrying errors forward along a weight's rows too, as GPTQ does along its columns."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.lazy import torch

STAGES = 8
OWN_DAMPING, MEAN_DAMPING = (
    0.3,
    0.01,
)  # the shares of its own diagonal, and of the mean one, that G gains


def in_row_stages(
    weights: torch.Tensor,
    steps: torch.Tensor,
    moments: torch.Tensor,
    solve_rows: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Levels and steps for weights [B, K, N]. Rows are solved in stages, each after making up for those before it.

    `moments` [B, runs, length, length] are of the gradients at the outputs.
    """
    order, factor = _factorized(moments)
    runs, length = order.shape[1:3]

    def by_run(matrices: torch.Tensor) -> torch.Tensor:
        return matrices.mT.unflatten(1, (runs, -1))

    def by_column(matrices: torch.Tensor) -> torch.Tensor:
        return matrices.flatten(1, 2).mT

    # From here on they are [B, runs, length, K], with the rows of each run in processing order.
    weights = by_run(weights).take_along_dim(order, 2)
    steps = by_run(steps).take_along_dim(order, 2)
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    for stage in range(STAGES):
        first, end = stage * length // STAGES, (stage + 1) * length // STAGES
        if first == end:
            continue
        rows = (slice(None), slice(None), slice(first, end))
        own, earlier = factor[..., first:end, first:end], factor[..., :first, first:end]
        shares = torch.linalg.solve_triangular(own, earlier, upper=True, left=False)
        aims = weights[rows] + shares.mT @ errors[:, :, :first]
        own_levels, own_steps = solve_rows(by_column(aims), by_column(steps[rows]))
        levels[rows] = by_run(own_levels)
        steps[rows] = by_run(own_steps).clone()  # which may be a view of these very steps
        errors[rows] = weights[rows] - levels[rows] * steps[rows]
    places = order.argsort(2)
    return by_column(levels.take_along_dim(places, 2)), by_column(steps.take_along_dim(places, 2))


def _factorized(moments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows' order [B, runs, length, 1], the most important first, and the upper triangular R of G = R R'."""
    rising = moments.diagonal(dim1=2, dim2=3).argsort(dim=-1, stable=True)
    moments = moments.take_along_dim(rising[..., None], 2).take_along_dim(rising[..., None, :], 3)
    diagonal = moments.diagonal(dim1=2, dim2=3)
    diagonal += OWN_DAMPING * diagonal + MEAN_DAMPING * diagonal.mean(-1, keepdim=True) + 1e-30
    return rising.flip(-1)[..., None], torch.linalg.cholesky_ex(moments)[0].flip(2, 3)
