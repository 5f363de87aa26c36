"""Turns rows into samples.

Text and conversations are packed into full windows. A row of ids is a sample of its own.

A *row* is what a source yields: a text, a `Chat`, a `PictureRow` or a list of token ids. A *piece*
is a row that has been checked and cut to a bounded size. Pieces are shuffled if there is a seed,
then tokenized and packed.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Protocol

from pipeline.errors import UserError, reading
from stages.data.chats import Chat, cleaned, length_of
from stages.data.files import Unfinished
from stages.data.picture_rows import PictureRow
from stages.data.samples import Sample
from stages.data.templates import shared_length, transcript

# Characters per token. It is more than real text takes, so this much of a row always fills a
# window.
CHARACTERS = 16
USUAL_CHARACTERS = 5  # per token, as a first guess
SPARE_TOKENS = 64  # at the end of a text's prefix, which may differ from the whole text's
# A chat's *overflow* is what does not fit into the window that it starts in. Reading stops once
# that is this many times the tokens that are asked for, and the overflow fills the windows left.
MOST_OVERFLOW = 16
REMEMBERED_CHATS = 16  # that a chat's opening is compared with
SHORTENED = (
    "They share a long opening, such as a system prompt, "
    "so all but the first have only its two ends"
)
UNSEEN = "The pictures beside them are left out, as the model cannot see or the job takes none"


class _WholeChat(Sample):
    """A chat that is one sample of any length, so it counts by its tokens and not as one window."""


class TextModel(Protocol):
    """What sampling needs to know of a model."""

    @property
    def vocab(self) -> int: ...

    @property
    def positions(self) -> int: ...

    def tokenizer(self) -> Any: ...


@dataclass(frozen=True)
class Sampler:
    """Makes up to `count` samples from rows. A *window* is a sample of `length` tokens.

    Though it is frozen, drawing adds to `changes` and `cut_off`, from which the caller makes its
    warnings. `replace` shares them between copies, so a caller passes fresh ones for each source.
    """

    tokenizer: Callable[[], Any]
    vocab: int
    count: int
    length: int
    seed: int | None = None  # None keeps the rows' order
    source: str = ""  # names the rows in an error
    is_for_scoring: bool = False  # so that a window in which nothing is scored is of no use
    # What had to be done to chats, as an ordered set of sentences.
    changes: dict[str, None] = field(default_factory=dict)
    # If this is given, a chat is a sample of its own, of up to so many tokens.
    longest_chat: int | None = None
    # With `longest_chat`, this collects the number of tokens that each longer sample lost.
    cut_off: list[int] = field(default_factory=list)
    # Whether the job takes pictures. Rows with any are then passed over, as a `PicturePlan` samples
    # them.
    sees: bool = False

    @staticmethod
    def of(
        model: TextModel, count: int, length: int | None, usual_length: int, key: str
    ) -> Sampler:
        """Makes a sampler for a model.

        Its copies share a tokenizer, which is loaded when the first needs it.
        """
        if length and length > model.positions:
            raise UserError(
                f"{key}.seq_len={length} is more than the model's {model.positions} positions."
            )
        length = length or min(usual_length, model.positions)
        return Sampler(cache(model.tokenizer), model.vocab, count, length)

    @cached_property
    def _start(self) -> list[int]:
        """The BOS token, if the tokenizer puts one first."""
        first = list(self.tokenizer()("a").input_ids[:1])
        is_bos = first == [self.tokenizer().bos_token_id]
        return first if is_bos and self.length > 1 else []

    def consecutive(self, prefix: Callable[[int], str]) -> list[Sample]:
        """The first windows of one long text, with no BOS token.

        `prefix(n)` returns the text's first n characters, or all of it if it is shorter.
        """
        needed = self.count * self.length + SPARE_TOKENS
        characters = USUAL_CHARACTERS * needed
        while True:
            text = prefix(characters)
            ids = self._encode(text)
            is_whole_text = len(text) != characters
            if len(ids) >= needed or is_whole_text:
                break
            characters *= 2
        if not text.strip():
            ids = []
        windows = self._windows(Sample.of(ids), with_bos=False)
        return self._checked(self._full(windows) or windows)

    def from_rows(self, rows: Iterable[Any]) -> list[Sample]:
        """Makes samples from rows of text, chats or token ids.

        A served model meets a chat from its start, so what overflows a window is used only if the
        rows run out. The last window is then short.
        """
        samples: list[Sample] = []
        begun = Sample.of([])  # the window that is not full yet
        overflow: list[Sample] = []
        earlier_chats = deque[list[int]](maxlen=REMEMBERED_CHATS)
        filled = 0.0  # windows
        for piece in self._drawn(self._pieces(rows)):
            if isinstance(piece, Sample):
                taken = [piece]
            elif isinstance(piece, Chat) and self.longest_chat:
                taken = self._useful([self._whole_chat(piece, self.longest_chat)])
            elif isinstance(piece, Chat):
                tokens = self._without_repeated_opening(self._tokens(piece), earlier_chats)
                windows = self._windows(Sample.joined([begun, tokens]))
                overflow += windows[1:]
                taken, begun = self._finished_and_begun(windows[:1])
            elif isinstance(piece, Unfinished) and self.seed is not None:
                # In a random draw, the next piece does not continue an unfinished one.
                taken = self._full(self._windows(Sample.of(self._encode(piece))))
            else:
                windows = self._windows(Sample.joined([begun, self._tokens(piece)]))
                taken, begun = self._finished_and_begun(windows)
            samples += taken
            filled += sum(map(self._share_of_a_window, taken))
            spare = sum(len(window.ids) for window in overflow) / self.length
            if filled >= self.count or spare > MOST_OVERFLOW * self.count:
                break
        left_over = self._windows(Sample.joined([begun, *overflow]))
        return self._checked(samples + self._useful(left_over))

    def _finished_and_begun(self, windows: list[Sample]) -> tuple[list[Sample], Sample]:
        """Splits windows into the full ones that are of use, and a last one that is not full."""
        if windows and len(windows[-1].ids) < self.length:
            return self._useful(windows[:-1]), windows[-1]
        return self._useful(windows), Sample.of([])

    def windows_in(self, samples: Iterable[Sample]) -> int:
        """The number of windows that the samples count as, of the `count` that is asked for."""
        return math.ceil(sum(map(self._share_of_a_window, samples)))

    def _share_of_a_window(self, sample: Sample) -> float:
        if isinstance(sample, _WholeChat):
            return len(sample.ids) / self.length
        return 1

    def _whole_chat(self, chat: Chat, longest: int) -> Sample:
        """A chat as one sample, which begins with any BOS token and is cut at `longest` tokens."""
        tokens = self._tokens(chat)
        lead = [] if tokens.ids[:1] == self._start else self._start
        ids = lead + tokens.ids
        scored = [False] * len(lead) + tokens.scored
        self._count_cut(ids, longest)
        return _WholeChat(ids[:longest], scored[:longest])

    def _count_cut(self, ids: list[int], longest: int) -> None:
        """Notes in `cut_off` how many tokens a sample loses to that limit."""
        if self.longest_chat and len(ids) > longest:
            self.cut_off.append(len(ids) - longest)

    def _without_repeated_opening(self, chat: Sample, earlier_chats: deque[list[int]]) -> Sample:
        """Cuts a long opening that an earlier chat has too down to its two ends.

        A long system prompt that chats share would leave no room for their turns. The chat is added
        to `earlier_chats`.
        """
        opening = max((shared_length(chat.ids, ids) for ids in earlier_chats), default=0)
        earlier_chats.append(chat.ids)
        if True in chat.scored:  # the opening ends before the first answer
            opening = min(opening, chat.scored.index(True))
        if 2 * opening <= self.length:
            return chat
        self.changes[SHORTENED] = None
        kept = self.length // 8  # tokens at each end
        ids = chat.ids[:kept] + chat.ids[opening - kept :]
        scored = chat.scored[:kept] + chat.scored[opening - kept :]
        return Sample(ids, scored)

    def _tokens(self, piece: str | Chat) -> Sample:
        """Tokenizes a text or a chat. A text that is finished gets an empty line after it."""
        if isinstance(piece, Unfinished):
            return Sample.of(self._encode(piece))
        if isinstance(piece, str):
            return Sample.of(self._encode(piece + "\n\n"))
        chat = transcript(piece, self.tokenizer())
        if chat.change:
            self.changes[chat.change] = None
        ids = self._encode(chat.text)
        return Sample(ids, chat.scored(ids, self._encode))

    def _pieces(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Yields the rows that are not empty, cut so that none is more than a few windows need."""
        most_characters = CHARACTERS * self.length
        begun = ""  # the end of an unfinished row, which the next one continues
        for number, row in enumerate(map(self._without_pictures, rows), 1):
            if isinstance(row, str):
                is_finished = not isinstance(row, Unfinished)
                text = begun + row if begun else row.lstrip()
                text = text.replace("\r\n", "\n")
                if is_finished:
                    text = text.rstrip()
                *full_pieces, begun = _cut_between_words(text, most_characters)
                yield from map(Unfinished, full_pieces)
                if begun and is_finished:
                    yield begun
                    begun = ""
            elif isinstance(row, list) and all(type(item) is int for item in row):
                if row:
                    self._count_cut(row, self.length)
                    checked = self._checked([Sample.of(row)])[0]
                    yield Sample.of(checked.ids[: self.length])
            elif isinstance(row, Chat):
                room = CHARACTERS * (self.longest_chat or self.length)
                yield cleaned(row, room, f"Row {number} of {self.source}")
            elif row is not None:
                raise UserError(
                    f"Row {number} of {self.source} is not text, chat messages or token ids: "
                    f"{row!r:.60}."
                )

    def _without_pictures(self, row: Any) -> Any:
        """A row as text sampling takes it. One with pictures is None if those are drawn apart."""
        if not isinstance(row, PictureRow):
            return row
        if self.sees:
            return None
        if row.has_picture_parts:
            raise UserError(
                f"{row.row} has a picture, but the job has pictures=0, "
                "or the model has no vision tower or no processor for one. Drop the row."
            )
        self.changes[UNSEEN] = None
        return row.chat

    def _drawn(self, pieces: Iterator[Any]) -> Iterable[Any]:
        """A seeded draw of pieces, in random order. It holds only as many as could be needed.

        It is reservoir sampling: each piece gets a random priority, and the lowest is dropped while
        the others still have enough characters to fill all windows.
        """
        if self.seed is None:
            return pieces
        draw = random.Random(self.seed)
        # A heap of (priority, index, characters, piece), with the lowest priority first.
        kept: list[tuple[float, int, int, Any]] = []
        held = 0  # characters
        enough = self.count * CHARACTERS * self.length
        for index, piece in enumerate(pieces):
            characters = self._characters_in(piece)
            heapq.heappush(kept, (draw.random(), index, characters, piece))
            held += characters
            while True:
                _, _, in_lowest, _ = kept[0]
                if held - in_lowest < enough:
                    break
                heapq.heappop(kept)
                held -= in_lowest
        return [piece for *_, piece in sorted(kept, reverse=True)]

    def _characters_in(self, piece: Sample | str | Chat) -> int:
        """What a piece is worth in a draw. A row of token ids counts as a whole window."""
        if isinstance(piece, Sample):
            return CHARACTERS * self.length
        if isinstance(piece, str):
            return len(piece)
        return length_of(piece)

    def _encode(self, text: str) -> list[int]:
        with reading(self.source, "Remove the characters that are not valid Unicode."):
            return list(self.tokenizer()(text, add_special_tokens=False, verbose=False).input_ids)

    def _windows(self, tokens: Sample, with_bos: bool = True) -> list[Sample]:
        """Cuts tokens into windows, of which the last may be short.

        Each begins with any BOS token, which a chat may bring itself.
        """
        bos = self._start if with_bos and tokens.ids else []
        windows = []
        first = 0
        while first < len(tokens.ids):
            lead = [] if tokens.ids[first : first + 1] == bos else bos
            end = first + self.length - len(lead)
            ids = tokens.ids[first:end]
            scored = tokens.scored[first:end]
            # The BOS token is scored only in a window in which every other position is.
            lead_scored = [all(scored)] * len(lead)
            windows.append(Sample(lead + ids, lead_scored + scored))
            first = end
        return windows

    def _full(self, windows: list[Sample]) -> list[Sample]:
        return [window for window in windows if len(window.ids) == self.length]

    def _useful(self, windows: list[Sample]) -> list[Sample]:
        """The windows that have a token or, for scoring, one that is scored."""
        if self.is_for_scoring:
            return [window for window in windows if any(window.scored)]
        return [window for window in windows if window.ids]

    def _checked(self, samples: list[Sample]) -> list[Sample]:
        """The first samples, which make `count` windows.

        It raises an error if there are none, or if an id lies outside the vocabulary.
        """
        kept = []
        filled = 0.0  # windows
        for sample in samples:
            if filled >= self.count:
                break
            kept.append(sample)
            filled += self._share_of_a_window(sample)
        if not kept:
            what = "text"
            if self.is_for_scoring:
                what = "text to score, which in a chat is the assistant's"
            raise UserError(
                f"{self.source} holds no {what}. Give a file with text, chat messages or token ids."
            )
        lowest = min(min(sample.ids) for sample in kept)
        highest = max(max(sample.ids) for sample in kept)
        for extreme in (lowest, highest):
            if not 0 <= extreme < self.vocab:
                raise UserError(
                    f"{self.source} gives the token id {extreme}, outside the vocabulary of "
                    f"{self.vocab}. Tokenize it with this model's tokenizer."
                )
        return kept


def _cut_between_words(text: str, most: int) -> Iterator[str]:
    """Yields one or more pieces of at most that many characters.

    Each but the first begins at a space if it can.
    """
    start = 0
    while len(text) - start > most:
        space = text.rfind(" ", start + most // 2, start + most)
        end = space if space > 0 else start + most
        yield text[start:end]
        start = end
    yield text[start:]
