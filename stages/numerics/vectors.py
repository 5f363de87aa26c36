"""Grids whose points are vectors of neighbouring weights: a row of magnitudes, with signs.

These are the codebooks of llama.cpp's IQ2 and IQ3 types. A *vector* is 8 or 4 weights, which take
one row of the table. A *run* is the 8 weights whose signs are chosen together: one vector or two.
Signs are chosen first, and then the best row for them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pipeline.lazy import torch
from stages.numerics.grids import FARTHEST_VALUE, SIGNED_TOGETHER, Grid

# How many costs, each of a vector against a row of the table, the plain routines hold at a time.
COMPARED_COSTS = 1 << 25


class Halves(NamedTuple):
    """A table's rows as pairs of halves.

    Few halves differ, so what each one costs is computed once for all rows.
    """

    magnitudes: torch.Tensor  # [halves, length / 2]
    first: torch.Tensor  # [rows]: the number of each row's first half
    second: torch.Tensor  # [rows]: the number of its second half


@dataclass(frozen=True)
class VectorGrid(Grid):
    """A grid that rounds neighbouring weights together, to a row of a table of magnitudes.

    A level is a magnitude with its sign, and is its own code.
    """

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
        """Returns the magnitudes that a vector can have: [rows, length]."""
        return _table(self.name, device)

    def halves(self, device: torch.device) -> Halves:
        return _halves(self.name, device)

    def snap_(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the nearest levels, for vectors that lie along the last axis."""
        return self.nearest(values, values.new_ones(self.width))

    def encode_(self, values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        levels = self.snap_(values)
        if out is None:
            return self.codes_of(levels)
        return out.copy_(levels)

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.to(torch.int8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()

    def nearest(self, values: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        """Returns the levels with the least sum of squared errors times `costs`.

        The costs repeat along the flattened values.
        """
        runs = values.reshape(-1, self.width).contiguous()
        costs = costs.reshape(-1, self.width).contiguous()
        if not values.is_cpu:
            return self.plain_nearest(runs, costs).view(values.shape)
        from stages.numerics.cpu import vectors

        table = self.table(runs.device)
        halves = self.halves(runs.device)
        levels = vectors.nearest(runs, costs, table, *halves, self.has_parity)
        return levels.view(values.shape)

    def plain_nearest(self, runs: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        """Defines `nearest` in plain torch, for runs and costs [..., width]."""
        table = self.table(runs.device)
        halves = self.halves(runs.device)
        half_length = self.length // 2
        runs = runs.clamp(-FARTHEST_VALUE, FARTHEST_VALUE)  # so that squares stay finite
        costs = costs.repeat(len(runs) // len(costs), 1)
        signs = self.signs(runs, costs)
        wanted = (runs * signs).view(-1, 2, half_length)  # the magnitudes of each vector's halves
        costs = costs.view_as(wanted)

        chosen = []
        chunk_size = COMPARED_COSTS // len(table)
        chunks = zip(wanted.split(chunk_size), costs.split(chunk_size), strict=True)
        for chunk_wanted, chunk_costs in chunks:
            half_costs = runs.new_zeros(len(chunk_wanted), 2, len(halves.magnitudes))
            for place in range(half_length):
                gaps = halves.magnitudes[:, place] - chunk_wanted[..., place, None]
                half_costs += gaps.square_().mul_(chunk_costs[..., place, None])
            row_costs = half_costs[:, 0, halves.first].add_(half_costs[:, 1, halves.second])
            chosen.append(row_costs.argmin(1))
            del row_costs  # it is large, and would outlive the making of the next
        return table[torch.cat(chosen)].view_as(signs).mul_(signs)

    def signs(
        self, values: torch.Tensor, costs: torch.Tensor, before: torch.Tensor | int = 1
    ) -> torch.Tensor:
        """Returns the values' signs, with the cheapest one turned where the parity needs it.

        `before` is the product of the signs that their run already has. With vectors of four, the
        solver rounds a run's first vector before it chooses the signs of the second.
        """
        signs = torch.where(values < 0, -1.0, 1.0)
        if self.has_parity:
            cheapest = (values.abs() * costs).argmin(-1, keepdim=True)
            parity = signs.prod(-1, keepdim=True) * before  # -1 where an odd number are negative
            signs.scatter_(-1, cheapest, signs.gather(-1, cheapest) * parity)
        return signs

    def best(
        self, values: torch.Tensor, signs: torch.Tensor, whitening: torch.Tensor
    ) -> torch.Tensor:
        """Returns the levels with these signs whose errors e have the shortest `whitening @ e`.

        The values are [B, N, length]. `whitening` [B, length, length] is lower triangular. It is
        the vector's block of the Hessian's factor, so the squared length is what the errors cost.
        The factor is of the Hessian itself, where GPTQ's paper has one of the inverse.
        """
        table = self.table(values.device)
        halves = self.halves(values.device)
        half_length = self.length // 2

        # [B, N, length, halves]: what each choice for either half adds to the whitened error.
        from_first, from_second = values.new_zeros(2, *values.shape, len(halves.magnitudes))
        for place in range(self.length):
            magnitudes = halves.magnitudes[:, place % half_length]
            gaps = magnitudes * signs[..., place, None] - values[..., place, None]
            whitened = from_first if place < half_length else from_second
            whitened[:, :, place:] += gaps[:, :, None] * whitening[:, None, place:, place, None]

        # The early places depend on the first half alone, and the later ones on the whole row.
        costs = torch.zeros_like(from_first[:, :, 0])
        for place in range(half_length):
            costs += from_first[:, :, place].square()
        costs = costs[..., halves.first]  # [B, N, rows]
        for place in range(half_length, self.length):
            first = from_first[:, :, place]
            second = from_second[:, :, place]
            costs += (first[..., halves.first] + second[..., halves.second]).square_()
        return table[costs.argmin(-1)] * signs


@cache
def _table(name: str, device: torch.device) -> torch.Tensor:
    from gguf import quants

    quant_type = getattr(quants, name)
    quant_type.init_grid()
    # The gguf package holds the table as [1, 1, rows, length].
    return torch.tensor(quant_type.grid[0, 0], device=device)


@cache
def _halves(name: str, device: torch.device) -> Halves:
    table = _table(name, torch.device("cpu"))
    magnitudes, numbers = table.view(2 * len(table), -1).unique(dim=0, return_inverse=True)
    first, second = numbers.view(-1, 2).T.contiguous()
    return Halves(magnitudes.to(device), first.to(device), second.to(device))
