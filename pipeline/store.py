"""What stages share: lazy tensors by name, and facts about them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from pipeline.entry import Entry
from pipeline.errors import UserError

T = TypeVar("T")


class Store(dict[str, Entry]):
    """A dict of lazy tensors.

    Each stage gets its own copy, as its `needs` left it, and changes it in place.
    """

    def __init__(
        self, tensors: Mapping[str, Entry] | None = None, facts: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(tensors or {})
        self.facts = dict(facts or {})

    def copy(self) -> Store:
        return Store(self, self.facts)

    def matching(self, pattern: str) -> list[str]:
        """Returns the names that a shell pattern matches. None at all is an error."""
        names = [name for name in self if fnmatchcase(name, pattern)]
        if names:
            return names
        message = f"The pattern {pattern!r} matches no tensor."
        if self:
            middle_name = list(self)[len(self) // 2]
            message += f" Names look like {middle_name}."
        raise UserError(message)

    def __missing__(self, name: str) -> Entry:
        raise UserError(
            f"The store has no tensor {name}. "
            "Check the name, and the needs of the stage that asks for it."
        )


@dataclass(frozen=True)
class Fact(Generic[T]):
    """A typed value that one stage leaves in the store for the stages after it."""

    name: str
    stage: str  # the stage that usually sets it, which only the error of `require` names

    def set(self, store: Store, value: T) -> None:
        store.facts[self.name] = value

    def remove(self, store: Store) -> None:
        store.facts.pop(self.name, None)

    def get(self, store: Store) -> T | None:
        return store.facts.get(self.name)

    def require(self, store: Store) -> T:
        """Returns the value, or refuses a store that lacks it."""
        value = self.get(store)
        if value is None:
            raise UserError(
                f"A stage found no {self.name}. "
                f"Put a {self.stage} stage before it, and name that in its needs."
            )
        return value


def merge(base: Store, branches: Sequence[Store]) -> Store:
    """Returns `base` with what each branch has changed since.

    Two different changes to one name are an error, unless the value has a `merged` method. Then
    `earlier.merged(later, base)` gives the result, where `base` is the value before the branches
    parted, or None. Values are compared by identity, so an equal copy counts as a change.
    """
    tensors = _merge(base, branches)
    facts = _merge(base.facts, [branch.facts for branch in branches])
    return Store(tensors, facts)


def _merge(base: Mapping[str, Any], branches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    changes: dict[str, Any] = {}  # None stands for a name that a branch has removed
    for branch in branches:
        for name in {**branch, **base}:
            value = branch.get(name)
            if value is base.get(name):
                continue
            if name not in changes or changes[name] is value:
                changes[name] = value
            elif hasattr(value, "merged") and changes[name] is not None:
                changes[name] = changes[name].merged(value, base.get(name))
            else:
                raise UserError(
                    f"Two branches of the graph both change {name}. "
                    "Make one of them need the other."
                )
    merged = {**base, **changes}
    return {name: value for name, value in merged.items() if value is not None}
