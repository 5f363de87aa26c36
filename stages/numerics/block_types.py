"""llama.cpp's block types and MLX's groups as encodings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from stages.numerics.grids import IQ4, Encoding, Grid
from stages.numerics.vectors import VectorGrid

TypeName = Literal[
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
]  # fmt: skip
SUPER_BLOCK = 256  # weights whose blocks' scales are multiples of one float16


@dataclass(frozen=True)
class BlockType(Encoding):
    """An encoding with a scale for each short block, and an offset too if its grid is unsigned.

    With `multipliers`, a block's scale is a level of that grid times a float16 that a super-block
    shares, and its offset likewise. Without, they are 16-bit floats themselves.

    The parts `scales` and `offsets` always hold the whole values. The `super_` parts repeat the
    shared factor for each block, so that the multipliers can be found again.
    """

    name: str = ""  # llama.cpp's. MLX's groups have none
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
        of_block = ("scales", "offsets") if self.has_offsets else ("scales",)
        if not self.multipliers:
            return of_block
        of_super_block = tuple(f"super_{name}" for name in of_block)
        return of_block + of_super_block


@dataclass(frozen=True)
class VectorType(BlockType):
    """A block type on a grid of vectors.

    A block's scale is an odd number up to 31, times the float16 of its super-block, over `divisor`.
    """

    grid: VectorGrid
    divisor: int = 1


def _vector_type(
    name: TypeName, group: int, magnitudes: tuple[int, ...], divisor: int
) -> VectorType:
    bits = int(name[2])  # the digit after "IQ"
    grid = VectorGrid(
        kind="vector",
        bits=bits,
        name=name,
        magnitudes=magnitudes,
        length=8 if bits == 2 else 4,
        has_parity=not name.endswith("_S"),
    )
    return VectorType(
        grid=grid,
        block=(1, group),
        precision="float32",
        name=name,
        multipliers=Grid("unsigned", 4),
        divisor=divisor,
    )


def _block_type(
    name: TypeName, grid: Grid, group: int = 32, multipliers: Grid | None = None
) -> BlockType:
    return BlockType(
        grid=grid,
        block=(1, group),
        precision="float32" if multipliers else "float16",
        name=name,
        multipliers=multipliers,
    )


_ALL_TYPES = (
    _vector_type("IQ2_XXS", group=32, magnitudes=(8, 25, 43), divisor=8),
    _vector_type("IQ2_XS", group=16, magnitudes=(8, 25, 43), divisor=8),
    _vector_type("IQ2_S", group=16, magnitudes=(8, 25, 43), divisor=8),
    _block_type("Q2_K", Grid("unsigned", 2), group=16, multipliers=Grid("unsigned", 4)),
    _vector_type("IQ3_XXS", group=32, magnitudes=(4, 12, 20, 28, 36, 44, 52, 62), divisor=4),
    _vector_type("IQ3_S", group=32, magnitudes=(1, 3, 5, 7, 9, 11, 13, 15), divisor=1),
    _block_type("Q3_K", Grid("int", 3), group=16, multipliers=Grid("int", 6)),
    _block_type("IQ4_XS", IQ4, group=32, multipliers=Grid("int", 6)),
    _block_type("Q4_0", Grid("int", 4)),
    _block_type("IQ4_NL", IQ4),
    _block_type("Q4_K", Grid("unsigned", 4), group=32, multipliers=Grid("unsigned", 6)),
    _block_type("Q4_1", Grid("unsigned", 4)),
    _block_type("Q5_0", Grid("int", 5)),
    _block_type("Q5_K", Grid("unsigned", 5), group=32, multipliers=Grid("unsigned", 6)),
    _block_type("Q5_1", Grid("unsigned", 5)),
    _block_type("Q6_K", Grid("int", 6), group=16, multipliers=Grid("int", 8)),
    _block_type("Q8_0", Grid("int", 8)),
)
BLOCK_TYPES = {block_type.name: block_type for block_type in _ALL_TYPES}
