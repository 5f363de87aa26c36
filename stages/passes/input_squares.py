"""The sum of squares of each input of each linear layer: llama.cpp's importance matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.cache import Part
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.models.table import WeightInfo


class InputSquares:
    """Sums the squares for one layer, while batches go through it."""

    def __init__(self) -> None:
        # Both are by the names of the weights that read the same inputs.
        self._sums: dict[tuple[str, ...], torch.Tensor] = {}
        self._tokens: Counter[tuple[str, ...]] = Counter()

    def add(self, infos: Sequence[WeightInfo], inputs: torch.Tensor) -> None:
        names = tuple(info.name for info in infos)
        squares = inputs.float().square().sum(0)
        if names in self._sums:
            self._sums[names].add_(squares)
        else:
            self._sums[names] = squares
        self._tokens[names] += len(inputs)

    def tensors(self, peers: Peers) -> dict[str, torch.Tensor]:
        """The totals of all processes, by the weight's name.

        A weight with K inputs has K + 1 values: the sums, and then the number of tokens.
        """
        totals: dict[str, torch.Tensor] = {}
        for share in peers.gather(self._local_tensors()):
            for name, sums in share.items():
                totals[name] = totals.get(name, 0) + sums
        return totals

    def _local_tensors(self) -> dict[str, torch.Tensor]:
        """This process's share of `tensors`. All sums go to the host in one copy."""
        if not self._sums:
            return {}
        widths = [len(sums) for sums in self._sums.values()]
        on_host = torch.cat(list(self._sums.values())).cpu()
        tensors: dict[str, torch.Tensor] = {}
        for names, sums in zip(self._sums, on_host.split(widths), strict=True):
            tokens = torch.tensor([self._tokens[names]])
            tensors |= dict.fromkeys(names, torch.cat([sums, tokens]))
        return tensors


@dataclass(frozen=True)
class MeasuredInputs:
    """Reads the sums of squares from the records of a solver's walk that is not sequential."""

    records: Sequence[Part]  # of each layer, and then of the head

    def of(self, info: WeightInfo) -> tuple[torch.Tensor, float]:
        """The sums [K] and the number of tokens. Both are zero if no token reached the weight."""
        layer = -1 if info.layer is None else info.layer
        entry = self.records[layer].tensors.get(info.name)
        values = entry.read() if entry else torch.zeros(info.shape[1] + 1)
        return values[:-1], float(values[-1])
