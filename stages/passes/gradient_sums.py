"""The moments from which a sensitivity is made, while gradients go back through one layer.

An error E in a weight [outputs, inputs] costs a KL of about tr(G E H E') / 2 for each token. With
x a token's input and g the gradient at its output:

    G = the mean of |x|^2 g g'    H = the sum of |g|^2 x x', divided by its trace

G thus carries the size of the cost, and H only how it is spread over the inputs. A whole G would be
larger than the weight, so only blocks along its diagonal are kept, one for each *run* of
neighbouring outputs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.models.table import WeightInfo
from stages.numerics.hessian import column_costs
from stages.numerics.products import add_gram, mirrored, zero_padded
from stages.passes.footprint import outputs_of, run_length, sensitivity_sums
from stages.runtime.calls import GradientCall

if TYPE_CHECKING:
    from stages.passes.visits import Visit

# The share of its own diagonal that H gains. The solver makes up for one column's error in others
# less well on new text than on the samples, and this much damping allows for that.
INPUT_DAMPING = 0.2


class GradientSums:
    """Sums G for each weight, and H for each set of weights that share their input.

    The down projections of a layer's experts all write to the residual stream, so they share one G.
    `outputs_of` gives them one name, and any other weight its own.
    """

    def __init__(self, sets: Sequence[Sequence[WeightInfo]], visit: Visit) -> None:
        budget = visit.runner.budget
        self._sets = sets
        self._walk = visit.walk
        self._dtype = visit.runner.dtype
        self._device = budget.device
        self._outputs: dict[str, torch.Tensor] = {}  # G: [runs, length, length], by `outputs_of`
        self._inputs: dict[WeightInfo, torch.Tensor] = {}  # H: [inputs, inputs]
        # [tokens]: each gradient's squared length, by which the solver can weigh the tokens.
        self._of_tokens: dict[str, torch.Tensor] = {}

        zeros = partial(torch.zeros, device=budget.home_for_sums(sensitivity_sums(sets)))
        for infos in sets:
            distinct = {outputs_of(info): info for info in infos}
            for name, info in distinct.items():
                length = run_length(info)
                self._outputs[name] = zeros(info.shape[0] // length, length, length)
            # Weights such as q, k and v get the same input, so only the first adds it to H, and
            # its gradients stand in for the others'. Each further expert adds its own tokens,
            # likewise through the first of its weights.
            first = infos[0]
            input_moments = zeros(first.shape[1], first.shape[1])
            for info in infos:
                is_first_of_an_expert = info.expert and info.part == first.part
                if info is first or is_first_of_an_expert:
                    self._inputs[info] = input_moments

    def add_stream(self, batch: int, gradients: torch.Tensor) -> None:
        """Keeps the squared length of each token's gradient at the layer's output."""
        self._of_tokens[f"stream.tokens{batch}"] = gradients.square().sum(-1).flatten().cpu()

    def add(self, call: GradientCall) -> None:
        """Adds a linear layer's inputs and gradients for some tokens."""
        info = call.info
        inputs = call.inputs
        gradients = call.gradients
        if outputs_of(info) not in self._outputs:
            return
        lengths = gradients.norm(dim=-1, keepdim=True)
        if info.kind == "linear":
            self._of_tokens[f"{info.name}.tokens{call.batch}"] = lengths.square().flatten().cpu()
        if info in self._inputs:
            add_gram(self._inputs[info], zero_padded(inputs * lengths), self._dtype)

        total = self._outputs[outputs_of(info)]
        if total.shape[1] == 1:  # only G's diagonal is kept
            diagonal = inputs.square().sum(-1) @ gradients.square()
            total += diagonal.view_as(total).to(total.device)
            return
        weighted = zero_padded(gradients * inputs.norm(dim=-1, keepdim=True))
        for moments, run in zip(total, weighted.chunk(len(total), 1), strict=True):
            add_gram(moments, run, self._dtype)

    def add_lookups(self, info: WeightInfo, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        """Adds the gradients at the rows that were looked up in an embedding.

        An embedding is a linear layer turned round: a token picks a row, and the gradient runs
        along it.
        """
        add_gram(self._inputs[info], zero_padded(gradients), self._dtype)
        total = self._outputs[info.name].view(-1)
        # This is summed on the CPU, as a GPU would add a token's occurrences in any order.
        squares = gradients.square().sum(-1).cpu()
        by_token = torch.zeros(len(total)).index_add_(0, ids, squares)
        total += by_token.to(total.device)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The sums over all processes, under the names by which `Sensitivity` reads them."""
        tokens = self._walk.samples.tokens
        tensors = self._walk.combined(self._of_tokens)
        for members in self._sets:
            moments = self._total(self._inputs[members[0]])
            moments /= moments.trace().clamp(min=1e-30)
            if members[0].kind == "embedding":  # which is only ever rounded
                costs = moments.diagonal().clone()
            else:
                costs = column_costs(moments, self._device, INPUT_DAMPING)
            for info in members:
                tensors[f"{info.name}.inputs"] = costs.cpu()

            writers = Counter(outputs_of(info) for info in members)
            for name, count in writers.items():
                terms = tokens * count
                tensors[f"{name}.outputs"] = self._total(self._outputs[name]).cpu() / terms
        return tensors

    def _total(self, upper: torch.Tensor) -> torch.Tensor:
        """Sums an upper triangle over all processes, and fills in the lower one."""
        total = mirrored(self._walk.ctx.peers.reduce(upper))
        if not total.diagonal(dim1=-2, dim2=-1).isfinite().all():
            raise UserError(
                "The model's gradients hold NaN or infinity. Use quant.effort=full, and no budget."
            )
        return total
