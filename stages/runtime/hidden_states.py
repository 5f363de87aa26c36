"""Batches of hidden states: on the device up to a budget, then in RAM, then on disk.

RAM is a place of its own only beside a GPU that has its own memory.
"""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline.lazy import torch
from pipeline.system import remove_unless_open


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes. They are not copied if it is contiguous and on the CPU."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class Kept:
    """A tensor, wherever there was room for it. Dropping this frees the memory or the file."""

    def __init__(
        self, at_home: Callable[[], torch.Tensor], device: torch.device | None = None
    ) -> None:
        """`at_home` gives the tensor where it lies.

        `device` is where it is needed, if it has been moved from there.
        """
        self.at_home = at_home
        self._device = device

    def __call__(self) -> torch.Tensor:
        """The tensor, on the device where it is needed."""
        if self._device is None:
            return self.at_home()
        return self.at_home().to(self._device, copy=True)


class MemoryBudget:
    """The bytes that a pass's streams may hold: on its device and, beside a GPU, in RAM."""

    def __init__(
        self,
        budget: float,
        folder: Path | None,
        device: torch.device,
        in_ram: float = 0,
        for_sums: float = math.inf,
    ) -> None:
        """`for_sums` is the room on the device for a layer's moments, apart from the budget."""
        self.folder = folder
        self.device = device
        self._for_sums = for_sums
        self._free = {"device": budget, "ram": in_ram}

    def home_for_sums(self, count: int) -> torch.device:
        """Where moments of `count` bytes are kept while the device adds to them."""
        return self.device if count <= self._for_sums else torch.device("cpu")

    def keep(self, batch: torch.Tensor) -> Kept:
        """Puts a tensor in the first place that has room for it."""
        # Autograd needs the very tensor, and an empty file cannot be mapped.
        must_stay = batch.requires_grad or not batch.nbytes
        if must_stay or batch.nbytes <= self._free["device"]:
            return self._counted(Kept(lambda: batch), "device", batch.nbytes)
        if batch.nbytes <= self._free["ram"]:
            in_ram = batch.cpu()
            return self._counted(Kept(lambda: in_ram, self.device), "ram", batch.nbytes)
        return self._spill(batch)

    def _counted(self, kept: Kept, place: str, count: int) -> Kept:
        """Takes `count` bytes from a place's room, until `kept` is dropped."""
        self._free[place] -= count
        weakref.finalize(kept, self._release, place, count)
        return kept

    def _release(self, place: str, count: int) -> None:
        self._free[place] += count

    def _spill(self, batch: torch.Tensor) -> Kept:
        """Writes a tensor to a file.

        The file is mapped anew for each use, so that only the pages in use count as the process's
        memory.
        """
        shape = batch.shape
        dtype = batch.dtype
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".hidden", delete=False) as file:
            file.write(bytes_of(batch))
        path = Path(file.name)

        def map_file() -> torch.Tensor:
            values = torch.from_file(str(path), shared=True, size=shape.numel(), dtype=dtype)
            return values.view(shape)

        kept = Kept(map_file, self.device)
        weakref.finalize(kept, remove_unless_open, path)
        return kept


class HiddenStates:
    """This process's batches, each under its number among all processes' batches."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self._batches: dict[int, Kept] = {}

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._batches))

    def __contains__(self, number: int) -> bool:
        return number in self._batches

    def __getitem__(self, number: int) -> torch.Tensor:
        return self._batches[number]()

    def __setitem__(self, number: int, batch: torch.Tensor) -> None:
        self.discard(number)
        self._batches[number] = self.budget.keep(batch)

    def rows(self, number: int, rows: torch.Tensor) -> torch.Tensor:
        """Some rows of a batch. The others are neither read nor moved."""
        batch = self._batches[number].at_home()
        return batch.index_select(0, rows.to(batch.device)).to(self.budget.device)

    def add_rows(self, number: int, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Adds to some rows of a batch, where it lies."""
        batch = self._batches[number].at_home()
        batch.index_add_(0, rows.to(batch.device), values.to(batch.device))

    def copy(self) -> HiddenStates:
        """Another collection of the same tensors, which are not copied."""
        other = HiddenStates(self.budget)
        other._batches = dict(self._batches)
        return other

    def pop(self, number: int) -> torch.Tensor:
        return self._batches.pop(number)()

    def discard(self, number: int) -> None:
        self._batches.pop(number, None)
