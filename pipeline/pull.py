"""Computes entries in order: each shared input once, and let go after its last use."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from pipeline.lazy import torch
from pipeline.work import Lazy, Work

TASK_BYTES = 8 << 20  # small entries travel to a thread together


class LazyTensor(Lazy, Protocol):
    """What pulling needs of an `Entry`."""

    @property
    def nbytes(self) -> int: ...


class _Shared:
    """The value of an entry that has several users, and how many of them are still to come."""

    __slots__ = ("lock", "uses", "value")

    def __init__(self, uses: int) -> None:
        self.lock, self.uses = threading.Lock(), uses
        self.value: Any = None


def finish_work(entries: Sequence[LazyTensor]) -> dict[Lazy, int]:
    """Do the costly work that the entries wait for, and count how often each of their inputs is used.

    Work runs in the calling thread, where it can be interrupted, and in an order that all processes share.
    """
    uses: dict[Lazy, int] = {}
    pending: list[Lazy] = list(reversed(entries))
    while pending:
        node = pending.pop()
        uses[node] = count = uses.get(node, 0) + 1
        if count > 1:
            continue
        if isinstance(node, Work):
            node.result()
        else:
            pending.extend(node.inputs)
    return uses


def pull(entries: Sequence[LazyTensor], workers: int = 1) -> Generator[torch.Tensor, None, None]:
    """The entries' values, contiguous and in order. With several workers, a few tasks run ahead of the caller."""
    shared = {node: _Shared(count) for node, count in finish_work(entries).items() if count > 1}

    def value(node: Any) -> Any:
        if isinstance(node, Work):
            return node.result()
        slot = shared.get(node)
        if slot is None:
            return node.evaluate(*map(value, node.inputs))
        with slot.lock:
            result = node.evaluate(*map(value, node.inputs)) if slot.value is None else slot.value
            slot.uses -= 1
            slot.value = result if slot.uses else None
        return result

    def task(batch: Sequence[LazyTensor]) -> list[torch.Tensor]:
        return [value(entry).contiguous() for entry in batch]

    if workers == 1:
        yield from (value(entry).contiguous() for entry in entries)
        return
    pool = ThreadPoolExecutor(workers)
    running: deque[Future[list[torch.Tensor]]] = deque()
    try:
        for batch in _tasks(entries):
            running.append(pool.submit(task, batch))
            if len(running) > workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _tasks(entries: Sequence[LazyTensor]) -> Iterator[Sequence[LazyTensor]]:
    first = total = 0
    for end, entry in enumerate(entries, 1):
        total += entry.nbytes
        if total >= TASK_BYTES or end == len(entries):
            yield entries[first:end]
            first, total = end, 0
