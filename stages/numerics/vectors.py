"""Grids whose points are vectors of neighbouring weights: a row of a table of magnitudes, with signs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from pipeline.lazy import torch
from stages.numerics.grids import Grid

SIGNED_TOGETHER = 8  # weights
_COSTS = 1 << 18  # that are compared at a time, so that they stay in the processor's cache


@dataclass(frozen=True)
class VectorGrid(Grid):
    """A level is a magnitude with its sign, and is its own code."""

    name: str = ""  # of the table, in the gguf package
    magnitudes: tuple[int, ...] = ()
    length: int = 8  # of a row of the table
    has_parity: bool = True  # of eight weights, an even number are negative

    @property
    def width(self) -> int:
        return SIGNED_TOGETHER

    @property
    def high(self) -> int:
        return self.magnitudes[-1]

    @property
    def low(self) -> int:
        return -self.high

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8

    def table(self, device: torch.device) -> torch.Tensor:
        """[rows, length]"""
        return _table(self.name, device)

    def snap_(self, values: torch.Tensor) -> torch.Tensor:
        """Along the last axis."""
        return self.nearest(values, values.new_ones(()))

    def encode_(self, values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.codes_of(self.snap_(values)) if out is None else out.copy_(self.snap_(values))

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.to(torch.int8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()

    def nearest(self, values: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        """With the least sum of squared errors times `costs`."""
        table, shape = self.table(values.device), values.shape
        values, costs = (each.reshape(-1, self.width) for each in (values.clamp(-1e4, 1e4), costs.expand(shape)))
        signs = self.signs(values, costs)
        terms = torch.cat([each.reshape(-1, self.length) for each in (costs * signs * values, costs)], 1)
        rows = _least(terms, torch.cat([-2 * table, table.square()], 1))
        return table[rows].view(shape).mul_(signs.view(shape))

    def signs(self, values: torch.Tensor, costs: torch.Tensor, before: torch.Tensor | int = 1) -> torch.Tensor:
        """Their own, but that the cheapest is turned where the parity needs it. `before` is the product of others."""
        signs = torch.where(values < 0, -1.0, 1.0)
        if self.has_parity:
            cheapest = (values.abs() * costs).argmin(-1, keepdim=True)
            signs.scatter_(-1, cheapest, signs.gather(-1, cheapest) * signs.prod(-1, keepdim=True) * before)
        return signs

    def best(self, values: torch.Tensor, signs: torch.Tensor, metric: torch.Tensor) -> torch.Tensor:
        """For values [B, N, length], the levels with these signs whose errors e have the least e' metric e."""
        table, (first, second) = self.table(values.device), _pairs(self.length, values.device)
        crossed = signs[..., first] * signs[..., second] * (metric[:, first, second] * (1 + (first != second)))[:, None]
        terms = torch.cat([(values @ metric) * signs, crossed], -1).flatten(0, 1)
        return table[_least(terms, _products(self.name, values.device))].view_as(signs) * signs


def _least(terms: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """For each row of terms, the row of factors with which its product is least."""
    found, runs = [], 16
    for some in terms.split(len(terms) if terms.is_cuda else _COSTS // len(factors)):
        # Finding a least value is vectorized and finding its place is not, so the place is sought in one run only.
        costs = (factors @ some.T).unflatten(0, (runs, -1))
        run = costs.amin(1).T.contiguous().argmin(1)
        within = costs.permute(2, 0, 1)[torch.arange(len(some), device=some.device), run].argmin(1)
        found.append(run * costs.shape[1] + within)
    return torch.cat(found)


@cache
def _table(name: str, device: torch.device) -> torch.Tensor:
    from gguf import quants

    (kind := getattr(quants, name)).init_grid()
    return torch.tensor(kind.grid[0, 0], device=device)


@cache
def _pairs(length: int, device: torch.device) -> torch.Tensor:
    return torch.triu_indices(length, length, device=device)


@cache
def _products(name: str, device: torch.device) -> torch.Tensor:
    table = _table(name, device)
    first, second = _pairs(table.shape[1], device)
    return torch.cat([-2 * table, table[:, first] * table[:, second]], 1)


def vector_block(
    weights: torch.Tensor,
    feedback: torch.Tensor,
    steps: torch.Tensor,
    aims: torch.Tensor,
    errors: torch.Tensor,
    grid: VectorGrid,
    low: int,
) -> None:
    """A block routine of the sweep. The diagonal of `feedback` holds what a squared error costs in each column."""
    costs = feedback.diagonal(dim1=1, dim2=2)
    unit = feedback.tril(-1) + torch.eye(feedback.shape[1], device=feedback.device)
    for first in range(0, weights.shape[1], grid.length):
        start, end = first - first % grid.width, first - first % grid.width + grid.width
        own, rest = slice(first, first + grid.length), slice(first, end)
        # The values for the rest of the signed weights that would leave no error at all.
        pull = torch.baddbmm(aims[:, rest] - weights[:, rest], unit[:, rest, :first], errors[:, :first])
        pull = torch.linalg.solve_triangular(unit[:, rest, rest], pull, upper=False, unitriangular=True)
        exact = pull.add_(weights[:, rest]).div_(steps[:, rest]).clamp_(-1e4, 1e4).mT
        signs = grid.signs(exact, costs[:, None, rest], aims[:, start:first].sign().prod(1)[..., None])
        metric = unit[:, own, own].mT @ (costs[:, own, None] * unit[:, own, own])
        aims[:, own] = levels = grid.best(exact[..., : grid.length], signs[..., : grid.length], metric).mT
        torch.addcmul(weights[:, own], levels, steps[:, own], value=-1, out=errors[:, own])
