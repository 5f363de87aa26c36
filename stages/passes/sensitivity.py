"""How much an error in each linear layer's output moves the model's predictions: the result, and the request for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.precision import repeatable_gradients
from pipeline.store import Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.models.model import whole_model_of
from stages.models.table import WeightInfo
from stages.passes.duration import Duration
from stages.passes.footprint import Footprint, outputs_of, run_length


@dataclass(frozen=True)
class Sensitivity:
    """An error E in a weight costs a KL of about tr(G E H E') / 2 a token.

    G is the second moment of the gradients at the layer's outputs, and H that of its inputs.
    """

    parts: Sequence[Part]  # one for each layer, and one for the embedding and the head

    def output_moments(self, info: WeightInfo) -> torch.Tensor:
        """The diagonal blocks of G: [runs, length, length]."""
        return self._read(info.layer, f"{outputs_of(info)}.outputs")

    def input_costs(self, info: WeightInfo) -> torch.Tensor:
        """[inputs]: what is left of H's diagonal for a solver, which makes up for each column in later ones."""
        return self._read(info.layer, f"{info.name}.inputs")

    def of_tokens(self, layer: int, infos: Sequence[WeightInfo], batch: int) -> torch.Tensor:
        """[tokens]: the squared length of the gradient at some layers' outputs or, without any, at the layer's."""
        names = [f"{info.name}.tokens{batch}" for info in infos] or [f"stream.tokens{batch}"]
        found = [self._read(layer, name) for name in names if name in self.parts[layer].tensors]
        return torch.stack(found).sum(0) if found else torch.empty(0)

    def _read(self, layer: int | None, name: str) -> torch.Tensor:
        return self.parts[-1 if layer is None else layer].tensors[name].read()


def sensitivity(store: Store, ctx: Context) -> Work[Sensitivity]:
    model, samples = whole_model_of(store), SAMPLES.require(store)
    sizes = model.table.sizes
    if model.table.head is None:
        raise UserError(f"{model.folder} has no head, so it has no predictions to aim at. Use quant.effort=full.")

    def measure() -> Sensitivity:
        with ctx.cached_result("sensitivities", samples.digest()) as cached:
            parts = [cached.get(str(index)) for index in range(sizes.layers + 1)]
            if not all(parts):
                from stages.passes.gradients import measure_gradients

                with repeatable_gradients(ctx.device):
                    measure_gradients(store, ctx, cached, parts)
        return Sensitivity([part for part in parts if part])

    def cached_bytes() -> int:
        distinct = {outputs_of(info): info for members in model.table.fused_sets for info in members}
        kept = sum(4 * info.shape[0] * run_length(info) for info in distinct.values())
        for info in model.table.weights:  # a cost for each input, and a gradient for each token
            kept += 4 * (sum(info.shape) + samples.most_tokens * (info.kind == "linear"))
        return kept

    needs = Footprint(ctx, model, samples).sensitivity()
    needs |= {"cached": cached_bytes, "seconds": Duration(ctx, model, samples).sensitivity}
    return Work("sensitivity", measure, samples.drawn, *store.values(), key=ctx.outline, **needs)
