"""A pass's hidden states at a few layers, so that a later run need not take its samples through those before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pipeline.cache import CachedResult
from pipeline.context import Context
from stages.passes.walk import Walk
from stages.runtime.layer_inputs import LayerInputs


@dataclass(frozen=True)
class SavedStreams:
    walk: Walk
    keys: Mapping[int, str]  # by the layer whose inputs are kept: what they depend on

    @property
    def ctx(self) -> Context:
        return self.walk.ctx

    def restore(self, streams: Sequence[LayerInputs], solved: int) -> int:
        """Takes the streams to the last layer that they are kept for, within the solved ones, and gives its number."""
        kept = self.keys if self.keys and self._suffices(streams) else ()
        for layer in sorted((each for each in kept if each <= solved), reverse=True):
            with self._result(layer) as cached:
                parts = {
                    number: part for number in self._numbers() if (part := cached.get(str(number)))
                }
                if len(parts) == len(self._numbers()):
                    for index, stream in enumerate(streams):
                        for number in stream:
                            stream.hidden[number] = (
                                parts[number]
                                .tensors[str(index)]
                                .read()
                                .to(self.ctx.device, copy=True)
                            )
                    return layer
        return 0

    def save(self, streams: Sequence[LayerInputs], layer: int) -> None:
        if layer in self.keys and self._suffices(streams):
            with self._result(layer) as cached:
                for number in self._numbers():
                    if cached.has(str(number)):
                        continue
                    own = {
                        str(at): each.hidden[number].cpu()
                        for at, each in enumerate(streams)
                        if number in each.ids
                    }
                    cached.put(
                        str(number), next(share for share in self.ctx.peers.gather(own) if share)
                    )

    def _result(self, layer: int) -> AbstractContextManager[CachedResult]:
        return self.ctx.key("streams", layer, self.keys[layer]).opened(self.walk.data_digest)

    def _suffices(self, streams: Sequence[LayerInputs]) -> bool:
        """Not where layers hand each other more than the hidden states."""
        return all(self.ctx.peers.gather(streams[0].is_only_hidden))

    def _numbers(self) -> range:
        return range(self.walk.samples.batch_count(self.ctx))
