"""Samples with pictures: those of a user's source, and those that are drawn by a program."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

from pipeline.context import Context
from pipeline.digest import digest_of, stamp
from pipeline.errors import UserError, cause
from pipeline.lazy import torch
from pipeline.text import private, sentence
from stages.data.drawings import drawn_chat, is_tiled
from stages.data.picture_rows import PictureChat, PictureRow
from stages.data.samples import PictureAmount, Pictures, Sample
from stages.data.source import Source
from stages.data.templates import transcript

PICTURES = "pictures"  # the kind of the drawn ones


class Processor(Protocol):
    """What makes a model's inputs of a text and its pictures.

    `ModelProcessor` in `models/processor.py` is the implementation, and describes the methods.
    """

    @property
    def tokenizer(self) -> Any: ...

    @property
    def digest(self) -> str: ...

    def inputs(self, text: str, images: list[Any], may_tile: bool) -> dict[str, torch.Tensor]: ...

    def amount_of(self, inputs: Mapping[str, torch.Tensor]) -> PictureAmount: ...


@dataclass(frozen=True)
class PictureSampler:
    """Makes samples of chats with pictures, through a model's processor."""

    processor: Processor
    positions: int
    # What had to be done to chats, as an ordered set of sentences.
    changes: dict[str, None] = field(default_factory=dict)

    def sample(self, chat: PictureChat) -> Sample:
        """Makes one sample of a chat, whatever its length."""
        written = transcript(chat.chat, self.processor.tokenizer, has_pictures=True)
        if written.change:
            self.changes[written.change] = None
        inputs = partial(self._inputs, chat, written.text)
        ids = inputs()["input_ids"][0].tolist()
        text_ids = self._encode(written.text)
        scored_in_text = written.scored(text_ids, self._encode)
        scored = _carried_over(scored_in_text, text_ids, ids)
        digest = digest_of(
            ids, self.processor.digest, [picture.digest() for picture in chat.pictures]
        )
        return Sample(ids, scored, pictures=Pictures(digest, inputs))

    def amount(self, chat: PictureChat, count: int) -> PictureAmount:
        """The amount that so many chats like this one make."""
        written = transcript(chat.chat, self.processor.tokenizer, has_pictures=True)
        one = self.processor.amount_of(self._inputs(chat, written.text))
        return replace(
            one, count=count, all_tokens=count * one.all_tokens, all_patches=count * one.all_patches
        )

    def _inputs(self, chat: PictureChat, text: str) -> dict[str, torch.Tensor]:
        images = [picture.open() for picture in chat.pictures]
        try:
            inputs = self.processor.inputs(text, images, chat.may_be_tiled)
        except UserError:
            raise
        except Exception as error:  # a processor may raise anything
            raise UserError(
                f"{chat.row} is refused by the model's processor: {cause(error)}."
            ) from error
        tokens = inputs["input_ids"].numel()
        if tokens > self.positions:
            raise UserError(
                f"{chat.row} makes {tokens:,} tokens with its pictures, and the model has "
                f"{self.positions:,} positions. Scale the pictures down, or shorten the chat."
            )
        return inputs

    def _encode(self, text: str) -> list[int]:
        encoded = self.processor.tokenizer(text, add_special_tokens=False, verbose=False)
        return list(encoded.input_ids)


def _carried_over(flags: list[bool], text_ids: list[int], ids: list[int]) -> list[bool]:
    """Moves flags from a text's tokens to the same tokens in the processor's `ids`.

    Those have the pictures' tokens too, whose flags are False.
    """
    carried = [False] * len(ids)
    matcher = SequenceMatcher(None, text_ids, ids, autojunk=False)
    for old, new, size in matcher.get_matching_blocks():
        carried[new : new + size] = flags[old : old + size]
    return carried


@dataclass(frozen=True)
class DrawnPictures:
    """The stand-ins for a user's pictures, as the shipped text is for a user's text."""

    sampler: PictureSampler
    # `shipped.CALIBRATION` or `shipped.HELD_OUT`. Each has pictures of its own.
    part: Path
    seed: int
    count: int
    ctx: Context
    key: str  # data or evaluate
    is_asked_for: bool  # the option `pictures` is a number, and not auto
    # Whether the output leaves the vision tower out, which only the finished plan knows.
    is_needless: Callable[[], bool]

    @cached_property
    def _expected(self) -> PictureAmount:
        """The amount that the pictures make.

        A job that did not ask for pictures goes on without them if the processor cannot take them.
        """
        try:
            return self._amount_of(tiled=True) + self._amount_of(tiled=False)
        except UserError as error:
            if self.is_asked_for:
                raise
            self.ctx.warn(sentence("{} {}", without_pictures(self.key), private(error)))
            return PictureAmount()

    def _amount_of(self, tiled: bool) -> PictureAmount:
        """The amount of the pictures that are tiled, or of the others, judged by the first."""
        numbers = [number for number in range(self.count) if is_tiled(self.part, number) == tiled]
        if not numbers:
            return PictureAmount()
        return self.sampler.amount(drawn_chat(self.part, self.seed, numbers[0]), len(numbers))

    def amount(self) -> PictureAmount:
        if self.is_needless() and not self.is_asked_for:
            return PictureAmount()
        return self._expected

    def samples(self) -> list[Sample]:
        chats = (drawn_chat(self.part, self.seed, number) for number in range(self.amount().count))
        return [replace(self.sampler.sample(chat), kind=PICTURES) for chat in chats]


