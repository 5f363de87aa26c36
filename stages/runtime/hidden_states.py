"""Hidden states, a batch at a time: in memory up to a budget, and on disk past it."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline.lazy import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A view of the tensor, if that is contiguous and on the CPU."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class MemoryBudget:
    """The bytes that the streams of one pass may hold in memory together."""

    def __init__(self, budget: float, folder: Path | None, device: torch.device) -> None:
        self.free, self.folder, self.device = budget, folder, device

    def keep(self, batch: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A function that gives the batch back. Dropping that function frees the memory or the file."""
        if batch.nbytes > self.free and not batch.requires_grad:
            return self._spill(batch)

        def held() -> torch.Tensor:
            return batch

        self.free -= batch.nbytes
        weakref.finalize(held, self._release, batch.nbytes)
        return held

    def _release(self, count: int) -> None:
        self.free += count

    def _spill(self, batch: torch.Tensor) -> Callable[[], torch.Tensor]:
        shape, dtype = batch.shape, batch.dtype
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".hidden", delete=False) as file:
            file.write(bytes_of(batch))
        path = Path(file.name)

        def spilled() -> torch.Tensor:
            value = torch.empty(shape, dtype=dtype)
            with path.open("rb") as file:
                file.readinto(bytes_of(value))
            return value.to(self.device)

        weakref.finalize(spilled, path.unlink, missing_ok=True)
        return spilled


class HiddenStates:
    """This process's batches, each under its number among all processes' batches."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self._batches: dict[int, Callable[[], torch.Tensor]] = {}

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._batches))

    def __contains__(self, number: int) -> bool:
        return number in self._batches

    def __getitem__(self, number: int) -> torch.Tensor:
        return self._batches[number]()

    def __setitem__(self, number: int, batch: torch.Tensor) -> None:
        self.discard(number)
        self._batches[number] = self.budget.keep(batch)

    def copy(self) -> HiddenStates:
        other = HiddenStates(self.budget)
        other._batches = dict(self._batches)
        return other

    def get(self, number: int) -> torch.Tensor | None:
        return self._batches[number]() if number in self._batches else None

    def pop(self, number: int) -> torch.Tensor:
        return self._batches.pop(number)()

    def discard(self, number: int) -> None:
        self._batches.pop(number, None)
