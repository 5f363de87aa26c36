"""SmoothQuant: moves the range of outlying activations out of each norm and into the layers that read it."""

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


def smooth(store: Store, ctx: Context, alpha: float) -> None:
    """Which layers read which norm shows only when the model runs, so every tensor that might change waits for that."""
    table, observed = whole_model_of(store).table, Peaks(norms=True).plan(store, ctx)

    def checked() -> Statistics:
        found, count = observed.result(), table.sizes.layers
        if left := sum(not found.norm_readers(layer) for layer in range(count)):
            ctx.warn(
                f"{left} of {count} layers were not smoothed: no norm of theirs is a plain factor that only linear "
                "layers read. Their activations are rounded as they are."
            )
        return found

    record(store, smoothed=True)
    found = Work("smooth", checked, observed)
    for layer in range(table.sizes.layers):
        infos = [
            info
            for info in table.by_layer[layer]
            if info.live and (info.is_linear or len(info.shape) == 1)
        ]
        weights = {info.weight: store[info.weight] for info in infos}
        factors = Work(
            "smooth", partial(_factors, weights, found, layer, alpha), found, *weights.values()
        )
        store |= {
            name: entry.map(partial(_scaled, name), factors) for name, entry in weights.items()
        }


def _factors(
    weights: Mapping[str, Entry], found: Work[Statistics], layer: int, alpha: float
) -> dict[str, torch.Tensor]:
    """For each tensor that changes, a factor per channel."""
    factors: dict[str, torch.Tensor] = {}
    for norm, readers in found.result().norm_readers(layer).items():
        activations = found.result().absmax("output", layer, norm)
        each = _powers_of_two(activations, [weights[f"{name}.weight"] for name in readers], alpha)
        factors |= {f"{norm}.weight": 1 / each, f"{norm}.bias": 1 / each}
        factors |= {f"{name}.weight": each for name in readers}
    return factors


def _powers_of_two(
    activations: torch.Tensor, readers: Sequence[Entry], alpha: float
) -> torch.Tensor:
    weights = torch.stack([peak_of(reader.read(), 0) for reader in readers]).amax(0)
    exponents = (
        alpha * activations.clamp(min=1e-5).log2() - (1 - alpha) * weights.clamp(min=1e-5).log2()
    )
    # A factor on all channels changes nothing; without it, values stay well inside float16's range.
    return (exponents - exponents.median()).round().clamp(-6, 10).exp2()


def _scaled(name: str, value: torch.Tensor, factors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if name not in factors:
        return value
    result = value * factors[name].to(value.dtype)
    if not peak_of(result).isfinite():
        raise UserError(
            "Smoothing makes a weight overflow float16. Use dtype=bfloat16, or a lower alpha."
        )
    return result
