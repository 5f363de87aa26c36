"""Files of tensors, read lazily, and the bookkeeping that lets no tensor go missing or unexplained."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.tensorfile import dtype_name, open_tensors, refuse_pointer
from stages.numerics.quantized import common

BLOCK = 1 << 22  # elements of a large table that are handled at a time
FLOATS = ("float32", "bfloat16", "float16", "float64")
_DAMAGED = "It is damaged: download it again."


def open_weights(path: Path) -> dict[str, Entry]:
    openers = {".safetensors": open_tensors, ".npz": _open_npz}
    return openers.get(path.suffix.lower(), _open_pickle)(path)


def load_pickle(path: Path) -> dict[str, object]:
    with reading(path, _DAMAGED):
        refuse_pointer(path)
        try:
            content = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or is a pickle that holds code as well as tensors, which is never run. "
                "Get the model as safetensors."
            ) from error
        return dict(content)


def _open_pickle(path: Path) -> dict[str, Entry]:
    # A file that can be mapped is mapped anew for each tensor, so that its pages are let go with the tensor.
    load = (
        partial(load_pickle, path)
        if zipfile.is_zipfile(path)
        else cache(partial(load_pickle, path))
    )

    def read(name: str) -> torch.Tensor:
        return torch.as_tensor(load()[name]).detach()

    tensors = {name: value for name, value in load().items() if isinstance(value, torch.Tensor)}
    return {
        str(name): Entry(value.shape, value.dtype, partial(read, name))
        for name, value in tensors.items()
    }


def _open_npz(path: Path) -> dict[str, Entry]:
    import numpy

    def read(name: str) -> torch.Tensor:
        with reading(path, _DAMAGED), numpy.load(path, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays[name])

    entries = {}
    with reading(path, _DAMAGED):
        refuse_pointer(path)
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    first = numpy.lib.format.read_magic(file) == (1, 0)
                    header = (
                        numpy.lib.format.read_array_header_1_0
                        if first
                        else numpy.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = header(file)
                if (
                    dtype.kind in "fiub"
                ):  # NumPy has no bfloat16 or FP8, and stores those as raw bytes
                    name = member.removesuffix(".npy")
                    entries[name] = Entry(
                        shape, torch.from_numpy(numpy.empty(0, dtype)).dtype, partial(read, name)
                    )
    return entries


class Tensors:
    """A checkpoint's tensors, each of which must be taken by the reader or be known not to matter."""

    def __init__(self, entries: Mapping[str, Entry], source: Path) -> None:
        self.entries, self.source = dict(entries), source
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def take(self, name: str, shape: Sequence[int], dtypes: Sequence[str] = FLOATS) -> Entry:
        if name not in self.entries:
            raise UserError(
                f"{self.source} has no tensor {name}, which its config calls for. "
                "Check that the config and the weights belong together."
            )
        entry = self.entries[name]
        if entry.shape == () and all(length == 1 for length in shape):
            entry = entry.reshape(*shape)
        if entry.shape != tuple(shape) or dtype_name(entry.dtype) not in dtypes:
            raise UserError(
                f"{name} in {self.source} is {dtype_name(entry.dtype)} {list(entry.shape)}, but its config calls for "
                f"{listed(dtypes[:3])} {list(shape)}. Check that the config and the weights belong together."
            )
        self._taken.add(name)
        return entry

    def finish(self, ignored: Iterable[str] = ()) -> None:
        left = [
            n
            for n in self.entries
            if n not in self._taken and not any(fnmatchcase(n, each) for each in ignored)
        ]
        if left:
            raise UserError(
                f"{self.source} holds {listed(left, 'and', limit=4)}, which its config does not explain. "
                "Check that the config and the weights belong together."
            )


def in_row_blocks(entry: Entry) -> list[Entry]:
    rows = max(1, BLOCK * entry.dtype.itemsize * entry.shape[0] // entry.nbytes)
    return [
        entry.narrow(0, first, min(rows, entry.shape[0] - first))
        for first in range(0, entry.shape[0], rows)
    ]


def one_of_copies(copies: Sequence[Entry], name: str) -> Entry:
    """The tensor, in blocks of rows, each checked against its copies as it is read."""
    problem = f"The copies of {name} differ, though the config says that they are one tensor. Check the config and files."
    return concat(
        [common(blocks, problem) for blocks in zip(*map(in_row_blocks, copies), strict=True)]
    )


def finite(entry: Entry, name: str, dtype: torch.dtype) -> Entry:
    """The entry as `dtype`, refused when it is read if that would hold NaN or infinity."""

    def check(value: torch.Tensor) -> torch.Tensor:
        low, high = map(float, torch.aminmax(value if value.is_contiguous() else value.mT))
        if not -float("inf") < low <= high < float("inf"):
            raise UserError(
                f"{name} holds NaN or infinity. The checkpoint is damaged: get another copy."
            )
        if max(-low, high) > torch.finfo(dtype).max:
            raise UserError(
                f"{name} holds {max(-low, high):.6g}, which overflows {dtype_name(dtype)}. Use dtype=bfloat16."
            )
        return value.to(dtype)

    return entry.each(check, dtype)
