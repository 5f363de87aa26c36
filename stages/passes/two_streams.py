"""The quantized model beside the float one, within one layer.

A *stream* here is the samples' way through one of the two models. The *gap* is the float model's
residual stream minus the quantized one's, before a step adds to it. A token's *length* is the
Euclidean norm of its hidden state.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from stages.passes.method import Method
from stages.runtime.partial_run import PartialRun
from stages.runtime.trace import Step

# A token's gap, relative to its length, counts for at most this many times the batch's median.
WIDEST_GAP = 8
# A token counts as at least this share of the median length. An untrained token's embedding may be
# next to zero, and must not decide.
SHORTEST_SHARE = 1 / 16


@dataclass(frozen=True)
class TwoStreams:
    # Weights are solved on this run's inputs. Only a sequential walk quantizes its layer.
    quantized: PartialRun
    exact: PartialRun | None = None  # only if the method aims at the float model's outputs
    _finished: set[int] = field(default_factory=set, kw_only=True)

    def batches(self) -> Iterator[int]:
        """Yields the batches' numbers, for a loop in which no weight changes."""
        exact = self.exact.layer.for_many_batches() if self.exact else nullcontext()
        with self.quantized.layer.for_many_batches(), exact:
            yield from self.quantized.inputs

    def emphasis(self, step: Step, number: int, method: Method) -> torch.Tensor | None:
        """A factor [tokens, 1] on each token's error, if the step writes to the residual stream.

        It is one over the token's length there, since every reader of that stream normalizes it.
        """
        if not (step.multiplier and method.emphasis):
            return None
        lengths = self.quantized.stream_before(step, number).norm(dim=-1, keepdim=True)
        least = (SHORTEST_SHARE * lengths.median()).clamp(min=1e-6)
        return lengths.maximum(least).reciprocal_()

    def gap(self, step: Step, number: int, method: Method) -> torch.Tensor | None:
        """What a step must add to its output [tokens, hidden] to close the gap, if it aims to.

        A token that went to another expert has a gap that no weight can close. It is cut down, so
        that it does not outweigh all the others.
        """
        if not (step.multiplier and method.residual and self.exact):
            return None
        exact = self.exact.stream_before(step, number)
        gap = exact - self.quantized.stream_before(step, number)
        shares = gap.norm(dim=-1, keepdim=True) / exact.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        kept = (WIDEST_GAP * shares.median() / shares.clamp(min=1e-30)).clamp(max=1)
        return gap * kept / step.multiplier

    def finish_exact(self, number: int) -> None:
        """Takes a batch of the float stream to the layer's end, unless it is there."""
        if self.exact and number not in self._finished:
            self._finished.add(number)
            self.exact.finish(number)
