"""Samples of token ids, and the batches that a model gets them in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.context import Context
from pipeline.digest import digest_of
from pipeline.lazy import torch
from pipeline.store import Fact
from pipeline.work import Work

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
RUN = 32  # tokens that two texts do not share by chance


@dataclass(frozen=True)
class Samples:
    ids: Work[list[list[int]]]
    most_tokens: int

    def digest(self) -> str:
        return digest_of(self.ids.result())

    def overlap_with(self, other: Samples) -> float:
        """The share of these samples that have a run of tokens in common with the others."""
        theirs = {
            hash(tuple(ids[at : at + RUN])) for ids in other.ids.result() for at in range(0, len(ids) - RUN + 1, RUN)
        }
        own = self.ids.result()
        return sum(any(hash(tuple(ids[at : at + RUN])) in theirs for at in range(len(ids))) for ids in own) / len(own)

    def batches(self, ctx: Context) -> dict[int, torch.Tensor]:
        """This process's share. Only samples of one length go together, so that there is never any padding."""
        batches = batched(self.ids.result(), BATCH_TOKENS[ctx.session.device.type])
        return dict(ctx.session.peers.share(list(enumerate(batches))))


SAMPLES = Fact[Samples]("samples", "calibrate")


def batched(samples: Sequence[list[int]], tokens: int) -> list[torch.Tensor]:
    by_length = defaultdict(list)
    for sample in samples:
        by_length[len(sample)].append(sample)
    quarter = math.ceil(len(samples) / 4)  # the solver compares folds, and processes want a batch each
    return [
        batch
        for length, alike in by_length.items()
        for batch in torch.tensor(alike).split(max(1, min(tokens // length, quarter)))
    ]
