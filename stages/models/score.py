"""The evaluation pass: a model beside its reference, layer by layer and then logit by logit."""

from __future__ import annotations

import math
from typing import Any

import torch

from pipeline.context import Context
from pipeline.store import Store
from stages.models.passes import Samples, room_for
from stages.models.runner import Runner, checked
from stages.numerics.served import Linear

LOGITS = 1 << 24  # at a time


def score(store: Store, reference: Store, samples: Samples, ctx: Context) -> dict[str, Any]:
    room, batches, peers = room_for(ctx), samples.batches(ctx), ctx.session.peers
    runners = [Runner(reference, room), Runner(store, room)]
    exact, served = streams = [runner.embed(batches) for runner in runners]
    spec, tokens = runners[0].model.spec, sum(map(len, samples.ids.result()))
    errors = torch.zeros(spec.layers, dtype=torch.float64)
    with ctx.session.progress.track("evaluate", spec.layers + 1) as advance:
        for layers in zip(*(runner.layers() for runner in runners), strict=True):
            index = layers[0].index
            for number in exact:
                exact[number], served[number] = x, z = layers[0](exact[number]), layers[1](served[number])
                checked(z - x, index)
                errors[index] += ((z - x).norm(dim=-1) / x.norm(dim=-1).clamp(min=1e-30)).sum().item()
            advance(1)
        ends = [(runner.final_norm(), Linear({"weight": runner.head().weight})) for runner in runners]
        sums = torch.zeros(4, dtype=torch.float64)
        for number, ids in batches.items():
            following = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-1).flatten().to(room.device)
            normed = [norm(stream[number]).flatten(0, 1) for (norm, _), stream in zip(ends, streams, strict=True)]
            for *rows, labels in zip(
                *(t.split(max(64, LOGITS // spec.vocab)) for t in (*normed, following)), strict=True
            ):
                p, q = (head(x / spec.logits_divisor).log_softmax(-1) for (_, head), x in zip(ends, rows, strict=True))
                losses = [
                    torch.nn.functional.nll_loss(each, labels, ignore_index=-1, reduction="sum") for each in (p, q)
                ]
                agreed = (p.argmax(-1) == q.argmax(-1)).sum()
                sums += torch.stack([*losses, agreed, q.sub_(p).mul_(p.exp_()).sum().neg()]).cpu()
        advance(1)
    reference_loss, loss, agreed_tokens, divergence = peers.reduce(sums).tolist()
    predicted = max(1, tokens - len(samples.ids.result()))
    return {
        "perplexity": math.exp(min(loss / predicted, 700)),
        "reference_perplexity": math.exp(min(reference_loss / predicted, 700)),
        "kl": max(0.0, divergence / tokens),
        "top1": agreed_tokens / tokens,
        "layer_error": (peers.reduce(errors) / tokens).tolist(),
        "tokens": tokens,
        "text": samples.digest(),
    }
