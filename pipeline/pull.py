"""Computes entries in order: each shared input once, and let go after its last use."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from pipeline.lazy import torch
from pipeline.work import Lazy, Work

TASK_BYTES = 8 << 20  # entries are batched into tasks of this size for the worker threads


class LazyTensor(Lazy, Protocol):
    """What pulling needs of an `Entry`."""

    @property
    def nbytes(self) -> int: ...


class _Shared:
    """The value of an entry that has several users, and how many of them are still to come."""

    __slots__ = ("lock", "uses", "value")

    def __init__(self, uses: int) -> None:
        self.lock = threading.Lock()
        self.uses = uses
        self.value: Any = None


def finish_work(entries: Sequence[LazyTensor]) -> dict[Lazy, int]:
    """Does the costly work that the entries wait for, and counts how often each node is used.

    Work runs in the calling thread, where it can be interrupted, and in an order that all processes
    share.
    """
    uses: dict[Lazy, int] = {}
    pending: list[Lazy] = list(reversed(entries))
    while pending:
        node = pending.pop()
        if node in uses:
            uses[node] += 1
            continue
        uses[node] = 1
        if isinstance(node, Work):
            node.result()
        else:
            pending.extend(node.inputs)
    return uses


def pull(entries: Sequence[LazyTensor], workers: int = 1) -> Generator[torch.Tensor, None, None]:
    """Yields the entries' values, contiguous and in order.

    With several workers, a few tasks run ahead of the caller.
    """
    shared = {node: _Shared(uses) for node, uses in finish_work(entries).items() if uses > 1}

    def value_of(node: Any) -> Any:
        if isinstance(node, Work):
            return node.result()
        slot = shared.get(node)
        if slot is None:  # it has only this one user
            return node.evaluate(*map(value_of, node.inputs))
        with slot.lock:
            value = slot.value
            if value is None:
                value = node.evaluate(*map(value_of, node.inputs))
            slot.uses -= 1
            slot.value = value if slot.uses else None
        return value

    def task(batch: Sequence[LazyTensor]) -> list[torch.Tensor]:
        return [value_of(entry).contiguous() for entry in batch]

    if workers == 1:
        for entry in entries:
            yield value_of(entry).contiguous()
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
    """Splits the entries, in order, into batches of at least TASK_BYTES, but for the last."""
    batch = []
    batch_bytes = 0
    for entry in entries:
        batch.append(entry)
        batch_bytes += entry.nbytes
        if batch_bytes >= TASK_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
