"""Sums over a layer's inputs, and their damped factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.products import add_gram, add_product, evened
from stages.numerics.rounding import row_chunks

DAMPING, MOST_DAMPING = 0.01, 1e4  # of the mean diagonal


class Moments:
    """Sums over tokens: Z'Z of a layer's inputs and, if it has a target T, T'Z.

    With a target they are kept in two folds, whose agreement tells how much of a correction is more than noise.
    """

    def __init__(self, width: int, target_width: int, device: torch.device, dtype: torch.dtype) -> None:
        self.gram = torch.zeros(2 if target_width else 1, width, width, device=device)
        self.cross = torch.zeros(2, target_width, width, device=device)
        self.tokens, self.dtype = 0, dtype

    def add(self, fold: int, inputs: torch.Tensor, target: torch.Tensor | None, emphasis: torch.Tensor | None) -> None:
        """inputs [tokens, K], target [tokens, target width], emphasis [tokens, 1]: a factor on each token's error."""
        self.tokens += len(inputs)
        inputs = evened(inputs.float() if emphasis is None else inputs * emphasis)
        add_gram(self.gram[fold % len(self.gram)], inputs, self.dtype)
        if target is not None:
            target = evened(target.float() if emphasis is None else target * emphasis)
            add_product(self.cross[fold % 2], target, inputs, self.dtype)

    def reduce(self, peers: Peers) -> None:
        self.tokens = int(peers.reduce(torch.tensor(self.tokens)))
        for total in (self.gram, self.cross):
            if total.numel():
                peers.reduce(total)


@dataclass(frozen=True)
class Hessian:
    name: str
    folds: torch.Tensor  # [folds, K, K], each symmetric
    relative_damping: float  # the share of its own diagonal that it gains

    @property
    def diagonal(self) -> torch.Tensor:
        return self.folds.diagonal(dim1=1, dim2=2).sum(0)

    def write(self, out: torch.Tensor, order: torch.Tensor, damping: float) -> None:
        for rows in row_chunks(out):
            torch.index_select(self.folds[:, order[rows]].sum(0), 1, order, out=out[rows])
        diagonal = out.diagonal().clone()
        mean = diagonal.mean().double()
        out.diagonal().copy_(diagonal * (1 + self.relative_damping) + damping * mean.where(mean != 0, 1))


@dataclass(frozen=True)
class Factors:
    """Of a batch of Hessians, each with its channels in the order of its rising diagonal."""

    rising: torch.Tensor  # [B, K]
    lower: torch.Tensor  # [B, K, K]: Cholesky's factors, stored by columns
    dampings: list[float]  # that they took

    @staticmethod
    def of(hessians: Sequence[Hessian], damping: float, width: int = 1) -> Factors:
        """For wide layers these matrices are most of the memory, so each is factorized where it stands.

        Runs of `width` channels stay together, and are in their own order once the whole is turned round.
        """
        runs = torch.stack([hessian.diagonal.view(-1, width).sum(1) for hessian in hessians]).argsort(
            dim=1, stable=True
        )
        rising = (width * runs[..., None] + torch.arange(width - 1, -1, -1, device=runs.device)).flatten(1)
        lower = hessians[0].folds.new_empty(*rising.shape, rising.shape[1]).mT
        dampings = [damping] * len(hessians)

        def failures(first: int, end: int) -> list[int]:
            for index in range(first, end):
                hessians[index].write(lower[index].T, rising[index], dampings[index])
            some, failed = lower[first:end], rising.new_empty(end - first, dtype=torch.int32)
            torch.linalg.cholesky_ex(some, out=(some, failed))
            return failed.tolist()

        for index, failed in enumerate(failures(0, len(hessians))):
            while failed:
                dampings[index] *= 10
                if dampings[index] >= MOST_DAMPING:
                    name = hessians[index].name
                    raise UserError(f"The Hessian of {name} cannot be factorized. Leave it float with quant.exclude.")
                (failed,) = failures(index, index + 1)
        return Factors(rising, lower, dampings)

    def copy(self) -> Factors:
        return replace(self, lower=self.lower.clone())

    def into_feedback(self) -> torch.Tensor:
        """What `sweep` takes, for channels in falling order. It overwrites the factors."""
        for matrix in self.lower.mT:
            top, height = matrix[: (len(matrix) + 1) // 2], len(matrix)
            for rows in row_chunks(top):
                opposite = matrix[height - rows.start - len(top[rows]) : height - rows.start]
                top[rows], opposite[:] = opposite.flip(0, 1), top[rows].flip(0, 1)
        return self.lower.mT.div_(self.lower.diagonal(dim1=1, dim2=2)[:, :, None].clone())


def column_costs(hessian: torch.Tensor, is_solved: bool, relative_damping: float = 0) -> torch.Tensor:
    """Of a squared rounding error in each column: its pivot for a solver, and its diagonal for plain rounding."""
    if not is_solved:
        return hessian.diagonal().clone()
    factors = Factors.of([Hessian("a layer", hessian[None], relative_damping)], DAMPING)
    return factors.lower[0].diagonal().square()[factors.rising[0].argsort()]
