"""Whether stored weights are a rounding or a solution of the source's, within what their encodings explain."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from pipeline.entry import Entry
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.grids import FP8, IQ4, nonzero
from stages.numerics.quantized import Quantized, Rearranged, for_each_weight, steps_and_offsets
from stages.numerics.vectors import VectorGrid
from stages.sources.weights import in_row_blocks

BANDS = 16  # a weight is judged in this many bands of rows, and of columns, so that one rank's share stands out
# A solver moves weights to make up for the errors of other columns and of earlier layers.
SOLVER_NOISES = 8  # how far, in multiples of the model's coarsest rounding noise
SOLVER_SHARE = 0.7  # and at most this share of a band's size: a misplaced band is off by 1.4 of it


@dataclass(frozen=True)
class _Fit:
    """Of one quantized weight. Sizes are relative to the source's."""

    is_nearest: bool  # every value is as near as rounding leaves it
    noise: float  # that rounding to its steps causes
    excess: float  # of the error over half a step, in the worst band
    gain: float  # the factor between the whole and the source's, as near to 1 as the errors allow
    turn: float  # the tangent of the angle between the two


def weight_problems(
    store: Store, source: Store, readers: Mapping[WeightInfo, list[WeightInfo]], solved: bool
) -> Iterator[str]:
    """`readers` are the weights that smoothing may have moved a norm's factors into."""
    factors, fits = _smoothing_factors(store, source, readers), []
    for info in model_of(source).table.weights:
        own, wanted, factor = (
            store[info.weight],
            source[info.weight],
            factors.get(info.weight, torch.ones(())),
        )
        pairs = (
            [(each, forth(wanted)) for each, forth in own.tensors.values()]
            if isinstance(own, Rearranged)
            else []
        )
        factor = torch.ones(()) if pairs else factor
        for entry, expected in pairs or [(own, wanted)]:
            if isinstance(entry, Quantized):
                fits.append((info, _fit(entry, expected.read().float(), factor)))
            elif not _is_copy(entry.reshape(*expected.shape), expected, factor):
                yield f"{info.weight} is not the source's tensor, rounded."
    coarsest = max((fit.noise for _, fit in fits), default=0)
    for info, fit in fits:
        # A solver shrinks a weight whose inputs have become noisy, but turns it too. A wrong scale does not.
        growth = min(0.15, 0.03 + coarsest)
        is_scaled = (
            not 1 - max(growth, 0.03 + fit.turn / 2 if solved else 0) <= fit.gain <= 1 + growth
        )
        is_solution = solved and fit.excess <= min(SOLVER_SHARE, SOLVER_NOISES * coarsest)
        if is_scaled or not (fit.is_nearest or is_solution):
            yield f"{info.weight} is not the source's tensor, rounded."


def _smoothing_factors(
    store: Store, source: Store, readers: Mapping[WeightInfo, list[WeightInfo]]
) -> dict[str, torch.Tensor]:
    """Powers of two, by channel. NaN where a norm's weight is zero, so that nothing can be known."""
    factors: dict[str, torch.Tensor] = {}
    for norm, infos in readers.items():
        before, after = source[norm.weight].read().float(), store[norm.weight].read().float()
        each = (before / after).abs().clamp(2**-6, 2**10).log2().round().exp2()
        factors |= {norm.weight: 1 / each, norm.bias: 1 / each} | {
            info.weight: each for info in infos
        }
    return factors


def _expected(source: torch.Tensor, factor: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    return torch.where(factor.isnan(), stored, source * factor)


def _is_copy(entry: Entry, source: Entry, factor: torch.Tensor) -> bool:
    if not entry.dtype.is_floating_point or not entry.nbytes:
        return torch.equal(entry.read(), source.read())
    blocks = [in_row_blocks(each) if len(each.shape) == 2 else [each] for each in (entry, source)]
    limits = torch.finfo(entry.dtype)
    pairs = (
        (own.read().float(), expected.read().float()) for own, expected in zip(*blocks, strict=True)
    )
    return all(
        torch.allclose(own, _expected(expected, factor, own), limits.eps, limits.eps * limits.tiny)
        for own, expected in pairs
    )


def _fit(weight: Quantized, source: torch.Tensor, factor: torch.Tensor) -> _Fit:
    stored = weight.read()
    wanted = _expected(source, factor, stored)
    halves, squares = _half_steps(weight, wanted).square_(), wanted.square()
    errors, size = (stored - wanted).square_(), squares.sum().clamp(min=1e-30)

    def bands(values: torch.Tensor) -> torch.Tensor:
        return torch.stack([band.sum() for axis in (0, 1) for band in values.chunk(BANDS, axis)])

    beyond = bands(errors - halves)
    # Errors bias the slope of either on the other towards zero, so the true gain lies between the two estimates.
    product = (stored * wanted).sum()
    low, high = float(product / size), float(stored.square().sum() / product.clamp(min=1e-30))
    return _Fit(
        is_nearest=bool(
            (beyond - bands(squares) * 2**-14).max() <= 0
        ),  # scales may be rounded to bfloat16 afterwards
        noise=float((halves.sum() / 3 / size).sqrt()) if wanted.any() else 0.0,
        excess=float((beyond.clamp(min=0) / bands(squares).clamp(min=size / 1e4)).max().sqrt()),
        gain=min(max(1.0, low), high) if stored.any() and wanted.any() else 1.0,
        turn=max(high / low - 1, 0) ** 0.5 if low > 0 else 0.0,
    )


def _half_steps(weight: Quantized, values: torch.Tensor) -> torch.Tensor:
    """Half the distance between the grid's points around each value."""
    grid, parts = (
        weight.encoding.grid,
        {name: part.read() for name, part in weight.parts.items() if name != "codes"},
    )
    steps = for_each_weight(
        weight.encoding, parts, nonzero(steps_and_offsets(parts)[0]), weight.shape
    ).abs()
    if isinstance(grid, VectorGrid):  # whose tables lack most combinations of their magnitudes
        return 0.8 * (grid.magnitudes[1] - grid.magnitudes[0]) * steps.expand_as(values)
    if grid == IQ4:  # whose levels are from 11 to 24 apart
        return 5.5 * steps + values.abs() / 20
    if grid.is_uniform:
        # The largest value may lie a whole step past the grid's shorter side.
        is_lopsided = grid.kind == "int" and grid.symmetric
        return steps * torch.where(values.abs() > steps * grid.high, 1 if is_lopsided else 0.5, 0.5)
    digits, finest = (3, 2**-9) if grid == FP8 else (1, 2**-1)
    return torch.maximum(values.abs() / 2**digits, steps * finest) / 2
