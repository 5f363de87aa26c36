"""Solves routed experts.

Each is solved on the tokens that the quantized model routes to it, and with `Method.emphasis` a
token counts by its routing weight. The *inward* projections, gate and up, are solved first, and the
down projection then on what those give. `exact` means the float model's. `two_streams.py` explains
the two streams and the *gap* between them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stages.models.table import WeightInfo
from stages.numerics.moments import Moments
from stages.passes.footprint import experts_together
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.two_streams import TwoStreams
from stages.runtime.experts import Routing
from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer import Layer
from stages.runtime.trace import Step


def solve_experts(step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
    """Solves a module of experts, if the layer calls it just once.

    Otherwise its weights are left to `solver_steps._solve_uncalled`.
    """
    if step.calls == 1 and solutions.wants_inputs_of(exact.infos[step.sites[0]]):
        _ExpertStep(step, runs, exact, solutions).run()


class _ExpertStep:
    """Takes a few experts at a time through all batches.

    Of the kept states, only the rows of those experts' tokens are read.
    """

    def __init__(
        self, step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions
    ) -> None:
        self.step = step
        self.runs = runs
        self.exact = exact
        self.solutions = solutions
        self.site = step.sites[0]
        self.numbers = list(runs.quantized.inputs)  # of the batches
        self.experts = runs.quantized.layer.experts[self.site]
        self.exact_experts = exact.experts[self.site]
        self.budget = runs.quantized.inputs.budget

        # All that follows is by batch. The hidden states are [tokens, hidden].
        self.routes: dict[int, Routing] = {}
        self.tokens = HiddenStates(self.budget)  # the experts' input in the quantized stream
        self.exact_tokens = HiddenStates(self.budget)  # and in the float one
        self.gaps = HiddenStates(self.budget)  # between the streams, for a routing weight of 1
        self.totals = HiddenStates(self.budget)  # the outputs of the experts that are solved
        self.shapes: dict[int, torch.Size] = {}  # of the experts' input and output
        # Factors [tokens, 1] on each token's error: from the token's norm in the residual stream,
        # and from its gradient at the layer's output.
        self.length_emphasis: dict[int, torch.Tensor | None] = {}
        self.gradient_emphasis: dict[int, torch.Tensor | None] = {}

    def run(self) -> None:
        for number in self.numbers:
            self._gather(number)
        count = len(self.experts.down)
        hidden, width = self.experts.down[0].shape
        together = experts_together(hidden, width, self.budget.device.type)
        for first in range(0, count, together):
            experts = range(first, min(first + together, count))
            self._solve_inward(experts)
            self._add_outputs(self._solve_down(experts))
        for number in self.numbers:
            self._hand_over(number)

    def _hand_over(self, number: int) -> None:
        """Gives the layer's run a batch's total, so that it need not run the experts again."""
        output = self.totals.pop(number).view(self.shapes[number])
        self.runs.quantized.keep_output(self.site, number, output)

    def _gather(self, number: int) -> None:
        """Runs a batch up to the experts, and keeps their inputs and its routing."""
        runs = self.runs
        method = self.solutions.method
        (arguments,) = runs.quantized.arguments_of(self.step, number)
        hidden, *choices = arguments
        tokens = hidden.flatten(0, -2)
        self.shapes[number] = hidden.shape
        self.tokens[number] = tokens
        routing = self.experts.routing(tokens, *choices)
        self.routes[number] = routing
        self.totals[number] = tokens.new_zeros(tokens.shape)

        # Some models normalize each expert's output. The down projection then does not write to the
        # residual stream directly, so neither a token's norm there nor the gap applies to it.
        if self.experts.has_output_norm:
            self.length_emphasis[number] = None
        else:
            self.length_emphasis[number] = runs.emphasis(self.step, number, method)
        # With no weights named, the gradients are those at the whole layer's output.
        self.gradient_emphasis[number] = self.solutions.token_emphasis((), number, len(tokens))

        if not runs.exact:
            return
        exact_hidden = runs.exact.arguments_of(self.step, number)[0][0]
        self.exact_tokens[number] = exact_hidden.flatten(0, -2)
        del exact_hidden
        if self.experts.has_output_norm:
            return
        gap = runs.gap(self.step, number, method)
        if gap is not None:
            # An expert with routing weight w aims to add gap * w / sum(w^2). Of all shares whose
            # sum, weighted by w, is the gap, these have the least sum of squares.
            squared_weights = routing.weights.square().sum(1, keepdim=True)
            self.gaps[number] = gap / squared_weights.clamp(min=1e-12)

    def _exact_rows(
        self, number: int, rows: torch.Tensor, quantized: torch.Tensor
    ) -> torch.Tensor | None:
        """Some rows of the experts' input in the float stream, if there is that stream.

        Llama 4 routes tokens before it calls its experts, so there the float model has zeros for a
        token that it sent to another expert. The row of `quantized` stands in for those.
        """
        if number not in self.exact_tokens:
            return None
        exact = self.exact_tokens.rows(number, rows)
        return exact.where(exact.any(1, keepdim=True), quantized)

    def _solve_inward(self, experts: Sequence[int]) -> None:
        """Solves the experts' gate and up projections."""
        inward = self.experts.inward
        hidden = self.experts.down[0].shape[0]
        by_expert: dict[int, Moments] = {}
        for expert in experts:
            if self.solutions.unsolved_among(inward[expert]):
                # The target "inputs" aims at what the float weights make of the float stream.
                by_expert[expert] = self.solutions.moments(hidden, "inputs", len(experts))

        for number in self.numbers:
            for expert, moments in by_expert.items():
                rows, weights = self.routes[number].of(expert)
                inputs = self.tokens.rows(number, rows)
                emphasis = self._emphasis(rows, weights, self.gradient_emphasis[number])
                moments.add(inputs, self._exact_rows(number, rows, inputs), emphasis)

        by_weight: dict[WeightInfo, Moments] = {}
        for expert, moments in by_expert.items():
            by_weight |= dict.fromkeys(inward[expert], moments)
        self._solve(by_weight)

    def _solve_down(self, experts: Sequence[int]) -> dict[int, HiddenStates]:
        """Solves the experts' down projections, and returns the inputs of those by expert."""
        down = self.experts.down
        hidden, width = down[0].shape
        unsolved = self.solutions.unsolved_among(down[expert] for expert in experts)
        # Here the target is given outright, by `_wanted_output`, and has `hidden` columns.
        sums = {info: self.solutions.moments(width, hidden, len(experts)) for info in unsolved}
        activated = {expert: HiddenStates(self.budget) for expert in experts}
        for number in self.numbers:
            token_factors = (self.gradient_emphasis[number], self.length_emphasis[number])
            for expert in experts:
                rows, weights = self.routes[number].of(expert)
                tokens = self.tokens.rows(number, rows)
                inputs = self.experts.activated(expert, tokens)
                activated[expert][number] = inputs
                # The inputs' squares go to the layer's record, for the importance matrix.
                self.solutions.see(self.experts.inward[expert], tokens)
                self.solutions.see([down[expert]], inputs)
                if down[expert] in sums:
                    target = self._wanted_output(expert, number, tokens)
                    emphasis = self._emphasis(rows, weights, *token_factors)
                    sums[down[expert]].add(inputs, target, emphasis)
        self._solve(sums)
        return activated

    def _solve(self, moments: dict[WeightInfo, Moments]) -> None:
        self.solutions.solve(moments, self.exact.weights)
        self.solutions.install(self.runs.quantized.layer)

    def _wanted_output(self, expert: int, number: int, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float down projection's output without its bias, plus its share of the gap."""
        rows, weights = self.routes[number].of(expert)
        exact_tokens = self._exact_rows(number, rows, tokens)
        if exact_tokens is None:
            return None
        info = self.exact_experts.down[expert]
        output = self.exact.project(info, self.exact_experts.activated(expert, exact_tokens))
        output = output - self.exact.weights[info].parts.get("bias", 0)
        if number not in self.gaps:
            return output
        return output + self.gaps.rows(number, rows) * weights

    def _emphasis(
        self, rows: torch.Tensor, weights: torch.Tensor, *token_factors: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The routing weights, times the first of `token_factors` that is known.

        The factor from a token's gradient and the one from its norm both estimate how much its
        error matters, so one replaces the other.
        """
        if not self.solutions.method.emphasis:
            return None
        for factors in token_factors:
            if factors is not None:
                return weights * factors[rows]
        return weights

    def _add_outputs(self, activated: dict[int, HiddenStates]) -> None:
        """Adds the weighted outputs of solved experts to the totals."""
        for number in self.numbers:
            for expert, inputs in activated.items():
                self._add_output(expert, number, inputs)

    def _add_output(self, expert: int, number: int, inputs: HiddenStates) -> None:
        rows, weights = self.routes[number].of(expert)
        weighted = self.experts.output(expert, inputs.pop(number)) * weights
        self.totals.add_rows(number, rows, weighted)
