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
    """A dict of lazy tensors. Each stage gets its own copy, as its `needs` left it, and changes it in place."""

    def __init__(
        self, tensors: Mapping[str, Entry] | None = None, facts: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(tensors or {})
        self.facts = dict(facts or {})

    def copy(self) -> Store:
        return Store(self, self.facts)

    def matching(self, pattern: str) -> list[str]:
        """The names that a shell pattern matches. None at all is an error."""
        names = [name for name in self if fnmatchcase(name, pattern)]
        if not names:
            example = f" Names look like {list(self)[len(self) // 2]}." if self else ""
            raise UserError(f"The pattern {pattern!r} matches no tensor.{example}")
        return names

    def __missing__(self, name: str) -> Entry:
        raise UserError(
            f"The store has no tensor {name}. Check the name, and the needs of the stage that asks for it."
        )


@dataclass(frozen=True)
class Fact(Generic[T]):
    """A typed value that one stage leaves in the store for the stages after it."""

    name: str
    stage: str  # that usually sets it

    def set(self, store: Store, value: T) -> None:
        store.facts[self.name] = value

    def remove(self, store: Store) -> None:
        store.facts.pop(self.name, None)

    def get(self, store: Store) -> T | None:
        return store.facts.get(self.name)

    def require(self, store: Store) -> T:
        if (value := self.get(store)) is None:
            raise UserError(
                f"A stage found no {self.name}. Put a {self.stage} stage before it, and name that in its needs."
            )
        return value


def merge(base: Store, branches: Sequence[Store]) -> Store:
    """Apply what each branch changed since `base`. Two changes to one name are an error, unless they can merge."""
    return Store(_merge(base, branches), _merge(base.facts, [branch.facts for branch in branches]))


def _merge(base: Mapping[str, Any], branches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for branch in branches:
        for name in (*branch, *base):
            value = branch.get(name)
            if value is base.get(name) or changes.setdefault(name, value) is value:
                continue
            if not hasattr(value, "merged"):
                raise UserError(
                    f"Two branches of the graph both change {name}. Make one of them need the other."
                )
            changes[name] = changes[name].merged(value, base.get(name))
    return {name: value for name, value in {**base, **changes}.items() if value is not None}
