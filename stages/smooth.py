"""The smooth stage: SmoothQuant."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import Context, Entry, Stage, Store, UserError
from pipeline.entry import Work
from pipeline.lazy import torch
from stages.models.model import whole_model_of
from stages.models.spec import NORM_READERS, Module
from stages.models.statistics import Statistics, statistics
from stages.numerics.rounding import peak_of


@dataclass(frozen=True)
class Smooth(Stage):
    """Moves the range of outlying activations out of each norm and into the layers that read it.

    The factors are powers of two, so the float model computes what it did, even in bfloat16.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise UserError(f"Smoothing needs an alpha from 0 to 1, not {self.alpha}.")

    def run(self, store: Store, ctx: Context) -> None:
        spec, observed = whole_model_of(store).spec, statistics(store, ctx)
        for layer in range(spec.layers):
            for role, roles in NORM_READERS.items():
                norm, readers = Module(role, layer), [m.weight for m in spec.modules_of(layer) if m.role in roles]
                factors = self._factors(norm, [store[name] for name in readers], observed)
                for name in spec.tensors_of(norm):
                    store[name] = store[name].map(lambda value, by: _scaled(value, 1 / by), factors)
                for name in readers:
                    store[name] = store[name].map(_scaled, factors)

    def _factors(self, norm: Module, readers: list[Entry], observed: Work[Statistics]) -> Work[torch.Tensor]:
        def compute() -> torch.Tensor:
            activations = observed.result().absmax("output", norm)
            weights = torch.stack([peak_of(reader.read(), 0) for reader in readers]).amax(0)
            exponents = (
                self.alpha * activations.clamp(min=1e-5).log2() - (1 - self.alpha) * weights.clamp(min=1e-5).log2()
            )
            # A factor on all channels changes nothing; without it, values stay well inside float16's range.
            return (exponents - exponents.median()).round().clamp(-6, 10).exp2()

        return Work("smooth", compute, observed, *readers)


def _scaled(value: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    result = value * factors.to(value.dtype)
    if not peak_of(result).isfinite():
        raise UserError("Smoothing makes a weight overflow float16. Use dtype=bfloat16, or a lower alpha.")
    return result
