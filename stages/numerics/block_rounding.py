"""The search for the scales of block types, as they will be stored.

A block's *step* is its scale: a weight is level * step + offset. The search makes candidates from
each block's extremes, refits them by least squares, and keeps the one with the least weighted
error. In a type with super-blocks, it then tries the storable multiples around that one.
"""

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

# The scales that a vector type tries, as factors on a block's *spread*: its weighted root mean
# square, over that of the table.
_SPREADS = (0.85, 1.0, 1.15, 1.35, 1.65)
_USUAL_SPREAD = 1.1  # the one factor that is taken without a search
# A vector type's scale is a multiple of its super-block's, by an odd number up to this.
_LARGEST_MULTIPLIER = 31


@dataclass(frozen=True)
class BlockRounding(Rounding):
    """Fits the scales and offsets of a block type."""

    encoding: BlockType

    def check(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> None:
        if not max_among(parts, self.encoding.parameters).isfinite():
            raise UserError(
                f"A weight is too large for the 16-bit scales of {self.encoding}. Leave it float."
            )

    def _unchecked(
        self, weight: torch.Tensor, peak: torch.Tensor | None, importance: torch.Tensor | None
    ) -> torch.Tensor:
        block_type = self.encoding
        if importance is None:
            importance = weight.new_ones(block_type.group, dtype=torch.float32)
        costs = importance.reshape(-1, block_type.group).contiguous()
        fitted = []
        for rows in row_chunks(weight, multiple=16, on_cpu=SEARCH_CHUNK):
            values = weight[rows].float().reshape(-1, block_type.group).contiguous()
            blocks = Blocks(block_type.grid, values, costs)
            if isinstance(block_type, VectorType):
                fitted.append(_vector_parameters(block_type, blocks, self.search))
            else:
                fitted.append(_Search(block_type, blocks, self.search).parameters())
        return torch.cat(fitted, 1).unflatten(1, (len(weight), -1))


def rounding_for(encoding: Encoding, search: bool) -> Rounding:
    if isinstance(encoding, BlockType):
        return BlockRounding(encoding, search)
    return Rounding(encoding, search)


@dataclass(frozen=True)
class _Search:
    """Finds the best step and offset for each block, among some candidates.

    Candidates are as `Blocks` takes them. A type without offsets has zeros in their place.
    """

    block_type: BlockType
    blocks: Blocks
    is_thorough: bool  # if not, only the first candidate is tried

    def parameters(self) -> torch.Tensor:
        """Returns [the type's parameters, blocks], with the values that will be stored."""
        block_type = self.block_type
        if block_type.has_offsets:
            candidates = self._between_extremes()
            kept = 2  # the steps and the offsets
        else:
            candidates = self._up_to_peak()
            kept = 1  # the steps alone
        if self.is_thorough:
            candidates = self.blocks.refitted(candidates, block_type.has_offsets)

        if not block_type.multipliers:
            # A "portable" scale must be exact in both bfloat16 and float16.
            digits = torch.bfloat16 if block_type.precision == "portable" else torch.float16
            as_stored = candidates.to(digits).half().float()
            return self.blocks.best(as_stored)[:kept]

        candidates[:, 1].clamp_(max=0)  # the K types store minima that are only subtracted
        wanted = self.blocks.best(candidates)
        multiples, supers = self._as_multiples(wanted, block_type.multipliers)
        return torch.cat([multiples[:kept], supers[:kept]])

    def _up_to_peak(self) -> torch.Tensor:
        """Returns candidates that put a block's largest magnitude near the grid's longer end.

        That value may have either sign, so a scale is negative half of the time.
        """
        peak_levels = _levels_for_peak(self.block_type.grid)
        if not self.is_thorough:
            peak_levels = peak_levels[:1]
        peak = _signed_peak(self.blocks.values)
        candidates = peak.new_zeros(len(peak_levels), 2, len(peak))
        for number, level in enumerate(peak_levels):
            torch.mul(peak, 1 / level, out=candidates[number, 0])
        return candidates

    def _between_extremes(self) -> torch.Tensor:
        """Returns candidates that lay the grid over a block's range.

        The first spans the range exactly. The others have a smaller step, which clips the bottom,
        the top or both, or a slightly larger one.
        """
        bottom = self.blocks.values.amin(1)
        top = self.blocks.values.amax(1)
        if self.block_type.multipliers:
            bottom = bottom.clamp(max=0)
        span = top - bottom

        # A cut is a number of further steps, and the share of those that lies below the grid.
        cuts = [(0.0, 0.0)]
        if self.is_thorough:
            cuts.extend(product((-0.5, 0.4, 0.8, 1.2, 1.8), (0, 0.5, 1)))
        candidates = span.new_empty(len(cuts), 2, len(span))
        for number, (further_steps, share_below) in enumerate(cuts):
            step_count = self.block_type.grid.high + further_steps
            step = torch.mul(span, 1 / step_count, out=candidates[number, 0])
            torch.add(bottom, step * (further_steps * share_below), out=candidates[number, 1])
        return candidates

    def _as_multiples(
        self, wanted: torch.Tensor, multipliers: Grid
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rounds the wanted [2, blocks] to multiples of a float16 that each super-block shares.

        Returns the best steps and offsets near the wanted ones, and the float16s that they are
        multiples of. Both are [2, blocks].
        """
        by_super_block = wanted.view(2, -1, SUPER_BLOCK // self.block_type.group)
        longer_end = multipliers.low or multipliers.high  # an unsigned grid's low is 0
        supers = (_signed_peak(by_super_block) * (1 / longer_end)).half().float()
        supers = supers[..., None].expand_as(by_super_block).flatten(1)
        nearest = (wanted / nonzero(supers)).round_()

        step_moves = (0, -1, 1) if self.is_thorough else (0,)
        offset_moves = step_moves if self.block_type.has_offsets else (0,)
        moves = torch.tensor(list(product(step_moves, offset_moves))).to(supers)
        candidates = multipliers.snap_(nearest + moves[..., None]).mul_(supers)
        return self.blocks.best(candidates), supers


def _levels_for_peak(grid: Grid) -> list[float]:
    """Lists where on the grid a block's largest magnitude may go. The first is the longer end."""
    if grid.is_uniform:
        quarters_past = (0, *range(-4, 0), *range(1, 9))
        return [grid.low - past / 4 for past in quarters_past]
    levels = []
    for end in (grid.low, grid.high):
        for past in (0, -3, -2, -1, 1, 2, 3, 4, 5):
            levels.append(end * (1 + past / 25))
    return levels


def _vector_parameters(block_type: VectorType, blocks: Blocks, is_thorough: bool) -> torch.Tensor:
    """Returns [2, blocks]: each block's scale as it will be stored, and its super-block's."""
    wanted = _best_vector_scales(block_type, blocks, is_thorough)
    wanted = wanted.view(-1, SUPER_BLOCK // block_type.group)
    largest = wanted.amax(1, keepdim=True)
    stored_supers = (largest * (block_type.divisor / _LARGEST_MULTIPLIER)).half().float()
    supers = stored_supers.expand_as(wanted) / block_type.divisor
    nibbles = (wanted / nonzero(supers) / 2).floor_().clamp_(0, _LARGEST_MULTIPLIER // 2)
    multipliers = 2 * nibbles + 1
    return torch.stack([supers * multipliers, supers]).flatten(1)


def _best_vector_scales(block_type: VectorType, blocks: Blocks, is_thorough: bool) -> torch.Tensor:
    """Returns [rows, blocks of a row]: the best scale for each block, if any could be stored.

    The tables suit bell-shaped weights, so a scale goes by a block's spread, and not by its peak.
    """
    grid = block_type.grid
    shares = blocks.shares()
    values = blocks.values.view(-1, *shares.shape)  # [rows, blocks of a row, group]
    weighted = values * shares
    table_power = grid.table(shares.device).square().mean()
    spreads = (total(weighted * values) / table_power).sqrt()

    factors = _SPREADS if is_thorough else (_USUAL_SPREAD,)
    best = spreads
    most_gain = torch.zeros_like(spreads)
    for factor in factors:
        trial_scales = nonzero(spreads * factor)
        levels = grid.nearest(values / trial_scales[..., None], blocks.costs)
        # The best scale for these levels is agreement / size. It lowers the error by the gain.
        agreement = total(levels * weighted).clamp_(min=0)
        size = total(levels.square_().mul_(shares))
        gain = agreement.square() / size
        best = torch.where(gain > most_gain, agreement / size, best)
        most_gain = torch.maximum(gain, most_gain)
    return best


def _signed_peak(values: torch.Tensor) -> torch.Tensor:
    """Returns the value of the largest magnitude along the last axis, with its sign."""
    top = values.amax(-1)
    bottom = values.amin(-1)
    return top.where(top > -bottom, bottom)
