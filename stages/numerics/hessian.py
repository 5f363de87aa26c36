"""Hessians, their damping, and their factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.rounding import row_chunks

DAMPING = 0.01  # GPTQ's share of the mean diagonal
# Further shares of the mean diagonal, which are tried in turn if a factorization fails.
RESCUES = (0.1, 1.0, 10.0, 100.0, 1000.0)
# For K inputs, the damping is
#     DAMPING * mean + (guard * sqrt(K / tokens) + CAUTION) * median
# with the mean of the Hessian's diagonal, and the median of its entries that are not zero.
GUARD = 1.75
ATTENTION_GUARD = 0.5  # the inputs of q, k and v lie in fewer directions, which fewer tokens show
DRIFT_GUARD = 5.5  # a correction is not bounded by a rounding error, so noise in it does more harm
CAUTION = 0.1


@dataclass(frozen=True)
class Damping:
    """How much is added to a Hessian's diagonal. More keeps a solution nearer to plain rounding."""

    of_mean: float = DAMPING
    guard: float = GUARD  # against few tokens
    caution: float = 0.0  # against text that is unlike the samples

    def for_drift(self) -> Damping:
        """Returns the damping for the least-squares step toward the float model's outputs."""
        return replace(self, guard=DRIFT_GUARD) if self.guard else self

    def added_to(self, diagonal: torch.Tensor, tokens: float) -> torch.Tensor:
        """Returns what each entry of a Hessian's diagonal [K] gains.

        All gain the same, so an input that is large in most tokens is hardly damped: it is the best
        known. The share of the mean counts where a few tokens are huge, and keeps the solver from
        serving those alone.
        """
        inputs_per_token = len(diagonal) / max(tokens, 1)
        of_median = self.caution + self.guard * math.sqrt(inputs_per_token)
        ever_used = diagonal.where(diagonal > 0, torch.nan)
        median = ever_used.nanmedian()
        added = self.of_mean * _or_one(diagonal.mean()) + of_median * _or_one(median)
        return added.expand_as(diagonal)


def _or_one(moment: torch.Tensor) -> torch.Tensor:
    """Returns the moment, or 1 for a layer that saw nothing and so has no moment to go by.

    Any damping leaves such a layer plainly rounded.
    """
    return moment.where(moment > 0, 1)


@dataclass(frozen=True)
class Hessian:
    name: str
    matrix: torch.Tensor  # [K, K], symmetric. It may wait in RAM while a GPU factorizes it
    damping: torch.Tensor  # [K]: what its diagonal gains

    def write(self, out: torch.Tensor, order: torch.Tensor, rescue: float) -> None:
        """Writes the matrix to `out`, damped, and with its rows and columns in that order."""
        row_order = order.to(self.matrix.device)
        for rows in row_chunks(out):
            torch.index_select(self.matrix[row_order[rows]].to(out.device), 1, order, out=out[rows])
        diagonal = out.diagonal()
        diagonal += self.damping.to(out.device)[order] + rescue * diagonal.mean()


@dataclass(frozen=True)
class Factors:
    """The factors of a batch of damped Hessians.

    With its inputs in `order`, each Hessian is feedback' diag(pivots)^2 feedback.
    """

    # [B, K]: the inputs by falling diagonal, so that the most important one is rounded first.
    order: torch.Tensor
    feedback: torch.Tensor  # [B, K, K]: lower triangular, with ones on its diagonal
    pivots: torch.Tensor  # [B, K]
    rescues: list[float]  # the further damping that each needed, or 0

    @staticmethod
    def of(hessians: Sequence[Hessian], device: torch.device, width: int = 1) -> Factors:
        """Factorizes the Hessians. One that fails is tried again with more damping.

        For wide layers these matrices are most of the memory, so each is factorized where it
        stands. Runs of `width` neighbouring inputs, which a grid of vectors rounds together, stay
        together and in their own order.
        """
        diagonals = torch.stack([hessian.matrix.diagonal() for hessian in hessians]).to(device)
        # Cholesky gives H = U'U for an upper triangular U, and the sweep needs a lower triangular
        # one. So the inputs are factorized in rising order, and both axes are then reversed.
        rising = _rising_order(diagonals, width)
        batch, inputs = rising.shape
        upper = diagonals.new_empty(batch, inputs, inputs)
        rescues = [0.0] * batch

        def try_factorizing(first: int, end: int) -> list[int]:
            """Factorizes some Hessians into `upper`, and returns 0 for each that did not fail."""
            for index in range(first, end):
                hessians[index].write(upper[index], rising[index], rescues[index])
            lower = upper[first:end].mT
            statuses = rising.new_empty(end - first, dtype=torch.int32)
            torch.linalg.cholesky_ex(lower, out=(lower, statuses))
            return statuses.tolist()

        for index, failed in enumerate(try_factorizing(0, batch)):
            untried = list(RESCUES)
            while failed:
                if not untried:
                    raise UserError(
                        f"The Hessian of {hessians[index].name} cannot be factorized. "
                        "Leave it float with quant.exclude."
                    )
                rescues[index] = untried.pop(0)
                (failed,) = try_factorizing(index, index + 1)

        for matrix in upper:
            _turn_round(matrix)
        pivots = upper.diagonal(dim1=1, dim2=2).clone()
        feedback = upper.div_(pivots[..., None])
        return Factors(order=rising.flip(1), feedback=feedback, pivots=pivots, rescues=rescues)

    def times_inverse(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        """Multiplies rows [N, K] by the inverse of one of the Hessians."""
        feedback = self.feedback[index]
        order = self.order[index]
        halfway = torch.linalg.solve_triangular(
            feedback, rows.index_select(1, order), upper=False, left=False
        )
        halfway /= self.pivots[index].square()
        solved = torch.linalg.solve_triangular(feedback.T, halfway, upper=True, left=False)
        return torch.as_tensor(solved.index_select(1, order.argsort()))


def _rising_order(diagonals: torch.Tensor, width: int) -> torch.Tensor:
    """Returns [B, K]: the inputs in runs of `width`, by the rising sum of each run's diagonal.

    Each run is backwards, so that it is in its own order once the whole is turned round.
    """
    run_sums = diagonals.unflatten(1, (-1, width)).sum(2)
    run_starts = width * run_sums.argsort(dim=1, stable=True)
    backwards = torch.arange(width - 1, -1, -1, device=diagonals.device)
    return (run_starts[..., None] + backwards).flatten(1)


def _turn_round(matrix: torch.Tensor) -> None:
    """Reverses a matrix's rows and its columns in place."""
    height = len(matrix)
    top_half = matrix[: (height + 1) // 2]
    for rows in row_chunks(top_half):
        top = top_half[rows]
        end = height - rows.start
        bottom = matrix[end - len(top) : end]
        turned_top = top.flip(0, 1)
        top.copy_(bottom.flip(0, 1))
        bottom.copy_(turned_top)


def column_costs(
    hessian: torch.Tensor, device: torch.device, relative_damping: float
) -> torch.Tensor:
    """Returns [K]: what a squared rounding error in each column costs a solver.

    That is what is left of it once the later columns have made up for it: the squared pivot. For
    `relative_damping`, each entry of the diagonal gains that share of itself.
    """
    diagonal = hessian.diagonal()
    damping = relative_damping * diagonal + DAMPING * _or_one(diagonal.mean())
    factors = Factors.of([Hessian("a layer", hessian, damping)], device)
    places = factors.order[0].argsort()
    return factors.pivots[0].square()[places]
