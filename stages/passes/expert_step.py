"""Solves routed experts, each on the tokens that the quantized stream routes to it, weighed as its outputs are."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stages.passes.footprint import experts_together
from stages.passes.layer_solutions import LayerSolutions, Task
from stages.passes.two_streams import TwoStreams
from stages.runtime.experts import Routing
from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer import Layer
from stages.runtime.trace import Step


def solve_experts(step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
    site = step.sites[0]
    if step.calls == 1 and solutions.unsolved_among(exact.infos[site]):
        _ExpertStep(step, runs, exact, solutions).run()


class _ExpertStep:
    def __init__(self, step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
        self.step, self.runs, self.exact, self.solutions = step, runs, exact, solutions
        self.site, self.numbers = step.sites[0], list(runs.quantized.inputs)
        self.experts, self.exact_experts = runs.quantized.layer.experts[self.site], exact.experts[self.site]
        self.budget = runs.quantized.inputs.budget
        # By batch. All but the routes are [tokens, hidden].
        self.routes: dict[int, Routing] = {}
        self.tokens, self.exact_tokens, self.gaps, self.totals = (HiddenStates(self.budget) for _ in range(4))
        self.emphasis: dict[int, torch.Tensor | None] = {}
        self.gradients: dict[int, torch.Tensor | None] = {}

    def run(self) -> None:
        for number in self.numbers:
            self._gather(number)
        count, (hidden, width) = len(self.experts.down), self.experts.down[0].shape
        together = experts_together(hidden, width, self.budget.device.type)
        for first in range(0, count, together):
            some = range(first, min(first + together, count))
            self._solve_inward(some)
            self._add_outputs(self._solve_down(some))
        for number in self.numbers:
            self.runs.quantized.keep_output(self.site, number, self.totals.pop(number))

    def _gather(self, number: int) -> None:
        runs, method = self.runs, self.solutions.method
        (arguments,) = runs.quantized.arguments_of(self.step, number)
        self.tokens[number] = tokens = arguments[0].flatten(0, -2)
        self.routes[number] = routing = self.experts.routing(tokens, *arguments[1:])
        self.totals[number] = torch.zeros_like(arguments[0], memory_format=torch.contiguous_format)
        self.emphasis[number] = None if self.experts.has_output_norm else runs.emphasis(self.step, number, method)
        self.gradients[number] = self.solutions.token_emphasis(self.exact.index, (), number, len(tokens))
        if runs.exact:
            self.exact_tokens[number] = runs.exact.arguments_of(self.step, number)[0][0].flatten(0, -2)
            if not self.experts.has_output_norm and (gap := runs.gap(self.step, number, method)) is not None:
                # An expert takes this times its weight: the least shares whose routed sum closes the gap.
                self.gaps[number] = gap / routing.weights.square().sum(1, keepdim=True).clamp(min=1e-12)

    def _batch(self, number: int) -> tuple[Routing, torch.Tensor, torch.Tensor | None]:
        return self.routes[number], self.tokens[number], self.exact_tokens.get(number)

    def _solve_inward(self, experts: Sequence[int]) -> None:
        solutions, hidden = self.solutions, self.experts.down[0].shape[0]
        sets = {expert: solutions.unsolved_among(self.experts.inward[expert]) for expert in experts}
        sums = {expert: solutions.moments(hidden, hidden) for expert in experts if sets[expert]}
        for number in self.numbers:
            routing, tokens, exact = self._batch(number)
            for expert, moments in sums.items():
                rows, weights = routing.of(expert)
                inputs = tokens.index_select(0, rows)
                target = None if exact is None else _exact_or_own(exact.index_select(0, rows), inputs)
                moments.add(number, inputs, target, self._emphasis(rows, weights, self.gradients[number]))
        solutions.solve(
            [Task(members, sums[expert]) for expert in sums for members in sets[expert]], self.exact.weights
        )
        solutions.install(self.runs.quantized.layer)

    def _solve_down(self, experts: Sequence[int]) -> dict[int, HiddenStates]:
        """Returns each expert's inputs of its down projection."""
        solutions, (hidden, width) = self.solutions, self.experts.down[0].shape
        tasks = {
            expert: Task((info,), solutions.moments(width, hidden), target_is_input=False)
            for expert in experts
            if solutions.is_unsolved(info := self.experts.down[expert])
        }
        activated = {expert: HiddenStates(self.budget) for expert in experts}
        for number in self.numbers:
            (routing, tokens, exact), gap = self._batch(number), self.gaps.get(number)
            for expert in experts:
                rows, weights = routing.of(expert)
                own = tokens.index_select(0, rows)
                activated[expert][number] = inputs = self.experts.activated(expert, own)
                if expert not in tasks:
                    continue
                target = None
                if exact is not None:
                    target = self._exact_product(expert, _exact_or_own(exact.index_select(0, rows), own))
                    target = target if gap is None else target + gap[rows] * weights
                tasks[expert].moments.add(
                    number, inputs, target, self._emphasis(rows, weights, self.gradients[number], self.emphasis[number])
                )
        solutions.solve(list(tasks.values()), self.exact.weights)
        solutions.install(self.runs.quantized.layer)
        return activated

    def _exact_product(self, expert: int, tokens: torch.Tensor) -> torch.Tensor:
        """The float down projection's output, without its bias."""
        info = self.exact_experts.down[expert]
        output = self.exact.project(info, self.exact_experts.activated(expert, tokens))
        return output - self.exact.weights[info].parts.get("bias", 0)

    def _emphasis(
        self, rows: torch.Tensor, weights: torch.Tensor, *of_tokens: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The routing weights, times the first of the tokens' own factors that is known."""
        if not self.solutions.method.emphasis:
            return None
        return next((weights * each[rows] for each in of_tokens if each is not None), weights)

    def _add_outputs(self, activated: dict[int, HiddenStates]) -> None:
        for number in self.numbers:
            total = self.totals[number]
            for expert, stream in activated.items():
                rows, weights = self.routes[number].of(expert)
                total.flatten(0, -2).index_add_(0, rows, self.experts.output(expert, stream.pop(number)) * weights)
            self.totals[number] = total


def _exact_or_own(exact: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Where tokens arrive routed already, the float model has zeros for one that it sent to another expert."""
    return exact.where(exact.any(1, keepdim=True), own)
