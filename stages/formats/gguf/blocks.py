"""The bytes of llama.cpp's block types."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.formats.gguf import vector_blocks
from stages.numerics.block_types import BLOCK_TYPES, BlockType, VectorType
from stages.numerics.grids import MXFP4, Grid, nonzero
from stages.numerics.quantized import Quantized


class Field(NamedTuple):
    """Some bits of each of a block's "codes" or "multipliers". Bytes are filled `run` at a time, low bits first."""

    of: str
    bits: int
    run: int = 1
    shift: int = 0  # the lowest of those bits


MXFP4_BLOCKS = BlockType(
    MXFP4.grid, MXFP4.block, MXFP4.precision, name="MXFP4"
)  # it is carried over, and no scheme's choice
TYPES = BLOCK_TYPES | {"MXFP4": MXFP4_BLOCKS}
_FLOATS = Field("floats", 8)  # the bytes of the float16 scale, and of the offset if there is one
_NIBBLES, _SIX_BITS = Field("codes", 4, 16), Field("multipliers", 6)
_FIELDS = {
    "Q8_0": (_FLOATS, Field("codes", 8)),
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL", "MXFP4"), (_FLOATS, _NIBBLES)),
    **dict.fromkeys(("Q5_0", "Q5_1"), (_FLOATS, Field("codes", 1, 1, 4), _NIBBLES)),
    "IQ4_XS": (_FLOATS, Field("multipliers", 2, 1, 4), Field("multipliers", 4), _NIBBLES),
    "Q2_K": (Field("multipliers", 4, 16), Field("codes", 2, 32), _FLOATS),
    "Q3_K": (
        Field("codes", 1, 32, 2), Field("codes", 2, 32), Field("multipliers", 4, 8), Field("multipliers", 2, 4, 4),
        _FLOATS,
    ),
    "Q4_K": (_FLOATS, _SIX_BITS, Field("codes", 4, 32)),
    "Q5_K": (_FLOATS, _SIX_BITS, Field("codes", 1, 32, 4), Field("codes", 4, 32)),
    "Q6_K": (Field("codes", 4, 64), Field("codes", 2, 32, 4), Field("multipliers", 8), _FLOATS),
}  # fmt: skip


