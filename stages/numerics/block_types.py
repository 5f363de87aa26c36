"""llama.cpp's block types and MLX's groups as encodings, and the search for their scales as they will be stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.grids import IQ4, Encoding, Grid, nonzero
from stages.numerics.rounding import Rounding, max_among, row_chunks
from stages.numerics.vectors import VectorGrid

TypeName = Literal[
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS",
    "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
]  # fmt: skip
SUPER_BLOCK = 256
_SPREADS = (0.85, 1.0, 1.15, 1.35, 1.65)


@dataclass(frozen=True)
class BlockType(Encoding):
    """An unsigned grid has an offset for each block.

    With `multipliers`, a block's scale is a level of that grid times a float16 that a super-block shares, and its
    offset likewise. Without, they are 16-bit floats themselves.
    """

    name: str = ""  # llama.cpp's
    multipliers: Grid | None = None

    def __str__(self) -> str:
        return self.name or super().__str__()

    @property
    def has_offsets(self) -> bool:
        return self.grid.kind == "unsigned"

    @property
    def length(self) -> int:
        """The weights that are stored together. A row must hold a whole number of those."""
        return SUPER_BLOCK if self.multipliers else self.group

    @property
    def parameters(self) -> tuple[str, ...]:
        own = ("scales", "offsets") if self.has_offsets else ("scales",)
        return (*own, *(f"super_{name}" for name in own if self.multipliers))


@dataclass(frozen=True)
class VectorType(BlockType):
    """A block's scale is an odd number up to 31, times the float16 of its super-block, over `divisor`."""

    grid: VectorGrid
    divisor: int = 1


def _vector_type(name: TypeName, group: int, magnitudes: tuple[int, ...], divisor: int) -> VectorType:
    bits = int(name[2])
    grid = VectorGrid("vector", bits, True, name, magnitudes, 8 if bits == 2 else 4, not name.endswith("_S"))
    return VectorType(grid, (1, group), "float32", name=name, multipliers=Grid("unsigned", 4), divisor=divisor)


def _block_type(name: TypeName, grid: Grid, group: int = 32, multipliers: Grid | None = None) -> BlockType:
    return BlockType(grid, (1, group), "float32" if multipliers else "float16", name=name, multipliers=multipliers)


BLOCK_TYPES = {
    each.name: each
    for each in (
        _vector_type("IQ2_XXS", 32, (8, 25, 43), 8),
        _vector_type("IQ2_XS", 16, (8, 25, 43), 8),
        _vector_type("IQ2_S", 16, (8, 25, 43), 8),
        _block_type("Q2_K", Grid("unsigned", 2), 16, Grid("unsigned", 4)),
        _vector_type("IQ3_XXS", 32, (*range(4, 53, 8), 62), 4),
        _vector_type("IQ3_S", 32, (*range(1, 16, 2),), 1),
        _block_type("Q3_K", Grid("int", 3), 16, Grid("int", 6)),
        _block_type("IQ4_XS", IQ4, 32, Grid("int", 6)),
        _block_type("Q4_0", Grid("int", 4)),
        _block_type("IQ4_NL", IQ4),
        _block_type("Q4_K", Grid("unsigned", 4), 32, Grid("unsigned", 6)),
        _block_type("Q4_1", Grid("unsigned", 4)),
        _block_type("Q5_0", Grid("int", 5)),
        _block_type("Q5_K", Grid("unsigned", 5), 32, Grid("unsigned", 6)),
        _block_type("Q5_1", Grid("unsigned", 5)),
        _block_type("Q6_K", Grid("int", 6), 16, Grid("int", 8)),
        _block_type("Q8_0", Grid("int", 8)),
    )
}


