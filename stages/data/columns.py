"""Which columns of a table hold the samples, and the example that one row of them makes.

A *record* is a row as the file has it, most often a dict by column. Its *example* is the text,
`Chat` or list of token ids that the chosen columns make. Examples are the rows that the sampler
takes.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from stages.data.chats import Chat
from stages.data.picture_rows import is_picture_column, with_pictures

# Without the option `column`, one of these is read, or else one of the sets of parts is joined.
USUAL = ("text", "messages", "input_ids", "article", "sentence", "content", "conversations")
_USUAL_PARTS = (
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("prompt", "completion"),
)
ROWS_TOGETHER = 64  # that are read at a time from a columnar file. Each may hold pictures
_BESIDE = ("attention_mask", "tools")  # these say how to read the chosen column


@dataclass(frozen=True)
class Columns:
    """The options `column` and `separator` under one `key`, and how they read a table's rows."""

    asked: tuple[str, ...]
    # Between the fields of a CSV or TSV file: a character, "tab", or None to detect it.
    separator: str | None
    key: str  # data or evaluate
    # Whether `path` names several sources, so that `asked` may be meant for another of them.
    is_one_of_several: bool = False

    @property
    def separator_key(self) -> str:
        return f"{self.key}.separator"

    def candidates(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        """Each choice of columns that the names allow."""
        if self.asked:
            return self._spellings(self.asked, names)
        if usual := [name for name in names if name.strip().lower() in USUAL]:
            return [(name,) for name in usual]
        for parts in _USUAL_PARTS:
            if choices := self._spellings(parts, names):
                return choices
        return []

    def _spellings(self, parts: Sequence[str], names: Sequence[str]) -> list[tuple[str, ...]]:
        """Each way to find all those parts among the names, whatever their case and spaces."""
        by_part = []
        for part in parts:
            alike = [name for name in names if name.strip().lower() == part.lower()]
            if self.asked and part in alike:  # the user's own spelling goes first
                alike = [name for name in alike if name == part]
            by_part.append(alike)
        return list(product(*by_part))

    def choose(self, names: Sequence[str], source: str) -> tuple[str, ...]:
        """The columns that make an example. It refuses names that allow no choice, or several."""
        choices = self.candidates(names)
        # With no usual name, a table's only column is taken, and several are refused below.
        if not choices and not self.asked:
            choices = [(name,) for name in names]
        if len(choices) != 1:
            in_question = list(chain.from_iterable(choices))
            raise self.undecided(in_question or names, source)
        return choices[0]

    def needed(self, names: Sequence[str], source: str) -> list[str]:
        """The columns to read: the chosen ones, and any with a mask, tools or pictures."""
        beside = [name for name in names if name in _BESIDE or is_picture_column(name)]
        return list(dict.fromkeys([*self.choose(names, source), *beside]))

    def undecided(self, names: Sequence[str], source: str) -> UserError:
        """The error that asks the user to choose among those names."""
        if self.asked:
            problem = f"has no single column {listed(self.asked, 'and')}"
        else:
            problem = "does not make clear which column to read"
        options = listed((repr(name[:40]) for name in names), limit=12)
        return UserError(
            f"{source} {problem}. "
            f"Set {self.key}.column to {options}, or to a list of columns to join."
        )

    def refuse_without_columns(self, source: str) -> None:
        """Refuses the option `column` for rows that are bare text or ids.

        A usual column passes, as a preset may name one.
        """
        if not self.is_one_of_several and not set(self.asked) <= set(USUAL):
            raise UserError(f"The rows of {source} have no columns. Leave {self.key}.column out.")

    def of_records(self, records: Iterable[Any], source: str) -> Iterator[Any]:
        """Yields the row that each record makes: a text, token ids, or a chat with any pictures."""
        chosen: tuple[str, ...] = ()
        folder = Path(source).parent
        for number, record in enumerate(records, 1):
            row = f"Row {number} of {source}"
            if not isinstance(record, dict):
                if record is not None:
                    self.refuse_without_columns(source)
                if _is_chat(record):
                    yield with_pictures(Chat(record), {}, folder, row)
                else:
                    yield record
            elif any(value is not None for value in record.values()):
                chosen = chosen or self.choose(list(record), source)
                if not record.keys() & set(chosen):
                    raise UserError(
                        f"{row} has no {chosen[0]}, as earlier rows do. Add it, or drop the row."
                    )
                example = _example(record, chosen, row)
                if isinstance(example, Chat):
                    yield with_pictures(example, record, folder, row)
                else:
                    yield example

    def of_dataset(self, dataset: Any, source: str) -> Iterator[Any]:
        """The rows of a dataset from the datasets library."""
        dataset = dataset.select_columns(self.needed(dataset.column_names, source))
        _leave_pictures_unopened(dataset.info.features)
        batches = dataset.iter(ROWS_TOGETHER)
        return self.of_records(_records_in(batches), source)


def _records_in(batches: Iterable[Mapping[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    """Yields a record for each row of batches that hold their values by column."""
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _leave_pictures_unopened(feature: Any) -> None:
    """Turns off the decoding of pictures, in which the datasets library would fetch a URL."""
    if isinstance(feature, dict):
        for inner in feature.values():
            _leave_pictures_unopened(inner)
    elif hasattr(feature, "feature"):  # a list
        _leave_pictures_unopened(feature.feature)
    elif type(feature).__name__ == "Image":
        feature.decode = False


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _example(record: Mapping[str, Any], chosen: Sequence[str], where: str) -> Any:
    """Joins a record's chosen columns into one text, one chat or one row of token ids.

    Anything else is returned as it is, for the sampler to refuse.
    """
    values = [record.get(name) for name in chosen]
    parts: list[Any] = [value for value in values if value not in (None, "", [])]
    if all(isinstance(part, str) for part in parts):
        if len(parts) == 1:
            return parts[0]
        return "\n\n".join(part.strip() for part in parts)
    if not all(isinstance(part, list) for part in parts):
        return parts[0] if len(parts) == 1 else parts
    items = list(chain.from_iterable(parts))
    if all(isinstance(item, dict) for item in items):
        return Chat(items, record.get("tools"))
    mask = record.get("attention_mask")
    if not isinstance(mask, list):
        return items
    if len(mask) != len(items):
        raise UserError(
            f"{where} has {len(items)} token ids and an attention_mask of {len(mask)}. "
            "Tokenize it again."
        )
    return [item for item, kept in zip(items, mask, strict=True) if kept]


def of_cell(cell: str) -> Any:
    """The value of a table's cell: token ids or messages if it has those as JSON, or its text."""
    if cell.startswith("["):
        with suppress(ValueError):
            items = json.loads(cell)
            are_ids = len(items) > 1 and all(type(item) is int for item in items)
            are_messages = items and isinstance(items[0], dict)
            if are_ids or are_messages:
                return items
    return cell
