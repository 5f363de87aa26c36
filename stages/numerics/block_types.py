"""llama.cpp's block types and MLX's groups as encodings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from stages.numerics.grids import IQ4, Encoding, Grid
from stages.numerics.vectors import VectorGrid

TypeName = Literal[
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS",
    "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
]  # fmt: skip
SUPER_BLOCK = 256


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


def _vector_type(
    name: TypeName, group: int, magnitudes: tuple[int, ...], divisor: int
) -> VectorType:
    bits = int(name[2])
    grid = VectorGrid(
        "vector", bits, True, name, magnitudes, 8 if bits == 2 else 4, not name.endswith("_S")
    )
    return VectorType(
        grid, (1, group), "float32", name=name, multipliers=Grid("unsigned", 4), divisor=divisor
    )


def _block_type(
    name: TypeName, grid: Grid, group: int = 32, multipliers: Grid | None = None
) -> BlockType:
    return BlockType(
        grid,
        (1, group),
        "float32" if multipliers else "float16",
        name=name,
        multipliers=multipliers,
    )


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
