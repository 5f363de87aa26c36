"""Grids whose points are vectors of neighbouring weights: a row of a table of magnitudes, with signs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pipeline.lazy import torch
from stages.numerics.grids import FARTHEST_VALUE, SIGNED_TOGETHER, Grid

COMPARED_COSTS = (
    1 << 25
)  # of vectors against rows of the table, that the plain routines hold at a time


class Halves(NamedTuple):
    """A table's rows as pairs of halves. Few halves differ, so what each one costs is computed once for all rows."""

    magnitudes: torch.Tensor  # [halves, length / 2]
    first: torch.Tensor  # [rows]: the number of each row's first half
    second: torch.Tensor  # [rows]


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

    def halves(self, device: torch.device) -> Halves:
        return _halves(self.name, device)

    def snap_(self, values: torch.Tensor) -> torch.Tensor:
        """Along the last axis."""
        return self.nearest(values, values.new_ones(self.width))

    def encode_(self, values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.codes_of(self.snap_(values)) if out is None else out.copy_(self.snap_(values))

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.to(torch.int8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()

    def nearest(self, values: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        """The levels with the least sum of squared errors times `costs`, which repeat along the flattened values."""
        runs = values.reshape(-1, self.width).contiguous()
        costs = costs.reshape(-1, self.width).contiguous()
        if not values.is_cpu:
            return self.plain_nearest(runs, costs).view(values.shape)
        from stages.numerics.cpu import vectors

        levels = vectors.nearest(
            runs, costs, self.table(runs.device), *self.halves(runs.device), self.has_parity
        )
        return levels.view(values.shape)

    def plain_nearest(self, runs: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        table, halves, half = self.table(runs.device), self.halves(runs.device), self.length // 2
        runs = runs.clamp(-FARTHEST_VALUE, FARTHEST_VALUE)
        costs = costs.repeat(len(runs) // len(costs), 1)
        signs = self.signs(runs, costs)
        wanted = (runs * signs).view(-1, 2, half)
        costs = costs.view_as(wanted)
        chosen = []
        together = COMPARED_COSTS // len(table)
        for own_wanted, own_costs in zip(
            wanted.split(together), costs.split(together), strict=True
        ):
            of_halves = runs.new_zeros(len(own_wanted), 2, len(halves.magnitudes))
            for place in range(half):
                gaps = halves.magnitudes[:, place] - own_wanted[..., place, None]
                of_halves += gaps.square_().mul_(own_costs[..., place, None])
            chosen.append(
                of_halves[:, 0, halves.first].add_(of_halves[:, 1, halves.second]).argmin(1)
            )
        return table[torch.cat(chosen)].view_as(signs).mul_(signs)

    def signs(
        self, values: torch.Tensor, costs: torch.Tensor, before: torch.Tensor | int = 1
    ) -> torch.Tensor:
        """Their own, but that the cheapest is turned where the parity needs it. `before` is the product of others."""
        signs = torch.where(values < 0, -1.0, 1.0)
        if self.has_parity:
            cheapest = (values.abs() * costs).argmin(-1, keepdim=True)
            signs.scatter_(
                -1, cheapest, signs.gather(-1, cheapest) * signs.prod(-1, keepdim=True) * before
            )
        return signs

    def best(
        self, values: torch.Tensor, signs: torch.Tensor, whitening: torch.Tensor
    ) -> torch.Tensor:
        """For values [B, N, length], the levels with these signs whose errors e have the shortest whitening @ e.

        `whitening` [B, length, length] is lower triangular.
        """
        table, halves, half = (
            self.table(values.device),
            self.halves(values.device),
            self.length // 2,
        )
        # [B, N, length, halves]: what each choice for either half adds to the whitened error.
        of_first, of_second = values.new_zeros(2, *values.shape, len(halves.magnitudes))
        for place in range(self.length):
            gaps = (
                halves.magnitudes[:, place % half] * signs[..., place, None]
                - values[..., place, None]
            )
            whitened = of_first if place < half else of_second
            whitened[:, :, place:] += gaps[:, :, None] * whitening[:, None, place:, place, None]
        costs = torch.zeros_like(of_first[:, :, 0])
        for place in range(half):
            costs += of_first[:, :, place].square()
        costs = costs[..., halves.first]
        for place in range(half, self.length):
            costs += (
                of_first[:, :, place, halves.first] + of_second[:, :, place, halves.second]
            ).square_()
        return table[costs.argmin(-1)] * signs


@cache
def _table(name: str, device: torch.device) -> torch.Tensor:
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid[0, 0], device=device)


@cache
def _halves(name: str, device: torch.device) -> Halves:
    table = _table(name, torch.device("cpu"))
    magnitudes, numbers = table.view(2 * len(table), -1).unique(dim=0, return_inverse=True)
    first, second = numbers.view(-1, 2).T.contiguous()
    return Halves(magnitudes.to(device), first.to(device), second.to(device))
