"""Takes batches through a layer a step at a time, without computing any product twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer import Layer
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.modules import Reached, first_of
from stages.runtime.trace import Step, skipped


class PartialRun:
    """The layer is a black box, so each step runs it from its start. Blocks that are done return what they gave.

    The weights of a step must not change once a later step has been run up to.
    """

    def __init__(self, layer: Layer, inputs: LayerInputs, steps: Sequence[Step]) -> None:
        self.layer, self.inputs, self._steps = layer, inputs, steps
        self._blocks = {site: block for step in steps for site, block in step.blocks.items()}
        self._outputs: dict[str, HiddenStates] = defaultdict(
            lambda: HiddenStates(inputs.budget)
        )  # by site
        self._inputs: dict[str, HiddenStates] = defaultdict(
            lambda: HiddenStates(inputs.budget)
        )  # of a block's last site

    def arguments_of(self, step: Step, number: int) -> list[tuple[torch.Tensor, ...]]:
        """What the step's sites are called with, for each of their calls."""
        site, found = step.sites[0], []

        def stop(
            forward: Callable[..., Any], *positional: torch.Tensor, **named: torch.Tensor
        ) -> Any:
            found.append((*positional, *named.values()))
            if len(found) == step.calls:
                raise Reached
            return forward(*positional, **named)

        own = step.blocks.get(site) if len(step.sites) == 1 else None
        earlier = [name for each in self._steps[: self._steps.index(step)] for name in each.blocks]
        # What lies inside the step's own block is never needed again, as the block's last input is kept.
        keeping = [name for name in earlier if not (own and own.holds(name))]
        with suppress(Reached):
            self.layer.run(
                self.inputs, number, self._replays(earlier, keeping, number) | {site: stop}
            )
        if found and own and own.name != site and site not in self.layer.experts:
            self._inputs[site][number] = found[0][0].to(self.layer.dtype)
        return found

    def keep_output(self, site: str, number: int, output: torch.Tensor) -> None:
        self._outputs[site][number] = output
        self._inputs[site].discard(number)
        for name, stream in self._outputs.items():
            if name != site and self._blocks[site].holds(name):
                stream.discard(number)

    def stream_before(self, step: Step, number: int) -> torch.Tensor:
        """[tokens, hidden]: the layer's input with what earlier steps wrote to it. Run up to the step first."""
        stream = self.inputs.hidden[number].flatten(0, -2)
        for earlier in self._steps[: self._steps.index(step)]:
            if earlier.multiplier and number in (outputs := self._outputs[earlier.sites[0]]):
                stream = stream.add(outputs[number].reshape(stream.shape), alpha=earlier.multiplier)
        return stream

    def finish(self, number: int) -> torch.Tensor:
        output = self.layer.run(self.inputs, number, self._replays(list(self._blocks), [], number))
        for stream in (*self._outputs.values(), *self._inputs.values()):
            stream.discard(number)
        return self.inputs.advance(self.layer.index, number, output)

    def _replays(
        self, sites: Sequence[str], keeping: Sequence[str], number: int
    ) -> dict[str, Callable[..., Any]]:
        replays = {
            self._blocks[site].name: partial(self._replay, site, site in keeping, number)
            for site in sites
        }
        known = [
            self._blocks[site]
            for site in sites
            if number in self._outputs[site] or number in self._inputs[site]
        ]
        return {block.feeder: skipped for block in known if block.feeder} | replays

    def _replay(
        self,
        site: str,
        keep: bool,
        number: int,
        forward: Callable[..., Any],
        *positional: Any,
        **named: Any,
    ) -> Any:
        if number in self._outputs[site]:
            return self._blocks[site].wrapped(self._apart(self._outputs[site][number]))
        if number in self._inputs[site]:
            output = self.layer.project_site(site, self._inputs[site][number])
        else:
            output = first_of(forward(*positional, **named))
        if keep:
            self.keep_output(site, number, self._apart(output))
        return self._blocks[site].wrapped(output)

    def _apart(self, kept: torch.Tensor) -> torch.Tensor:
        return kept.clone() if self.layer.works_in_place else kept
