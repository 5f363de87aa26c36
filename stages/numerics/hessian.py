"""Hessians, their damping, and their factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.rounding import row_chunks

DAMPING = 0.01  # GPTQ's share of the mean diagonal
RESCUES = (
    0.1,
    1.0,
    10.0,
    100.0,
    1000.0,
)  # further shares of it, which are tried in turn if a factorization fails
# Shares of the median diagonal. A guard is that at one token for each input, and falls with the root of the tokens.
GUARD = 1.75
ATTENTION_GUARD = 0.5  # the inputs of q, k and v lie in fewer directions, which fewer tokens show
DRIFT_GUARD = 5.5  # a correction is not bounded by a rounding error, so noise in it does more harm
CAUTION = 0.1


@dataclass(frozen=True)
class Damping:
    of_mean: float = DAMPING
    guard: float = GUARD  # against few tokens
    caution: float = 0.0  # against text that is unlike the samples

    def for_drift(self) -> Damping:
        return replace(self, guard=DRIFT_GUARD) if self.guard else self

    def added_to(self, diagonal: torch.Tensor, tokens: float) -> torch.Tensor:
        """What each entry of a Hessian's diagonal [K] gains.

        All gain the same, so an input that is large in most tokens is hardly damped: it is the best known. The share
        of the mean counts where a few tokens are huge, and keeps the solver from serving those alone.
        """
        of_median = self.caution + self.guard * math.sqrt(len(diagonal) / max(tokens, 1))
        median = diagonal.where(
            diagonal > 0, torch.nan
        ).nanmedian()  # of the inputs that are ever used
        added = self.of_mean * _or_one(diagonal.mean()) + of_median * _or_one(median)
        return added.expand_as(diagonal)


def _or_one(moment: torch.Tensor) -> torch.Tensor:
    """A layer that saw nothing has no moment to go by. Any damping leaves it plainly rounded."""
    return moment.where(moment > 0, 1)


@dataclass(frozen=True)
class Hessian:
    name: str
    matrix: torch.Tensor  # [K, K], symmetric. It may wait in RAM while a GPU factorizes it
    damping: torch.Tensor  # [K]: what its diagonal gains

    def write(self, out: torch.Tensor, order: torch.Tensor, rescue: float) -> None:
        """Writes it damped, and with its rows and columns in that order."""
        row_order = order.to(self.matrix.device)
        for rows in row_chunks(out):
            torch.index_select(self.matrix[row_order[rows]].to(out.device), 1, order, out=out[rows])
        diagonal = out.diagonal()
        diagonal += self.damping.to(out.device)[order] + rescue * diagonal.mean()


@dataclass(frozen=True)
class Factors:
    """Of a batch of damped Hessians. With its inputs in `order`, each is feedback' diag(pivots)^2 feedback."""

    order: (
        torch.Tensor
    )  # [B, K]: by falling diagonal, so that the most important input is rounded first
    feedback: torch.Tensor  # [B, K, K]: lower triangular, with ones on its diagonal
    pivots: torch.Tensor  # [B, K]
    rescues: list[float]  # the further damping that each needed, or 0

    @staticmethod
    def of(hessians: Sequence[Hessian], device: torch.device, width: int = 1) -> Factors:
        """For wide layers these matrices are most of the memory, so each is factorized where it stands.

        Runs of `width` inputs stay together, and in their own order.
        """
        diagonals = torch.stack([hessian.matrix.diagonal() for hessian in hessians]).to(device)
        runs = diagonals.unflatten(1, (-1, width)).sum(2).argsort(dim=1, stable=True)
        # Cholesky's factor of the inputs in rising order, turned round, is the one that the sweep needs.
        rising = (width * runs[..., None] + torch.arange(width - 1, -1, -1, device=device)).flatten(
            1
        )
        upper = diagonals.new_empty(*rising.shape, rising.shape[1])
        rescues = [0.0] * len(hessians)

        def failures(first: int, end: int) -> list[int]:
            for index in range(first, end):
                hessians[index].write(upper[index], rising[index], rescues[index])
            lower = upper[first:end].mT
            failed = rising.new_empty(end - first, dtype=torch.int32)
            torch.linalg.cholesky_ex(lower, out=(lower, failed))
            return failed.tolist()

        for index, failed in enumerate(failures(0, len(hessians))):
            untried = list(RESCUES)
            while failed:
                if not untried:
                    name = hessians[index].name
                    raise UserError(
                        f"The Hessian of {name} cannot be factorized. Leave it float with quant.exclude."
                    )
                rescues[index] = untried.pop(0)
                (failed,) = failures(index, index + 1)
        for matrix in upper:
            _turn_round(matrix)
        pivots = upper.diagonal(dim1=1, dim2=2).clone()
        return Factors(rising.flip(1), upper.div_(pivots[..., None]), pivots, rescues)

    def times_inverse(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        """Rows [N, K] times the inverse of one of the Hessians."""
        feedback, order = self.feedback[index], self.order[index]
        halfway = torch.linalg.solve_triangular(
            feedback, rows.index_select(1, order), upper=False, left=False
        )
        halfway /= self.pivots[index].square()
        solved = torch.linalg.solve_triangular(feedback.T, halfway, upper=True, left=False)
        return torch.as_tensor(solved.index_select(1, order.argsort()))


def _turn_round(matrix: torch.Tensor) -> None:
    """Reverses its rows and its columns in place."""
    height = len(matrix)
    top = matrix[: (height + 1) // 2]
    for rows in row_chunks(top):
        opposite = matrix[height - rows.start - len(top[rows]) : height - rows.start]
        top[rows], opposite[:] = opposite.flip(0, 1), top[rows].flip(0, 1)


def column_costs(
    hessian: torch.Tensor, device: torch.device, relative_damping: float
) -> torch.Tensor:
    """What a squared rounding error in each column costs a solver, which makes up for it in later columns."""
    diagonal = hessian.diagonal()
    damping = relative_damping * diagonal + DAMPING * _or_one(diagonal.mean())
    factors = Factors.of([Hessian("a layer", hessian, damping)], device)
    return factors.pivots[0].square()[factors.order[0].argsort()]
