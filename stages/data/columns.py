"""Which column of a table holds the samples."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UserError, listed

USUAL = ("text", "messages", "input_ids", "article", "sentence", "content", "conversations")


@dataclass(frozen=True)
class Columns:
    asked: str | None
    separator: str | None
    key: str

    def candidates(self, names: Sequence[str]) -> list[str]:
        if self.asked in names:
            return [name for name in names if name == self.asked]
        wanted = (self.asked.lower(),) if self.asked else USUAL
        return [name for name in names if name.strip().lower() in wanted]

    def choose(self, names: Sequence[str], source: str) -> str:
        found = self.candidates(names) or ([] if self.asked else list(names))
        if len(found) != 1:
            raise self.undecided(found or names, source)
        return found[0]

    def undecided(self, names: Sequence[str], source: str) -> UserError:
        problem = f"has no single column {self.asked}" if self.asked else "does not make clear which column to read"
        options = listed((repr(name[:40]) for name in names), limit=12)
        return UserError(f"{source} {problem}. Set {self.key}.column to {options}, or give it a header named text.")

    def of_records(self, records: Iterable[Any], source: str) -> Iterator[Any]:
        name = None
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                yield record
            elif any(value is not None for value in record.values()):
                name = name or self.choose(list(record), source)
                if name not in record:
                    raise UserError(
                        f"Row {number} of {source} has no {name}, as earlier rows do. Add it, or drop the row."
                    )
                yield record[name]

    def of_dataset(self, dataset: Any, source: str) -> Iterator[Any]:
        name = self.choose(dataset.column_names, source)
        for batch in dataset.select_columns([name]).iter(256):
            yield from batch[name]

    def of_cell(self, cell: str) -> Any:
        """A table's cell holds token ids or messages as JSON."""
        if cell.startswith("["):
            with suppress(ValueError):
                items = json.loads(cell)
                if (len(items) > 1 and all(type(n) is int for n in items)) or (items and isinstance(items[0], dict)):
                    return items
        return cell
