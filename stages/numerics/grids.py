"""The values that a code can stand for, and how a tensor's codes share scales."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

from pipeline.devices import has_float8, home_of
from pipeline.lazy import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_LARGEST_FLOATS = {4: 6, 8: 448}  # by bits
# By bits: the least magnitude at full precision, and the spacing of levels as a share of the power
# of two below them.
_FLOAT_FORMATS = {4: (1.0, 1 / 2), 8: (2**-6, 1 / 8)}
_EXPONENT_BITS = 0x7F800000  # of a float32
TINY_STEP = 1e-30  # stands in for a step of zero
SIGNED_TOGETHER = 8  # the neighbouring weights whose signs a grid of vectors chooses together
FARTHEST_VALUE = 1e4  # in steps. A grid of vectors clamps values to it, so that squares stay finite
LEAST_VARIANCE = 1e-4  # of a block's levels, under which they do not determine a step

_GRID_NAMES = {"int": "INT", "float": "FP", "unsigned": "UINT", "nonlinear": "IQ", "vector": "IQ"}
# What holds a scale. "portable" is the values that both float16 and bfloat16 hold exactly. "e4m3"
# is NVFP4's FP8 scale, under a global scale for the tensor. "e8m0" is MXFP4's power of two.
Precision = Literal["portable", "float16", "bfloat16", "float32", "e4m3", "e8m0"]


@dataclass(frozen=True)
class Grid:
    """The values that a weight can take, before its scale is applied.

    A *level* is a grid point as a float. A *code* is its stored form: int8, float8, or a nibble in
    uint8.
    """

    # "float" is E2M1 or E4M3, and "nonlinear" has llama.cpp's IQ4 levels. "unsigned" counts from
    # zero, and its blocks have float offsets. "vector" is a `VectorGrid`.
    kind: Literal["int", "float", "unsigned", "nonlinear", "vector"]
    bits: int
    symmetric: bool = True  # if not, each block has an integer zero point

    def __str__(self) -> str:
        name = f"{_GRID_NAMES[self.kind]}{self.bits}"
        return name if self.symmetric else f"asymmetric {name}"

    @property
    def width(self) -> int:
        """How many neighbouring weights are rounded together."""
        return 1

    @property
    def high(self) -> int:
        """The highest level."""
        if self.kind == "int":
            return (1 << (self.bits - 1)) - 1
        if self.kind == "unsigned":
            return (1 << self.bits) - 1
        if self.kind == "nonlinear":
            return IQ4_LEVELS[-1]
        return _LARGEST_FLOATS[self.bits]

    @property
    def low(self) -> int:
        """The lowest level."""
        lowest_by_kind = {
            "int": -self.high - 1,
            "float": -self.high,
            "unsigned": 0,
            "nonlinear": IQ4_LEVELS[0],
        }
        return lowest_by_kind[self.kind]

    @property
    def is_uniform(self) -> bool:
        return self.kind in ("int", "unsigned")

    @property
    def float_format(self) -> tuple[float, float]:
        """A float grid's least normal magnitude and relative spacing, which kernels round by."""
        return _FLOAT_FORMATS[self.bits] if self.kind == "float" else (1.0, 1.0)

    @property
    def code_dtype(self) -> torch.dtype:
        if self.is_uniform:
            return torch.int8 if self.high < 128 else torch.uint8
        return {8: torch.float8_e4m3fn, 4: torch.uint8}[self.bits]

    def snap_(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the nearest levels. May overwrite `values`."""
        values = values.clamp_(self.low, self.high)
        if self.is_uniform:
            return values.round_()
        if self.kind == "nonlinear":
            return self._look_up_(_nearest_iq4(values.device), values)
        if self.bits == 8:
            if has_float8(values.device):
                return self.decode(values.to(self.code_dtype))
            return _nearest_e4m3(values)
        # E2M1 is spaced by 0.5 below 2, by 1 below 4, and by 2 above; ties go to the even code.
        doublings = values.abs().mul_(0.5).floor_().clamp_(max=2)
        spacing = doublings.exp2_().mul_(0.5)
        return values.div_(spacing).round_().mul_(spacing)

    def encode_(self, values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the nearest codes, in `out` if that is given. May overwrite `values`."""
        if out is None:
            device = home_of(self.code_dtype, values.device)
            out = torch.empty_like(values, dtype=self.code_dtype, device=device)
        if self == FP8:
            values = values.to(out.device)
            if not values.is_cpu:  # on a CPU, the cast itself is known to saturate
                values.clamp_(self.low, self.high)
            return out.copy_(values)
        return out.copy_(self.codes_of(self.snap_(values)))

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        """Returns the code of each level. May overwrite `levels`."""
        if self.is_uniform or self == FP8:
            device = home_of(self.code_dtype, levels.device)
            return levels.to(device).to(self.code_dtype)
        return self._look_up_(_codes_by_halves(self, levels.device), levels)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns the level of each code, as float32."""
        if self.is_uniform or (self == FP8 and codes.is_cuda):
            return codes.float()
        index = codes.contiguous().view(torch.uint8).flatten().int()
        return level_table(self, codes.device).index_select(0, index).view(codes.shape)

    def _look_up_(self, table: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Looks values up in a table with an item for each half unit from the lowest level up.

        It overwrites `values`.
        """
        halves = values.sub_(self.low).mul_(2).int()
        return table.index_select(0, halves.flatten()).view(values.shape)


def _nearest_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Returns the nearest FP8 levels, on a device that lacks the dtype.

    E4M3 has eight levels from each power of two to the next, and from 0 to 2 ** -6.
    """
    values = values.float()
    exponents = values.view(torch.int32) & _EXPONENT_BITS
    power_below = exponents.view(torch.float32)
    spacing = power_below.clamp_(min=2**-6).div_(8)
    return values.div_(spacing).round_().mul_(spacing)


@cache
def level_table(grid: Grid, device: torch.device) -> torch.Tensor:
    """Returns the level of each code, for a grid that is not uniform.

    On a CPU, looking FP8 up is several times faster than casting it.
    """
    if grid.kind == "nonlinear":
        return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=device)
    if grid == FP8:
        all_codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
        return all_codes.float().to(device)
    negatives = [-level for level in _E2M1]
    return torch.tensor([*_E2M1, *negatives], device=device)


@cache
def _codes_by_halves(grid: Grid, device: torch.device) -> torch.Tensor:
    """Returns a four-bit grid's codes, each at twice its level's height above the lowest level."""
    levels = level_table(grid, torch.device("cpu")).tolist()
    codes = [0] * (2 * (grid.high - grid.low) + 1)
    for level in levels:
        halves = int(2 * (level - grid.low))
        codes[halves] = levels.index(level)  # FP4 has two codes for zero, and this is the first
    return torch.tensor(codes, dtype=torch.uint8, device=device)


@cache
def _nearest_iq4(device: torch.device) -> torch.Tensor:
    """Returns the nearest level for each half of a unit, from the lowest level up.

    The levels are whole numbers, so no half has two nearest ones.
    """
    levels = level_table(IQ4, device)
    middles = torch.arange(IQ4.low + 0.25, IQ4.high + 0.5, 0.5, device=device)
    distances = (middles[:, None] - levels).abs()
    return levels[distances.argmin(1)]


INT8 = Grid("int", 8)
FP8 = Grid("float", 8)
FP4 = Grid("float", 4)
IQ4 = Grid("nonlinear", 4)


@dataclass(frozen=True)
class Encoding:
    """All that a format must say about a quantized layer."""

    grid: Grid
    block: tuple[int, int] = (1, 0)  # the rows and columns that share a scale; 0 is all of them
    precision: Precision = "portable"  # what holds the scales exactly
    # Whether activations go on the same grid when served, and how they get their scales.
    inputs: Literal["dynamic", "static"] | None = None
    # Whether a scale may be negative, which gives a block's extreme value the grid's longer side.
    negative: bool = False
    # The least zero point, as an unsigned code. GPTQ v1 stores it minus one, so it cannot say 0.
    least_zero: int = 1
    # Whether NVFP4 has its global scale. Without, as in MLX, that part is there and is 1.
    has_global_scale: bool = True

    def __str__(self) -> str:
        name = {"e4m3": "NVFP4", "e8m0": "MXFP4"}.get(self.precision, str(self.grid))
        rows, columns = self.block
        if self.block == (0, 0):
            scope = "per tensor"
        elif self.block == (1, 0):
            scope = "per channel"
        elif rows == 1:
            scope = f"in groups of {columns}"
        else:
            scope = f"in {rows}x{columns} blocks"
        if self.inputs:
            return f"{name} {scope} with {self.inputs} activations"
        return f"{name} {scope}"

    @property
    def group(self) -> int:
        """How many columns share a scale, or 0 if all do."""
        return self.block[1]

    @property
    def is_plain_integer(self) -> bool:
        """Whether it has integers with scales along each row, and float activations.

        No subclass counts, as each stores its scales in its own way.
        """
        return (
            type(self) is Encoding
            and self.grid.kind == "int"
            and self.block[0] == 1
            and not self.inputs
        )

    @property
    def parameters(self) -> tuple[str, ...]:
        """The parts of a quantized weight that have a value for each block."""
        return ("scales",) if self.grid.symmetric else ("scales", "zeros")

    @property
    def lowest_level(self) -> int:
        """The lowest level in use. Kernels that take integer activations want a balanced range."""
        return -self.grid.high if self.inputs else self.grid.low

    @property
    def parts_by_row(self) -> tuple[str, ...]:
        """The parts that are joined when the rows of two weights are."""
        return ("codes", *self.parameters) if self.block[0] else ("codes",)

    def layout(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape and the dtype of each part of a weight."""
        scale_shape = self.scale_shape(shape)
        layout = {"codes": (shape, self.grid.code_dtype)}
        for name in self.parameters:
            dtype = torch.int8 if name == "zeros" else torch.float32
            layout[name] = (scale_shape, dtype)
        if self.precision == "e4m3":
            layout["global_scale"] = ((1,), torch.float32)
        return layout

    def of_one_block(self) -> Encoding:
        """Returns the encoding of a weight that is cut down to one block of columns.

        Only `PerRank` changes: within one rank's share, its scales are per channel.
        """
        return self

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Counts a weight's blocks along each axis. The last blocks may be short."""
        counts = []
        for length, size in zip(shape, self.block, strict=True):
            counts.append(math.ceil(length / size) if size else 1)
        return tuple(counts)


MXFP4 = Encoding(FP4, (1, 32), "e8m0")


def spread(per_block: torch.Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> torch.Tensor:
    """Repeats one value per block so that it broadcasts against a matrix of `shape`.

    The last blocks may be short.
    """
    for axis, size in enumerate(block):
        if size > 1 and per_block.shape[axis] > 1:
            per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return per_block


def nonzero(steps: torch.Tensor) -> torch.Tensor:
    """Makes steps fit to divide by. With a step of zero, any level is as good as another."""
    return steps.where(steps != 0, TINY_STEP)


def in_blocks(matrix: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Reshapes [N, K] to [row blocks, rows, column blocks, columns]. Zeros fill short blocks."""
    height, width = matrix.shape
    rows = block[0] or height
    columns = block[1] or width
    missing_rows = -height % rows
    missing_columns = -width % columns
    if missing_rows or missing_columns:
        matrix = torch.nn.functional.pad(matrix, (0, missing_columns, 0, missing_rows))
    return matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
