"""A quantized weight's parts, packed without loss for the cache to about their size in a file."""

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
    """Packs the codes into a stream of bits, and the scales of a K type into bytes.

    There, a block's scale is a small integer, its multiplier, times a scale that a super-block of
    256 weights shares. Offsets are likewise. The `super_` parts repeat that scale for each block,
    and only one copy is kept.

    The parts may be stacked along a first axis.
    """
    grid = encoding.grid
    codes = parts["codes"]
    words = pack_words(_numbered(grid, codes.flatten(0, -2)), _bits(grid))
    compact = parts | {"codes": words.unflatten(0, codes.shape[:-1])}
    for name in _multiples(encoding):
        blocks_per_super = SUPER_BLOCK // encoding.group
        supers = parts[_SUPER + name]
        compact[name] = (parts[name] / nonzero(supers)).round_().to(torch.int8)
        compact[_SUPER + name] = supers[..., ::blocks_per_super]
    return compact


def expanded(
    encoding: Encoding, compact: dict[str, Entry], shape: tuple[int, ...]
) -> dict[str, Entry]:
    """Reverses `compacted`, for one weight of that shape."""
    grid = encoding.grid
    scale_shape = encoding.scale_shape(shape)
    unpack = partial(_unpacked_codes, grid, shape[1])
    codes = compact["codes"].map(unpack, shape=shape, dtype=grid.code_dtype)
    parts = compact | {"codes": codes}
    for name in _multiples(encoding):
        repeat = partial(torch.repeat_interleave, repeats=SUPER_BLOCK // encoding.group, dim=1)
        supers = compact[_SUPER + name].map(repeat, shape=scale_shape)
        parts[_SUPER + name] = supers
        parts[name] = supers.map(torch.mul, compact[name])
    return parts


def compact_layout(
    encoding: Encoding, shape: tuple[int, ...]
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Returns the shape and dtype of each compact part, as `Encoding.layout` does of the others."""
    rows, columns = shape
    layout = encoding.layout(shape)
    words = words_for(columns, _bits(encoding.grid))
    layout["codes"] = ((rows, words), torch.int32)
    for name in _multiples(encoding):
        scale_shape, _ = layout[name]
        layout[name] = (scale_shape, torch.int8)
        layout[_SUPER + name] = ((rows, columns // SUPER_BLOCK), torch.float32)
    return layout


def _multiples(encoding: Encoding) -> list[str]:
    """Names the parts that are a multiplier times what a super-block shares."""
    if not (isinstance(encoding, BlockType) and encoding.multipliers):
        return []
    return [name for name in encoding.parameters if not name.startswith(_SUPER)]


def _bits(grid: Grid) -> int:
    """Returns how many bits the number of a level takes."""
    if isinstance(grid, VectorGrid):
        highest_number = len(_signed_magnitudes(grid)) - 1
        return highest_number.bit_length()
    return grid.bits


def _signed_magnitudes(grid: VectorGrid) -> list[int]:
    """Lists the grid's levels in rising order."""
    negatives = [-magnitude for magnitude in reversed(grid.magnitudes)]
    return [*negatives, *grid.magnitudes]


@cache
def _numbers_by_height(grid: VectorGrid, device: torch.device) -> torch.Tensor:
    """Returns, for each whole number from the lowest level up, how many levels lie below it."""
    levels = _signed_magnitudes(grid)
    below = [bisect_left(levels, value) for value in range(grid.low, grid.high + 1)]
    return torch.tensor(below, dtype=torch.uint8, device=device)


def _numbered(grid: Grid, codes: torch.Tensor) -> torch.Tensor:
    """Returns the codes as uint8 numbers that count from zero."""
    if isinstance(grid, VectorGrid):
        # Its codes are the levels themselves, with gaps between them. Their ranks take fewer bits.
        heights = codes.flatten().int().sub_(grid.low)
        return _numbers_by_height(grid, codes.device).index_select(0, heights).view(codes.shape)
    # A negative code wraps round as uint8, and the bias brings it back.
    return codes.contiguous().view(torch.uint8) + _bias(grid)


def _unpacked_codes(grid: Grid, width: int, words: torch.Tensor) -> torch.Tensor:
    numbers = unpack_words(words, _bits(grid), width)
    if isinstance(grid, VectorGrid):
        levels = torch.tensor(_signed_magnitudes(grid), dtype=torch.int8)
        return levels.index_select(0, numbers.flatten().int()).view(numbers.shape)
    return (numbers - _bias(grid)).view(grid.code_dtype)


def _bias(grid: Grid) -> int:
    """Returns what must be added to the grid's codes so that none is negative."""
    return -grid.low if grid.kind == "int" else 0
