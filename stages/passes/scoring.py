"""The evaluation pass: a model beside its reference, layer by layer and then logit by logit."""

from __future__ import annotations

import math
from typing import Any

import torch

from pipeline.context import Context
from pipeline.store import Store
from stages.data.samples import Samples
from stages.numerics.rotation import turned
from stages.passes.footprint import budget_for
from stages.runtime.runner import Runner

LOGITS = 1 << 24  # at a time


def score(store: Store, reference: Store, samples: Samples, ctx: Context) -> dict[str, Any]:
    budget, batches, peers = budget_for(ctx), samples.batches(ctx), ctx.session.peers
    runners = [Runner(reference, budget), Runner(store, budget)]
    streams = [runner.embed(batches) for runner in runners]
    sizes, tokens = runners[0].model.table.sizes, sum(map(len, samples.ids.result()))
    errors, peak = torch.zeros(sizes.layers, dtype=torch.float64, device=budget.device), 0.0
    exact, rounded = (runner.probe.hidden[0] for runner in runners)
    is_turned = (rounded - turned(exact)).norm() < (rounded - exact).norm()  # the stream has been rotated
    with ctx.session.progress.track("evaluate", sizes.layers + 1) as advance:
        for layers in zip(*(runner.layers() for runner in runners), strict=True):
            index = layers[0].index
            for number, ids in batches.items():
                exact, rounded = (layer.advance(stream, number) for layer, stream in zip(layers, streams, strict=True))
                layers[0].track(exact)
                layers[1].track(rounded)
                gap = rounded - (turned(exact) if is_turned else exact)
                errors[index] += (gap.norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)).mean().double() * ids.numel()
            for layer in layers:
                layer.check()
            peak = max(peak, float(layers[1].peak))
            advance(1)
        sums, by_batch = torch.zeros(4, dtype=torch.float64), {}
        for number, ids in batches.items():
            following = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-1).flatten().to(budget.device)
            ends = [runner.head_inputs(stream, number) for runner, stream in zip(runners, streams, strict=True)]
            chunks = (each.split(max(64, LOGITS // sizes.vocab)) for each in (*ends, following))
            by_token = []
            for *rows, labels in zip(*chunks, strict=True):
                p, q = (runner.logits(each).log_softmax(-1) for runner, each in zip(runners, rows, strict=True))
                totals, divergences = _sums(p, q, labels)
                sums += totals
                by_token.append(divergences)
            by_batch[number] = torch.cat(by_token).view(ids.shape)
        advance(1)
    reference_loss, loss, agreed_tokens, divergence = peers.reduce(sums).tolist()
    gathered = {number: each for share in peers.gather(by_batch) for number, each in share.items()}
    windows = [window for number in sorted(gathered) for window in gathered[number]]
    predicted = max(1, tokens - len(samples.ids.result()))
    return {
        "perplexity": math.exp(min(loss / predicted, 700)),
        "reference_perplexity": math.exp(min(reference_loss / predicted, 700)),
        "kl": max(divergence / tokens, 0.0),
        "kl_p99": max(float(torch.cat(windows).kthvalue(math.ceil(0.99 * tokens)).values), 0.0),
        "top1": agreed_tokens / tokens,
        "layer_error": (peers.reduce(errors) / tokens).tolist(),
        "peak_activation": max(peers.gather(peak)),
        "tokens": tokens,
        "windows": [[len(window), float(window.mean())] for window in windows],  # tokens and KL
        "text": samples.digest(),
    }


def _sums(p: torch.Tensor, q: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both losses, the agreeing predictions and KL(p || q); and that KL for each token. Overwrites p and q."""
    losses = [torch.nn.functional.nll_loss(each, labels, ignore_index=-1, reduction="sum") for each in (p, q)]
    agreed = (p.argmax(-1) == q.argmax(-1)).sum()
    gaps = q.clamp_(min=-1e30).sub_(p.clamp_(min=-1e30))  # some models rule tokens out with minus infinity
    gaps.mul_(p.exp_())
    return torch.stack([*losses, agreed, gaps.sum().neg()]).cpu(), gaps.sum(-1).neg().cpu()
