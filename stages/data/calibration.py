"""The `data` options, and the samples that they name."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.options import Count, CountOrZero, Location, Locations, PathPattern
from pipeline.work import Work
from stages.data import shipped
from stages.data.amount import Demand
from stages.data.picture_plan import PicturePlan, Sight
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler, TextModel
from stages.data.source import Selection, Source, names_of, sources, warn_of_poor_samples
from stages.data.templates import REFUSED
from stages.data.variations import MOST_VARIATIONS, variations

VARIED = "variations"  # the manifest's note that some were drawn
DRAWN_SHARE = 0.5  # drawn pictures for each sample of the shipped text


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
    files: PathPattern = None
    cache_dir: Location = None
    pictures: CountOrZero | Literal["auto"] = "auto"

    def plan(
        self, model: TextModel, sight: Sight, ctx: Context, usual_length: int, demand: Demand
    ) -> Samples:
        """Checks what it can. It reads no data, but to count the pictures of a model that sees them."""
        whole = Sampler.of(model, 1, self.seq_len, usual_length, "data")
        enough, affordable = demand.enough(whole.length), demand.affordable(whole.length)
        wanted = min(enough, affordable) if self.samples == "auto" else self.samples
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
        seed = ctx.seed if self.shuffle else None
        counts = [len(range(number, wanted, len(named))) for number in range(len(named))]
        pictures = PicturePlan(sight, model.positions, self.pictures, ctx, "data")
        supplies = []
        for source, count in zip(named, counts, strict=True):
            supplies.append(pictures.of_source(source, count, seed) if source else None)
        if None in named and not pictures.has_own:
            pictures.drawn(
                shipped.CALIBRATION, math.ceil(DRAWN_SHARE * counts[named.index(None)]), ctx.seed
            )

        def draw() -> list[Sample]:
            by_source = []
            for source, count, supply in zip(named, counts, supplies, strict=True):
                if not (supply and supply.lacks_text):
                    sampler = replace(whole, count=count, seed=seed, changes={}, sees=pictures.sees)
                    by_source.append(
                        _of_source(source, sampler, ctx)
                        if source
                        else self._of_shipped(sampler, ctx)
                    )
            of_text = [sample for turn in zip_longest(*by_source) for sample in turn if sample]
            with_pictures = [sample for supply in pictures.supplies for sample in supply.samples()]
            pictures.finish(len(with_pictures))
            return of_text + with_pictures

        without_text = (
            count
            for count, supply in zip(counts, supplies, strict=True)
            if supply and supply.is_known_to_lack_text
        )
        return Samples(
            Work("read data", draw),
            (wanted - sum(without_text)) * whole.length,
            whole.length,
            names_of(named),
            is_bounded=self.samples == "auto" and affordable < enough,
            options=(self, wanted, whole.length),
            expected_pictures=pictures.amount,
        )

    def _of_shipped(self, sampler: Sampler, ctx: Context) -> list[Sample]:
        sampler = replace(sampler, source=f"data.path={shipped.MIXED}")
        samples = shipped.calibration_samples(sampler)
        if len(samples) < sampler.count:
            if self.samples != "auto":
                _warn_of_variations(len(samples), ctx)
            ctx.report.details[VARIED] = [
                f"past the first {len(samples)} samples of the shipped text"
            ]
            samples += variations(samples, sampler.count - len(samples), sampler)
        if REFUSED in sampler.changes:  # the other changes are what the corpus is made for
            ctx.warn(f"The shipped text holds chats. {REFUSED}.")
        return samples


def _of_source(source: Source, sampler: Sampler, ctx: Context) -> list[Sample]:
    sampler = replace(sampler, source=f"data.path={source.path}")
    samples = source.draw(sampler)
    warn_of_poor_samples(samples, sampler, source, ctx)
    return samples


def _warn_of_variations(written: int, ctx: Context) -> None:
    ctx.warn(
        f"data.samples asks for more text than ships with quantkiln. All of it is used, as {written} samples, and then "
        f"up to {MOST_VARIATIONS} variations of each. New text gains about three times as much: add yours with "
        f"'data.path=[{shipped.MIXED},FILE]'."
    )