def _field_bytes(kind: BlockType) -> list[int]:
    each = 1 + kind.has_offsets
    counts = {
        "floats": 1 if kind == MXFP4_BLOCKS else 2 * each,
        "codes": kind.length,
        "multipliers": each * kind.length // kind.group,
    }
    return [counts[field.of] * field.bits // 8 for field in _FIELDS[kind.name]]


def row_bytes(kind: BlockType, width: int) -> int:
    size = (
        vector_blocks.block_bytes(kind) if isinstance(kind, VectorType) else sum(_field_bytes(kind))
    )
    return width // kind.length * size


def packed(kind: BlockType, parts: Mapping[str, Entry]) -> Entry:
    def compute(*values: torch.Tensor) -> torch.Tensor:
        return _pack(kind, dict(zip(parts, values, strict=True)))

    rows, width = parts["codes"].shape
    return Entry((rows, row_bytes(kind, width)), torch.uint8, compute, *parts.values())


def unpacked(kind: BlockType, stored: Entry, name: str) -> Quantized:
    shape = (stored.shape[0], stored.shape[1] // row_bytes(kind, kind.length) * kind.length)
    return Quantized(
        MXFP4 if kind == MXFP4_BLOCKS else kind,
        {
            part: Entry(*form, partial(_checked, kind, part, name), stored)
            for part, form in kind.layout(shape).items()
        },
    )


def _pack(kind: BlockType, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if isinstance(kind, VectorType):
        return vector_blocks.pack(kind, parts)
    count = parts["codes"].shape[1] // kind.length
    blocks = {name: part.unflatten(1, (count, -1)) for name, part in parts.items()}
    names = ("scales", "offsets")[: 1 + kind.has_offsets]
    values = {"codes": blocks["codes"].view(torch.uint8) + _bias(kind.grid)}
    if kind.multipliers:
        floats = torch.cat([blocks[f"super_{name}"][..., :1] for name in names], -1)
        floats[..., 1:] *= -1  # a super-block's offsets are subtracted
        levels = torch.cat([blocks[name] / nonzero(blocks[f"super_{name}"]) for name in names], -1)
        values["multipliers"] = levels.round_().to(torch.int8).view(torch.uint8) + _bias(
            kind.multipliers
        )
    else:
        floats = torch.cat([blocks[name] for name in names], -1)
    values["floats"] = (
        (floats.log2().round() + 127).byte()
        if kind == MXFP4_BLOCKS
        else floats.half().view(torch.uint8)
    )
    return torch.cat(
        [_bytes_of(field, values[field.of]) for field in _FIELDS[kind.name]], -1
    ).flatten(1)


def _checked(kind: BlockType, part: str, name: str, stored: torch.Tensor) -> torch.Tensor:
    found = (
        vector_blocks.unpack(kind, part, stored)
        if isinstance(kind, VectorType)
        else _unpack(kind, part, stored)
    )
    if part != "codes" and not found.isfinite().all():
        raise UserError(
            f"The scales of {name} hold NaN or infinity. The file is damaged: get another copy."
        )
    return found


def _unpack(kind: BlockType, part: str, stored: torch.Tensor) -> torch.Tensor:
    fields = stored.unflatten(1, (-1, row_bytes(kind, kind.length))).split(_field_bytes(kind), -1)

    def values(of: str) -> torch.Tensor:
        first, *others = (
            _values_in(f, data)
            for f, data in zip(_FIELDS[kind.name], fields, strict=True)
            if f.of == of
        )
        return first | others[0] if others else first

    if part == "codes":
        return (values("codes") - _bias(kind.grid)).view(kind.grid.code_dtype).flatten(1)
    if kind == MXFP4_BLOCKS:
        return (values("floats").float() - 127).exp2().flatten(1)
    index = int(part.endswith("offsets"))
    floats = values("floats").view(torch.float16)[..., index, None].float()
    if not kind.multipliers:
        return floats.flatten(1)
    floats = (-floats if index else floats).expand(-1, -1, kind.length // kind.group)
    if not part.startswith("super_"):
        levels = (values("multipliers") - _bias(kind.multipliers)).view(torch.int8)
        floats = floats * levels.chunk(1 + kind.has_offsets, -1)[index]
    return floats.flatten(1)


def _bias(grid: Grid) -> int:
    """A whole byte is stored with its sign."""
    return -grid.low if grid.kind == "int" and grid.bits < 8 else 0


def _bytes_of(field: Field, values: torch.Tensor) -> torch.Tensor:
    if (
        field == _SIX_BITS
    ):  # the first four scales and offsets lend their top two bits to the last four
        first, last = (each.flatten(-2) for each in values.unflatten(-1, (2, 2, 4)).unbind(-2))
        return torch.cat([first | last >> 4 << 6, _bytes_of(Field(field.of, 4, 4), last)], -1)
    lanes = (values >> field.shift & (1 << field.bits) - 1).unflatten(
        -1, (-1, 8 // field.bits, field.run)
    )
    return (lanes << _places(field)).sum(-2, dtype=torch.uint8).flatten(-2)


def _values_in(field: Field, data: torch.Tensor) -> torch.Tensor:
    if field == _SIX_BITS:
        first, last = (
            data[..., :8] & 63,
            _values_in(Field(field.of, 4, 4), data[..., 8:]) | data[..., :8] >> 6 << 4,
        )
        return torch.stack([each.unflatten(-1, (2, 4)) for each in (first, last)], -2).flatten(-3)
    lanes = data.unflatten(-1, (-1, 1, field.run)) >> _places(field) & (1 << field.bits) - 1
    return (lanes << field.shift).flatten(-3).contiguous()


def _places(field: Field) -> torch.Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8)[:, None]
