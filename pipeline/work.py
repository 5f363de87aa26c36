"""Costly results, which lazy tensors can depend on.

A *wish* is a hashable request for a result, such as some weights to solve. Works with the same key
make the same pass over the model, so whichever runs first can compute what the others wish for and
leave it in the cache. The framework only collects wishes by key, and never looks into one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")
Estimate = Callable[[], float | Mapping[Hashable, float]]
"""Gives an amount for the whole work, or one for each of its pieces.

It is called only if the amount is wanted.
"""


@dataclass(frozen=True)
class Cost:
    """What a work is expected to take. Sizes are in bytes."""

    memory: int = 0
    gpu_memory: int = 0
    scratch: int = 0  # of disk, until the work ends
    cached: Estimate | None = None  # the bytes that it adds to the cache
    seconds: Estimate | None = None  # the time of the work; estimating it may probe the machine
    writing_seconds: Estimate | None = None  # the time that it adds to the writing of the files
    download: tuple[Path, Estimate] | None = None  # the folder that it fills, and the bytes
    copied: Estimate | None = None  # the bytes of the download that are copied into the output
    # For the work of a decision: whether it runs as early as a download does, which is before the
    # run claims its output, and before a sweep shares work.
    comes_first: bool = False


FREE = Cost()


class Lazy(Protocol):
    """An entry or a work: anything that is computed from others of its kind."""

    @property
    def inputs(self) -> Sequence[Lazy]: ...


class Work(Generic[T]):
    """A costly result, such as a calibration pass.

    It is computed at most once, and only if an output needs it.
    """

    def __init__(
        self,
        label: str,
        compute: Callable[[], T],
        *inputs: Lazy,
        cost: Cost = FREE,
        key: Callable[[], str] | None = None,
        wishes: Sequence[Hashable] | None = None,
    ) -> None:
        """Describes the work, and does none of it.

        `compute` takes no arguments, and reads what it needs itself. `inputs` only tell a plan what
        it depends on.

        `key` returns the same text in all plans that would share the result through the cache.

        `wishes` are what a work with that key can do for this one on its way, if it runs first.
        They must be fit to send to another process. None says that this one does nothing for
        others either.
        """
        self.label = label
        self.compute = compute
        self.inputs = inputs
        self.cost = cost
        self.key = key
        self.wishes = wishes
        self._lock = threading.RLock()
        self._result: list[T] = []  # empty until it is computed, as a result may be None

    @property
    def is_done(self) -> bool:
        return bool(self._result)

    def result(self) -> T:
        with self._lock:
            if not self._result:
                self._result.append(self.compute())
            return self._result[0]

    def pieces(self, estimate: Estimate | None) -> Mapping[Hashable, float]:
        """Returns one of its estimates, by what each amount is for.

        Works with one key do their equal pieces once, so those get equal names.
        """
        if estimate is None:
            return {}
        amounts = estimate()
        if not isinstance(amounts, Mapping):
            amounts = {"all": amounts}
        owner = (self.label, self.key()) if self.key else self
        return {(owner, piece): amount for piece, amount in amounts.items()}


Wishes = Mapping[str, Sequence[Hashable]]  # by the key of the work that can grant them


def wishes_of(nodes: Sequence[Lazy]) -> dict[str, list[Hashable]]:
    """Collects the wishes of the works among the nodes, by their keys."""
    wishes: dict[str, list[Hashable]] = {}
    for work in nodes:
        if isinstance(work, Work) and work.key and work.wishes is not None:
            wishes.setdefault(work.key(), []).extend(work.wishes)
    return wishes


def joined(several: Sequence[Wishes]) -> dict[str, list[Hashable]]:
    """Joins several sets of wishes, and keeps each wish once."""
    by_key: dict[str, list[Hashable]] = {}
    for wishes in several:
        for key, items in wishes.items():
            by_key.setdefault(key, []).extend(items)
    return {key: list(dict.fromkeys(items)) for key, items in by_key.items()}
