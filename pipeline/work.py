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
        gpu_memory: int = 0,
        disk: int = 0,
        cached: int = 0,
        seconds: Callable[[], float] | None = None,
        key: Callable[[], str] | None = None,
    ) -> None:
        self.label, self.compute, self.inputs = label, compute, inputs
        # Estimates in bytes, of which `disk` is for scratch files. That of the time may have to probe the machine.
        self.memory, self.gpu_memory, self.disk, self.cached, self.seconds = memory, gpu_memory, disk, cached, seconds
        self.key = key  # gives the same in plans that would share the result through the cache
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
