"""Hessians, their damping, and their factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.rounding import row_chunks

DAMPING, MOST_DAMPING = 0.01, 1e4  # of the mean diagonal
# The share of its own diagonal that a Hessian gains for each input that a token must account for, and in any case.
DAMPING_PER_MISSING_TOKEN, RELATIVE_DAMPING = 0.25, 0.2


@dataclass(frozen=True)
class Damping:
    of_mean: float = DAMPING  # the share of the mean diagonal that is added to each input's
    guarded: bool = True  # damp further where tokens are few
    cautious: bool = False  # and for text that is unlike the samples

    def relative(self, inputs: int, tokens: int) -> float:
        """The share of its own diagonal that a Hessian gains."""
        share = RELATIVE_DAMPING if self.cautious else 0.0
        if self.guarded:
            share += DAMPING_PER_MISSING_TOKEN * inputs / max(tokens, 1)
        return min(share, 1.0)


@dataclass(frozen=True)
class Hessian:
    name: str
    matrix: torch.Tensor  # [K, K], symmetric. It may wait in RAM while a GPU factorizes it
    relative_damping: float  # the share of its own diagonal that it gains

    def write(self, out: torch.Tensor, order: torch.Tensor, damping: float) -> None:
        """Damped, and with its rows and columns in that order."""
        row_order = order.to(self.matrix.device)
        for rows in row_chunks(out):
            torch.index_select(self.matrix[row_order[rows]].to(out.device), 1, order, out=out[rows])
        diagonal = out.diagonal().clone()
        mean = diagonal.mean()
        out.diagonal().copy_(diagonal * (1 + self.relative_damping) + damping * mean.where(mean != 0, 1))


@dataclass(frozen=True)
class Factors:
    """Of a batch of damped Hessians. With its inputs in `order`, each is feedback' diag(pivots)^2 feedback."""

    order: torch.Tensor  # [B, K]: by falling diagonal, so that the most important input is rounded first
    feedback: torch.Tensor  # [B, K, K]: lower triangular, with ones on its diagonal
    pivots: torch.Tensor  # [B, K]
    dampings: list[float]  # that they took

    @staticmethod
    def of(hessians: Sequence[Hessian], damping: float, device: torch.device, width: int = 1) -> Factors:
        """For wide layers these matrices are most of the memory, so each is factorized where it stands.

        Runs of `width` inputs stay together, and in their own order.
        """
        diagonals = torch.stack([hessian.matrix.diagonal() for hessian in hessians]).to(device)
        runs = diagonals.unflatten(1, (-1, width)).sum(2).argsort(dim=1, stable=True)
        # Cholesky's factor of the inputs in rising order, turned round, is the one that the sweep needs.
        rising = (width * runs[..., None] + torch.arange(width - 1, -1, -1, device=device)).flatten(1)
        upper = diagonals.new_empty(*rising.shape, rising.shape[1])
        dampings = [damping] * len(hessians)

        def failures(first: int, end: int) -> list[int]:
            for index in range(first, end):
                hessians[index].write(upper[index], rising[index], dampings[index])
            lower = upper[first:end].mT
            failed = rising.new_empty(end - first, dtype=torch.int32)
            torch.linalg.cholesky_ex(lower, out=(lower, failed))
            return failed.tolist()

        for index, failed in enumerate(failures(0, len(hessians))):
            while failed:
                dampings[index] *= 10
                if dampings[index] >= MOST_DAMPING:
                    name = hessians[index].name
                    raise UserError(f"The Hessian of {name} cannot be factorized. Leave it float with quant.exclude.")
                (failed,) = failures(index, index + 1)
        for matrix in upper:
            _turn_round(matrix)
        pivots = upper.diagonal(dim1=1, dim2=2).clone()
        return Factors(rising.flip(1), upper.div_(pivots[..., None]), pivots, dampings)

    def whitened(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        """Rows [N, K] in coordinates in which one of the Hessians is the identity."""
        ordered = rows.index_select(1, self.order[index])
        solved = torch.linalg.solve_triangular(self.feedback[index], ordered, upper=False, left=False)
        return torch.as_tensor(solved / self.pivots[index])

    def times_inverse(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        """Rows [N, K] times the inverse of one of the Hessians."""
        halfway = self.whitened(index, rows).div_(self.pivots[index])
        solved = torch.linalg.solve_triangular(self.feedback[index].T, halfway, upper=True, left=False)
        return torch.as_tensor(solved.index_select(1, self.order[index].argsort()))


def _turn_round(matrix: torch.Tensor) -> None:
    """Reverses its rows and its columns in place."""
    height = len(matrix)
    top = matrix[: (height + 1) // 2]
    for rows in row_chunks(top):
        opposite = matrix[height - rows.start - len(top[rows]) : height - rows.start]
        top[rows], opposite[:] = opposite.flip(0, 1), top[rows].flip(0, 1)


def column_costs(hessian: torch.Tensor, device: torch.device, relative_damping: float) -> torch.Tensor:
    """What a squared rounding error in each column costs a solver, which makes up for it in later columns."""
    factors = Factors.of([Hessian("a layer", hessian, relative_damping)], DAMPING, device)
    return factors.pivots[0].square()[factors.order[0].argsort()]
