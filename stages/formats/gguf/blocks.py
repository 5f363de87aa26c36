"""The bytes of llama.cpp's block types.

`kind` is a `BlockType`. Its `multipliers` is an optional `Grid`: that of the small integers which
scale each group, as in the K-quants, or None in a type that has none, such as Q4_0.

Here a *block* is the `kind.length` weights that are stored together: a super-block of 256 in a type
with multipliers, and else 32. A *group* is the `kind.group` weights that share a scale. With its
code's level q, a weight is

    d * q + m                            without multipliers, or
    (d * sc) * q - (dmin * mn)           with them.

d, m and dmin are the block's "floats". sc and mn are the group's "multipliers", small integers.
Only types with unsigned codes have the second term, the offset. A `Quantized` has the products as
its scales and offsets, and repeats d and -dmin for each group as super_scales and super_offsets.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.formats.gguf import vector_blocks
from stages.formats.scales import EXPONENT_BIAS
from stages.numerics.block_types import BLOCK_TYPES, BlockType, VectorType
from stages.numerics.grids import MXFP4, Grid, nonzero
from stages.numerics.quantized import Quantized


class Field(NamedTuple):
    """A stretch of a block's bytes, which holds some bits of each of its values of one kind.

    Bytes are filled `run` at a time: `run` values go into the lowest bits of as many bytes, the
    next `run` values into the bits above those, and so on. With bits=4 and run=16, byte i has
    value i in its low half and value i + 16 in its high half.
    """

    of: str  # the kind: "codes", "multipliers" or "floats"
    bits: int
    run: int = 1
    shift: int = 0  # the field holds each value's bits from this one up


# Weights that come in MXFP4 are carried over. No scheme chooses it.
MXFP4_BLOCKS = BlockType(MXFP4.grid, MXFP4.block, MXFP4.precision, name="MXFP4")
TYPES = BLOCK_TYPES | {"MXFP4": MXFP4_BLOCKS}
_FLOATS = Field("floats", 8)  # the bytes of the float16 scale, and of the offset if there is one
_NIBBLES = Field("codes", bits=4, run=16)
_SIX_BITS = Field("multipliers", bits=6)
_LOW_OF_SIX_BITS = Field("multipliers", bits=4, run=4)
# Each type's fields, in the order in which a block stores them.
_FIELDS = {
    "Q8_0": (_FLOATS, Field("codes", bits=8)),
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL", "MXFP4"), (_FLOATS, _NIBBLES)),
    **dict.fromkeys(("Q5_0", "Q5_1"), (_FLOATS, Field("codes", bits=1, shift=4), _NIBBLES)),
    "IQ4_XS": (
        _FLOATS,
        Field("multipliers", bits=2, shift=4),
        Field("multipliers", bits=4),
        _NIBBLES,
    ),
    "Q2_K": (Field("multipliers", bits=4, run=16), Field("codes", bits=2, run=32), _FLOATS),
    "Q3_K": (
        Field("codes", bits=1, run=32, shift=2),
        Field("codes", bits=2, run=32),
        Field("multipliers", bits=4, run=8),
        Field("multipliers", bits=2, run=4, shift=4),
        _FLOATS,
    ),
    "Q4_K": (_FLOATS, _SIX_BITS, Field("codes", bits=4, run=32)),
    "Q5_K": (
        _FLOATS,
        _SIX_BITS,
        Field("codes", bits=1, run=32, shift=4),
        Field("codes", bits=4, run=32),
    ),
    "Q6_K": (
        Field("codes", bits=4, run=64),
        Field("codes", bits=2, run=32, shift=4),
        Field("multipliers", bits=8),
        _FLOATS,
    ),
}


def _field_bytes(kind: BlockType) -> list[int]:
    """The size of each of a block's fields."""
    per_group = 2 if kind.has_offsets else 1  # a scale, and perhaps an offset
    float_bytes = 1 if kind == MXFP4_BLOCKS else 2 * per_group
    counts = {
        "floats": float_bytes,
        "codes": kind.length,
        "multipliers": per_group * kind.length // kind.group,
    }
    return [counts[field.of] * field.bits // 8 for field in _FIELDS[kind.name]]


def row_bytes(kind: BlockType, width: int) -> int:
    """The size of a row of `width` weights."""
    blocks = width // kind.length
    if isinstance(kind, VectorType):
        return blocks * vector_blocks.block_bytes(kind)
    return blocks * sum(_field_bytes(kind))


def packed(kind: BlockType, parts: Mapping[str, Entry]) -> Entry:
    """The blocks that hold a quantized weight's parts: uint8 [rows, bytes of a row]."""

    def compute(*values: torch.Tensor) -> torch.Tensor:
        return _pack(kind, dict(zip(parts, values, strict=True)))

    rows, width = parts["codes"].shape
    return Entry((rows, row_bytes(kind, width)), torch.uint8, compute, *parts.values())


def unpacked(kind: BlockType, stored: Entry, name: str) -> Quantized:
    """The reverse of `packed`. `name` is the tensor's, for errors."""
    blocks = stored.shape[1] // row_bytes(kind, kind.length)
    shape = (stored.shape[0], blocks * kind.length)
    parts = {
        part: Entry(*form, partial(_checked, kind, part, name), stored)
        for part, form in kind.layout(shape).items()
    }
    encoding = MXFP4 if kind == MXFP4_BLOCKS else kind
    return Quantized(encoding, parts)


def _pack(kind: BlockType, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if isinstance(kind, VectorType):
        return vector_blocks.pack(kind, parts)
    count = parts["codes"].shape[1] // kind.length
    # [rows, blocks, values of a block]
    blocks = {name: part.unflatten(1, (count, -1)) for name, part in parts.items()}
    names = ("scales", "offsets") if kind.has_offsets else ("scales",)
    # The sum wraps around in uint8, which takes a negative code to its place above zero.
    values = {"codes": blocks["codes"].view(torch.uint8) + _bias(kind.grid)}
    if kind.multipliers:  # each group's scale is a small integer times the super-block's
        floats = torch.cat([blocks[f"super_{name}"][..., :1] for name in names], -1)
        floats[..., 1:] *= -1  # a super-block's offsets are subtracted
        levels = torch.cat([blocks[name] / nonzero(blocks[f"super_{name}"]) for name in names], -1)
        levels = levels.round_().to(torch.int8)
        values["multipliers"] = levels.view(torch.uint8) + _bias(kind.multipliers)
    else:
        floats = torch.cat([blocks[name] for name in names], -1)
    if kind == MXFP4_BLOCKS:
        values["floats"] = (floats.log2().round() + EXPONENT_BIAS).byte()
    else:
        values["floats"] = floats.half().view(torch.uint8)
    fields = [_bytes_of(field, values[field.of]) for field in _FIELDS[kind.name]]
    return torch.cat(fields, -1).flatten(1)


def _checked(kind: BlockType, part: str, name: str, stored: torch.Tensor) -> torch.Tensor:
    """Unpacks one part of a weight, and refuses scales that are not finite."""
    if isinstance(kind, VectorType):
        values = vector_blocks.unpack(kind, part, stored)
    else:
        values = _unpack(kind, part, stored)
    if part != "codes" and not values.isfinite().all():
        raise UserError(
            f"The scales of {name} hold NaN or infinity. The file is damaged: get another copy."
        )
    return values


def _unpack(kind: BlockType, part: str, stored: torch.Tensor) -> torch.Tensor:
    blocks = stored.unflatten(1, (-1, row_bytes(kind, kind.length)))  # [rows, blocks, bytes]
    fields = blocks.split(_field_bytes(kind), -1)

    def values(of: str) -> torch.Tensor:
        """All values of one kind. Their low and high bits may lie in two fields."""
        pieces = []
        for field, data in zip(_FIELDS[kind.name], fields, strict=True):
            if field.of == of:
                pieces.append(_values_in(field, data))
        return pieces[0] if len(pieces) == 1 else pieces[0] | pieces[1]

    if part == "codes":
        return (values("codes") - _bias(kind.grid)).view(kind.grid.code_dtype).flatten(1)
    if kind == MXFP4_BLOCKS:
        return (values("floats").float() - EXPONENT_BIAS).exp2().flatten(1)
    is_offsets = part.endswith("offsets")
    index = 1 if is_offsets else 0  # scales come first, among the floats and the multipliers
    floats = values("floats").view(torch.float16)[..., index, None].float()
    if not kind.multipliers:
        return floats.flatten(1)
    if is_offsets:
        floats = -floats  # a super-block's offsets are subtracted
    floats = floats.expand(-1, -1, kind.length // kind.group)
    if not part.startswith("super_"):
        levels = (values("multipliers") - _bias(kind.multipliers)).view(torch.int8)
        if kind.has_offsets:
            levels = levels.chunk(2, -1)[index]
        floats = floats * levels
    return floats.flatten(1)


def _bias(grid: Grid) -> int:
    """What is added to signed values to store them from zero up. A whole byte keeps its sign."""
    return -grid.low if grid.kind == "int" and grid.bits < 8 else 0


def _bytes_of(field: Field, values: torch.Tensor) -> torch.Tensor:
    """Packs each block's values into the bytes of one field."""
    if field == _SIX_BITS:
        return _six_bit_bytes(values)
    mask = (1 << field.bits) - 1
    per_byte = 8 // field.bits
    lanes = ((values >> field.shift) & mask).unflatten(-1, (-1, per_byte, field.run))
    return (lanes << _places(field)).sum(-2, dtype=torch.uint8).flatten(-2)


def _values_in(field: Field, data: torch.Tensor) -> torch.Tensor:
    """The reverse of `_bytes_of`. The bits that the field does not hold are zero."""
    if field == _SIX_BITS:
        return _six_bit_values(data)
    mask = (1 << field.bits) - 1
    runs = data.unflatten(-1, (-1, 1, field.run))
    lanes = (runs >> _places(field)) & mask  # [..., runs, values of a byte, bytes of a run]
    return (lanes << field.shift).flatten(-3).contiguous()


def _six_bit_bytes(values: torch.Tensor) -> torch.Tensor:
    """Packs eight scales and eight offsets of six bits into twelve bytes.

    The first four of each get a byte, and lend its top two bits to the last four. The low four
    bits of those follow.
    """
    halves = values.unflatten(-1, (2, 2, 4))  # [..., scales or offsets, first or last, 4]
    first = halves[..., 0, :].flatten(-2)
    last = halves[..., 1, :].flatten(-2)
    with_lent_bits = first | ((last >> 4) << 6)
    return torch.cat([with_lent_bits, _bytes_of(_LOW_OF_SIX_BITS, last)], -1)


def _six_bit_values(data: torch.Tensor) -> torch.Tensor:
    """The reverse of `_six_bit_bytes`."""
    with_lent_bits = data[..., :8]
    first = with_lent_bits & 0b111111
    last = _values_in(_LOW_OF_SIX_BITS, data[..., 8:]) | ((with_lent_bits >> 6) << 4)
    halves = torch.stack([first.unflatten(-1, (2, 4)), last.unflatten(-1, (2, 4))], -2)
    return halves.flatten(-3)


def _places(field: Field) -> torch.Tensor:
    """The bit at which each value of a byte starts: [values of a byte, 1]."""
    return torch.arange(0, 8, field.bits, dtype=torch.uint8)[:, None]
