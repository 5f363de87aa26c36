"""The sum of squares of each input of each linear layer, which llama.cpp calls an importance matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.cache import Part
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.models.table import WeightInfo


class InputSquares:
    """Of one layer, while batches go through it."""

    def __init__(self) -> None:
        self._sums: dict[
            tuple[str, ...], torch.Tensor
        ] = {}  # by the names of the weights that read those inputs
        self._tokens: Counter[tuple[str, ...]] = Counter()

    def add(self, infos: Sequence[WeightInfo], inputs: torch.Tensor) -> None:
        names = tuple(info.name for info in infos)
        squares = inputs.float().square().sum(0)
        self._sums[names] = self._sums[names].add_(squares) if names in self._sums else squares
        self._tokens[names] += len(inputs)

    def tensors(self, peers: Peers) -> dict[str, torch.Tensor]:
        """Over all processes. For each weight [K + 1]: the sums, and then the number of tokens."""
        own: dict[str, torch.Tensor] = {}
        if self._sums:
            on_host = (
                torch.cat(list(self._sums.values()))
                .cpu()
                .split([len(sums) for sums in self._sums.values()])
            )
            for names, sums in zip(self._sums, on_host, strict=True):
                own |= dict.fromkeys(names, torch.cat([sums, torch.tensor([self._tokens[names]])]))
        totals: dict[str, torch.Tensor] = {}
        for share in peers.gather(own):
            for name, sums in share.items():
                totals[name] = totals.get(name, 0) + sums
        return totals


@dataclass(frozen=True)
class MeasuredInputs:
    records: Sequence[Part]  # of each layer, and then of the head

    def of(self, info: WeightInfo) -> tuple[torch.Tensor, float]:
        """The sums [K], and the number of tokens. Both are zero for a weight that no token reached."""
        entry = self.records[-1 if info.layer is None else info.layer].tensors.get(info.name)
        values = entry.read() if entry else torch.zeros(info.shape[1] + 1)
        return values[:-1], float(values[-1])
