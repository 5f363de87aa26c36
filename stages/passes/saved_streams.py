"""A pass's hidden states at a few layers, so that a later run can skip the layers before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pipeline.cache import CachedResult, Part
from pipeline.context import Context
from stages.passes.walk import Walk
from stages.runtime.layer_inputs import LayerInputs


@dataclass(frozen=True)
class SavedStreams:
    """Each saved layer is a result in the cache, with a part per batch and a tensor per stream."""

    walk: Walk
    keys: Mapping[int, str]  # for each layer whose inputs are saved, a digest of what made them

    @property
    def ctx(self) -> Context:
        return self.walk.ctx

    def restore(self, streams: Sequence[LayerInputs], solved: int) -> int:
        """Moves the streams to the last saved layer up to `solved`, and returns its number, or 0.

        `solved` is the first layer of which the cache lacks something.
        """
        if not (self.keys and self._are_only_hidden(streams)):
            return 0
        for layer in sorted(self.keys, reverse=True):
            if layer > solved:
                continue
            with self._result(layer) as cached:
                parts = {}
                for number in self._numbers():
                    if part := cached.get(str(number)):
                        parts[number] = part
                if len(parts) == len(self._numbers()):
                    self._load(streams, parts)
                    return layer
        return 0

    def _load(self, streams: Sequence[LayerInputs], parts: Mapping[int, Part]) -> None:
        for index, stream in enumerate(streams):
            for number in stream:
                entry = parts[number].tensors[str(index)]
                stream.hidden[number] = entry.read().to(self.ctx.device, copy=True)

    def save(self, streams: Sequence[LayerInputs], layer: int) -> None:
        """Caches the batches that are not cached yet, if this layer's inputs are to be kept."""
        if not (layer in self.keys and self._are_only_hidden(streams)):
            return
        with self._result(layer) as cached:
            for number in self._numbers():
                if cached.has(str(number)):
                    continue
                local = {}
                for index, stream in enumerate(streams):
                    if number in stream.ids:
                        local[str(index)] = stream.hidden[number].cpu()
                # Just one process has the batch.
                states = next(share for share in self.ctx.peers.gather(local) if share)
                cached.put(str(number), states)

    def _result(self, layer: int) -> AbstractContextManager[CachedResult]:
        return self.ctx.key("streams", layer, self.keys[layer]).opened(self.walk.data_digest)

    def _are_only_hidden(self, streams: Sequence[LayerInputs]) -> bool:
        """Whether layers hand each other nothing but the hidden states, which are all we save."""
        return all(self.ctx.peers.gather(streams[0].is_only_hidden))

    def _numbers(self) -> range:
        return range(self.walk.samples.batch_count(self.ctx))
