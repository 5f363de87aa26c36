"""A quantized weight's parts in about the bytes that a file gives them, for the cache. Nothing is lost."""

from __future__ import annotations

from bisect import bisect_left
from functools import cache, partial

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.numerics.block_types import SUPER_BLOCK, BlockType
from stages.numerics.grids import Encoding, Grid, nonzero
from stages.numerics.packing import pack_words, unpack_words, words_for
from stages.numerics.quantized import Parts
from stages.numerics.vectors import VectorGrid

_SUPER = "super_"


def compacted(encoding: Encoding, parts: Parts) -> Parts:
    """The parts may be stacked along a first axis. Codes become a stream of bits, and multiples their multipliers."""
    codes = parts["codes"]
    words = pack_words(_numbered(encoding.grid, codes.flatten(0, -2)), _bits(encoding.grid))
    compact = parts | {"codes": words.unflatten(0, codes.shape[:-1])}
    for name in _multiples(encoding):
        supers = parts[_SUPER + name]
        compact[name] = (parts[name] / nonzero(supers)).round_().to(torch.int8)
        compact[_SUPER + name] = supers[..., :: SUPER_BLOCK // encoding.group]
    return compact


def expanded(
    encoding: Encoding, compact: dict[str, Entry], shape: tuple[int, ...]
) -> dict[str, Entry]:
    """The reverse of `compacted`, for one weight of that shape."""
    grid, blocks = encoding.grid, encoding.scale_shape(shape)
    codes = compact["codes"].map(
        partial(_codes, grid, shape[1]), shape=shape, dtype=grid.code_dtype
    )
    parts = compact | {"codes": codes}
    for name in _multiples(encoding):
        repeat = partial(torch.repeat_interleave, repeats=SUPER_BLOCK // encoding.group, dim=1)
        parts[_SUPER + name] = compact[_SUPER + name].map(repeat, shape=blocks)
        parts[name] = parts[_SUPER + name].map(torch.mul, compact[name])
    return parts


def compact_layout(
    encoding: Encoding, shape: tuple[int, ...]
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """As `Encoding.layout`, for the compact parts."""
    rows, columns = shape
    layout = encoding.layout(shape) | {
        "codes": ((rows, words_for(columns, _bits(encoding.grid))), torch.int32)
    }
    for name in _multiples(encoding):
        layout[name] = (layout[name][0], torch.int8)
        layout[_SUPER + name] = ((rows, columns // SUPER_BLOCK), torch.float32)
    return layout


def _multiples(encoding: Encoding) -> list[str]:
    """The parts that are whole multiples of what a super-block shares."""
    if not (isinstance(encoding, BlockType) and encoding.multipliers):
        return []
    return [name for name in encoding.parameters if not name.startswith(_SUPER)]


def _bits(grid: Grid) -> int:
    return (
        (len(_signed_magnitudes(grid)) - 1).bit_length()
        if isinstance(grid, VectorGrid)
        else grid.bits
    )


def _signed_magnitudes(grid: VectorGrid) -> list[int]:
    return [*(-magnitude for magnitude in reversed(grid.magnitudes)), *grid.magnitudes]


@cache
def _numbers_by_height(grid: VectorGrid, device: torch.device) -> torch.Tensor:
    """For each whole number from the lowest level up: how many levels lie below it."""
    levels = _signed_magnitudes(grid)
    below = [bisect_left(levels, value) for value in range(grid.low, grid.high + 1)]
    return torch.tensor(below, dtype=torch.uint8, device=device)


def _numbered(grid: Grid, codes: torch.Tensor) -> torch.Tensor:
    """As uint8, counted from zero."""
    if isinstance(grid, VectorGrid):
        heights = codes.flatten().int().sub_(grid.low)
        return _numbers_by_height(grid, codes.device).index_select(0, heights).view(codes.shape)
    return codes.contiguous().view(torch.uint8) + _bias(grid)


def _codes(grid: Grid, width: int, words: torch.Tensor) -> torch.Tensor:
    numbers = unpack_words(words, _bits(grid), width)
    if isinstance(grid, VectorGrid):
        levels = torch.tensor(_signed_magnitudes(grid), dtype=torch.int8)
        return levels.index_select(0, numbers.flatten().int()).view(numbers.shape)
    return (numbers - _bias(grid)).view(grid.code_dtype)


def _bias(grid: Grid) -> int:
    return -grid.low if grid.kind == "int" else 0
