"""What a pass is given at each step of its walk.

The driver makes a visit, hands it to the pass if that has work there, and then calls `finish`.
`run` moves the hidden states or the gradients on to the next step, so it can be called only once.
`runtime/calls.py` says what its watchers are shown.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pipeline.errors import UserError
from stages.models.table import WeightInfo
from stages.passes.footprint import rows_of_logits
from stages.passes.walk import Step, Walk
from stages.runtime.calls import AttentionCall, ExpertCall, GradientCall, Watchers, WeightCall
from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer import Layer
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.modules import first_of
from stages.runtime.runner import Runner

GradientWatcher = Callable[[GradientCall], object]


@dataclass
class Visit:
    """One step of a walk, at which the batches can be run once."""

    walk: Walk
    step: Step
    runner: Runner
    has_run: bool = field(default=False, kw_only=True)

    @property
    def index(self) -> int:
        return self.step.layer

    def keep(self, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> None:
        """Caches this step's part, which all processes must have alike."""
        self.walk.keep(self.step.name, tensors, notes)

    def finish(self) -> None:
        """Does what the next step needs, if the pass has not."""

    def _begin(self) -> None:
        if self.has_run:
            label = self.walk.layer_pass.label
            raise UserError(
                f"The pass {label} runs layer {self.index} twice. "
                "Give all its watchers to one run()."
            )
        self.has_run = True


@dataclass
class LayerVisit(Visit):
    """A layer on the way forward. `index` and `run` are public."""

    streams: Sequence[LayerInputs]  # `run` moves only the first; the solver moves its own
    layer: Layer
    goes_on: bool  # a later step needs this one's outputs

    def run(
        self,
        weights: Callable[[WeightCall], object] | None = None,
        experts: Callable[[ExpertCall], object] | None = None,
        attention: Callable[[AttentionCall], object] | None = None,
        outputs: Callable[[int, torch.Tensor], object] | None = None,
    ) -> None:
        """Takes the batches through the layer, and shows the watchers what happens in it.

        `outputs` is shown each batch's number and hidden states.
        """
        self._begin()
        layer = self.layer
        inputs = self.streams[0]
        if attention:
            self.runner.show_attention(layer)
        layer.watchers = Watchers(weights, experts, attention)
        for number in inputs:
            hidden = layer.advance(inputs, number)
            layer.track(hidden)
            if outputs:
                outputs(number, hidden)
        layer.watchers = Watchers()
        layer.check()

    def finish(self) -> None:
        if self.goes_on and not self.has_run:
            self.run()


@dataclass
class HeadVisit(Visit):
    """The head, which comes after the last layer."""

    streams: Sequence[LayerInputs]
    gradients: HiddenStates  # at the last layer's output, once it has run

    def inputs(self, number: int, stream: int = 0) -> torch.Tensor:
        """The head's inputs [tokens, width] for one batch.

        The tokens of pictures are left out, as nothing is predicted from those.
        """
        inputs = self.streams[stream]
        return inputs.of_text(number, self.runner.head_inputs(inputs, number))

    def run(self, gradients: GradientWatcher | None = None) -> None:
        """Finds the gradients at the last layer's output, with which the way back begins."""
        self._begin()
        for number in self.streams[0]:
            self.gradients[number] = self._from_predictions(number, gradients)

    def finish(self) -> None:
        if self.walk.layer_pass.goes_back and not self.has_run:
            self.run()

    def _from_predictions(self, number: int, watcher: GradientWatcher | None) -> torch.Tensor:
        """The gradient of a random loss at the last layer's output, for one batch.

        With p the predicted distribution, the loss is the sum over the vocabulary of sqrt(p)
        log(p), each with a random sign and sqrt(p) held fixed. Its gradient's second moment is the
        Fisher matrix, which is the KL's curvature. A label drawn from p gives the same moment, with
        far more noise.
        """
        runner = self.runner
        inputs = self.streams[0]
        head = runner.model.table.head
        assert head
        generator = torch.Generator(runner.budget.device).manual_seed(self.walk.ctx.seed + number)
        final = inputs.hidden[number].detach().requires_grad_()
        inputs.hidden[number] = final
        states = self.inputs(number)
        at_states = []  # `at_x` is the gradient at x
        for rows in states.detach().split(rows_of_logits(runner.model.vocab)):
            products: list[torch.Tensor] = []  # the head's output, before any scale or cap
            logits = runner.logits(rows.requires_grad_(), watch=products.append)
            at_logits = _random_loss_gradient(logits, generator)
            at_rows, at_products = torch.autograd.grad(logits, [rows, *products], at_logits)
            if watcher:
                _show(watcher, number, head, rows.detach(), at_products)
            at_states.append(at_rows)
        inputs.hidden.discard(number)
        (at_final,) = torch.autograd.grad(states, final, torch.cat(at_states))
        return at_final


def _random_loss_gradient(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The gradient at the logits: s - p sum(s), where s is sqrt(p) with random signs."""
    chances = logits.detach().softmax(-1)
    bits = torch.randint(
        2, chances.shape, generator=generator, dtype=torch.int8, device=chances.device
    )
    signs = bits.mul_(2).sub_(1)
    signed_roots = chances.sqrt().mul_(signs)
    return signed_roots.addcmul_(chances, signed_roots.sum(-1, keepdim=True), value=-1)


@dataclass
class BackVisit(Visit):
    """A layer on the way back. `index` and `run` are public."""

    inputs: LayerInputs
    gradients: HiddenStates  # at the layer's output until it has run, and then at its input

    def run(self, gradients: GradientWatcher | None = None) -> None:
        """Runs the layer again from its kept input, and takes the gradients back through it."""
        self._begin()
        layer = self.runner.layer(self.index)
        inputs = self.inputs
        for number in inputs:
            if gradients:
                layer.watch_gradients = partial(_show, gradients, number)
            hidden = inputs.hidden[number].detach().requires_grad_()
            inputs.hidden[number] = hidden
            with self.runner.trying():
                output = first_of(layer.run(inputs, number))
                (at_input,) = torch.autograd.grad(output, hidden, self.gradients[number])
                self.gradients[number] = at_input
                del at_input  # the budget may have moved it off the device
            inputs.hidden.discard(number)
        layer.close()

    def finish(self) -> None:
        if not self.has_run:
            self.run()


@dataclass
class EmbeddingVisit(Visit):
    """The embedding, where the way back ends."""

    inputs: LayerInputs
    gradients: HiddenStates

    def lookups(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each batch's ids [tokens], and the gradients [tokens, hidden] at their rows."""
        multiplier = self.runner.embedding_multiplier()
        for number, ids in self.inputs.ids.items():
            gradients = (self.gradients[number] * multiplier).flatten(0, -2)
            text_ids = self.inputs.of_text(number, ids.flatten())
            yield text_ids, self.inputs.of_text(number, gradients)


def _show(
    watcher: GradientWatcher,
    batch: int,
    info: WeightInfo,
    inputs: torch.Tensor,
    gradients: torch.Tensor,
) -> None:
    watcher(GradientCall(info, inputs.flatten(0, -2).float(), gradients.flatten(0, -2), batch))
