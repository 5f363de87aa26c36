"""The search for the scales of block types, as they will be stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.block_types import SUPER_BLOCK, BlockType, VectorType
from stages.numerics.blocks import Blocks, total
from stages.numerics.grids import Encoding, Grid, nonzero
from stages.numerics.rounding import SEARCH_CHUNK, Rounding, max_among, row_chunks

# Factors on a block's spread, around which the scale of a vector type is sought.
_SPREADS, _USUAL_SPREAD = (0.85, 1.0, 1.15, 1.35, 1.65), 1.1


@dataclass(frozen=True)
class BlockRounding(Rounding):
    encoding: BlockType

    def check(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> None:
        if not max_among(parts, self.encoding.parameters).isfinite():
            raise UserError(
                f"A weight is too large for the 16-bit scales of {self.encoding}. Leave it float."
            )

    def _unchecked(
        self, weight: torch.Tensor, peak: torch.Tensor | None, importance: torch.Tensor | None
    ) -> torch.Tensor:
        kind = self.encoding
        costs = (
            weight.new_ones(kind.group, dtype=torch.float32) if importance is None else importance
        )
        costs = costs.reshape(-1, kind.group).contiguous()
        fitted = []
        for rows in row_chunks(weight, 16, SEARCH_CHUNK):
            blocks = Blocks(
                kind.grid, weight[rows].float().reshape(-1, kind.group).contiguous(), costs
            )
            if isinstance(kind, VectorType):
                fitted.append(_vector_parameters(kind, blocks, self.search))
            else:
                fitted.append(_Search(kind, blocks, self.search).parameters())
        return torch.cat(fitted, 1).unflatten(1, (len(weight), -1))


def rounding_for(encoding: Encoding, search: bool) -> Rounding:
    return (
        BlockRounding(encoding, search)
        if isinstance(encoding, BlockType)
        else Rounding(encoding, search)
    )


@dataclass(frozen=True)
class _Search:
    """Candidates are as `Blocks` takes them. A type without offsets has zeros in their place."""

    kind: BlockType
    blocks: Blocks
    is_thorough: bool

    def parameters(self) -> torch.Tensor:
        """[the type's parameters, blocks]"""
        kind, count = self.kind, 1 + self.kind.has_offsets
        candidates = self._between_extremes() if kind.has_offsets else self._up_to_peak()
        if self.is_thorough:
            candidates = self.blocks.refitted(candidates, kind.has_offsets)
        if not kind.multipliers:
            digits = torch.bfloat16 if kind.precision == "portable" else torch.float16
            return self.blocks.best(candidates.to(digits).half().float())[:count]
        candidates[:, 1].clamp_(max=0)  # a super-block's offsets have one sign
        stored, supers = self._as_multiples(self.blocks.best(candidates), kind.multipliers)
        return torch.cat([stored[:count], supers[:count]])

    def _up_to_peak(self) -> torch.Tensor:
        """The largest magnitude goes on or past the grid's longer end, so a scale is negative half of the time."""
        grid = self.kind.grid
        if grid.is_uniform:
            ends = [grid.low - past / 4 for past in (0, *range(-4, 0), *range(1, 9))]
        else:
            ends = [
                end * (1 + past / 25)
                for end in (grid.low, grid.high)
                for past in (0, -3, -2, -1, 1, 2, 3, 4, 5)
            ]
        peak = _signed_peak(self.blocks.values)
        ends = ends if self.is_thorough else ends[:1]
        candidates = peak.new_zeros(len(ends), 2, len(peak))
        for number, end in enumerate(ends):
            torch.mul(peak, 1 / end, out=candidates[number, 0])
        return candidates

    def _between_extremes(self) -> torch.Tensor:
        """The block's range takes some steps more than the grid has, and either end is cut off, or both."""
        bottom, top = self.blocks.values.amin(1), self.blocks.values.amax(1)
        if self.kind.multipliers:
            bottom = bottom.clamp(max=0)
        span = top - bottom
        cuts = [
            (0.0, 0.0),
            *product((-0.5, 0.4, 0.8, 1.2, 1.8), (0, 0.5, 1)),
        ]  # further steps, and the share below
        cuts = cuts if self.is_thorough else cuts[:1]
        candidates = span.new_empty(len(cuts), 2, len(span))
        for number, (past, below) in enumerate(cuts):
            step = torch.mul(span, 1 / (self.kind.grid.high + past), out=candidates[number, 0])
            torch.add(bottom, step * (past * below), out=candidates[number, 1])
        return candidates

    def _as_multiples(
        self, wanted: torch.Tensor, multipliers: Grid
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The best multiples of their super-block's float16 near the wanted [2, blocks], and those float16."""
        by_super_block = wanted.view(2, -1, SUPER_BLOCK // self.kind.group)
        reach = multipliers.low or multipliers.high
        supers = (_signed_peak(by_super_block) * (1 / reach)).half().float()
        supers = supers[..., None].expand_as(by_super_block).flatten(1)
        nearest = (wanted / nonzero(supers)).round_()
        moves = (0, -1, 1) if self.is_thorough else (0,)
        pairs = list(product(moves, moves if self.kind.has_offsets else (0,)))
        candidates = multipliers.snap_(nearest + torch.tensor(pairs).to(supers)[..., None]).mul_(
            supers
        )
        return self.blocks.best(candidates), supers


def _vector_parameters(kind: VectorType, blocks: Blocks, is_thorough: bool) -> torch.Tensor:
    """[2, blocks]. The tables are made for weights of a bell's shape, so a scale is sought around a block's spread."""
    shares = blocks.shares()
    values = blocks.values.view(-1, *shares.shape)  # [rows, blocks of a row, group]
    weighted = values * shares
    table_power = kind.grid.table(shares.device).square().mean()
    spreads = (total(weighted * values) / table_power).sqrt()
    best, most_gain = spreads, torch.zeros_like(spreads)
    for factor in _SPREADS if is_thorough else (_USUAL_SPREAD,):
        levels = kind.grid.nearest(values / nonzero(spreads * factor)[..., None], blocks.costs)
        # The scale that is best for these levels, and by how much it lowers the error.
        agreement = total(levels * weighted).clamp_(min=0)
        size = total(levels.square_().mul_(shares))
        gain = agreement.square() / size
        best = torch.where(gain > most_gain, agreement / size, best)
        most_gain = torch.maximum(gain, most_gain)
    wanted = best.view(-1, SUPER_BLOCK // kind.group)
    supers = (wanted.amax(1, keepdim=True) * (kind.divisor / 31)).half().float().expand_as(
        wanted
    ) / kind.divisor
    multipliers = 2 * (wanted / nonzero(supers) / 2).floor_().clamp_(0, 15) + 1
    return torch.stack([supers * multipliers, supers]).flatten(1)


def _signed_peak(values: torch.Tensor) -> torch.Tensor:
    """The value of the largest magnitude along the last axis."""
    top, bottom = values.amax(-1), values.amin(-1)
    return top.where(top > -bottom, bottom)
