"""The moments from which a sensitivity is made, while gradients go back through one layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pipeline.lazy import torch
from stages.models.table import WeightInfo
from stages.numerics.hessian import column_costs
from stages.numerics.products import add_gram, evened, mirrored
from stages.passes.footprint import outputs_of, run_length, sensitivity_sums
from stages.runtime.calls import GradientCall

if TYPE_CHECKING:
    from stages.passes.visits import Visit

INPUT_DAMPING = (
    0.2  # of each input's own moment, as other text leaves a solver less to make up errors with
)


class GradientSums:
    """G for each weight, and H for each set. A token counts in either by its squared length in the other."""

    def __init__(self, sets: Sequence[Sequence[WeightInfo]], visit: Visit) -> None:
        runner = visit.runner
        self._sets, self._walk = sets, visit.walk
        self._dtype, self._device = runner.dtype, runner.budget.device
        zeros = partial(torch.zeros, device=runner.budget.home_for_sums(sensitivity_sums(sets)))
        self._outputs, self._inputs = dict[str, torch.Tensor](), dict[WeightInfo, torch.Tensor]()
        for infos in sets:
            first = infos[0]
            for name, info in {outputs_of(info): info for info in infos}.items():
                self._outputs[name] = zeros(info.shape[0] // (size := run_length(info)), size, size)
            # A fused set's first member stands for all, and a layer's experts add to one H.
            adding = [
                info for info in infos if info is first or (info.expert and info.part == first.part)
            ]
            self._inputs |= dict.fromkeys(adding, zeros(first.shape[1], first.shape[1]))
        self._of_tokens: dict[str, torch.Tensor] = {}

    def add_stream(self, batch: int, gradients: torch.Tensor) -> None:
        """Of those at the layer's output."""
        self._of_tokens[f"stream.tokens{batch}"] = gradients.square().sum(-1).flatten().cpu()

    def add(self, call: GradientCall) -> None:
        info, inputs, gradients = call.info, call.inputs, call.gradients
        if outputs_of(info) not in self._outputs:
            return
        lengths, total = gradients.norm(dim=-1, keepdim=True), self._outputs[outputs_of(info)]
        if info.kind == "linear":
            self._of_tokens[f"{info.name}.tokens{call.batch}"] = lengths.square().flatten().cpu()
        if info in self._inputs:
            add_gram(self._inputs[info], evened(inputs * lengths), self._dtype)
        if total.shape[1] == 1:
            total += (inputs.square().sum(-1) @ gradients.square()).view_as(total).to(total.device)
            return
        weighted = evened(gradients * inputs.norm(dim=-1, keepdim=True))
        for moments, run in zip(total, weighted.chunk(len(total), 1), strict=True):
            add_gram(moments, run, self._dtype)

    def add_lookups(self, info: WeightInfo, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        """An embedding is a linear layer turned round: a token picks a row, and the gradient runs along it."""
        add_gram(self._inputs[info], evened(gradients), self._dtype)
        total = self._outputs[info.name].view(-1)
        # A GPU would add a token's occurrences in any order.
        by_token = torch.zeros(len(total)).index_add_(0, ids, gradients.square().sum(-1).cpu())
        total += by_token.to(total.device)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Over all processes."""
        peers, tokens = self._walk.ctx.peers, self._walk.samples.tokens
        found = self._walk.combined(self._of_tokens)
        for members in self._sets:
            moments = mirrored(peers.reduce(self._inputs[members[0]]))
            moments /= moments.trace().clamp(min=1e-30)
            if members[0].kind == "embedding":  # which is only ever rounded
                costs = moments.diagonal().clone()
            else:
                costs = column_costs(moments, self._device, INPUT_DAMPING)
            found |= {f"{info.name}.inputs": costs.cpu() for info in members}
            for name, count in Counter(map(outputs_of, members)).items():
                found[f"{name}.outputs"] = mirrored(peers.reduce(self._outputs[name])).cpu() / (
                    tokens * count
                )
        return found
