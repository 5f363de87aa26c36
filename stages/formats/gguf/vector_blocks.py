"""The bytes of the block types that are made of vectors. After its float16 scale, a block is one stream of bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache

from pipeline.lazy import torch
from stages.numerics.block_types import SUPER_BLOCK, VectorType
from stages.numerics.grids import nonzero

# A field is so many values of a kind, and which of their bits. Of eight signs, seven or all are stored.
_LOW, _SEVEN, _LEVEL = range(8), range(7), range(4)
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
    return 2 + sum(count * len(bits) for _, count, bits in _FIELDS[kind.name]) // 8


def _counts(kind: VectorType) -> dict[str, int]:
    return {
        "rows": SUPER_BLOCK // kind.grid.length,
        "signs": SUPER_BLOCK // 8,
        "levels": SUPER_BLOCK // kind.group,
    }


@cache
def _places(kind: VectorType) -> tuple[torch.Tensor, torch.Tensor]:
    """For each bit of the stream: which of a block's rows, signs and levels it is of, and which bit of that."""
    counts, seen, places = _counts(kind), Counter[tuple[str, int]](), []
    starts = {"rows": 0, "signs": counts["rows"], "levels": counts["rows"] + counts["signs"]}
    for name, count, bits in _FIELDS[kind.name]:
        first = starts[name] + seen[name, bits.start]
        places += [(value, bit) for value in range(first, first + count) for bit in bits]
        seen[name, bits.start] += count
    values, bits_of = torch.tensor(places).T
    return values, bits_of.short()


def pack(kind: VectorType, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    codes, shifts = parts["codes"].reshape(-1, SUPER_BLOCK), torch.arange(8, dtype=torch.uint8)
    known, order = _keys(kind.grid.table(codes.device).to(torch.int8)).sort()
    rows = order[torch.searchsorted(known, _keys(codes.abs().view(-1, kind.grid.length)))].view(
        len(codes), -1
    )
    signs = ((codes < 0).view(len(codes), -1, 8).byte() << shifts).sum(-1, dtype=torch.uint8)
    supers = parts["super_scales"].reshape(len(codes), -1)
    levels = (
        ((parts["scales"].reshape(supers.shape) / nonzero(supers) - 1) / 2).round().clamp(min=0)
    )
    values, bits = _places(kind)
    stream = (
        torch.cat([rows.short(), signs.short(), levels.short()], 1)[:, values] >> bits & 1
    ).byte()
    body = (stream.view(len(codes), -1, 8) << shifts).sum(-1, dtype=torch.uint8)
    scale = (supers[:, :1] * kind.divisor).half().view(torch.uint8)
    return torch.cat([scale, body], 1).view(len(parts["codes"]), -1)


def _keys(magnitudes: torch.Tensor) -> torch.Tensor:
    """The bytes of each row, as one number."""
    return magnitudes.view(torch.int64 if magnitudes.shape[1] == 8 else torch.int32).flatten()


def unpack(kind: VectorType, part: str, stored: torch.Tensor) -> torch.Tensor:
    blocks, counts, shifts = (
        stored.reshape(-1, block_bytes(kind)),
        _counts(kind),
        torch.arange(8, dtype=torch.uint8),
    )
    supers = (
        blocks[:, :2].contiguous().view(torch.float16).float().expand(-1, counts["levels"])
        / kind.divisor
    )
    if part == "super_scales":
        return supers.reshape(len(stored), -1)
    values, bits = _places(kind)
    stream = (blocks[:, 2:, None] >> shifts & 1).flatten(1).short() << bits
    found = stream.new_zeros(len(blocks), sum(counts.values())).index_add_(1, values, stream)
    rows, signs, levels = found.split(list(counts.values()), 1)
    if part == "scales":
        return (supers * (2 * levels + 1)).view(len(stored), -1)
    signs = (1 - 2 * (signs[..., None] >> shifts & 1)).to(torch.int8)
    if kind.grid.has_parity:
        signs[..., 7] = signs.prod(-1)
    magnitudes = kind.grid.table(stored.device).to(torch.int8)[rows.long()]
    return (magnitudes.view_as(signs) * signs).view(len(stored), -1)
