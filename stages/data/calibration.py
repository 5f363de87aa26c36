"""The `data` options, and the samples that they name.

In a list of sources, None stands for the shipped text. A *supply* gives samples with pictures, from
one source or painted by `drawings/`: see `picture_plan.py`.
"""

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

# The key of the report's detail which says that variations of the shipped text were used.
VARIED = "variations"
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
        """Checks what it can, and returns the samples, which are drawn when they are needed.

        It reads no data, but to count the pictures of a model that sees them.
        """
        # The count of 1 is a placeholder. `draw` gives each source a copy with its own count.
        usual = Sampler.of(model, 1, self.seq_len, usual_length, "data")
        enough = demand.enough(usual.length)
        affordable = demand.affordable(usual.length)
        wanted = min(enough, affordable) if self.samples == "auto" else self.samples
        named = self._sources(wanted, ctx)
        seed = ctx.seed if self.shuffle else None
        # The samples are dealt out to the sources in turn.
        counts = [len(range(number, wanted, len(named))) for number in range(len(named))]

        pictures = PicturePlan(sight, model.positions, self.pictures, ctx, "data")
        supplies = []
        for source, count in zip(named, counts, strict=True):
            supplies.append(pictures.of_source(source, count, seed) if source else None)
        if None in named and not pictures.has_users_pictures:
            shipped_count = counts[named.index(None)]
            pictures.drawn(shipped.CALIBRATION, math.ceil(DRAWN_SHARE * shipped_count), ctx.seed)

        def draw() -> list[Sample]:
            by_source = []
            for source, count, supply in zip(named, counts, supplies, strict=True):
                if supply and supply.lacks_text:
                    continue
                sampler = replace(usual, count=count, seed=seed, changes={}, sees=pictures.sees)
                if source:
                    by_source.append(_of_source(source, sampler, ctx))
                else:
                    by_source.append(self._of_shipped(sampler, ctx))
            with_pictures = []
            for picture_supply in pictures.supplies:
                with_pictures += picture_supply.samples()
            pictures.finish(len(with_pictures))
            return _in_turns(by_source) + with_pictures

        text_samples = wanted
        for count, supply in zip(counts, supplies, strict=True):
            if supply and supply.is_known_to_lack_text:
                text_samples -= count
        return Samples(
            drawn=Work("read data", draw),
            most_tokens=text_samples * usual.length,
            length=usual.length,
            names=names_of(named),
            is_bounded=self.samples == "auto" and affordable < enough,
            options=(self, wanted, usual.length),
            expected_pictures=pictures.amount,
        )

    def _sources(self, wanted: int, ctx: Context) -> list[Source | None]:
        """Checks the sources, and declares them as the job's inputs. None is the shipped text."""
        if self.cache_dir and Path(self.cache_dir).expanduser().exists():
            ctx.input(Path(self.cache_dir).expanduser())
        selection = Selection(self.split, self.name, self.files, self.cache_dir)
        named = sources(self.path, self.column, self.separator, selection, ctx, "data")
        if len(named) > wanted:
            raise UserError(f"data.path names {len(named)} sources. Name at most data.samples.")
        selects_something = self.name or self.files or self.split != Data.split
        if selects_something and not any(named):
            raise UserError(
                "data.name, data.split and data.files select nothing in the shipped text. "
                "Leave them out, or name a dataset, as in data=cnn_dailymail."
            )
        ctx.remote += [shipped.digest(shipped.CALIBRATION)] * named.count(None)
        return named

    def _of_shipped(self, sampler: Sampler, ctx: Context) -> list[Sample]:
        """Draws from the shipped text, and adds variations of it if it runs out."""
        sampler = replace(sampler, source=f"data.path={shipped.MIXED}")
        samples = shipped.calibration_samples(sampler)
        if len(samples) < sampler.count:
            if self.samples != "auto":
                _warn_of_variations(len(samples), ctx)
            ctx.report.details[VARIED] = [
                f"past the first {len(samples)} samples of the shipped text"
            ]
            samples += variations(samples, sampler.count - len(samples), sampler)
        # The corpus is made to bear the other changes to its chats, so they need no warning.
        if REFUSED in sampler.changes:
            ctx.warn(f"The shipped text holds chats. {REFUSED}.")
        return samples


def _in_turns(by_source: list[list[Sample]]) -> list[Sample]:
    """The first sample of each source, then the second of each, and so on."""
    samples = []
    for turn in zip_longest(*by_source):
        samples += [sample for sample in turn if sample]
    return samples


def _of_source(source: Source, sampler: Sampler, ctx: Context) -> list[Sample]:
    sampler = replace(sampler, source=f"data.path={source.path}")
    samples = source.draw(sampler)
    warn_of_poor_samples(samples, sampler, source, ctx)
    return samples


def _warn_of_variations(written: int, ctx: Context) -> None:
    ctx.warn(
        "data.samples asks for more text than ships with quantkiln. All of it is used, as "
        f"{written} samples, and then up to {MOST_VARIATIONS} variations of each. New text gains "
        f"about three times as much: add yours with 'data.path=[{shipped.MIXED},FILE]'."
    )
