"""The bytes of the IQ2 and IQ3 block types, whose weights are chosen in vectors of 8 or 4.

After its float16 scale, a block is one stream of bits. It holds values of three kinds: "rows" of
the grid's table of magnitudes, "signs" for eight weights each, and "levels" of the groups' scales.

A block has 256 weights. With d as its float16 scale, a weight is d / kind.divisor * (2 * level + 1)
* code. A "row" is an index into the table, which gives the magnitudes of one vector. A code is such
a magnitude with its sign.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache
from itertools import product

from pipeline.lazy import torch
from stages.numerics.block_types import SUPER_BLOCK, VectorType
from stages.numerics.grids import nonzero

_SCALE_BYTES = 2
_LOW = range(8)
_SEVEN = range(7)  # of eight signs, where the last follows from their parity
_LEVEL = range(4)
# Each field of the stream has a kind of value, how many of those, and which of their bits.
_FIELDS = {
    "IQ2_XXS": [("rows", 4, _LOW), ("signs", 4, _SEVEN), ("levels", 1, _LEVEL)] * 8,
    "IQ2_XS": [("rows", 1, range(9)), ("signs", 1, _SEVEN)] * 32 + [("levels", 16, _LEVEL)],
    "IQ2_S": [
        ("rows", 32, _LOW),
        ("signs", 32, _LOW),
        ("rows", 32, range(8, 10)),
        ("levels", 16, _LEVEL),
    ],
    "IQ3_XXS": [("rows", 64, _LOW), *[("signs", 4, _SEVEN), ("levels", 1, _LEVEL)] * 8],
    "IQ3_S": [
        ("rows", 64, _LOW),
        ("rows", 64, range(8, 9)),
        ("signs", 32, _LOW),
        ("levels", 8, _LEVEL),
    ],
}


def block_bytes(kind: VectorType) -> int:
    stream_bits = sum(count * len(bits) for _, count, bits in _FIELDS[kind.name])
    return _SCALE_BYTES + stream_bits // 8


def _counts(kind: VectorType) -> dict[str, int]:
    """How many values of each kind a block has."""
    return {
        "rows": SUPER_BLOCK // kind.grid.length,
        "signs": SUPER_BLOCK // 8,
        "levels": SUPER_BLOCK // kind.group,
    }


@cache
def _places(kind: VectorType) -> tuple[torch.Tensor, torch.Tensor]:
    """For each bit of the stream, the value that it belongs to, and which bit of that it is.

    A block's values are numbered through: first its rows, then its signs, then its levels.
    """
    counts = _counts(kind)
    starts = {"rows": 0, "signs": counts["rows"], "levels": counts["rows"] + counts["signs"]}
    placed = Counter[tuple[str, int]]()  # values so far, by their kind and the field's lowest bit
    places: list[tuple[int, int]] = []
    for name, count, bits in _FIELDS[kind.name]:
        first = starts[name] + placed[name, bits.start]
        places += product(range(first, first + count), bits)
        placed[name, bits.start] += count
    value_numbers, bit_numbers = torch.tensor(places).T
    return value_numbers, bit_numbers.short()


def pack(kind: VectorType, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The blocks that hold a quantized weight's parts: uint8 [its rows, bytes of a row]."""
    codes = parts["codes"].reshape(-1, SUPER_BLOCK)
    blocks = len(codes)
    rows = _rows_of_table(kind, codes)
    signs = _as_bytes((codes < 0).byte())
    # A group's scale is the block's times 2 * level + 1.
    supers = parts["super_scales"].reshape(blocks, -1)
    multipliers = parts["scales"].reshape(supers.shape) / nonzero(supers)
    levels = ((multipliers - 1) / 2).round().clamp(min=0)

    values = torch.cat([rows.short(), signs.short(), levels.short()], 1)
    value_numbers, bit_numbers = _places(kind)
    stream = ((values[:, value_numbers] >> bit_numbers) & 1).byte()
    scale = (supers[:, :1] * kind.divisor).half().view(torch.uint8)
    return torch.cat([scale, _as_bytes(stream)], 1).view(len(parts["codes"]), -1)


def _rows_of_table(kind: VectorType, codes: torch.Tensor) -> torch.Tensor:
    """Looks up each vector's magnitudes in the grid's table: [blocks, vectors of a block]."""
    table_keys, order = _keys(kind.grid.table(codes.device).to(torch.int8)).sort()
    wanted = _keys(codes.abs().view(-1, kind.grid.length))
    return order[torch.searchsorted(table_keys, wanted)].view(len(codes), -1)


def _as_bytes(bits: torch.Tensor) -> torch.Tensor:
    """Packs zeros and ones, the lowest bit first: [blocks, 8 * n] to [blocks, n]."""
    shifts = torch.arange(8, dtype=torch.uint8)
    return (bits.view(len(bits), -1, 8) << shifts).sum(-1, dtype=torch.uint8)


def _as_bits(values: torch.Tensor) -> torch.Tensor:
    """The low eight bits of each value, the lowest first: [blocks, n] to [blocks, n, 8]."""
    shifts = torch.arange(8, dtype=torch.uint8)
    return (values[..., None] >> shifts) & 1


def _keys(magnitudes: torch.Tensor) -> torch.Tensor:
    """The bytes of each row, as one number."""
    return magnitudes.view(torch.int64 if magnitudes.shape[1] == 8 else torch.int32).flatten()


def unpack(kind: VectorType, part: str, stored: torch.Tensor) -> torch.Tensor:
    """One part of a weight, from its blocks: "super_scales", "scales" or "codes"."""
    blocks = stored.reshape(-1, block_bytes(kind))
    counts = _counts(kind)
    scale = blocks[:, :_SCALE_BYTES].contiguous().view(torch.float16).float()
    supers = scale.expand(-1, counts["levels"]) / kind.divisor
    if part == "super_scales":
        return supers.reshape(len(stored), -1)

    value_numbers, bit_numbers = _places(kind)
    stream = _as_bits(blocks[:, _SCALE_BYTES:]).flatten(1).short() << bit_numbers
    values = stream.new_zeros(len(blocks), sum(counts.values()))
    values.index_add_(1, value_numbers, stream)
    rows, sign_bytes, levels = values.split(list(counts.values()), 1)
    if part == "scales":
        return (supers * (2 * levels + 1)).view(len(stored), -1)

    signs = (1 - 2 * _as_bits(sign_bytes)).to(torch.int8)
    if kind.grid.has_parity:  # the eighth sign makes the number of negative ones even
        signs[..., 7] = signs.prod(-1)
    magnitudes = kind.grid.table(stored.device).to(torch.int8)[rows.long()]
    return (magnitudes.view_as(signs) * signs).view(len(stored), -1)
