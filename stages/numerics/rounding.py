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
CANDIDATES = 13


def row_chunks(matrix: torch.Tensor, multiple: int = 1, on_cpu: int = CHUNK) -> Iterator[slice]:
    """Runs of a multiple of that many rows, with about as many elements as suit the device."""
    budget = on_cpu if matrix.is_cpu else GPU_CHUNK
    step = max(1, budget // (matrix.shape[1] * multiple)) * multiple
    return (slice(first, first + step) for first in range(0, len(matrix), step))


def peak_of(values: torch.Tensor, *axes: int) -> torch.Tensor:
    """The largest magnitude, as float32."""
    if values.dtype in (torch.bfloat16, torch.float16) and values.numel() <= CHUNK << 3:
        # Without their sign, floats are in the order of their bits, and integers are compared faster.
        return (values.view(torch.int16) & 0x7FFF).amax(axes).view(values.dtype).float()
    return torch.maximum(values.amax(axes), -values.amin(axes)).float().abs()


def max_among(parts: Sequence[Mapping[str, torch.Tensor]], names: Sequence[str]) -> torch.Tensor:
    """The largest magnitude in the named parts of some weights."""
    return torch.stack([each[name].abs().max() for each in parts for name in names]).max()


def storable(scales: torch.Tensor, precision: Precision) -> torch.Tensor:
    """The nearest values above zero that `precision` holds, as float32."""
    if precision == "e4m3":
        return FP8.snap_(scales.clamp(min=2**-9))
    if precision == "e8m0":
        return scales.clamp(min=2**-126).log2().round().exp2()
    if precision == "portable":  # bfloat16's digits within float16's range, so that both hold it
        return (scales.bfloat16().float() * 2**24).ceil().clamp(min=1) / 2**24
    dtype = getattr(torch, precision)
    return scales.clamp(min=2**-24 if precision == "float16" else 2**-100).to(dtype).float()


def global_scale(encoding: Encoding, peak: torch.Tensor) -> torch.Tensor:
    """NVFP4's scale of scales. As a power of two it is exact in formats that store its reciprocal, too."""
    if not encoding.has_global_scale:
        return peak.new_ones(1)
    return (peak.clamp(min=2**-60) / (FP4.high * FP8.high)).log2().ceil().exp2().reshape(1)


@dataclass(frozen=True)
class Rounding:
    encoding: Encoding
    search: bool = False  # try several scales per block, and keep the one with the least error

    def fit(
        self,
        weight: torch.Tensor,
        peak: torch.Tensor | None = None,
        importance: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[parameters, row blocks, column blocks], as float32. Zero points are signed levels.

        `peak` is the largest magnitude in the layer's fused set, for encodings that share it. `importance` [K]
        weighs each column's squared error.
        """
        fitted = self._unchecked(weight, peak, importance)
        self.check([dict(zip(self.encoding.parameters, fitted, strict=True))])
        return fitted

    def check(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> None:
        """Refuses weights whose scales cannot be stored."""
        if (
            self.encoding.precision in ("portable", "float16")
            and max_among(parts, ["scales"]) > 65504
        ):
            raise UserError(
                "A weight is too large for a 16-bit scale. Use quant.scale_precision=float32."
            )

    def _unchecked(
        self, weight: torch.Tensor, peak: torch.Tensor | None, importance: torch.Tensor | None
    ) -> torch.Tensor:
        encoding = self.encoding
        outer = (
            global_scale(encoding, peak)
            if peak is not None and encoding.precision == "e4m3"
            else None
        )
        if peak is not None and encoding.block == (0, 0):
            weight = peak.reshape(1, 1)
        fitted = []
        for rows in (
            row_chunks(weight, encoding.block[0] or 1, SEARCH_CHUNK)
            if self.search
            else [slice(None)]
        ):
            blocks = in_blocks(weight[rows], encoding.block)
            fitted.append(self._fit(blocks if outer is None else blocks / outer, importance))
        return torch.cat(fitted, 1)[: len(encoding.parameters)]

    def parts(
        self, weight: torch.Tensor, peak: torch.Tensor, importance: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """All but the codes. The caller checks them, many at a time, as that waits for the device."""
        layout = self.encoding.layout(weight.shape)
        fitted = zip(
            self.encoding.parameters, self._unchecked(weight, peak, importance), strict=True
        )
        shared = (
            {"global_scale": global_scale(self.encoding, peak)} if "global_scale" in layout else {}
        )
        return {name: values.to(layout[name][1]) for name, values in fitted} | shared

    def _fit(self, blocks: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
        grid = self.encoding.grid
        if not self.search and grid.symmetric and not self.encoding.negative:
            return self._symmetric_scale(peak_of(blocks, 1, 3))[None]
        top = blocks.amax((1, 3), keepdim=True).float().clamp(min=0)
        bottom = blocks.amin((1, 3), keepdim=True).float().clamp(max=0)
        if not self.search or self.encoding.block == (0, 0):
            return torch.stack(self._candidate(bottom, top, 1.0))[:, :, 0, :, 0]
        shrinks = _shrinks(self.encoding, blocks.shape[3], blocks.device)
        scales, zeros = self._candidate(bottom, top, shrinks)
        scales, zeros = scales.flatten(1), zeros.flatten(1)
        candidates = torch.stack([scales, -scales * zeros], 1)
        best = self._blocks(blocks, importance).least_error(candidates)[None]
        return torch.cat([scales.gather(0, best), zeros.gather(0, best)]).view(2, len(blocks), -1)

    def _blocks(self, blocks: torch.Tensor, importance: torch.Tensor | None) -> Blocks:
        """From [row blocks, rows, column blocks, columns]."""
        _, rows, count, columns = blocks.shape
        values = blocks.transpose(1, 2).reshape(-1, rows * columns).float().contiguous()
        if importance is None:
            return Blocks(self.encoding.grid, values, values.new_ones(1, rows * columns))
        costs = in_blocks(importance[None], (1, columns)).view(count, columns)
        return Blocks(self.encoding.grid, values, costs.repeat(1, rows))

    def _candidate(
        self, bottom: torch.Tensor, top: torch.Tensor, shrink: torch.Tensor | float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        grid, precision = self.encoding.grid, self.encoding.precision
        if grid.symmetric:
            scale = self._symmetric_scale(torch.maximum(top, -bottom) * shrink)
            if self.encoding.negative:
                scale = torch.where(top > -bottom, -scale, scale)
            return scale, torch.zeros_like(scale)
        steps, least = grid.high - grid.low, self.encoding.least_zero
        scale = storable(
            torch.maximum((top - bottom) / steps, top / (steps - least)) * shrink, precision
        )
        zero = (-bottom * shrink / scale).round().clamp(least, steps)
        return scale, zero + grid.low

    def _symmetric_scale(self, peak: torch.Tensor) -> torch.Tensor:
        grid, precision = self.encoding.grid, self.encoding.precision
        if precision == "e8m0":  # the smallest power of two that keeps the peak under 7
            return (peak.clamp(min=2**-120) / 7).log2().floor().add(1).exp2()
        both_sides = grid.kind == "int" and not self.encoding.inputs
        return storable(peak / (grid.high + 0.5 if both_sides else grid.high), precision)


@cache
def _shrinks(encoding: Encoding, columns: int, device: torch.device) -> torch.Tensor:
    """Factors on the scale that just covers a block. Long blocks have further outliers, and gain from more."""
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
    """The nearest codes, given the other parts."""
    grid = encoding.grid
    if not (weight.is_cpu and (grid.is_uniform or grid == FP8)):
        return plain_codes(weight, encoding, parts)
    from stages.numerics.cpu import rounding

    steps = _steps(parts)
    absent = torch.zeros_like(steps)
    blocks = torch.stack([parts.get("offsets", absent), steps, parts.get("zeros", absent).float()])
    return rounding.codes(
        weight, blocks, encoding.block, (encoding.lowest_level, grid.high), grid.code_dtype
    )


def plain_codes(
    weight: torch.Tensor, encoding: Encoding, parts: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """As `round_to`, for any grid and device."""
    dtype = encoding.grid.code_dtype
    codes = torch.empty(weight.shape, dtype=dtype, device=home_of(dtype, weight.device))
    blocks = {name: parts[name] for name in ("offsets", "zeros") if name in parts} | {
        "steps": _steps(parts)
    }
    for rows, spread_out in _by_rows(weight, encoding, blocks):
        exact = weight[rows].to(torch.float32, copy=True)
        if "offsets" in blocks:
            exact -= spread_out["offsets"]
        exact /= spread_out["steps"]
        if "zeros" in blocks:
            exact += spread_out["zeros"]
        if encoding.lowest_level != encoding.grid.low:
            exact.clamp_(min=encoding.lowest_level)
        encoding.grid.encode_(exact, codes[rows])
    return codes


def _steps(parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return nonzero(
        parts["scales"] * parts["global_scale"] if "global_scale" in parts else parts["scales"]
    )


def round_half_away(weight: torch.Tensor, encoding: Encoding, scales: torch.Tensor) -> torch.Tensor:
    """Integer codes with ties away from zero, as C's `round` has them. A scale of zero gives zeros."""
    codes = torch.empty(weight.shape, dtype=torch.int8)
    for rows, each in _by_rows(weight, encoding, {"scales": torch.where(scales == 0, 1, scales)}):
        exact = weight[rows].to(torch.float32, copy=True).div_(each["scales"])
        exact.add_(
            exact.sign(), alpha=0.5 - 2**-25
        )  # a full half would carry the float just under a tie over it
        codes[rows] = exact.clamp_(encoding.grid.low, encoding.grid.high)  # the cast truncates
    return codes


def _by_rows(
    weight: torch.Tensor, encoding: Encoding, blocks: Mapping[str, torch.Tensor]
) -> Iterator[tuple[slice, dict[str, torch.Tensor]]]:
    height = encoding.block[0]
    for rows in row_chunks(weight, height or 1):
        mine = slice(rows.start // height, rows.stop // height) if height else slice(None)
        yield (
            rows,
            {
                name: spread(each[mine], encoding.block, weight[rows].shape)
                for name, each in blocks.items()
            },
        )
