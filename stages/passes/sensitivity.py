"""How much an error in each linear layer's output moves the model's predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Cost, Work
from stages.data.samples import Samples
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.products import fast_dtype
from stages.passes.footprint import output_moment_bytes, outputs_of
from stages.passes.gradient_sums import GradientSums
from stages.passes.layer_pass import Pass
from stages.passes.walk import Walk

if TYPE_CHECKING:
    from stages.passes.visits import BackVisit, EmbeddingVisit, HeadVisit


@dataclass(frozen=True)
class Sensitivity:
    """An error E in a weight costs a KL of about tr(G E H E') / 2 a token.

    G is the second moment of the gradients at the layer's outputs, and H that of its inputs.
    `gradient_sums.py` says how they are weighted and scaled, and what a run is.
    """

    # By layer. The embedding's is -1, and the head's comes after the last.
    parts: Mapping[int, Part]

    def output_moments(self, info: WeightInfo) -> torch.Tensor:
        """The diagonal blocks of G: [runs, length, length]."""
        return self._read(self._layer_of(info), f"{outputs_of(info)}.outputs")

    def input_costs(self, info: WeightInfo) -> torch.Tensor:
        """The cost [inputs] of a squared error in each column.

        It is what remains of H's diagonal when the solver makes up for each column's error in later
        columns: see `hessian.column_costs`.
        """
        return self._read(self._layer_of(info), f"{info.name}.inputs")

    def of_tokens(self, layer: int, infos: Sequence[WeightInfo], batch: int) -> torch.Tensor:
        """The squared length [tokens] of each token's gradient at some weights' outputs.

        Without `infos`, it is that at the whole layer's output. It is empty if none was kept.
        """
        names = [f"{info.name}.tokens{batch}" for info in infos]
        if not names:
            names = [f"stream.tokens{batch}"]
        squares = []
        for name in names:
            if name in self.parts[layer].tensors:
                squares.append(self._read(layer, name))
        if not squares:
            return torch.empty(0)
        return torch.stack(squares).sum(0)

    def _layer_of(self, info: WeightInfo) -> int:
        if info.layer is not None:
            return info.layer
        return max(self.parts) if info.kind == "head" else -1

    def _read(self, layer: int, name: str) -> torch.Tensor:
        return self.parts[layer].tensors[name].read()


@dataclass(frozen=True)
class Gradients(Pass):
    """Differentiates the model a layer at a time, from its predictions back.

    Its result is `Sensitivity`.
    """

    label = "sensitivity"
    kind = "sensitivities"

    def plan(self, store: Store, ctx: Context, samples: Samples | None = None) -> Work[Sensitivity]:
        model = model_of(store)
        if model.table.head is None:
            raise UserError(
                f"{model.folder} has no head, so it has no predictions to aim at. "
                "Use quant.effort=full."
            )
        return super().plan(store, ctx, samples)

    def product_dtype(self, device: torch.device) -> torch.dtype:
        return fast_dtype(device)

    def at_head(self, head: HeadVisit) -> None:
        info = head.walk.model.table.head
        assert info
        sums = GradientSums([[info]], head)
        head.run(gradients=sums.add)
        head.keep(sums.tensors())

    def backward(self, layer: BackVisit) -> None:
        table = layer.walk.model.table
        sets = [infos for infos in table.input_sets if infos[0].layer == layer.index]
        sums = GradientSums(sets, layer)
        for number in layer.inputs:
            sums.add_stream(number, layer.gradients[number])
        layer.run(gradients=sums.add)
        layer.keep(sums.tensors())

    def at_embedding(self, embedding: EmbeddingVisit) -> None:
        info = embedding.walk.model.table.embedding
        sums = GradientSums([[info]], embedding)
        for ids, gradients in embedding.lookups():
            sums.add_lookups(info, ids, gradients)
        embedding.keep(sums.tensors())

    def cost(self, walk: Walk) -> Cost:
        return replace(super().cost(walk), cached=partial(_cached_bytes, walk))

    def result(self, walk: Walk) -> Sensitivity:
        parts = {}
        for step in walk.steps:
            for part in walk.parts_of(step):
                parts[step.layer] = part
        return Sensitivity(parts)


def _cached_bytes(walk: Walk) -> int:
    table = walk.model.table
    total = output_moment_bytes(table.fused_sets)
    for info in table.weights:
        total += 4 * sum(info.shape)  # a cost for each input and output
        if info.kind == "linear":
            total += 4 * walk.samples.all_tokens  # a gradient's length for each token
    return total
