"""Choosing scales and zero points, and rounding to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from pipeline.devices import home_of
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.blocks import Blocks
from stages.numerics.grids import FP4, FP8, Encoding, Precision, in_blocks, nonzero, spread

CHUNK = 1 << 18  # elements: float32 temporaries of this size stay in the processor's cache
SEARCH_CHUNK = 1 << 20  # a search's kernels keep to the cache by themselves, and want few launches
GPU_CHUNK = 1 << 24
CANDIDATES = 13  # the scales that a search tries for each block
_LARGEST_FLOAT16 = 65504


def row_chunks(matrix: torch.Tensor, multiple: int = 1, on_cpu: int = CHUNK) -> Iterator[slice]:
    """Cuts a matrix's rows into runs with about as many elements as suit its device.

    A run's length is a multiple of `multiple`.
    """
    budget = on_cpu if matrix.is_cpu else GPU_CHUNK
    step = max(1, budget // (matrix.shape[1] * multiple)) * multiple
    return (slice(first, first + step) for first in range(0, len(matrix), step))


def peak_of(values: torch.Tensor, *axes: int) -> torch.Tensor:
    """Returns the largest magnitude along the axes, or of all values, as float32."""
    if values.dtype in (torch.bfloat16, torch.float16) and values.numel() <= 8 * CHUNK:
        # Without their sign, floats are in the order of their bits, and integers compare faster.
        magnitude_bits = values.view(torch.int16) & 0x7FFF
        return magnitude_bits.amax(axes).view(values.dtype).float()
    return torch.maximum(values.amax(axes), -values.amin(axes)).float().abs()


def max_among(parts: Sequence[Mapping[str, torch.Tensor]], names: Sequence[str]) -> torch.Tensor:
    """Returns the largest magnitude in the named parts of some weights."""
    maxima = []
    for weight_parts in parts:
        for name in names:
            maxima.append(weight_parts[name].abs().max())
    return torch.stack(maxima).max()


def storable(scales: torch.Tensor, precision: Precision) -> torch.Tensor:
    """Returns the nearest values above zero that `precision` holds, as float32."""
    if precision == "e4m3":
        return FP8.snap_(scales.clamp(min=2**-9))
    if precision == "e8m0":
        return scales.clamp(min=2**-126).log2().round().exp2()
    if precision == "portable":  # bfloat16's digits within float16's range, so that both hold it
        units = scales.bfloat16().float() * 2**24  # 2**-24 is the least float16
        return units.ceil().clamp(min=1) / 2**24
    dtype = getattr(torch, precision)
    least = 2**-24 if precision == "float16" else 2**-100
    return scales.clamp(min=least).to(dtype).float()


def global_scale(encoding: Encoding, peak: torch.Tensor) -> torch.Tensor:
    """Returns NVFP4's global scale, for a weight with that largest magnitude.

    It is the least power of two with which the largest FP8 scale and FP4 level reach the peak. As a
    power of two, it is exact in formats that store its reciprocal, too.
    """
    if not encoding.has_global_scale:
        return peak.new_ones(1)
    least_scale = peak.clamp(min=2**-60) / (FP4.high * FP8.high)
    return least_scale.log2().ceil().exp2().reshape(1)


@dataclass(frozen=True)
class Rounding:
    """Fits the scales and zero points of an encoding to a weight."""

    encoding: Encoding
    search: bool = False  # try several scales per block, and keep the one with the least error

    def fit(
        self,
        weight: torch.Tensor,
        peak: torch.Tensor | None = None,
        importance: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the encoding's parameters as float32 [parameters, row blocks, column blocks].

        The parameters are those that `Encoding.parameters` names. Zero points are signed levels.
        `peak` is the largest magnitude in the layer's fused set, from which a per-tensor scale and
        NVFP4's global scale are made. `importance` [K] weighs each column's squared error in a
        search.
        """
        fitted = self._unchecked(weight, peak, importance)
        self.check([dict(zip(self.encoding.parameters, fitted, strict=True))])
        return fitted

    def check(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> None:
        """Refuses weights whose scales cannot be stored."""
        if self.encoding.precision not in ("portable", "float16"):
            return
        if max_among(parts, ["scales"]) > _LARGEST_FLOAT16:
            raise UserError(
                "A weight is too large for a 16-bit scale. Use quant.scale_precision=float32."
            )

    def _unchecked(
        self, weight: torch.Tensor, peak: torch.Tensor | None, importance: torch.Tensor | None
    ) -> torch.Tensor:
        """Does what `fit` does, without checking that the scales can be stored."""
        encoding = self.encoding
        outer_scale = None
        if peak is not None and encoding.precision == "e4m3":
            outer_scale = global_scale(encoding, peak)
        if peak is not None and encoding.block == (0, 0):
            weight = peak.reshape(1, 1)  # the one scale depends on nothing else

        chunks = [slice(None)]
        if self.search:
            chunks = list(row_chunks(weight, multiple=encoding.block[0] or 1, on_cpu=SEARCH_CHUNK))
        fitted = []
        for rows in chunks:
            blocks = in_blocks(weight[rows], encoding.block)
            if outer_scale is not None:  # NVFP4's block scales are relative to its global one
                blocks = blocks / outer_scale
            fitted.append(self._fit(blocks, importance))
        return torch.cat(fitted, 1)[: len(encoding.parameters)]

    def parts(
        self, weight: torch.Tensor, peak: torch.Tensor, importance: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """Returns all of a weight's parts but the codes, unchecked.

        The caller checks them, many at a time, as a check waits for the device.
        """
        layout = self.encoding.layout(weight.shape)
        fitted = self._unchecked(weight, peak, importance)
        parts = {}
        for name, values in zip(self.encoding.parameters, fitted, strict=True):
            _, dtype = layout[name]
            parts[name] = values.to(dtype)
        if "global_scale" in layout:
            parts["global_scale"] = global_scale(self.encoding, peak)
        return parts

    def _fit(self, blocks: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
        """Fits blocks [row blocks, rows, column blocks, columns].

        Returns [1 or 2, row blocks, column blocks]: the scales, and then any zero points.
        """
        encoding = self.encoding
        if not self.search and encoding.grid.symmetric and not encoding.negative:
            return self._symmetric_scale(peak_of(blocks, 1, 3))[None]

        top = blocks.amax((1, 3), keepdim=True).float().clamp(min=0)
        bottom = blocks.amin((1, 3), keepdim=True).float().clamp(max=0)
        if not self.search or encoding.block == (0, 0):
            scales, zeros = self._candidate(bottom, top, shrink=1.0)
            return torch.stack([scales, zeros])[:, :, 0, :, 0]

        shrinks = _shrinks(encoding, blocks.shape[3], blocks.device)
        scales, zeros = self._candidate(bottom, top, shrinks)
        scales = scales.flatten(1)  # [candidates, blocks]
        zeros = zeros.flatten(1)
        candidates = torch.stack([scales, -scales * zeros], 1)  # steps and offsets
        best = self._blocks(blocks, importance).least_error(candidates)[None]
        chosen = torch.cat([scales.gather(0, best), zeros.gather(0, best)])
        return chosen.view(2, len(blocks), -1)

    def _blocks(self, blocks: torch.Tensor, importance: torch.Tensor | None) -> Blocks:
        """Lays [row blocks, rows, column blocks, columns] out for the search, a block to a row."""
        _, rows, count, columns = blocks.shape
        values = blocks.transpose(1, 2).reshape(-1, rows * columns).float().contiguous()
        if importance is None:
            return Blocks(self.encoding.grid, values, values.new_ones(1, rows * columns))
        costs = in_blocks(importance[None], (1, columns)).view(count, columns)
        return Blocks(self.encoding.grid, values, costs.repeat(1, rows))

    def _candidate(
        self, bottom: torch.Tensor, top: torch.Tensor, shrink: torch.Tensor | float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the scale and the zero point that cover `shrink` times each block's range."""
        grid = self.encoding.grid
        if grid.symmetric:
            scale = self._symmetric_scale(torch.maximum(top, -bottom) * shrink)
            if self.encoding.negative:  # the extreme value goes to the grid's longer, negative side
                scale = torch.where(top > -bottom, -scale, scale)
            return scale, torch.zeros_like(scale)
        steps = grid.high - grid.low
        least_zero = self.encoding.least_zero
        # The grid must span the range, and reach the top from the least zero point too.
        covering = torch.maximum((top - bottom) / steps, top / (steps - least_zero))
        scale = storable(covering * shrink, self.encoding.precision)
        zero = (-bottom * shrink / scale).round().clamp(least_zero, steps)
        return scale, zero + grid.low

    def _symmetric_scale(self, peak: torch.Tensor) -> torch.Tensor:
        grid = self.encoding.grid
        precision = self.encoding.precision
        # MXFP4 takes the least power of two that keeps the peak under 7. Up to there, FP4's highest
        # level of 6 is within half of its spacing.
        if precision == "e8m0":
            exponent = (peak.clamp(min=2**-120) / 7).log2().floor().add(1)
            return exponent.exp2()
        # Integers reach one level further below zero than above, unless activations are rounded.
        uses_whole_range = grid.kind == "int" and not self.encoding.inputs
        reach = grid.high + 0.5 if uses_whole_range else grid.high
        return storable(peak / reach, precision)


@cache
def _shrinks(encoding: Encoding, columns: int, device: torch.device) -> torch.Tensor:
    """Returns the factors that a search tries on the scale that just covers a block.

    On an integer grid, they move the block's peak from the highest level to `beyond` steps past the
    grid's end, where it is clipped. Long blocks have further outliers, and gain from more of that.
    """
    grid = encoding.grid
    if encoding.precision == "e8m0":
        factors = torch.tensor([1.0, 0.5, 2.0])
    elif grid.kind == "float":
        factors = torch.linspace(0.8, 1.5, CANDIDATES)
    else:
        reach = grid.high + 0.5
        beyond = 2.5 if columns <= 256 else max(4, min(reach, 16))
        factors = reach / torch.linspace(grid.high, reach + beyond, CANDIDATES)
    return factors.to(device).view(-1, 1, 1, 1, 1)


def round_to(
    weight: torch.Tensor, encoding: Encoding, parts: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """Returns the nearest codes, given the other parts."""
    grid = encoding.grid
    has_kernel = weight.is_cpu and (grid.is_uniform or grid == FP8)
    if not has_kernel:
        return plain_codes(weight, encoding, parts)
    from stages.numerics.cpu import rounding

    steps = _steps(parts)
    absent = torch.zeros_like(steps)
    offsets = parts.get("offsets", absent)
    zeros = parts.get("zeros", absent).float()
    return rounding.codes(
        weight,
        blocks=torch.stack([offsets, steps, zeros]),
        block=encoding.block,
        limits=(encoding.lowest_level, grid.high),
        dtype=grid.code_dtype,
    )


def plain_codes(
    weight: torch.Tensor, encoding: Encoding, parts: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """Defines `round_to` in plain torch, for any grid and device."""
    dtype = encoding.grid.code_dtype
    codes = torch.empty(weight.shape, dtype=dtype, device=home_of(dtype, weight.device))
    per_block = {name: parts[name] for name in ("offsets", "zeros") if name in parts}
    per_block["steps"] = _steps(parts)
    for rows, per_weight in _by_rows(weight, encoding, per_block):
        exact = weight[rows].to(torch.float32, copy=True)
        if "offsets" in per_block:
            exact -= per_weight["offsets"]
        exact /= per_weight["steps"]
        if "zeros" in per_block:
            exact += per_weight["zeros"]
        if encoding.lowest_level != encoding.grid.low:
            exact.clamp_(min=encoding.lowest_level)
        encoding.grid.encode_(exact, codes[rows])
    return codes


def _steps(parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns each block's whole scale, fit to divide by."""
    if "global_scale" in parts:
        return nonzero(parts["scales"] * parts["global_scale"])
    return nonzero(parts["scales"])


def round_half_away(weight: torch.Tensor, encoding: Encoding, scales: torch.Tensor) -> torch.Tensor:
    """Returns integer codes with ties away from zero, as C's `round` has them.

    A scale of zero gives zeros.
    """
    almost_half = 0.5 - 2**-25  # a full half would carry the float just under a tie over it
    codes = torch.empty(weight.shape, dtype=torch.int8)
    divisors = torch.where(scales == 0, 1, scales)
    for rows, per_weight in _by_rows(weight, encoding, {"scales": divisors}):
        exact = weight[rows].to(torch.float32, copy=True).div_(per_weight["scales"])
        exact.add_(exact.sign(), alpha=almost_half)
        codes[rows] = exact.clamp_(encoding.grid.low, encoding.grid.high)  # the cast truncates
    return codes


def _by_rows(
    weight: torch.Tensor, encoding: Encoding, per_block: Mapping[str, torch.Tensor]
) -> Iterator[tuple[slice, dict[str, torch.Tensor]]]:
    """Yields runs of the weight's rows, each with its blocks' values spread over its weights."""
    height = encoding.block[0]
    for rows in row_chunks(weight, multiple=height or 1):
        row_blocks = slice(None)
        if height:
            row_blocks = slice(rows.start // height, rows.stop // height)
        per_weight = {}
        for name, values in per_block.items():
            per_weight[name] = spread(values[row_blocks], encoding.block, weight[rows].shape)
        yield rows, per_weight