def without_pictures(key: str) -> str:
    """The warning for a model that sees pictures, and gets none."""
    what = "calibrated" if key == "data" else "scored"
    return (
        f"This model sees pictures, and is {what} on text alone "
        f"({key}.pictures=0 says so without this warning)."
    )


@dataclass(frozen=True)
class SourcePictures:
    """Up to `count` of a source's chats with pictures.

    With a seed they are a random draw, and without one they are the first.

    A plan reads local files, and downloads no Hub dataset. So the `is_known_to` properties are
    False for a dataset, while `lacks_text` and `samples` download it.
    """

    sampler: PictureSampler
    source: Source
    count: int
    seed: int | None
    ctx: Context

    def declare(self) -> None:
        """Declares the pictures' files as inputs.

        It reads local data files through, so that a bad picture is refused before any work is done.
        """
        if not self.source.files:
            return
        for chat in self._survey.chats:
            for picture in chat.pictures:
                if isinstance(picture.content, Path):
                    self.ctx.input(picture.content)

    @property
    def is_known_to_have_pictures(self) -> bool:
        return bool(self.source.files and self._survey.chats)

    @property
    def is_known_to_lack_text(self) -> bool:
        return bool(self.source.files) and self.lacks_text

    @property
    def lacks_text(self) -> bool:
        """Whether each of the source's rows has a picture."""
        return bool(self._survey.chats) and not self._survey.has_text

    @cached_property
    def _expected(self) -> PictureAmount:
        """The amount, judged by the largest chat.

        It is nothing for a Hub dataset, which is not there yet.
        """
        if not (self.source.files and self._survey.largest):
            return PictureAmount()
        return self.sampler.amount(self._survey.largest, len(self._survey.chats))

    def amount(self) -> PictureAmount:
        return self._expected

    def samples(self) -> list[Sample]:
        samples = [self.sampler.sample(chat) for chat in self._survey.chats]
        for change in self.sampler.changes:
            self.ctx.warn(sentence("{} holds chats with pictures. {}.", self.source.name, change))
        return samples

    @cached_property
    def _survey(self) -> _Survey:
        if not (self.count and self.source.may_hold_chats):
            return _Survey([], None, has_text=True)
        stamps = tuple(stamp(file) for file in self.source.files)
        return _survey_of(self.source, stamps, self.count, self.seed)


@dataclass(frozen=True)
class _Survey:
    """What reading a source through has shown."""

    chats: list[PictureChat]  # those that were chosen
    largest: PictureChat | None  # of those, in pixels
    has_text: bool  # whether any row has no picture


@lru_cache(maxsize=8)
def _survey_of(source: Source, stamps: object, count: int, seed: int | None) -> _Survey:
    """Reads a source, and chooses `count` of its chats with pictures.

    It is reservoir sampling: each chat gets a random priority, and the highest are kept. Without a
    seed, the earlier chat has the higher one. The result is cached, as a job is planned several
    times. `stamps` is only a part of that cache's key, so that a changed file is read again.
    """
    draw = random.Random(seed)
    kept: list[tuple[float, int, PictureRow]] = []  # a heap, with the lowest priority first
    has_text = False
    for number, row in enumerate(source.rows()):
        if seed is None and has_text and len(kept) == count:
            break
        if not isinstance(row, PictureRow):
            has_text = has_text or bool(row)
            continue
        priority = -number if seed is None else draw.random()
        heapq.heappush(kept, (priority, number, row))
        if len(kept) > count:
            heapq.heappop(kept)
    chats = [row.parsed() for *_, row in sorted(kept, reverse=True)]
    return _Survey(chats, max(chats, key=_pixels_in, default=None), has_text)


def _pixels_in(chat: PictureChat) -> int:
    images = (picture.open() for picture in chat.pictures)
    return sum(image.width * image.height for image in images)
