"""The values that a code can stand for, and how a tensor's codes share scales."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

from pipeline.devices import has_float8, home_of
from pipeline.lazy import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# By bits: the least magnitude at full precision, and the spacing of levels as a share of the power of two below them.
_FLOAT_FORMATS = {4: (1.0, 1 / 2), 8: (2**-6, 1 / 8)}
TINY_STEP = 1e-30  # stands in for a step of zero
SIGNED_TOGETHER = 8  # neighbouring weights, on a grid of vectors
FARTHEST_VALUE = 1e4  # in steps, that a grid of vectors takes into account. Its square stays finite
LEAST_VARIANCE = 1e-4  # of a block's levels, under which they do not determine a step

_GRID_NAMES = {"int": "INT", "float": "FP", "unsigned": "UINT", "nonlinear": "IQ", "vector": "IQ"}
Precision = Literal["portable", "float16", "bfloat16", "float32", "e4m3", "e8m0"]


@dataclass(frozen=True)
class Grid:
    """A *level* is a grid point as a float; a *code* is its stored form: int8, float8, or a nibble in uint8."""

    kind: Literal["int", "float", "unsigned", "nonlinear", "vector"]
    bits: int
    symmetric: bool = True

    def __str__(self) -> str:
        return f"{'' if self.symmetric else 'asymmetric '}{_GRID_NAMES[self.kind]}{self.bits}"

    @property
    def width(self) -> int:
        """The neighbouring weights that are rounded together."""
        return 1

    @property
    def high(self) -> int:
        if self.is_uniform:
            return (1 << self.bits - (self.kind == "int")) - 1
        return IQ4_LEVELS[-1] if self.kind == "nonlinear" else {8: 448, 4: 6}[self.bits]

    @property
    def low(self) -> int:
        return {
            "int": -self.high - 1,
            "float": -self.high,
            "unsigned": 0,
            "nonlinear": IQ4_LEVELS[0],
        }[self.kind]

    @property
    def is_uniform(self) -> bool:
        return self.kind in ("int", "unsigned")

    @property
    def float_format(self) -> tuple[float, float]:
        """A float grid's least normal magnitude and relative spacing, from which a kernel finds its levels."""
        return _FLOAT_FORMATS[self.bits] if self.kind == "float" else (1.0, 1.0)

    @property
    def code_dtype(self) -> torch.dtype:
        if self.is_uniform:
            return torch.int8 if self.high < 128 else torch.uint8
        return {8: torch.float8_e4m3fn, 4: torch.uint8}[self.bits]

    def snap_(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest levels. May overwrite `values`."""
        values = values.clamp_(self.low, self.high)
        if self.is_uniform:
            return values.round_()
        if self.kind == "nonlinear":
            halves = values.sub_(self.low).mul_(2).int()
            return _nearest_iq4(values.device).index_select(0, halves.flatten()).view(values.shape)
        if self.bits == 8:
            return (
                self.decode(values.to(self.code_dtype))
                if has_float8(values.device)
                else _nearest_e4m3(values)
            )
        # E2M1 is spaced by 0.5 below 2, by 1 below 4, and by 2 above; ties go to the even code.
        spacing = values.abs().mul_(0.5).floor_().clamp_(max=2).exp2_().mul_(0.5)
        return values.div_(spacing).round_().mul_(spacing)

    def encode_(self, values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The nearest codes. May overwrite `values`."""
        if out is None:
            out = torch.empty_like(
                values, dtype=self.code_dtype, device=home_of(self.code_dtype, values.device)
            )
        if self == FP8:  # on a CPU, the cast itself is known to saturate
            values = values.to(out.device)
            return out.copy_(values if values.is_cpu else values.clamp_(self.low, self.high))
        return out.copy_(self.codes_of(self.snap_(values)))

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        """May overwrite `levels`."""
        if self.is_uniform or self == FP8:
            return levels.to(home_of(self.code_dtype, levels.device)).to(self.code_dtype)
        halves = levels.sub_(self.low).mul_(2).int()
        return (
            _codes_by_halves(self, levels.device)
            .index_select(0, halves.flatten())
            .view(levels.shape)
        )

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        if self.is_uniform or (self == FP8 and codes.is_cuda):
            return codes.float()
        index = codes.contiguous().view(torch.uint8).flatten().int()
        return level_table(self, codes.device).index_select(0, index).view(codes.shape)


def _nearest_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Without the dtype. E4M3 has eight levels from each power of two to the next, and from 0 to 2 ** -6."""
    values = values.float()
    power_below = (values.view(torch.int32) & 0x7F800000).view(
        torch.float32
    )  # the exponent's bits alone
    spacing = power_below.clamp_(min=2**-6).div_(8)
    return values.div_(spacing).round_().mul_(spacing)


@cache
def level_table(grid: Grid, device: torch.device) -> torch.Tensor:
    """On a CPU, looking FP8 up is several times faster than casting it."""
    if grid.kind == "nonlinear":
        return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=device)
    if grid == FP8:
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    return torch.tensor([*_E2M1, *(-level for level in _E2M1)], device=device)


@cache
def _codes_by_halves(grid: Grid, device: torch.device) -> torch.Tensor:
    """For a grid of four bits: each level's code, at twice its height above the lowest level. Zero has the first."""
    codes = [0] * (2 * (grid.high - grid.low) + 1)
    for code, level in reversed(list(enumerate(level_table(grid, torch.device("cpu")).tolist()))):
        codes[int(2 * (level - grid.low))] = code
    return torch.tensor(codes, dtype=torch.uint8, device=device)


@cache
def _nearest_iq4(device: torch.device) -> torch.Tensor:
    """For each half of a unit from the lowest level up. The levels are whole, so no half has two nearest ones."""
    levels = level_table(IQ4, device)
    middles = torch.arange(IQ4.low + 0.25, IQ4.high + 0.5, 0.5, device=device)
    return levels[(middles[:, None] - levels).abs().argmin(1)]


INT8, FP8, FP4, IQ4 = Grid("int", 8), Grid("float", 8), Grid("float", 4), Grid("nonlinear", 4)


@dataclass(frozen=True)
class Encoding:
    """All that a format must say about a quantized layer."""

    grid: Grid
    block: tuple[int, int] = (1, 0)  # the rows and columns that share a scale; 0 is all of them
    precision: Precision = "portable"  # what holds the scales exactly
    inputs: Literal["dynamic", "static"] | None = (
        None  # whether activations go on the same grid when served
    )
    negative: bool = (
        False  # a scale may be negative, which gives a block's extreme value the grid's longer side
    )
    least_zero: int = (
        1  # as an unsigned code: GPTQ v1 stores the zero point minus one, so it cannot say 0
    )
    has_global_scale: bool = True  # or else NVFP4's is 1, and the blocks' scales stand alone

    def __str__(self) -> str:
        rows, columns = self.block
        name = {"e4m3": "NVFP4", "e8m0": "MXFP4"}.get(self.precision, str(self.grid))
        scope = {(0, 0): "per tensor", (1, 0): "per channel"}.get(self.block)
        scope = scope or (f"in groups of {columns}" if rows == 1 else f"in {rows}x{columns} blocks")
        return f"{name} {scope}" + (f" with {self.inputs} activations" if self.inputs else "")

    @property
    def group(self) -> int:
        return self.block[1]

    @property
    def is_plain_integer(self) -> bool:
        """Integers with scales along each row, and float activations. A subclass stores its scales in its own way."""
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
        """Kernels that take integer activations want a balanced range."""
        return -self.grid.high if self.inputs else self.grid.low

    @property
    def parts_by_row(self) -> tuple[str, ...]:
        """The parts that are joined when the rows of two weights are."""
        return ("codes", *self.parameters) if self.block[0] else ("codes",)

    def layout(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and the dtype of each part of a weight."""
        blocks = self.scale_shape(shape)
        parts = {
            name: (blocks, torch.int8 if name == "zeros" else torch.float32)
            for name in self.parameters
        }
        shared = {"global_scale": ((1,), torch.float32)} if self.precision == "e4m3" else {}
        return {"codes": (shape, self.grid.code_dtype), **parts, **shared}

    def of_one_block(self) -> Encoding:
        """Of a weight that is cut down to one block of columns."""
        return self

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            -(-length // size) if size else 1
            for length, size in zip(shape, self.block, strict=True)
        )


MXFP4 = Encoding(FP4, (1, 32), "e8m0")


def spread(per_block: torch.Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> torch.Tensor:
    """One value per block, made to broadcast against a matrix of `shape`. The last blocks may be short."""
    for axis, size in enumerate(block):
        if size > 1 and per_block.shape[axis] > 1:
            per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return per_block


def nonzero(steps: torch.Tensor) -> torch.Tensor:
    """Fit to divide by. With a step of zero, any level is as good as another."""
    return steps.where(steps != 0, TINY_STEP)


def in_blocks(matrix: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """[N, K] as [row blocks, rows, column blocks, columns], short blocks filled with zeros."""
    rows, columns = (size or length for size, length in zip(block, matrix.shape, strict=True))
    if matrix.shape[0] % rows or matrix.shape[1] % columns:
        matrix = torch.nn.functional.pad(
            matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
        )
    return matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
