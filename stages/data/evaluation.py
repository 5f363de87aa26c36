"""The `evaluate` options, and the kinds of text that they name.

A *kind* is a text that gets a score of its own: each of the shipped text's (chat, code and so on),
each of a user's files, or a dataset. A *supply* gives samples with pictures: see `picture_plan.py`.
"""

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

USUAL_SAMPLES = 32  # of a user's text
USUAL_LENGTH = 512  # tokens
DRAWN_PICTURES = 12
MOST_KINDS = 64
LONGEST_CHAT = 8192  # tokens

_Kinds = dict[str, Source | None]
"""The texts by the names that they are scored under. None stands for the shipped text."""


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
        """Whether the user asks for a score, as against one that a run takes of its own accord."""
        if self.enabled != "auto":
            return self.enabled
        return self.path is not None or self.reference is not None or self.max_kl is not None

    def plan(self, model: TextModel, sight: Sight, ctx: Context) -> Samples:
        """Checks what it can, and returns the samples, which are drawn when they are needed.

        It reads no data, but to count the pictures of a model that sees them.
        """
        count = self.samples or USUAL_SAMPLES
        usual = Sampler.of(model, count, self.seq_len, USUAL_LENGTH, "evaluate")
        named = sources(self.path, self.column, self.separator, Selection("test"), ctx, "evaluate")
        kinds = _kinds(named)
        longest_chat = max(usual.length, min(LONGEST_CHAT, model.positions))
        shipped_count = self.samples or shipped.usual_scored_samples(usual.length)
        counts = {kind: usual.count if source else shipped_count for kind, source in kinds.items()}
        has_shipped_text = None in kinds.values()
        if has_shipped_text:
            ctx.remote.append(shipped.digest(shipped.HELD_OUT))

        pictures = PicturePlan(sight, model.positions, self.pictures, ctx, "evaluate")
        supplies = {}
        for kind, source in kinds.items():
            if source:
                supplies[kind] = pictures.of_source(source, usual.count, seed=None)
        drawings = None
        if has_shipped_text and PICTURES not in kinds:
            drawings = pictures.drawn(shipped.HELD_OUT, DRAWN_PICTURES, seed=0)

        def draw_kind(kind: str) -> list[Sample]:
            source = kinds[kind]
            path = source.path if source else shipped.MIXED
            sampler = replace(
                usual,
                count=counts[kind],
                source=f"evaluate.path={path}",
                is_for_scoring=True,
                changes={},
            )
            if not source:
                return shipped.held_out_samples(sampler, kind)
            sampler = replace(sampler, longest_chat=longest_chat, cut_off=[], sees=pictures.sees)
            return _of_source(source, sampler, supplies[kind], ctx)

        def draw() -> list[Sample]:
            by_kind = {kind: draw_kind(kind) for kind in kinds}
            self._warn_if_shipped_text_is_short(by_kind, kinds, ctx)
            samples = []
            for kind, of_kind in by_kind.items():
                samples += [replace(sample, kind=kind) for sample in of_kind]
            if drawings:
                samples += drawings.samples()
            pictures.finish(sum(bool(sample.pictures) for sample in samples))
            return samples

        most_tokens = 0
        length = usual.length
        for kind, source in kinds.items():
            supply = supplies.get(kind)
            if supply and supply.is_known_to_lack_text:
                continue
            most_tokens += counts[kind] * usual.length
            if source and source.may_hold_chats:
                # The last chat is taken whole, though it may be more than is still asked for.
                most_tokens += longest_chat - usual.length
                length = longest_chat
        options = self.path, self.samples, self.seq_len, self.column, self.separator, self.pictures
        return Samples(
            drawn=Work("read evaluate", draw),
            most_tokens=most_tokens,
            length=length,
            names=names_of(named),
            options=options,
            expected_pictures=pictures.amount,
        )

    def _warn_if_shipped_text_is_short(
        self, by_kind: dict[str, list[Sample]], kinds: _Kinds, ctx: Context
    ) -> None:
        short_kinds = []
        tokens = 0
        for kind, samples in by_kind.items():
            is_shipped = kinds[kind] is None
            if is_shipped and len(samples) < (self.samples or 0):
                short_kinds.append(kind)
                tokens += sum(len(sample.ids) for sample in samples)
        if short_kinds:
            ctx.warn(
                f"evaluate.samples asks for more {listed(short_kinds, 'and')} than ships with "
                f"quantkiln, so all of it is used: {tokens:,} tokens. Add yours with "
                f"'evaluate.path=[{shipped.MIXED},FILE]'."
            )


def _of_source(
    source: Source, sampler: Sampler, pictures: SourcePictures | None, ctx: Context
) -> list[Sample]:
    """Draws one source's samples to score: those of text alone, and then those with pictures."""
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


def _kinds(named: list[Source | None]) -> _Kinds:
    """Names each text, and refuses two of one name."""
    kinds: _Kinds = {}
    for kind, source in chain.from_iterable(map(_by_file, named)):
        if kind in kinds:
            raise UserError(
                f"evaluate.path has two texts named {kind}, and each is scored under its name. "
                "Rename or drop one."
            )
        kinds[kind] = source
    if len(kinds) > MOST_KINDS:
        raise UserError(
            f"evaluate.path has {len(kinds)} files, and each is scored by itself. "
            f"Join them into at most {MOST_KINDS}."
        )
    return kinds


def _by_file(source: Source | None) -> Iterator[tuple[str, Source | None]]:
    """Splits a source into the texts that are scored apart, each with its name."""
    if source is None:
        for kind in shipped.SHARES:
            yield kind, None
    elif not source.files or kind_of(source.files[0]) == ".arrow":
        # It is one dataset, on the Hub or saved from it.
        yield Path(source.path).absolute().name, source
    else:
        for file in source.files:
            suffix_start = file.name.lower().rindex(kind_of(file) or "")
            yield file.name[:suffix_start], replace(source, path=str(file), files=(file,))
