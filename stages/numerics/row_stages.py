"""Carrying errors forward along a weight's rows too, as GPTQ does along its columns.

For a weight W and its quantized Q, this makes tr G (W - Q) H (W - Q)' small. H is GPTQ's Hessian,
and G holds the second moments of the gradients at the layer's outputs. Only blocks along G's
diagonal are kept (`passes/gradient_sums.py`), one for each *run* of `length` neighbouring rows.

A run's rows are sorted by G's falling diagonal and cut into STAGES stages. With E the errors W - Q
of the earlier stages, and the damped G = R R' for an upper triangular R, a stage rounds

    W[stage] + (R[earlier, stage] R[stage, stage]^-1)' E

which are its best values if the later rows are still free. Within a stage, rows are independent.

Matrices come transposed, as the sweep has them: [B, K, N] is B weights of one shape, with K columns
(inputs) and N rows (outputs). So the rows are the last axis, and N is runs * length.
"""

from __future__ import annotations

from collections.abc import Callable

from pipeline.lazy import torch

STAGES = 8
# Each entry of the diagonal of a run's G gains these:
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

    `steps` [B, K, N] has each weight's scale, so that Q is levels * steps. `moments` are the blocks
    of G: [B, runs, length, length].

    `solve_rows(aims, steps)` is called once for each stage, with that stage's rows of all runs as
    [B, K, rows]. It rounds the aims, and returns their levels and steps in that shape. The steps
    are those that it was given, unless the descent has changed them.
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
    # G is a sum of outer products, so with this damping it is positive definite. `GradientSums`
    # has refused one that is not finite.
    lower, _ = torch.linalg.cholesky_ex(moments)
    # Reversing both axes turns the lower factor in rising order into R in falling order.
    falling = rising.flip(-1)
    return falling[..., None], lower.flip(2, 3)
