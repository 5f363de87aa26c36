"""Costly results, which lazy tensors can depend on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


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
        disk: int = 0,
        cached: int = 0,
        key: Callable[[], str] | None = None,
    ) -> None:
        self.label, self.compute, self.inputs = label, compute, inputs
        self.memory, self.disk, self.cached = memory, disk, cached  # estimates in bytes; `disk` is for scratch files
        self.key = key  # gives the same in plans that would share the result through the cache
        self._lock = threading.RLock()
        self._result: list[T] = []

    def result(self) -> T:
        with self._lock:
            if not self._result:
                self._result.append(self.compute())
            return self._result[0]
