"""The `data` options, and the samples that they name."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.options import Count, Location, Locations
from pipeline.work import Work
from stages.data import shipped
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler, TextModel
from stages.data.source import Selection, sources, warn_of_exhausted_corpus, warn_of_poor_samples
from stages.data.templates import REFUSED

# What data.samples=auto asks for.
TOKENS_PER_INPUT = 10
FEWEST_SAMPLES, MOST_SAMPLES = 40, 256


@dataclass(frozen=True)
class Data:
    """The `data` options."""

    path: Locations = None
    column: str | tuple[str, ...] | None = None
    samples: Count | Literal["auto"] = "auto"
    seq_len: Count | None = None
    shuffle: bool = True
    separator: str | None = None
    name: str | None = None
    split: str = "train"
    files: str | None = None
    cache_dir: Location = None

    def plan(self, model: TextModel, ctx: Context, usual_length: int, inputs: float) -> Samples:
        """Checks what it can without reading any data. It takes `inputs` tokens to give every layer one an input."""
        whole = Sampler.of(model, 1, self.seq_len, usual_length, "data")
        wanted = enough_samples(inputs, whole.length) if self.samples == "auto" else self.samples
        if self.cache_dir and Path(self.cache_dir).expanduser().exists():
            ctx.input(Path(self.cache_dir).expanduser())
        selection = Selection(self.split, self.name, self.files, self.cache_dir)
        named = sources(self.path, self.column, self.separator, selection, ctx, "data")
        if len(named) > wanted:
            raise UserError(f"data.path names {len(named)} sources. Name at most data.samples.")
        if not any(named) and (self.name or self.files or self.split != Data.split):
            raise UserError(
                "data.name, data.split and data.files select nothing in the shipped text. "
                "Leave them out, or name a dataset, as in data=cnn_dailymail."
            )
        ctx.remote += [shipped.digest(shipped.CALIBRATION)] * named.count(None)

        def draw() -> list[Sample]:
            found = []
            for number, source in enumerate(named):
                count, seed = len(range(number, wanted, len(named))), ctx.seed if self.shuffle else None
                name = f"data.path={source.path if source else shipped.MIXED}"
                sampler = replace(whole, count=count, seed=seed, source=name, changes={})
                found.append(some := source.draw(sampler) if source else shipped.calibration_samples(sampler))
                if source:
                    warn_of_poor_samples(some, sampler, source.path, ctx, "data")
                    continue
                if len(some) < count and self.samples != "auto":
                    warn_of_exhausted_corpus(some, "text", ctx, "data")
                if REFUSED in sampler.changes:  # the other changes are what the corpus is made for
                    ctx.warn(f"The shipped text holds chats. {REFUSED}.")
            return [sample for turn in zip_longest(*found) for sample in turn if sample]

        return Samples(Work("read data", draw), wanted * whole.length, whole.length)


def enough_samples(inputs: float, length: int) -> int:
    """A multiple of eight, so that the batches come out even."""
    count = 8 * math.ceil(TOKENS_PER_INPUT * inputs / length / 8)
    return min(max(count, FEWEST_SAMPLES), MOST_SAMPLES)