@dataclass(frozen=True)
class BlockRounding(Rounding):
    encoding: BlockType

    def check(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> None:
        if not max_among(parts, self.encoding.parameters).isfinite():
            raise UserError(f"A weight is too large for the 16-bit scales of {self.encoding}. Leave it float.")

    def _unchecked(
        self, weight: torch.Tensor, peak: torch.Tensor | None, importance: torch.Tensor | None
    ) -> torch.Tensor:
        group = self.encoding.group
        costs = weight.new_ones(group, dtype=torch.float32) if importance is None else importance.view(-1, group)
        search = _VectorSearch if isinstance(self.encoding, VectorType) else _Search
        searches = (
            search(self.encoding, weight[rows].float().unflatten(1, (-1, group)), costs, self.search)
            for rows in row_chunks(weight)
        )
        return torch.cat([search.parameters() for search in searches], 1)


def rounding_for(encoding: Encoding, search: bool) -> Rounding:
    return BlockRounding(encoding, search) if isinstance(encoding, BlockType) else Rounding(encoding, search)


@dataclass(frozen=True)
class _Search:
    """A candidate is [1 or 2, rows, blocks, 1]: a scale for each block, and an offset if the type has them."""

    kind: BlockType
    blocks: torch.Tensor  # [rows, blocks, group]
    costs: torch.Tensor  # of a squared error in each column
    is_thorough: bool

    def parameters(self) -> torch.Tensor:
        spans = self._between_extremes() if self.kind.has_offsets else self._up_to_peak()
        candidates = map(self._refitted, spans) if self.is_thorough else [next(spans)]
        if not (multipliers := self.kind.multipliers):
            digits = torch.bfloat16 if self.kind.precision == "portable" else torch.float16
            return self._best(each.to(digits).half().float() for each in candidates)[..., 0]
        wanted = self._best(candidates).unflatten(2, (-1, SUPER_BLOCK // self.kind.group))
        reach = multipliers.low or multipliers.high
        supers = (_signed_peak(wanted, 3) / reach).half().float().expand_as(wanted).flatten(2, 3)
        nearest = (wanted.flatten(2, 3) / nonzero(supers)).round_()
        moves = supers.new_tensor(list(product((0, -1, 1) if self.is_thorough else (0,), repeat=len(supers))))
        stored = self._best(multipliers.snap_(nearest + move.view(-1, 1, 1, 1)) * supers for move in moves)
        return torch.cat([stored, supers])[..., 0]

    def _up_to_peak(self) -> Iterator[torch.Tensor]:
        """The largest magnitude goes on or past the grid's longer end, so a scale is negative half of the time."""
        grid, peak = self.kind.grid, _signed_peak(self.blocks, 2)[None]
        if grid.is_uniform:
            ends = [grid.low - past / 4 for past in (0, *range(-4, 0), *range(1, 9))]
        else:
            ends = [end * (1 + past / 25) for end in (grid.low, grid.high) for past in (0, -3, -2, -1, 1, 2, 3, 4, 5)]
        return (peak / end for end in ends)

    def _between_extremes(self) -> Iterator[torch.Tensor]:
        """The block's range takes some steps more than the grid has, and either end is cut off, or both."""
        bottom, top = self.blocks.amin(2, keepdim=True), self.blocks.amax(2, keepdim=True)
        bottom = bottom.clamp(max=0) if self.kind.multipliers else bottom  # a super-block's offsets have one sign
        for past, below in [(0.0, 0.0), *product((-0.5, 0.4, 0.8, 1.2, 1.8), (0, 0.5, 1))]:
            step = (top - bottom) / (self.kind.grid.high + past)
            yield torch.stack([step, bottom + step * past * below])

    def _levels(self, candidate: torch.Tensor) -> torch.Tensor:
        shifted = self.blocks - candidate[1] if self.kind.has_offsets else self.blocks
        return self.kind.grid.snap_(shifted / nonzero(candidate[0]))

    def _refitted(self, candidate: torch.Tensor) -> torch.Tensor:
        """By least squares, for the levels that the candidate gives."""
        levels = self._levels(candidate)
        if not self.kind.has_offsets:
            weighted = levels * self.costs
            return (_total(weighted * self.blocks) / nonzero(_total(weighted * levels)))[None]
        shares = self.costs / self.costs.sum(-1, keepdim=True)
        mean_level, mean = _total(levels * shares), _total(self.blocks * shares)
        weighted = levels.sub_(mean_level) * shares
        variance = _total(weighted * levels)
        step = (_total(weighted * self.blocks) / variance).where(variance > 1e-4, candidate[0])
        offset = mean - step * mean_level
        return torch.stack([step, offset.clamp(max=0) if self.kind.multipliers else offset])

    def _best(self, candidates: Iterable[torch.Tensor]) -> torch.Tensor:
        first, *others = candidates
        if not others:
            return first
        choices = torch.stack([self._error(each) for each in (first, *others)]).min(0).indices
        return torch.stack([first, *others]).take_along_dim(choices[None, None], 0)[0]

    def _error(self, candidate: torch.Tensor) -> torch.Tensor:
        errors = self._levels(candidate).mul_(candidate[0]).sub_(self.blocks)
        return _total((errors.add_(candidate[1]) if self.kind.has_offsets else errors).square_().mul_(self.costs))


@dataclass(frozen=True)
class _VectorSearch(_Search):
    def parameters(self) -> torch.Tensor:
        """The tables are made for weights of a bell's shape, so a scale is sought around a block's spread."""
        assert isinstance(self.kind, VectorType)
        grid, divisor, shares = self.kind.grid, self.kind.divisor, self.costs / self.costs.sum(-1, keepdim=True)
        spreads = (_total(self.blocks.square() * shares) / grid.table(shares.device).square().mean()).sqrt()
        best, gain = spreads, torch.zeros_like(spreads)
        for factor in _SPREADS if self.is_thorough else (1.1,):
            # The scale that is best for the levels which this one gives, and by how much it lowers the error.
            levels = grid.nearest(self.blocks / nonzero(spreads * factor), self.costs)
            product, size = (_total(levels * shares * other) for other in (self.blocks, levels))
            own = product.clamp_(min=0).square() / size
            best, gain = (product / size).where(own > gain, best), torch.maximum(own, gain)
        wanted = best.view(len(best), -1, SUPER_BLOCK // self.kind.group)
        supers = (wanted.amax(2, keepdim=True) / 31 * divisor).half().float().expand_as(wanted) / divisor
        multipliers = 2 * (wanted / nonzero(supers) / 2).floor_().clamp_(0, 15) + 1
        return torch.stack([supers * multipliers, supers]).flatten(2)


def _total(values: torch.Tensor) -> torch.Tensor:
    return values.sum(-1, keepdim=True)


def _signed_peak(values: torch.Tensor, axis: int) -> torch.Tensor:
    top, bottom = values.amax(axis, keepdim=True), values.amin(axis, keepdim=True)
    return top.where(top > -bottom, bottom)
