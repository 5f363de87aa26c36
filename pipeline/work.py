"""Costly results, which lazy tensors can depend on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")
Estimate = Callable[[], float | Mapping[Hashable, float]]
"""Gives an amount for the whole work, or one for each of its pieces. Equal pieces of several works are done once."""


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
        memory: int = 0,
        gpu_memory: int = 0,
        disk: int = 0,
        cached: Estimate | None = None,
        seconds: Estimate | None = None,
        key: Callable[[], str] | None = None,
        wishes: Sequence[Hashable] | None = None,
    ) -> None:
        """The estimates are in bytes, of which `disk` is for scratch files. That of the time may probe the machine.

        `key` gives the same in plans that would share the result through the cache. `wishes` are what a work with that
        key can do for this one on its way, if it runs first. They must be fit to send to another process.
        None says that it does nothing for others either.
        """
        self.label, self.compute, self.inputs = label, compute, inputs
        self.memory, self.gpu_memory, self.disk, self.cached, self.seconds = memory, gpu_memory, disk, cached, seconds
        self.key, self.wishes = key, wishes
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
        """One of its estimates, by what each amount is for."""
        amount = estimate() if estimate else {}
        if isinstance(amount, Mapping):
            return amount
        return {(self.label, self.key()) if self.key else self: amount}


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
