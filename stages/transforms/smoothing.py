"""SmoothQuant: moves the range of outlying activations from each norm into its readers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.models.model import whole_model_of
from stages.models.provenance import record
from stages.numerics.rounding import peak_of
from stages.passes.statistics import Peaks, Statistics

_LEAST_PEAK = 1e-5  # so that a channel of zeros has a logarithm
# The bounds of a channel's factor, as powers of two.
_LEAST_EXPONENT = -6
_MOST_EXPONENT = 10


def smooth(store: Store, ctx: Context, alpha: float) -> None:
    """Divides each norm's channels by factors, and multiplies the layers that read it by them.

    Which layers read which norm shows only when the model runs, so every tensor that might change
    waits for that.
    """
    table = whole_model_of(store).table
    layers = table.sizes.layers
    observed = Peaks(norms=True).plan(store, ctx)

    def checked() -> Statistics:
        result = observed.result()
        unsmoothed = sum(not result.norm_readers(layer) for layer in range(layers))
        if unsmoothed:
            ctx.warn(
                f"{unsmoothed} of {layers} layers were not smoothed: no norm of theirs is a plain "
                "factor that only linear layers read. Their activations are rounded as they are."
            )
        return result

    record(store, smoothed=True)
    statistics = Work("smooth", checked, observed)
    for layer in range(layers):
        weights = {}
        for info in table.by_layer[layer]:
            # `live` is unset for a tensor that transformers' model lacks. A vector may be a norm's.
            might_change = info.live and (info.is_linear or len(info.shape) == 1)
            if might_change:
                weights[info.weight] = store[info.weight]
        find_factors = partial(_factors, weights, statistics, layer, alpha)
        factors = Work("smooth", find_factors, statistics, *weights.values())
        for name, entry in weights.items():
            store[name] = entry.map(partial(_scaled, name), factors)


def _factors(
    weights: Mapping[str, Entry], statistics: Work[Statistics], layer: int, alpha: float
) -> dict[str, torch.Tensor]:
    """Returns a factor per channel, for each of the layer's tensors that changes."""
    factors: dict[str, torch.Tensor] = {}
    for norm, readers in statistics.result().norm_readers(layer).items():
        activation_peaks = statistics.result().absmax("output", layer, norm)
        reader_names = [f"{reader}.weight" for reader in readers]
        reader_weights = [weights[name] for name in reader_names]
        channel_factors = _powers_of_two(activation_peaks, reader_weights, alpha)
        factors[f"{norm}.weight"] = 1 / channel_factors
        factors[f"{norm}.bias"] = 1 / channel_factors
        for name in reader_names:
            factors[name] = channel_factors
    return factors


def _powers_of_two(
    activation_peaks: torch.Tensor, readers: Sequence[Entry], alpha: float
) -> torch.Tensor:
    """Returns each channel's activation^alpha / weight^(1 - alpha), as a power of two."""
    weight_peaks = torch.stack([peak_of(reader.read(), 0) for reader in readers]).amax(0)
    log_activations = activation_peaks.clamp(min=_LEAST_PEAK).log2()
    log_weights = weight_peaks.clamp(min=_LEAST_PEAK).log2()
    exponents = alpha * log_activations - (1 - alpha) * log_weights
    # A factor that all channels share smooths nothing. Taking out the median one keeps the values
    # well inside float16's range.
    centred = exponents - exponents.median()
    return centred.round().clamp(_LEAST_EXPONENT, _MOST_EXPONENT).exp2()


def _scaled(name: str, value: torch.Tensor, factors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if name not in factors:
        return value
    result = value * factors[name].to(value.dtype)
    if not peak_of(result).isfinite():
        raise UserError(
            "Smoothing makes a weight overflow float16. Use dtype=bfloat16, or a lower alpha."
        )
    return result
