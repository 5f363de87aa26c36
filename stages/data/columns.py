"""Which columns of a table hold the samples, and the example that one row of them makes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from stages.data.chats import Chat
from stages.data.picture_rows import is_picture_column, with_pictures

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
    asked: tuple[str, ...]
    separator: str | None
    key: str
    is_one_of_several: bool = False  # the columns may be meant for another source

    @property
    def separator_key(self) -> str:
        return f"{self.key}.separator"

    def candidates(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        """Each choice of columns that the names allow."""

        def spelled(wanted: str) -> list[str]:
            alike = [name for name in names if name.strip().lower() == wanted.lower()]
            return (
                [name for name in alike if name == wanted]
                if self.asked and wanted in alike
                else alike
            )

        if not self.asked and (usual := [name for name in names if name.strip().lower() in USUAL]):
            return [(name,) for name in usual]
        for parts in [self.asked] if self.asked else _USUAL_PARTS:
            if all(found := [spelled(part) for part in parts]):
                return list(product(*found))
        return []

    def choose(self, names: Sequence[str], source: str) -> tuple[str, ...]:
        found = self.candidates(names) or ([] if self.asked else [(name,) for name in names])
        if len(found) != 1:
            raise self.undecided([name for choice in found for name in choice] or names, source)
        return found[0]

    def needed(self, names: Sequence[str], source: str) -> list[str]:
        beside = [name for name in names if name in _BESIDE or is_picture_column(name)]
        return list(dict.fromkeys([*self.choose(names, source), *beside]))

    def undecided(self, names: Sequence[str], source: str) -> UserError:
        asked = listed(self.asked, "and")
        problem = (
            f"has no single column {asked}"
            if self.asked
            else "does not make clear which column to read"
        )
        options = listed((repr(name[:40]) for name in names), limit=12)
        return UserError(
            f"{source} {problem}. Set {self.key}.column to {options}, or to a list to join, or name one text."
        )

    def refuse_without_columns(self, source: str) -> None:
        """A preset may name a usual column for rows that are bare text or ids."""
        if not self.is_one_of_several and not set(self.asked) <= set(USUAL):
            raise UserError(f"The rows of {source} have no columns. Leave {self.key}.column out.")

    def of_records(self, records: Iterable[Any], source: str) -> Iterator[Any]:
        chosen: tuple[str, ...] = ()
        folder = Path(source).parent
        for number, record in enumerate(records, 1):
            row = f"Row {number} of {source}"
            if not isinstance(record, dict):
                if record is not None:
                    self.refuse_without_columns(source)
                yield with_pictures(Chat(record), {}, folder, row) if _is_chat(record) else record
            elif any(value is not None for value in record.values()):
                chosen = chosen or self.choose(list(record), source)
                if not record.keys() & set(chosen):
                    raise UserError(
                        f"{row} has no {chosen[0]}, as earlier rows do. Add it, or drop the row."
                    )
                example = _example(record, chosen, row)
                yield (
                    with_pictures(example, record, folder, row)
                    if isinstance(example, Chat)
                    else example
                )

    def of_dataset(self, dataset: Any, source: str) -> Iterator[Any]:
        dataset = dataset.select_columns(self.needed(dataset.column_names, source))
        _leave_pictures_unopened(dataset.info.features)
        batches = dataset.iter(ROWS_TOGETHER)
        records = (
            dict(zip(batch, row, strict=True))
            for batch in batches
            for row in zip(*batch.values(), strict=True)
        )
        return self.of_records(records, source)


def _leave_pictures_unopened(feature: Any) -> None:
    """The datasets library would fetch a picture that is given by its URL."""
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
    parts = [part for name in chosen if (part := record.get(name)) not in (None, "", [])]
    if all(isinstance(part, str) for part in parts):
        return "\n\n".join(part.strip() for part in parts) if len(parts) != 1 else parts[0]
    if not all(isinstance(part, list) for part in parts):
        return parts[0] if len(parts) == 1 else parts
    items, mask = [item for part in parts for item in part], record.get("attention_mask")
    if all(isinstance(item, dict) for item in items):
        return Chat(items, record.get("tools"))
    if isinstance(mask, list) and len(mask) != len(items):
        raise UserError(
            f"{where} has {len(items)} token ids and an attention_mask of {len(mask)}. Tokenize it again."
        )
    return (
        [item for item, kept in zip(items, mask, strict=True) if kept]
        if isinstance(mask, list)
        else items
    )


def of_cell(cell: str) -> Any:
    """A table's cell holds token ids or messages as JSON."""
    if cell.startswith("["):
        with suppress(ValueError):
            items = json.loads(cell)
            if (len(items) > 1 and all(type(n) is int for n in items)) or (
                items and isinstance(items[0], dict)
            ):
                return items
    return cell
