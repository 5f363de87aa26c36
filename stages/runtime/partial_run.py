"""Takes batches through a layer a step at a time, without computing any product twice.

`Step` and `Block` are explained in `trace.py`, and a *site* in `layer.py`. For each batch, the
solver calls `arguments_of` for the steps in order, and `finish` at the end. On the way, one of two
things is kept of a site:

- its input, once a run has stopped there, if it is a linear layer that ends a larger block.
  The next run gets the block's output from that one product, with the weight as it is by then.
- its output, once a run has passed it. Later runs return that in place of its block.
"""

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
from stages.runtime.trace import Block, Step, skipped


class PartialRun:
    """Runs a layer up to one step after another.

    The layer is a black box, so each step runs it from its start. Blocks that are done return what
    they gave. The weights of a step must not change once a later step has been run up to.
    """

    def __init__(self, layer: Layer, inputs: LayerInputs, steps: Sequence[Step]) -> None:
        self.layer = layer
        self.inputs = inputs
        self._steps = steps
        # These three are by site.
        self._blocks: dict[str, Block] = {}
        for step in steps:
            self._blocks |= step.blocks
        no_states = partial(HiddenStates, inputs.budget)
        self._outputs: dict[str, HiddenStates] = defaultdict(no_states)
        self._inputs: dict[str, HiddenStates] = defaultdict(no_states)  # of a block's last site

    def arguments_of(self, step: Step, number: int) -> list[tuple[torch.Tensor, ...]]:
        """Runs a batch up to a step, and returns the arguments of each call of its sites."""
        site = step.sites[0]
        calls = []

        def stop(
            forward: Callable[..., Any], *positional: torch.Tensor, **named: torch.Tensor
        ) -> Any:
            calls.append((*positional, *named.values()))
            if len(calls) == step.calls:
                raise Reached
            return forward(*positional, **named)

        block = step.blocks.get(site) if len(step.sites) == 1 else None
        earlier_sites: list[str] = []
        for earlier in self._steps_before(step):
            earlier_sites.extend(earlier.blocks)
        keeping = earlier_sites
        if block:
            # What lies inside this block is never needed again, as its last site's input is kept.
            keeping = [name for name in earlier_sites if not block.holds(name)]
        instead = self._replays(earlier_sites, keeping, number)
        instead[site] = stop
        with suppress(Reached):
            self.layer.run(self.inputs, number, instead)

        ends_a_block = block is not None and block.name != site
        if calls and ends_a_block and site not in self.layer.experts:
            site_input = calls[0][0]
            self._inputs[site][number] = site_input.to(self.layer.dtype)
        return calls

    def keep_output(self, site: str, number: int, output: torch.Tensor) -> None:
        """Keeps a site's output, and drops its input and the outputs inside its block."""
        self._outputs[site][number] = output
        self._inputs[site].discard(number)
        for name, outputs in self._outputs.items():
            if name != site and self._blocks[site].holds(name):
                outputs.discard(number)

    def stream_before(self, step: Step, number: int) -> torch.Tensor:
        """The layer's input [tokens, hidden], plus what earlier steps wrote to it.

        The batch must have been run up to the step.
        """
        stream = self.inputs.hidden[number].flatten(0, -2)
        for earlier in self._steps_before(step):
            if not earlier.multiplier:
                continue
            outputs = self._outputs[earlier.sites[0]]
            if number in outputs:
                stream = stream.add(outputs[number].reshape(stream.shape), alpha=earlier.multiplier)
        return stream

    def finish(self, number: int) -> torch.Tensor:
        """Runs a batch to the layer's end, drops what was kept of it, and returns its output."""
        instead = self._replays(list(self._blocks), keeping=[], number=number)
        output = self.layer.run(self.inputs, number, instead)
        for states in (*self._outputs.values(), *self._inputs.values()):
            states.discard(number)
        return self.inputs.advance(self.layer.index, number, output)

    def _steps_before(self, step: Step) -> Sequence[Step]:
        return self._steps[: self._steps.index(step)]

    def _replays(
        self, sites: Sequence[str], keeping: Sequence[str], number: int
    ) -> dict[str, Callable[..., Any]]:
        """What to call instead of the sites' blocks, and of the norms that need not run again.

        The outputs of the sites in `keeping` are kept when they are computed.
        """
        skipped_norms: dict[str, Callable[..., Any]] = {}
        replays: dict[str, Callable[..., Any]] = {}
        for site in sites:
            block = self._blocks[site]
            replays[block.name] = partial(self._replay, site, site in keeping, number)
            is_known = number in self._outputs[site] or number in self._inputs[site]
            if is_known and block.feeder:
                skipped_norms[block.feeder] = skipped
        return skipped_norms | replays

    def _replay(
        self,
        site: str,
        keep: bool,
        number: int,
        forward: Callable[..., Any],
        *positional: Any,
        **named: Any,
    ) -> Any:
        """Stands in for a site's block, and computes only what is not kept of it."""
        block = self._blocks[site]
        if number in self._outputs[site]:
            return block.wrapped(self._apart(self._outputs[site][number]))
        if number in self._inputs[site]:
            output = self.layer.project_site(site, self._inputs[site][number])
        else:
            output = first_of(forward(*positional, **named))
        if keep:
            self.keep_output(site, number, self._apart(output))
        return block.wrapped(output)

    def _apart(self, kept: torch.Tensor) -> torch.Tensor:
        """A copy of the tensor if the layer may overwrite it, and else the tensor itself."""
        return kept.clone() if self.layer.works_in_place else kept
