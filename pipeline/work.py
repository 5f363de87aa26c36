"""Costly results, which lazy tensors can depend on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")
Estimate = Callable[[], float | Mapping[Hashable, float]]
"""Gives an amount for the whole work, or one for each of its pieces. It is called only if the amount is wanted."""


@dataclass(frozen=True)
class Cost:
    """What a work is expected to take. Sizes are in bytes."""

    memory: int = 0
    gpu_memory: int = 0
    scratch: int = 0  # of disk, until the work ends
    cached: Estimate | None = None
    seconds: Estimate | None = None  # it may probe the machine
    writing_seconds: Estimate | None = None  # that it adds to the writing of the files
    download: tuple[Path, Estimate] | None = None  # where to, and how much
    copied: Estimate | None = None  # files of the download that will go into the output
    comes_first: bool = False  # as a download does: before the run claims its output, and before a sweep shares work


FREE = Cost()


class Lazy(Protocol):
    """An entry or a work: anything that is computed from others of its kind."""

    @property
    def inputs(self) -> Sequence[Lazy]: ...


class Work(Generic[T]):
    """A costly result, such as a calibration pass. It is computed at most once, and only if an output needs it."""

    def __init__(
        self,
        label: str,
        compute: Callable[[], T],
        *inputs: Lazy,
        cost: Cost = FREE,
        key: Callable[[], str] | None = None,
        wishes: Sequence[Hashable] | None = None,
    ) -> None:
        """`key` gives the same in plans that would share the result through the cache.

        `wishes` are what a work with that key can do for this one on its way, if it runs first. They must be fit to
        send to another process. None says that it does nothing for others either.
        """
        self.label, self.compute, self.inputs = label, compute, inputs
        self.cost, self.key, self.wishes = cost, key, wishes
        self._lock = threading.RLock()
        self._result: list[T] = []

    @property
    def is_done(self) -> bool:
        return bool(self._result)

    def result(self) -> T:
        with self._lock:
            if not self._result:
                self._result.append(self.compute())
            return self._result[0]

    def pieces(self, estimate: Estimate | None) -> Mapping[Hashable, float]:
        """One of its estimates, by what each amount is for. Works with one key do their equal pieces once."""
        if estimate is None:
            return {}
        amounts = estimate()
        if not isinstance(amounts, Mapping):
            amounts = {"all": amounts}
        owner = (self.label, self.key()) if self.key else self
        return {(owner, piece): amount for piece, amount in amounts.items()}


Wishes = Mapping[str, Sequence[Hashable]]  # by the key of the work that can grant them


def wishes_of(nodes: Sequence[Lazy]) -> dict[str, list[Hashable]]:
    wishes: dict[str, list[Hashable]] = {}
    for work in nodes:
        if isinstance(work, Work) and work.key and work.wishes is not None:
            wishes.setdefault(work.key(), []).extend(work.wishes)
    return wishes


def joined(several: Sequence[Wishes]) -> dict[str, list[Hashable]]:
    """Each wish once."""
    wishes: dict[str, dict[Hashable, None]] = {}
    for own in several:
        for key, items in own.items():
            wishes.setdefault(key, {}).update(dict.fromkeys(items))
    return {key: list(items) for key, items in wishes.items()}
