"""What every pass over the model begins with: its tokens in batches, room for them, and an estimate of its memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.context import Context
from pipeline.digest import digest_of
from pipeline.entry import Work
from pipeline.lazy import torch
from stages.models.model import Model
from stages.models.stream import Room

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
LIBRARY_BYTES = 330_000_000  # transformers and a tokenizer


@dataclass(frozen=True)
class Samples:
    ids: Work[list[list[int]]]
    most_tokens: int

    def digest(self) -> str:
        return digest_of(self.ids.result())

    def batches(self, ctx: Context) -> dict[int, torch.Tensor]:
        """This process's share. Only samples of one length go together, so that there is never any padding."""
        batches = batched(self.ids.result(), BATCH_TOKENS[ctx.session.device.type])
        return dict(ctx.session.peers.share(list(enumerate(batches))))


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


def room_for(ctx: Context) -> Room:
    session = ctx.session
    return Room(session.settings.memory.hidden_gb * 1e9, session.output.scratch, session.device)


def footprint(
    ctx: Context, model: Model, samples: Samples, per_token: int, layers: float, extra: int = 0
) -> dict[str, int]:
    """Bytes of memory and of disk for a pass that holds `layers` layers, and `per_token` bytes of hidden states."""
    spec, hidden = model.spec, samples.most_tokens * per_token
    held = min(hidden, int(ctx.session.settings.memory.hidden_gb * 1e9))
    layer = sum(math.prod(spec.shape(module.role)) for module in spec.modules_of(0)) * model.dtype.itemsize
    batch = 4 * BATCH_TOKENS["cpu"] * 6 * (spec.hidden + spec.ffn) + 8 * spec.hidden * spec.ffn
    return {"memory": int(LIBRARY_BYTES + held + layers * layer + batch + extra), "disk": hidden - held}
