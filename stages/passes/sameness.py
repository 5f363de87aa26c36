"""Whether two stores compute the same, on the runner's short probe batch."""

from __future__ import annotations

import torch

from pipeline.context import Context
from pipeline.store import Store
from stages.passes.footprint import budget_for
from stages.runtime.runner import Runner


def logit_gap(store: Store, other: Store, ctx: Context) -> float:
    """How far two stores' logits are apart, relative to their spread.

    A token's gap is std(other's - store's) / std(store's), over the vocabulary. The third worst
    token decides, since floating-point rounding can send a token to another expert.
    """
    first = _logits(store, ctx)
    second = _logits(other, ctx)
    gaps = (second - first).std(-1) / first.std(-1)
    worst_three = gaps.nan_to_num(1.0).topk(3).values
    return float(worst_three[-1])


def _logits(store: Store, ctx: Context) -> torch.Tensor:
    runner = Runner(store, budget_for(ctx))
    for _ in runner.layers():  # each takes the probe along
        pass
    # Some models rule tokens out with minus infinity.
    return runner.logits(runner.head_inputs(runner.probe, 0)).clamp(min=-1e4)
