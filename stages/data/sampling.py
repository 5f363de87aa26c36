"""Rows to samples. Text and conversations are packed into full windows; a row of ids is a sample of its own."""

from __future__ import annotations

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Protocol

from pipeline.errors import UserError, reading
from stages.data.chats import Chat, cleaned, length_of
from stages.data.files import Unfinished
from stages.data.picture_rows import PictureRow
from stages.data.samples import Sample
from stages.data.templates import shared_length, transcript

CHARACTERS = (
    16  # per token: more than real text takes, so that this much of a row always fills a window
)
MOST_OVERFLOW = 16  # times the tokens that are asked for: no more chats are read in the hope of a useful beginning
REMEMBERED_CHATS = 16  # that a chat's opening is compared with
SHORTENED = "They share a long opening, such as a system prompt, so all but the first have only its two ends"
UNSEEN = "The pictures beside them are left out, as the model cannot see or the job takes none"


class _WholeChat(Sample):
    """Of any length, so it counts by its tokens and not as one window."""


class TextModel(Protocol):
    """What sampling needs to know of a model."""

    @property
    def vocab(self) -> int: ...

    @property
    def positions(self) -> int: ...

    def tokenizer(self) -> Any: ...


@dataclass(frozen=True)
class Sampler:
    tokenizer: Callable[[], Any]
    vocab: int
    count: int
    length: int
    seed: int | None = None  # None keeps the rows' order
    source: str = ""
    is_for_scoring: bool = False  # so that a window in which nothing is scored is of no use
    changes: dict[str, None] = field(
        default_factory=dict
    )  # what had to be done to chats, in sentences
    longest_chat: int | None = (
        None  # if given, a chat is a sample of its own, of up to so many tokens
    )
    cut_off: list[int] = field(
        default_factory=list
    )  # and this has the tokens that each longer sample lost
    sees: bool = False  # the chats with pictures are drawn apart, so it passes over them

    @staticmethod
    def of(
        model: TextModel, count: int, length: int | None, usual_length: int, key: str
    ) -> Sampler:
        """Its copies share a tokenizer, which is loaded when the first needs it."""
        if length and length > model.positions:
            raise UserError(
                f"{key}.seq_len={length} is more than the model's {model.positions} positions."
            )
        return Sampler(
            cache(model.tokenizer), model.vocab, count, length or min(usual_length, model.positions)
        )

    @cached_property
    def _start(self) -> list[int]:
        """The BOS token, if the tokenizer puts one first."""
        first = list(self.tokenizer()("a").input_ids[:1])
        return first if first == [self.tokenizer().bos_token_id] and self.length > 1 else []

    def consecutive(self, prefix: Callable[[int], str]) -> list[Sample]:
        """The first windows of one long text, of which `prefix` gives as many characters as asked."""
        needed = (
            self.count * self.length + 64
        )  # the last tokens of a prefix may differ from the whole text's
        characters = 5 * needed
        while (
            len(ids := self._encode(text := prefix(characters))) < needed
            and len(text) == characters
        ):
            characters *= 2
        windows = self._windows(Sample.of(ids if text.strip() else []), with_bos=False)
        return self._checked(self._full(windows) or windows)

    def from_rows(self, rows: Iterable[Any]) -> list[Sample]:
        """A served model meets a chat from its start, so what overflows a window is used only if the rows run out.

        The last window is then short.
        """
        samples: list[Sample] = []
        begun, overflow = Sample.of([]), list[Sample]()
        earlier_chats = deque[list[int]](maxlen=REMEMBERED_CHATS)
        filled = 0.0  # windows
        for piece in self._drawn(self._pieces(rows)):
            if isinstance(piece, Sample):
                taken = [piece]
            elif isinstance(piece, Chat) and self.longest_chat:
                taken = [
                    chat
                    for chat in [self._whole_chat(piece, self.longest_chat)]
                    if self._is_useful(chat)
                ]
            # In a random draw, the next piece does not continue an unfinished one.
            elif isinstance(piece, Unfinished) and self.seed is not None:
                taken = self._full(self._windows(Sample.of(self._encode(piece))))
            else:
                tokens = self._tokens(piece)
                if isinstance(piece, Chat):
                    tokens = self._without_repeated_opening(tokens, earlier_chats)
                windows = self._windows(Sample.joined([begun, tokens]))
                if isinstance(piece, Chat):
                    windows, overflow = windows[:1], overflow + windows[1:]
                begun = (
                    windows.pop()
                    if windows and len(windows[-1].ids) < self.length
                    else Sample.of([])
                )
                taken = list(filter(self._is_useful, windows))
            samples += taken
            filled += sum(map(self._share_of_a_window, taken))
            spare = sum(len(each.ids) for each in overflow) / self.length
            if filled >= self.count or spare > MOST_OVERFLOW * self.count:
                break
        left = self._windows(Sample.joined([begun, *overflow]))
        return self._checked([*samples, *filter(self._is_useful, left)])

    def windows_in(self, samples: Iterable[Sample]) -> int:
        """How many of the `count` they make."""
        return math.ceil(sum(map(self._share_of_a_window, samples)))

    def _share_of_a_window(self, sample: Sample) -> float:
        return len(sample.ids) / self.length if isinstance(sample, _WholeChat) else 1

    def _whole_chat(self, chat: Chat, longest: int) -> Sample:
        tokens = self._tokens(chat)
        lead = [] if tokens.ids[:1] == self._start else self._start
        ids, scored = lead + tokens.ids, [False] * len(lead) + tokens.scored
        self._count_cut(ids, longest)
        return _WholeChat(ids[:longest], scored[:longest])

    def _count_cut(self, ids: list[int], longest: int) -> None:
        if self.longest_chat and len(ids) > longest:
            self.cut_off.append(len(ids) - longest)

    def _without_repeated_opening(self, chat: Sample, earlier_chats: deque[list[int]]) -> Sample:
        """A long system prompt that chats share would leave no room for their turns. Its two ends stay."""
        shared = max((shared_length(chat.ids, ids) for ids in earlier_chats), default=0)
        earlier_chats.append(chat.ids)
        opening = min(shared, chat.scored.index(True) if True in chat.scored else shared)
        if 2 * opening <= self.length:
            return chat
        self.changes[SHORTENED] = None
        end = self.length // 8
        ids, scored = chat.ids, chat.scored
        return Sample(ids[:end] + ids[opening - end :], scored[:end] + scored[opening - end :])

    def _tokens(self, piece: str | Chat) -> Sample:
        if isinstance(piece, str):
            return Sample.of(
                self._encode(piece if isinstance(piece, Unfinished) else piece + "\n\n")
            )
        chat = transcript(piece, self.tokenizer())
        self.changes.update({chat.change: None} if chat.change else {})
        ids = self._encode(chat.text)
        return Sample(ids, chat.scored(ids, self._encode))

    def _pieces(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Rows without the empty ones, and none larger than a few windows need."""
        most, begun = CHARACTERS * self.length, ""
        for number, row in enumerate(map(self._without_pictures, rows), 1):
            if isinstance(row, str):
                text = (begun + row if begun else row.lstrip()).replace("\r\n", "\n")
                *whole, begun = _cut_between_words(
                    text if isinstance(row, Unfinished) else text.rstrip(), most
                )
                yield from map(Unfinished, whole)
                if begun and not isinstance(row, Unfinished):
                    yield begun
                    begun = ""
            elif isinstance(row, list) and all(type(item) is int for item in row):
                if row:
                    self._count_cut(row, self.length)
                    yield Sample.of(self._checked([Sample.of(row)])[0].ids[: self.length])
            elif isinstance(row, Chat):
                room = CHARACTERS * (self.longest_chat or self.length)
                yield cleaned(row, room, f"Row {number} of {self.source}")
            elif row is not None:
                raise UserError(
                    f"Row {number} of {self.source} is not text, chat messages or token ids: {row!r:.60}."
                )

    def _without_pictures(self, row: Any) -> Any:
        if not isinstance(row, PictureRow):
            return row
        if self.sees:
            return None
        if row.has_picture_parts:
            raise UserError(
                f"{row.row} has a picture, but the job has pictures=0, or the model has no vision tower or no "
                "processor for one. Drop the row."
            )
        self.changes[UNSEEN] = None
        return row.chat

    def _drawn(self, pieces: Iterator[Any]) -> Iterable[Any]:
        """A seeded draw in random order. It holds only as many pieces as could be needed."""
        if self.seed is None:
            return pieces
        draw, kept, window = (
            random.Random(self.seed),
            list[tuple[float, int, int, Any]](),
            CHARACTERS * self.length,
        )
        held, enough = 0, self.count * window
        for index, piece in enumerate(pieces):
            worth = (
                window
                if isinstance(piece, Sample)
                else len(piece)
                if isinstance(piece, str)
                else length_of(piece)
            )
            heapq.heappush(kept, (draw.random(), index, worth, piece))
            held += worth
            while held - kept[0][2] >= enough:
                held -= heapq.heappop(kept)[2]
        return [piece for *_, piece in sorted(kept, reverse=True)]

    def _encode(self, text: str) -> list[int]:
        with reading(self.source, "Remove the characters that are not valid Unicode."):
            return list(self.tokenizer()(text, add_special_tokens=False, verbose=False).input_ids)

    def _windows(self, tokens: Sample, with_bos: bool = True) -> list[Sample]:
        """The last may be short. A chat may bring the BOS token itself."""
        windows, first, start = [], 0, self._start if with_bos and tokens.ids else []
        while first < len(tokens.ids):
            lead = [] if tokens.ids[first : first + 1] == start else start
            part = slice(first, first + self.length - len(lead))
            windows.append(
                Sample(
                    lead + tokens.ids[part],
                    [all(tokens.scored[part])] * len(lead) + tokens.scored[part],
                )
            )
            first = part.stop
        return windows

    def _full(self, windows: list[Sample]) -> list[Sample]:
        return [window for window in windows if len(window.ids) == self.length]

    def _is_useful(self, window: Sample) -> bool:
        return any(window.scored) if self.is_for_scoring else bool(window.ids)

    def _checked(self, samples: list[Sample]) -> list[Sample]:
        filled_before = accumulate(map(self._share_of_a_window, samples), initial=0)
        samples = [
            sample
            for sample, filled in zip(samples, filled_before, strict=False)
            if filled < self.count
        ]
        if not samples:
            what = (
                "text to score, which in a chat is the assistant's"
                if self.is_for_scoring
                else "text"
            )
            raise UserError(
                f"{self.source} holds no {what}. Give a file with text, chat messages or token ids."
            )
        for extreme in (
            min(min(each.ids) for each in samples),
            max(max(each.ids) for each in samples),
        ):
            if not 0 <= extreme < self.vocab:
                raise UserError(
                    f"{self.source} gives the token id {extreme}, outside the vocabulary of {self.vocab}. "
                    "Tokenize it with this model's tokenizer."
                )
        return samples


def _cut_between_words(text: str, most: int) -> Iterator[str]:
    """Pieces of at most that many characters, and at least one. Each but the first begins at a space if it can."""
    start = 0
    while len(text) - start > most:
        end = text.rfind(" ", start + most // 2, start + most)
        yield text[start : (start := end if end > 0 else start + most)]
    yield text[start:]
