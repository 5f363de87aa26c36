"""Files of tensors, read lazily, and the bookkeeping that leaves none missing or unexplained."""

from __future__ import annotations

import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.tensorfile import dtype_name, open_tensors, refuse_pointer
from stages.numerics.quantized import common

BLOCK = 1 << 22  # elements of a large table that are handled at a time
FLOATS = ("float32", "bfloat16", "float16", "float64")
_DAMAGED = "It is damaged: download it again."


def open_weights(path: Path) -> dict[str, Entry]:
    """Opens a file of tensors lazily: safetensors, NumPy's archive, or else torch's pickle."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return open_tensors(path)
    if suffix == ".npz":
        return _open_npz(path)
    return _open_pickle(path)


def load_pickle(path: Path) -> dict[str, object]:
    """Loads a file that torch has saved, and runs no code in it. It is mapped if it can be."""
    with reading(path, _DAMAGED):
        refuse_pointer(path)
        try:
            can_be_mapped = zipfile.is_zipfile(path)
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=can_be_mapped)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or is a pickle that holds code as well as tensors, "
                "which is never run. Get the model as safetensors."
            ) from error
        return dict(content)


def _open_pickle(path: Path) -> dict[str, Entry]:
    # A file that can be mapped is mapped anew for each tensor, so that its pages are let go with
    # the tensor. Any other is loaded once.
    load: Callable[[], dict[str, object]] = partial(load_pickle, path)
    if not zipfile.is_zipfile(path):
        load = cache(load)

    def read(name: str) -> torch.Tensor:
        return torch.as_tensor(load()[name]).detach()

    entries = {}
    for name, value in load().items():
        if isinstance(value, torch.Tensor):
            entries[str(name)] = Entry(value.shape, value.dtype, partial(read, name))
    return entries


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
                shape, dtype = _npy_header(archive, member)
                # Only floats, integers and booleans are taken. NumPy has no bfloat16 or FP8, and
                # stores those as raw bytes.
                if dtype.kind in "fiub":
                    name = member.removesuffix(".npy")
                    torch_dtype = torch.from_numpy(numpy.empty(0, dtype)).dtype
                    entries[name] = Entry(shape, torch_dtype, partial(read, name))
    return entries


def _npy_header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], Any]:
    """Returns the shape and the NumPy dtype of an archive's array, without reading its values."""
    from numpy.lib import format as npy

    with archive.open(member) as file:
        if npy.read_magic(file) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
    return shape, dtype


class Tensors:
    """A checkpoint's tensors, each of which the reader must take, or know not to matter."""

    def __init__(self, entries: Mapping[str, Entry], source: Path) -> None:
        self.entries = dict(entries)
        self.source = source
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def take(self, name: str, shape: Sequence[int], dtypes: Sequence[str] = FLOATS) -> Entry:
        """Returns a tensor, which must be there with that shape and one of those dtypes."""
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
                f"{name} in {self.source} is {dtype_name(entry.dtype)} {list(entry.shape)}, "
                f"but its config calls for {listed(dtypes[:3])} {list(shape)}. "
                "Check that the config and the weights belong together."
            )
        self._taken.add(name)
        return entry

    def finish(self, ignored: Iterable[str] = ()) -> None:
        """Refuses any tensor that was not taken, unless it matches a pattern in `ignored`."""
        left = []
        for name in self.entries:
            if name in self._taken:
                continue
            if not any(fnmatchcase(name, pattern) for pattern in ignored):
                left.append(name)
        if left:
            raise UserError(
                f"{self.source} holds {listed(left, 'and', limit=4)}, "
                "which its config does not explain. "
                "Check that the config and the weights belong together."
            )


def in_row_blocks(entry: Entry) -> list[Entry]:
    """Cuts a tensor along axis 0 into blocks of about BLOCK elements, and at least one row."""
    row_count = entry.shape[0]
    block_bytes = BLOCK * entry.dtype.itemsize
    rows_per_block = max(1, block_bytes * row_count // entry.nbytes)
    blocks = []
    for first in range(0, row_count, rows_per_block):
        length = min(rows_per_block, row_count - first)
        blocks.append(entry.narrow(0, first, length))
    return blocks


def one_of_copies(copies: Sequence[Entry], name: str) -> Entry:
    """Returns the tensor in blocks of rows, each checked against its copies as it is read.

    `copies` are stored tensors that must be equal, such as a tied embedding and head.
    """
    problem = (
        f"The copies of {name} differ, though the config says that they are one tensor. "
        "Check the config and files."
    )
    blocks_by_copy = [in_row_blocks(copy) for copy in copies]
    checked = [common(blocks, problem) for blocks in zip(*blocks_by_copy, strict=True)]
    return concat(checked)


def finite(entry: Entry, name: str, dtype: torch.dtype) -> Entry:
    """Returns the entry as `dtype`, refused when it is read if that would hold NaN or infinity."""

    def check(value: torch.Tensor) -> torch.Tensor:
        # A transposed tensor is searched in the order of its memory.
        in_memory_order = value if value.is_contiguous() or value.ndim < 2 else value.mT
        low, high = map(float, torch.aminmax(in_memory_order))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise UserError(
                f"{name} holds NaN or infinity. The checkpoint is damaged: get another copy."
            )
        largest = max(-low, high)
        if largest > torch.finfo(dtype).max:
            raise UserError(
                f"{name} holds {largest:.6g}, which overflows {dtype_name(dtype)}. "
                "Use dtype=bfloat16."
            )
        return value.to(dtype)

    return entry.each(check, dtype)
