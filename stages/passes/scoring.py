"""The evaluation pass: a model beside its reference, layer by layer and then logit by logit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pipeline.context import Context
from pipeline.store import Store
from stages.data.samples import Sample, Samples
from stages.numerics.rotation import rotate_vectors
from stages.numerics.rounding import row_chunks
from stages.passes.footprint import budget_for
from stages.passes.scores import WindowScore, metrics_of
from stages.runtime.runner import Runner

LOGITS = 1 << 24  # at a time


def score(store: Store, reference: Store, samples: Samples, ctx: Context) -> dict[str, Any]:
    budget, batches, peers = budget_for(ctx), samples.batches(ctx), ctx.peers
    runners = [Runner(reference, budget), Runner(store, budget)]
    streams = [runner.embed(batches) for runner in runners]
    sizes = runners[0].model.table.sizes
    errors, peak = torch.zeros(sizes.layers, dtype=torch.float64, device=budget.device), 0.0
    exact, rounded = (runner.probe.hidden[0] for runner in runners)
    is_rotated = (rounded - rotate_vectors(exact)).norm() < (rounded - exact).norm()  # with or without a manifest
    with ctx.progress.track("evaluate", sizes.layers + 1) as advance:
        for layers in zip(*(runner.layers() for runner in runners), strict=True):
            index = layers[0].index
            with layers[0].for_many_batches(), layers[1].for_many_batches():
                for number, ids in batches.items():
                    exact, rounded = (layer.advance(each, number) for layer, each in zip(layers, streams, strict=True))
                    layers[0].track(exact)
                    layers[1].track(rounded)
                    gap = rounded - (rotate_vectors(exact) if is_rotated else exact)
                    relative = gap.norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)
                    errors[index] += relative.mean().double() * ids.numel()
            for layer in layers:
                layer.check()
            peak = max(peak, float(layers[1].peak))
            advance(1)
        windows: dict[int, WindowScore] = {}
        for number, stored_tensors in samples.members(ctx).items():
            ends = [runner.head_inputs(stream, number) for runner, stream in zip(runners, streams, strict=True)]
            members = [samples.drawn.result()[stored] for stored in stored_tensors]
            windows.update(zip(stored_tensors, _window_scores(runners, ends, members), strict=True))
        advance(1)
    windows = {stored: each for share in peers.gather(windows) for stored, each in share.items()}
    return metrics_of([windows[number] for number in sorted(windows)]) | {
        "layer_error": (peers.reduce(errors) / samples.tokens).tolist(),
        "peak_activation": max(peers.gather(peak)),
        "text": samples.digest(),
    }


def _window_scores(
    runners: Sequence[Runner], head_inputs: Sequence[torch.Tensor], members: Sequence[Sample]
) -> Iterator[WindowScore]:
    """For the samples of one batch. Only scored positions go through the head."""
    device, step = head_inputs[0].device, max(64, LOGITS // runners[0].model.vocab)
    scored = torch.tensor([each.scored for each in members], device=device).flatten()
    following = torch.tensor([[*each.ids[1:], -1] for each in members], device=device).flatten()
    by_token = []
    for *rows, labels in zip(*(each[scored].split(step) for each in (*head_inputs, following)), strict=True):
        p, q = (runner.logits(each) for runner, each in zip(runners, rows, strict=True))
        by_token += [_token_scores(p[some], q[some], labels[some]) for some in row_chunks(p)]
    by_sample = torch.cat(by_token, 1).cpu().double().split([sum(each.scored) for each in members], 1)
    for sample, (divergences, *others) in zip(members, by_sample, strict=True):
        agreed, predicted, loss, reference_loss = (float(each.sum()) for each in others)
        yield WindowScore(sample.kind, divergences.tolist(), int(agreed), int(predicted), loss, reference_loss)


def _token_scores(p: torch.Tensor, q: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """[5, tokens] from both models' logits, in the order of WindowScore's fields: KL(p || q) comes first."""
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    losses = [torch.nn.functional.nll_loss(each, labels, ignore_index=-1, reduction="none") for each in (q, p)]
    agreed = p.argmax(-1) == q.argmax(-1)
    gaps = q.clamp_(min=-1e30).sub_(p.clamp_(min=-1e30))  # some models rule tokens out with minus infinity
    return torch.stack([0 - gaps.mul_(p.exp_()).sum(-1), agreed, labels >= 0, *losses])
