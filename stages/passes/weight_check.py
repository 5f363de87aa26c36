"""Whether stored weights are a rounding or a solution of the source's.

A *step* is the distance between the grid's points around a value, so rounding to the nearest leaves
an error of at most half a step. A *band* is one of BANDS slices of a weight's rows, or of its
columns.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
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

# Errors are summed by band, so that a fault in one tensor-parallel rank's share stands out.
BANDS = 16
# A solver moves weights to make up for the errors of other columns and of earlier layers.
SOLVER_NOISES = 8  # how far, in multiples of the model's coarsest rounding noise
SOLVER_SHARE = 0.7  # and at most this share of a band's norm: a misplaced band is off by sqrt(2)
GAIN_SLACK = 0.03  # how far a weight's overall scale may be off, besides what the noise explains
MOST_GROWTH = 0.15  # and how much it may have grown, whatever the noise


@dataclass(frozen=True)
class _Fit:
    """How a quantized weight fits the source's. Sizes are relative to the source's."""

    is_nearest: bool  # in no band do the squared errors exceed the squared half steps, in sum
    noise: float  # the RMS error to expect of rounding, which is uniform within half a step
    excess: float  # the root of sum(error^2 - half step^2) / sum(source^2), in the worst band
    gain: float  # the factor from the source's to this weight, as near to 1 as the errors allow
    turn: float  # the tangent of the angle between the two


def weight_problems(
    store: Store, source: Store, readers: Mapping[WeightInfo, list[WeightInfo]], solved: bool
) -> Iterator[str]:
    """Yields a sentence for each weight that is further off than its encoding explains.

    `readers` has, for each norm, the weights that smoothing may have moved its factors into.
    `solved` says that a solver chose the weights.
    """
    factors = _smoothing_factors(store, source, readers)
    fits = []
    for info in model_of(source).table.weights:
        stored = store[info.weight]
        original = source[info.weight]
        if isinstance(stored, Rearranged) and stored.tensors:
            pairs = [(entry, rearrange(original)) for entry, rearrange in stored.tensors.values()]
            factor = torch.ones(())
        else:
            pairs = [(stored, original)]
            factor = factors.get(info.weight, torch.ones(()))
        for entry, expected in pairs:
            if isinstance(entry, Quantized):
                fits.append((info, _fit(entry, expected.read().float(), factor)))
            elif not _is_copy(entry.reshape(*expected.shape), expected, factor):
                yield f"{info.weight} is not the source's tensor, rounded."

    coarsest = max((fit.noise for _, fit in fits), default=0)
    for info, fit in fits:
        if not _is_explained(fit, coarsest, solved):
            yield f"{info.weight} is not the source's tensor, rounded."


def _is_explained(fit: _Fit, coarsest: float, solved: bool) -> bool:
    """Whether rounding or the solver explains a fit. `coarsest` is the model's largest noise."""
    growth = min(MOST_GROWTH, GAIN_SLACK + coarsest)
    shrinkage = growth
    if solved:
        # A solver shrinks a weight whose inputs have become noisy, but then changes its direction
        # too. A wrong scale leaves the direction alone.
        shrinkage = max(growth, GAIN_SLACK + fit.turn / 2)
    has_right_scale = 1 - shrinkage <= fit.gain <= 1 + growth
    is_solution = solved and fit.excess <= min(SOLVER_SHARE, SOLVER_NOISES * coarsest)
    return has_right_scale and (fit.is_nearest or is_solution)


def _smoothing_factors(
    store: Store, source: Store, readers: Mapping[WeightInfo, list[WeightInfo]]
) -> dict[str, torch.Tensor]:
    """The power of two by which smoothing has multiplied each channel, by tensor name.

    It is NaN where a norm's weight is zero, so that nothing can be known.
    """
    factors: dict[str, torch.Tensor] = {}
    for norm, infos in readers.items():
        before = source[norm.weight].read().float()
        after = store[norm.weight].read().float()
        ratios = (before / after).abs().clamp(2**-6, 2**10)  # as transforms/smoothing.py does
        powers = ratios.log2().round().exp2()
        factors[norm.weight] = 1 / powers
        factors[norm.bias] = 1 / powers
        for info in infos:
            factors[info.weight] = powers
    return factors


