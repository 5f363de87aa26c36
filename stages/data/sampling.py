"""Rows to samples. Text is packed into full windows; a conversation or a row of ids is a sample of its own."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from pipeline.errors import UserError, reading

CHARACTERS = 16  # per token: more than real text takes, so that this much of a row always fills a window
_ROLES = {"human": "user", "gpt": "assistant"}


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
            if isinstance(piece, str):
                packed += self._encode(piece + "\n\n")
            else:
                samples.append((self._chat(piece) if isinstance(piece[0], dict) else piece)[: self.length])
            if len(samples) + len(packed) // self.length >= self.count:
                break
        if packed:
            start = self._tokenizer("a").input_ids[:1]
            samples += self._windows(
                packed, start if start == [self._tokenizer.bos_token_id] and self.length > 1 else []
            )
        return self._checked(samples[: self.count])

    def _pieces(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Rows without the empty ones, and none larger than a window needs."""
        most = 4 * self.length
        for number, row in enumerate(rows, 1):
            if isinstance(row, str):
                text = row.strip()
                yield from (text[at : at + most].replace("\r\n", "\n") for at in range(0, len(text), most))
            elif isinstance(row, list) and all(type(item) is int for item in row):
                if row:
                    yield self._checked([row])[0][: self.length]
            elif isinstance(row, list) and all(isinstance(item, dict) for item in row):
                yield self._messages(row, number)
            elif row is not None:
                raise UserError(f"Row {number} of {self.source} is not text, chat messages or token ids: {row!r:.60}.")

    def _messages(self, row: list[dict[str, Any]], number: int) -> list[dict[str, Any]]:
        messages, room = [], CHARACTERS * self.length
        for message in row:
            role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
            if not isinstance(role, str) or not isinstance(content, str | None):
                raise UserError(f"Row {number} of {self.source} has a message without a role and a text as content.")
            if room > 0:
                messages.append(message | {"role": _ROLES.get(role, role), "content": (content or "")[:room]})
                room -= len(content or "") + 1
        return messages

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

    def _chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{self.source} holds chat messages, but the model has no chat template. Give it plain text."
            )
        with reading(f"a conversation in {self.source}", "The model's chat template refuses it."):
            return self._encode(self._tokenizer.apply_chat_template(messages, tokenize=False))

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
