"""Makes further samples from those that there are.

They are for models whose layers have more inputs than the text has tokens for.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from pipeline.work import Work
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler

VARIATION = "variation"  # the kind of such a sample
REPLACED_SHARE = 0.35
MOST_VARIATIONS = 4  # of one sample
VARIATION_WORTH = 0.1  # of new text, in what it shows of a layer's inputs
# A vocabulary has its common tokens first. At this power, half the draws are from its first eighth.
RANK_POWER = 3


def variations(samples: Sequence[Sample], count: int, sampler: Sampler) -> list[Sample]:
    """Makes up to `count` copies in which some tokens are replaced from the vocabulary.

    So every token has a new context. Special tokens are neither replaced nor drawn, so a chat keeps
    its turns.
    """
    tokenizer = sampler.tokenizer()
    draw = random.Random(sampler.seed or 0)
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    vocab = min(len(tokenizer), sampler.vocab)
    ordinary = [token for token in range(vocab) if token not in special]

    def varied(token: int) -> int:
        if token in special or draw.random() >= REPLACED_SHARE:
            return token
        rank = int(len(ordinary) * draw.random() ** RANK_POWER)
        return ordinary[rank]

    copies = []
    for original in islice([*samples] * MOST_VARIATIONS, count):
        ids = [varied(token) for token in original.ids]
        copies.append(replace(original, ids=ids, kind=VARIATION))
    return copies


def worth_of(samples: Sequence[Sample]) -> float:
    """What their average token is worth, where one of new text is worth 1."""
    tokens = sum(len(sample.ids) for sample in samples)
    varied = sum(len(sample.ids) for sample in samples if sample.kind == VARIATION)
    return 1 - (1 - VARIATION_WORTH) * varied / tokens


def without_variations(samples: Samples) -> Samples:
    """The samples of real text alone, for what looks at extremes.

    A token out of its place may cause an extreme that no real text has.
    """

    def draw() -> list[Sample]:
        return [sample for sample in samples.drawn.result() if sample.kind != VARIATION]

    return replace(samples, drawn=Work("leave out variations", draw, samples.drawn))