def _expected(source: torch.Tensor, factor: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """The source's values after smoothing, and the stored ones where the factor is unknown."""
    return torch.where(factor.isnan(), stored, source * factor)


def _is_copy(entry: Entry, source: Entry, factor: torch.Tensor) -> bool:
    """Whether a tensor that is not quantized is the source's, as nearly as its dtype allows."""
    if not entry.dtype.is_floating_point or not entry.nbytes:
        return torch.equal(entry.read(), source.read())
    limits = torch.finfo(entry.dtype)
    for block, source_block in zip(_blocks_of(entry), _blocks_of(source), strict=True):
        stored = block.read().float()
        expected = _expected(source_block.read().float(), factor, stored)
        if not torch.allclose(stored, expected, rtol=limits.eps, atol=limits.eps * limits.tiny):
            return False
    return True


def _blocks_of(entry: Entry) -> Iterable[Entry]:
    return in_row_blocks(entry) if len(entry.shape) == 2 else [entry]


def _band_sums(values: torch.Tensor) -> torch.Tensor:
    """The sum of each band of rows, and then of each band of columns."""
    bands = [*values.chunk(BANDS, 0), *values.chunk(BANDS, 1)]
    return torch.stack([band.sum() for band in bands])


def _fit(weight: Quantized, source: torch.Tensor, factor: torch.Tensor) -> _Fit:
    stored = weight.read()
    wanted = _expected(source, factor, stored)
    squared_halves = _half_steps(weight, wanted).square_()
    squares = wanted.square()
    squared_errors = (stored - wanted).square_()
    size = squares.sum().clamp(min=1e-30)

    band_sizes = _band_sums(squares)
    beyond = _band_sums(squared_errors - squared_halves)
    allowance = band_sizes * 2**-14  # scales may be rounded to bfloat16 afterwards
    is_nearest = bool((beyond - allowance).max() <= 0)
    excesses = beyond.clamp(min=0) / band_sizes.clamp(min=size / 1e4)
    excess = float(excesses.max().sqrt())

    # Errors bias the slope of either tensor on the other towards zero, so the true gain lies
    # between the two estimates.
    product = (stored * wanted).sum()
    low = float(product / size)
    high = float(stored.square().sum() / product.clamp(min=1e-30))
    noise = 0.0
    gain = 1.0
    turn = 0.0
    if wanted.any():
        noise = float((squared_halves.sum() / 3 / size).sqrt())
        if stored.any():
            gain = min(max(1.0, low), high)
    if low > 0:
        turn = max(high / low - 1, 0) ** 0.5
    return _Fit(is_nearest=is_nearest, noise=noise, excess=excess, gain=gain, turn=turn)


def _half_steps(weight: Quantized, values: torch.Tensor) -> torch.Tensor:
    """Half the distance between the grid's points around each value."""
    grid = weight.encoding.grid
    parts = {name: part.read() for name, part in weight.parts.items() if name != "codes"}
    group_steps, _ = steps_and_offsets(parts)
    steps = for_each_weight(weight.encoding, parts, nonzero(group_steps), weight.shape).abs()
    if isinstance(grid, VectorGrid):  # whose tables lack most combinations of their magnitudes
        return 0.8 * (grid.magnitudes[1] - grid.magnitudes[0]) * steps.expand_as(values)
    if grid == IQ4:  # whose levels are from 11 to 24 apart
        # The gaps widen away from zero. This line roughly follows half of the gap at each value.
        return 5.5 * steps + values.abs() / 20
    if grid.is_uniform:
        # The largest value may lie a whole step past the grid's shorter side.
        is_lopsided = grid.kind == "int" and grid.symmetric
        past_the_end = 1 if is_lopsided else 0.5
        return steps * torch.where(values.abs() > steps * grid.high, past_the_end, 0.5)
    # The others are floats, whose points are further apart the larger they are.
    mantissa_bits = 3 if grid == FP8 else 1
    finest = 2**-9 if grid == FP8 else 2**-1
    return torch.maximum(values.abs() / 2**mantissa_bits, steps * finest) / 2
