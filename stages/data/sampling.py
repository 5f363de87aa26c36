"""Rows to samples. Text is packed into full windows; a conversation or a row of ids is a sample of its own."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from pipeline.errors import UserError, reading
from stages.data.chats import cleaned, rendered
from stages.data.columns import Chat
from stages.data.files import Unfinished

CHARACTERS = 16  # per token: more than real text takes, so that this much of a row always fills a window


class TextModel(Protocol):
    """What sampling needs to know of a model."""

    @property
    def vocab(self) -> int: ...

    @property
    def positions(self) -> int: ...

    @property
    def is_demo(self) -> bool: ...

    def tokenizer(self) -> Any: ...


@dataclass(frozen=True)
class Sampler:
    model: TextModel
    count: int
    length: int
    seed: int | None  # None keeps the rows' order
    source: str

    @cached_property
    def _tokenizer(self) -> Any:
        return self.model.tokenizer()

    @cached_property
    def _start(self) -> list[int]:
        """The BOS token, if the tokenizer puts one first."""
        first = list(self._tokenizer("a").input_ids[:1])
        return first if first == [self._tokenizer.bos_token_id] and self.length > 1 else []

    def consecutive(self, prefix: Callable[[int], str]) -> list[list[int]]:
        """The first windows of one long text, of which `prefix` gives as many characters as asked."""
        needed = self.count * self.length + 64  # the last tokens of a prefix may differ from the whole text's
        characters = 5 * needed
        while len(ids := self._encode(text := prefix(characters))) < needed and len(text) == characters:
            characters *= 2
        return self._checked(self._windows(ids if text.strip() else [], []))

    def from_rows(self, rows: Iterable[Any]) -> list[list[int]]:
        samples: list[list[int]] = []
        packed: list[int] = []
        for piece in self._drawn(self._pieces(rows)):
            # In a random draw, the next piece does not continue an unfinished one.
            if isinstance(piece, Unfinished) and self.seed is not None:
                samples += [ids for ids in self._windows(self._encode(piece), self._start) if len(ids) == self.length]
            elif isinstance(piece, str):
                packed += self._encode(piece if isinstance(piece, Unfinished) else piece + "\n\n")
            elif isinstance(piece, Chat):
                samples.append(self._encode(rendered(piece, self._tokenizer, self.source))[: self.length])
            else:
                samples.append(piece)
            if len(samples) + len(packed) // self.length >= self.count:
                break
        if packed:
            samples += self._windows(packed, self._start)
        return self._checked(samples[: self.count])

    def _pieces(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Rows without the empty ones, and none larger than a few windows need."""
        most, begun = CHARACTERS * self.length, ""
        for number, row in enumerate(rows, 1):
            if isinstance(row, str):
                text = (begun + row if begun else row.lstrip()).replace("\r\n", "\n")
                *whole, begun = _cut_between_words(text if isinstance(row, Unfinished) else text.rstrip(), most)
                yield from map(Unfinished, whole)
                if begun and not isinstance(row, Unfinished):
                    yield begun
                    begun = ""
            elif isinstance(row, list) and all(type(item) is int for item in row):
                if row:
                    yield self._checked([row])[0][: self.length]
            elif isinstance(row, Chat) or (isinstance(row, list) and all(isinstance(item, dict) for item in row)):
                yield cleaned(row if isinstance(row, Chat) else Chat(row), most, f"Row {number} of {self.source}")
            elif row is not None:
                raise UserError(f"Row {number} of {self.source} is not text, chat messages or token ids: {row!r:.60}.")

    def _drawn(self, pieces: Iterator[Any]) -> Iterable[Any]:
        """A seeded draw in random order. It holds only as many pieces as could be needed."""
        if self.seed is None:
            return pieces
        draw, kept, window = random.Random(self.seed), list[tuple[float, int, int, Any]](), CHARACTERS * self.length
        held, enough = 0, self.count * window
        for index, piece in enumerate(pieces):
            worth = len(piece) if isinstance(piece, str) else window
            heapq.heappush(kept, (draw.random(), index, worth, piece))
            held += worth
            while held - kept[0][2] >= enough:
                held -= heapq.heappop(kept)[2]
        return [piece for *_, piece in sorted(kept, reverse=True)]

    def _encode(self, text: str) -> list[int]:
        with reading(self.source, "Remove the characters that are not valid Unicode."):
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _windows(self, ids: list[int], start: list[int]) -> list[list[int]]:
        """Full windows, or the one short window that the text allows."""
        step = self.length - len(start)
        firsts = range(0, max(len(ids) - step, 0) + 1, step)[: self.count]
        return [start + ids[first : first + step] for first in firsts if ids]

    def _checked(self, samples: list[list[int]]) -> list[list[int]]:
        if not samples:
            raise UserError(f"{self.source} holds no text. Give a file with text, chat messages or token ids.")
        for extreme in (min(map(min, samples)), max(map(max, samples))):
            if not 0 <= extreme < self.model.vocab:
                raise UserError(
                    f"{self.source} gives the token id {extreme}, outside the vocabulary of {self.model.vocab}. "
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
