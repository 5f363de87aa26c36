"""The `evaluate` options, and the kinds of text that they name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError, listed
from pipeline.options import Count, CountOrZero, Location, Locations
from pipeline.work import Work
from stages.data import shipped
from stages.data.files import kind_of
from stages.data.picture_plan import PicturePlan, Sight
from stages.data.picture_samples import PICTURES, SourcePictures
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler, TextModel
from stages.data.source import Selection, Source, names_of, sources, warn_of_poor_samples

USUAL_SAMPLES, USUAL_LENGTH = 32, 512  # of a user's text
DRAWN_PICTURES = 12
MOST_KINDS = 64
LONGEST_CHAT = 8192  # tokens


@dataclass(frozen=True)
class Evaluation:
    """The `evaluate` options."""

    path: Locations = None
    samples: Count | None = None
    seq_len: Count | None = None
    column: str | None = None
    separator: str | None = None
    reference: Location = None
    adapter: Location = None
    max_kl: float | None = None
    enabled: bool | Literal["auto"] = "auto"
    pictures: CountOrZero | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.enabled is False and self.max_kl is not None:
            raise UserError(
                "evaluate.max_kl needs a score. Leave it out, or leave out evaluate.enabled=false."
            )
        if self.adapter and not self.reference:
            raise UserError(
                "evaluate.adapter is merged into evaluate.reference. Name its base there."
            )
        if self.seq_len == 1:
            raise UserError(
                "evaluate.seq_len must be 2 or more, so that there is a token to predict."
            )

    @property
    def is_asked_for(self) -> bool:
        """As against a score that a run takes of its own accord."""
        implied = self.path is not None or self.reference is not None or self.max_kl is not None
        return implied if self.enabled == "auto" else self.enabled

    def plan(self, model: TextModel, sight: Sight, ctx: Context) -> Samples:
        """Checks what it can. It reads no data, but to count the pictures of a model that sees them."""
        usual = Sampler.of(
            model, self.samples or USUAL_SAMPLES, self.seq_len, USUAL_LENGTH, "evaluate"
        )
        named = sources(self.path, self.column, self.separator, Selection("test"), ctx, "evaluate")
        kinds, longest = _kinds(named), max(usual.length, min(LONGEST_CHAT, model.positions))
        of_shipped = self.samples or shipped.usual_scored_samples(usual.length)
        counts = {kind: usual.count if source else of_shipped for kind, source in kinds.items()}
        ctx.remote += [shipped.digest(shipped.HELD_OUT)] if None in kinds.values() else []
        pictures = PicturePlan(sight, model.positions, self.pictures, ctx, "evaluate")
        supplies = {
            kind: pictures.of_source(source, usual.count, None)
            for kind, source in kinds.items()
            if source
        }
        drawn = None
        if None in kinds.values() and PICTURES not in kinds:
            drawn = pictures.drawn(shipped.HELD_OUT, DRAWN_PICTURES, seed=0)

        def draw() -> list[Sample]:
            found = {}
            for kind, source in kinds.items():
                name = f"evaluate.path={source.path if source else shipped.MIXED}"
                sampler = replace(
                    usual, count=counts[kind], source=name, is_for_scoring=True, changes={}
                )
                if source:
                    sampler = replace(sampler, longest_chat=longest, cut_off=[], sees=pictures.sees)
                    found[kind] = _of_source(source, sampler, supplies[kind], ctx)
                else:
                    found[kind] = shipped.held_out_samples(sampler, kind)
            short = [
                kind
                for kind, source in kinds.items()
                if not source and len(found[kind]) < (self.samples or 0)
            ]
            if short:
                tokens = sum(len(sample.ids) for kind in short for sample in found[kind])
                ctx.warn(
                    f"evaluate.samples asks for more {listed(short, 'and')} than ships with quantkiln, so all of it is "
                    f"used: {tokens:,} tokens. Add yours with 'evaluate.path=[{shipped.MIXED},FILE]'."
                )
            samples = [
                replace(sample, kind=kind) for kind, some in found.items() for sample in some
            ]
            samples += drawn.samples() if drawn else []
            pictures.finish(sum(bool(sample.pictures) for sample in samples))
            return samples

        # The last chat of each kind is taken whole, though it may be more than is still asked for.
        with_text = [
            kind
            for kind in kinds
            if not ((supply := supplies.get(kind)) and supply.is_known_to_lack_text)
        ]
        with_chats = sum(source.may_hold_chats for kind in with_text if (source := kinds[kind]))
        most_tokens = sum(counts[kind] for kind in with_text) * usual.length + with_chats * (
            longest - usual.length
        )
        length = longest if with_chats else usual.length
        texts = self.path, self.samples, self.seq_len, self.column, self.separator, self.pictures
        return Samples(
            Work("read evaluate", draw),
            most_tokens,
            length,
            names_of(named),
            options=texts,
            expected_pictures=pictures.amount,
        )


def _of_source(
    source: Source, sampler: Sampler, pictures: SourcePictures | None, ctx: Context
) -> list[Sample]:
    samples = []
    if not (pictures and pictures.lacks_text):
        samples = source.draw(sampler)
        warn_of_poor_samples(samples, sampler, source, ctx)
    if pictures:
        samples += [sample for sample in pictures.samples() if any(sample.scored)]
    if not samples:
        raise UserError(
            f"{sampler.source} holds no answers to score. Add the assistant's turns to its chats."
        )
    return samples


def _kinds(named: list[Source | None]) -> dict[str, Source | None]:
    kinds: dict[str, Source | None] = {}
    for kind, source in chain.from_iterable(map(_by_file, named)):
        if kind in kinds:
            raise UserError(
                f"evaluate.path has two texts named {kind}, and each is scored under its name. Rename or drop one."
            )
        kinds[kind] = source
    if len(kinds) > MOST_KINDS:
        raise UserError(
            f"evaluate.path has {len(kinds)} files, and each is scored by itself. Join them into at most {MOST_KINDS}."
        )
    return kinds


def _by_file(source: Source | None) -> Iterator[tuple[str, Source | None]]:
    if source is None:
        yield from dict.fromkeys(shipped.SHARES).items()
    elif (
        not source.files or kind_of(source.files[0]) == ".arrow"
    ):  # one dataset, on the Hub or saved from it
        yield Path(source.path).absolute().name, source
    else:
        for file in source.files:
            stem = file.name[: file.name.lower().rindex(kind_of(file) or "")]
            yield stem, replace(source, path=str(file), files=(file,))
