"""The `data` options, and the samples that they name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.options import Count, Location, Locations
from pipeline.work import Work
from stages.data import shipped
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler, TextModel
from stages.data.source import Selection, sources, warn_of_exhausted_corpus, warn_of_poor_samples
from stages.data.templates import REFUSED


@dataclass(frozen=True)
class Data:
    """The `data` options."""

    path: Locations = None
    column: str | tuple[str, ...] | None = None
    samples: Count = 128
    seq_len: Count | None = None
    shuffle: bool = True
    separator: str | None = None
    name: str | None = None
    split: str = "train"
    files: str | None = None
    cache_dir: Location = None

    def plan(self, model: TextModel, ctx: Context, usual_length: int) -> Samples:
        """Checks what it can without reading any data."""
        whole = Sampler.of(model, self.samples, self.seq_len, usual_length, "data")
        if self.cache_dir and Path(self.cache_dir).expanduser().exists():
            ctx.input(Path(self.cache_dir).expanduser())
        selection = Selection(self.split, self.name, self.files, self.cache_dir)
        named = sources(self.path, self.column, self.separator, selection, ctx, "data")
        if len(named) > self.samples:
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
                count, seed = len(range(number, self.samples, len(named))), ctx.seed if self.shuffle else None
                name = f"data.path={source.path if source else shipped.MIXED}"
                sampler = replace(whole, count=count, seed=seed, source=name, changes={})
                found.append(some := source.draw(sampler) if source else shipped.calibration_samples(sampler))
                if source:
                    warn_of_poor_samples(some, sampler, source.path, ctx, "data")
                    continue
                if len(some) < count:
                    warn_of_exhausted_corpus(some, "text", ctx, "data")
                if REFUSED in sampler.changes:  # the other changes are what the corpus is made for
                    ctx.warn(f"The shipped text holds chats. {REFUSED}.")
            return [sample for turn in zip_longest(*found) for sample in turn if sample]

        return Samples(Work("read data", draw), self.samples * whole.length, whole.length)
