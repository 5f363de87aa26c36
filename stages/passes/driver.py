"""The one loop over the layers. It runs the steps from the first that is lacking to the last."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch

from pipeline.precision import repeatable_gradients
from pipeline.pull import finish_work
from stages.passes.footprint import budget_for
from stages.passes.saved_streams import SavedStreams
from stages.passes.visits import BackVisit, EmbeddingVisit, HeadVisit, LayerVisit, Visit
from stages.passes.walk import Findings, Step, Walk
from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.runner import Runner


def drive(walk: Walk) -> None:
    """Computes the parts of a walk that the cache lacks."""
    finish_work(list(walk.store.values()))
    for work in (walk.pictures, *walk.needs):  # before this pass takes its own memory
        work.result()
    with ExitStack() as modes:
        if walk.layer_pass.goes_back:
            modes.enter_context(repeatable_gradients(walk.ctx.device))
            modes.enter_context(torch.enable_grad())
        _Driver(walk).run()


class _Driver:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.layer_pass = walk.layer_pass
        # `drive` is called only for a walk that is not done, so some step is lacking.
        self.lacking = [step for step in walk.steps if self.layer_pass.lacks(walk, step)]
        self.last = self.lacking[-1]
        budget = budget_for(walk.ctx)
        self.runner = Runner(walk.store, budget, self.layer_pass.product_dtype(walk.ctx.device))
        batches = walk.samples.batches(walk.ctx)
        seen = walk.pictures.result().by_batch(walk.samples, walk.ctx)
        self.streams = [self.runner.embed(batches, seen) for _ in range(self.layer_pass.streams)]
        self.saved = SavedStreams(walk, self.layer_pass.resume_points(walk))
        self.layer_inputs: list[LayerInputs] = []  # of each layer, for the way back
        self.gradients = HiddenStates(self.runner.budget)

    def run(self) -> None:
        first = self.saved.restore(self.streams, self.lacking[0].layer)
        last = self.walk.steps.index(self.last)
        steps = self.walk.steps[first : last + 1]
        with self.walk.ctx.progress.track(self.layer_pass.label, len(steps)) as advance:
            self._go_forward(first, advance)
            for step in steps:
                if step.method != "forward":
                    self._after_the_layers(step)
                    advance(1)

    def _go_forward(self, first: int, advance: Callable[[int], None]) -> None:
        """Visits the layers from number `first` on. The streams are already at its input."""
        for layer in self.runner.layers():
            if layer.index < first:  # it is built all the same, to take the runner's probe along
                continue
            if layer.index > first:
                self.saved.save(self.streams, layer.index)
            if self.layer_pass.goes_back:
                self.layer_inputs.append(self.streams[0].copy())
            step = Step("forward", layer.index)
            goes_on = step != self.last
            visit = LayerVisit(self.walk, step, self.runner, self.streams, layer, goes_on)
            if step in self.lacking:
                self._take(visit)
            elif self.layer_pass.changes_layers:
                self._call_pass(visit)
            visit.finish()
            advance(1)
            if step == self.last:
                return

    def _after_the_layers(self, step: Step) -> None:
        """Visits the head, a layer on the way back, or the embedding."""
        visit: Visit
        if step.method == "at_head":
            visit = HeadVisit(self.walk, step, self.runner, self.streams, self.gradients)
        elif step.method == "backward":
            visit = BackVisit(self.walk, step, self.runner, self.layer_inputs.pop(), self.gradients)
        else:
            visit = EmbeddingVisit(self.walk, step, self.runner, self.streams[0], self.gradients)
        if step in self.lacking:
            self._take(visit)
        visit.finish()

    def _take(self, visit: Visit) -> None:
        """Calls the pass and caches what it returns, unless it has cached its parts itself."""
        step = visit.step
        findings = self._call_pass(visit)
        leaves_a_part = step.name in self.layer_pass.part_names(self.walk, step)
        if leaves_a_part and not self.walk.part(step.name):
            visit.keep(self.walk.combined(findings or {}))

    def _call_pass(self, visit: Visit) -> Findings | None:
        findings: Findings | None = getattr(self.layer_pass, visit.step.method)(visit)
        return findings
