"""Solves routed experts, each on the tokens that the quantized stream routes to it, weighed as its outputs are."""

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
    if step.calls == 1 and solutions.wants_inputs_of(exact.infos[step.sites[0]]):
        _ExpertStep(step, runs, exact, solutions).run()


class _ExpertStep:
    """It takes a few experts at a time through all batches. Of the kept states, only their tokens' rows are read."""

    def __init__(
        self, step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions
    ) -> None:
        self.step, self.runs, self.exact, self.solutions = step, runs, exact, solutions
        self.site = step.sites[0]
        self.numbers = list(runs.quantized.inputs)
        self.experts = runs.quantized.layer.experts[self.site]
        self.exact_experts = exact.experts[self.site]
        self.budget = runs.quantized.inputs.budget
        # By batch. The hidden states are [tokens, hidden].
        self.routes: dict[int, Routing] = {}
        self.tokens, self.exact_tokens, self.gaps, self.totals = (
            HiddenStates(self.budget) for _ in range(4)
        )
        self.shapes: dict[int, torch.Size] = {}  # of the experts' input and output
        self.emphasis: dict[int, torch.Tensor | None] = {}
        self.gradients: dict[int, torch.Tensor | None] = {}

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
            self.runs.quantized.keep_output(
                self.site, number, self.totals.pop(number).view(self.shapes[number])
            )

    def _gather(self, number: int) -> None:
        runs, method = self.runs, self.solutions.method
        (arguments,) = runs.quantized.arguments_of(self.step, number)
        self.shapes[number] = arguments[0].shape
        self.tokens[number] = tokens = arguments[0].flatten(0, -2)
        self.routes[number] = routing = self.experts.routing(tokens, *arguments[1:])
        self.totals[number] = tokens.new_zeros(tokens.shape)
        self.emphasis[number] = (
            None if self.experts.has_output_norm else runs.emphasis(self.step, number, method)
        )
        self.gradients[number] = self.solutions.token_emphasis((), number, len(tokens))
        if runs.exact:
            self.exact_tokens[number] = runs.exact.arguments_of(self.step, number)[0][0].flatten(
                0, -2
            )
            if (
                not self.experts.has_output_norm
                and (gap := runs.gap(self.step, number, method)) is not None
            ):
                # An expert takes this times its weight: the least shares whose routed sum closes the gap.
                self.gaps[number] = gap / routing.weights.square().sum(1, keepdim=True).clamp(
                    min=1e-12
                )

    def _exact_rows(
        self, number: int, rows: torch.Tensor, own: torch.Tensor
    ) -> torch.Tensor | None:
        """Where tokens arrive routed already, the float model has zeros for one that it sent to another expert."""
        if number not in self.exact_tokens:
            return None
        exact = self.exact_tokens.rows(number, rows)
        return exact.where(exact.any(1, keepdim=True), own)

    def _solve_inward(self, experts: Sequence[int]) -> None:
        inward, hidden = self.experts.inward, self.experts.down[0].shape[0]
        unsolved = set(self.solutions.unsolved)
        sums = {
            expert: self.solutions.moments(hidden, "inputs", len(experts))
            for expert in experts
            if not unsolved.isdisjoint(inward[expert])
        }
        for number in self.numbers:
            for expert, moments in sums.items():
                rows, weights = self.routes[number].of(expert)
                inputs = self.tokens.rows(number, rows)
                emphasis = self._emphasis(rows, weights, self.gradients[number])
                moments.add(inputs, self._exact_rows(number, rows, inputs), emphasis)
        self._solve({info: moments for expert, moments in sums.items() for info in inward[expert]})

    def _solve_down(self, experts: Sequence[int]) -> dict[int, HiddenStates]:
        """Returns each expert's inputs of its down projection."""
        down = self.experts.down
        hidden, width = down[0].shape
        unsolved = self.solutions.unsolved_among(down[expert] for expert in experts)
        sums = {info: self.solutions.moments(width, hidden, len(experts)) for info in unsolved}
        activated = {expert: HiddenStates(self.budget) for expert in experts}
        for number in self.numbers:
            for expert in experts:
                rows, weights = self.routes[number].of(expert)
                tokens = self.tokens.rows(number, rows)
                activated[expert][number] = inputs = self.experts.activated(expert, tokens)
                self.solutions.see(self.experts.inward[expert], tokens)
                self.solutions.see([down[expert]], inputs)
                if down[expert] in sums:
                    target = self._wanted_output(expert, number, tokens)
                    emphasis = self._emphasis(
                        rows, weights, self.gradients[number], self.emphasis[number]
                    )
                    sums[down[expert]].add(inputs, target, emphasis)
        self._solve(sums)
        return activated

    def _solve(self, moments: dict[WeightInfo, Moments]) -> None:
        self.solutions.solve(moments, self.exact.weights)
        self.solutions.install(self.runs.quantized.layer)

    def _wanted_output(self, expert: int, number: int, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float down projection's output without its bias, and the expert's share of the streams' gap."""
        rows, weights = self.routes[number].of(expert)
        exact_tokens = self._exact_rows(number, rows, tokens)
        if exact_tokens is None:
            return None
        info = self.exact_experts.down[expert]
        output = self.exact.project(info, self.exact_experts.activated(expert, exact_tokens))
        output = output - self.exact.weights[info].parts.get("bias", 0)
        return output + self.gaps.rows(number, rows) * weights if number in self.gaps else output

    def _emphasis(
        self, rows: torch.Tensor, weights: torch.Tensor, *of_tokens: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The routing weights, times the first of the tokens' own factors that is known."""
        if not self.solutions.method.emphasis:
            return None
        return next(
            (weights * factors[rows] for factors in of_tokens if factors is not None), weights
        )

    def _add_outputs(self, activated: dict[int, HiddenStates]) -> None:
        for number in self.numbers:
            for expert, stream in activated.items():
                rows, weights = self.routes[number].of(expert)
                self.totals.add_rows(
                    number, rows, self.experts.output(expert, stream.pop(number)) * weights
                )
