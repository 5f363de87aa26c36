"""What the solver does for a text's first token.

A model gives that token a huge activation, and most heads park their attention on it. So an error
there reaches all the tokens after it, though it is one of hundreds in the sums.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from pipeline.lazy import torch
from pipeline.work import Work
from stages.data.samples import Sample, Samples
from stages.models.table import Table, WeightInfo

FIRST_SHARE = 0.2  # of a sample's weight in the moments for q, k and v
MOST_OPENINGS = 1536
_ATTENTION_PARTS = re.compile(r"^[qkv]$|kv|key_value")


def feeds_attention(infos: Sequence[WeightInfo]) -> bool:
    """Whether any of the weights makes queries, keys or values."""
    return any(_ATTENTION_PARTS.search(info.part) for info in infos)


def with_first_tokens_stressed(emphasis: torch.Tensor, length: int) -> torch.Tensor:
    """Raises the weight of each sample's first token to at least FIRST_SHARE of the sample's.

    `emphasis` [samples * length, 1] is a factor on each token's error, so its square is the token's
    weight.
    """
    weights = emphasis.square().view(-1, length)
    weights[:, 0] = weights[:, 0].maximum(FIRST_SHARE * weights.sum(1))
    return weights.sqrt_().view(-1, 1)


def with_openings(samples: Samples, table: Table) -> Samples:
    """Adds *openings*: samples of a single token, for the lowest ids, which are the commonest.

    In a model with experts, a router may decide whether the first token's huge activation is made,
    and a small error then loses all of it. That activation depends on nothing but the token, so the
    solver can be shown most cases. None are added if all samples begin with the same token.
    """
    # Only for plain attention. A recurrent layer pads each sample to a whole chunk and keeps a
    # state for each sample, so many samples of one token would be costly there.
    is_all_attention = len(table.attention) == table.sizes.layers
    if not (table.sizes.experts and is_all_attention):
        return samples
    count = min(MOST_OPENINGS, table.sizes.vocab, samples.most_tokens // 2)

    def draw() -> list[Sample]:
        drawn = samples.drawn.result()
        first_tokens = {sample.ids[0] for sample in drawn}
        if len(first_tokens) == 1:
            return drawn
        return drawn + [Sample.of([token]) for token in range(count)]

    return replace(
        samples,
        drawn=Work("add openings", draw, samples.drawn),
        most_tokens=samples.most_tokens + count,
    )
