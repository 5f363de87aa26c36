"""Which pictures the options `data` or `evaluate` ask for, of a model that may see none.

A *supply* gives samples with pictures: `SourcePictures` those of a user's source, and
`DrawnPictures` those that `drawings/` paints. While a job is planned, `of_source` and `drawn` add
supplies, and `amount` estimates them. When the samples are needed, the caller takes each supply's
`samples`, and then calls `finish`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError
from stages.data.picture_samples import (
    DrawnPictures,
    PictureSampler,
    Processor,
    SourcePictures,
    without_pictures,
)
from stages.data.samples import PictureAmount
from stages.data.source import Source


@dataclass(frozen=True)
class Sight:
    """What a job's model can do with pictures."""

    has_tower: bool = False
    # None if the model's folder lacks it, or if quantkiln does not know its family.
    processor: Processor | None = None
    # Tells whether each of the job's checkpoints leaves the tower out. Only the finished plan knows
    # that, so it is a function. The default, `bool`, returns False.
    is_written_blind: Callable[[], bool] = bool


@dataclass
class PicturePlan:
    """Collects the supplies of samples with pictures, for the options under one `key`."""

    sight: Sight
    positions: int
    asked: int | Literal["auto"]  # the option `pictures`
    ctx: Context
    key: str  # data or evaluate
    supplies: list[DrawnPictures | SourcePictures] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.asked not in ("auto", 0) and not self.sight.processor:
            lack = "processor that quantkiln can use" if self.sight.has_tower else "vision tower"
            raise UserError(
                f"{self.key}.pictures={self.asked}, and this model has no {lack}. Leave it out."
            )

    @property
    def sees(self) -> bool:
        """Whether the job takes pictures at all."""
        return self.sight.processor is not None and self.asked != 0

    @property
    def has_users_pictures(self) -> bool:
        """Whether the user's files have pictures."""
        return any(
            isinstance(supply, SourcePictures) and supply.is_known_to_have_pictures
            for supply in self.supplies
        )

    def of_source(self, source: Source, usual: int, seed: int | None) -> SourcePictures | None:
        """Adds and returns the supply of a source's own pictures, if the job takes any."""
        if not (self.sight.processor and self.sees):
            return None
        supply = SourcePictures(
            sampler=PictureSampler(self.sight.processor, self.positions),
            source=source,
            count=self._count(usual),
            seed=seed,
            ctx=self.ctx,
        )
        supply.declare()
        self.supplies.append(supply)
        return supply

    def drawn(self, part: Path, usual: int, seed: int) -> DrawnPictures | None:
        """Adds and returns a supply of drawn pictures, if the job takes any.

        `part` is `shipped.CALIBRATION` or `shipped.HELD_OUT`, and `usual` is their number with
        pictures=auto.
        """
        if not (self.sight.processor and self._count(usual)):
            return None
        supply = DrawnPictures(
            sampler=PictureSampler(self.sight.processor, self.positions),
            part=part,
            seed=seed,
            count=self._count(usual),
            ctx=self.ctx,
            key=self.key,
            is_asked_for=self.asked != "auto",
            is_needless=self.sight.is_written_blind,
        )
        self.supplies.append(supply)
        return supply

    def amount(self) -> PictureAmount:
        return sum((supply.amount() for supply in self.supplies), PictureAmount())

    def finish(self, drawn: int) -> None:
        """Warns if a model that sees has got no pictures.

        `drawn` is the number of samples with any.
        """
        if drawn or self.asked == 0 or not self.sight.has_tower or self.sight.is_written_blind():
            return
        if any(isinstance(supply, DrawnPictures) for supply in self.supplies):
            return  # `DrawnPictures` has warned already, with the processor's error
        if self.sight.processor:
            remedy = (
                f"Add chats with pictures to {self.key}.path, or add mixed to it for drawn ones."
            )
        else:
            remedy = "Its folder has no processor that quantkiln can use."
        self.ctx.warn(f"{without_pictures(self.key)} {remedy}")

    def _count(self, usual: int) -> int:
        return usual if self.asked == "auto" else self.asked
