"""Files of tensors: read lazily, and written a piece at a time. The usual container is safetensors."""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rich.filesize import decimal as size

from pipeline import system
from pipeline.digest import hasher
from pipeline.entry import Entry
from pipeline.errors import UserError, reading
from pipeline.files import JSON_LIMIT
from pipeline.lazy import torch

MAP_FROM = 1 << 19  # smaller tensors are copied: every mapping holds a file descriptor
GATHERED_BYTES, GATHERED_PIECES = 2 << 20, 32  # of one write
_CODES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8",
    "U32": "uint32", "BOOL": "bool", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _code_of(dtype: torch.dtype) -> str:
    return {name: code for code, name in _CODES.items()}[dtype_name(dtype)]


class InFile(Entry):
    """Bytes of a file. A run of rows is its own mapping, so that its pages are let go as soon as it is."""

    __slots__ = ("offset", "path")

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, path: Path, offset: int) -> None:
        super().__init__(shape, dtype, lambda: _load(shape, dtype, path, offset))
        self.path, self.offset = path, offset

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        if axis:
            return super().narrow(axis, start, length)
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return InFile((length, *self.shape[1:]), self.dtype, self.path, offset)

    def reshape(self, *shape: int) -> Entry:
        return InFile(shape, self.dtype, self.path, self.offset)


def _load(shape: Sequence[int], dtype: torch.dtype, path: Path, offset: int) -> torch.Tensor:
    count = math.prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(tuple(shape), dtype=dtype)
    with reading(path, "Was it changed during the run?"), open(path, "rb") as file:
        read = system.copy_of if count < MAP_FROM or offset % dtype.itemsize else system.view_of
        return torch.frombuffer(read(file, offset, count), dtype=dtype).view(tuple(shape))


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UserError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
            )


def open_tensors(path: Path) -> dict[str, Entry]:
    return open_with_metadata(path)[0]


def open_with_metadata(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Reads and checks the header only."""
    with (
        reading(path, "It is damaged or not safetensors: download it again."),
        path.open("rb") as file,
    ):
        refuse_pointer(path)
        length, total = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > JSON_LIMIT:
            raise ValueError(
                f"its header claims {size(length)}, over the limit of {size(JSON_LIMIT)}"
            )
        if 8 + length > total:
            raise ValueError("it is cut off inside its header")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        entries: dict[str, Entry] = {}
        end = 0
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, (start, stop) = tensor["shape"], tensor["data_offsets"]
            if tensor["dtype"] not in _CODES:
                raise ValueError(f"{name} has the unknown dtype {tensor['dtype']}")
            if (
                not all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, start, stop))
                or len(shape) > 8
            ):
                raise ValueError(f"{name} has an impossible shape or place")
            entries[name] = InFile(
                shape, getattr(torch, _CODES[tensor["dtype"]]), path, 8 + length + start
            )
            if start != end or stop - start != entries[name].nbytes:
                raise ValueError(f"the place of {name} does not fit its shape or its neighbours")
            end = stop
        if total != 8 + length + end:
            state = "cut off" if total < 8 + length + end else "too long"
            raise ValueError(
                f"it is {state}, with {total} bytes where its header needs {8 + length + end}"
            )
        return entries, dict(metadata)


@dataclass(frozen=True)
class Container:
    """The layout of a file of tensors: the header that it begins with, where each tensor starts, and where it ends."""

    header: bytes
    starts: Mapping[str, int]
    size: int


def safetensors_container(
    entries: Mapping[str, Entry], metadata: Mapping[str, str] | None = None
) -> Container:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    starts, end = {}, 0
    # Files keep the order of arrival. Only sizes that would misalign their successors go last, widest first.
    for name, entry in sorted(
        entries.items(), key=lambda item: -item[1].dtype.itemsize if item[1].nbytes % 8 else -9
    ):
        starts[name], end = end, end + entry.nbytes
        header[name] = {
            "dtype": _code_of(entry.dtype),
            "shape": entry.shape,
            "data_offsets": (starts[name], end),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    return Container(
        text, {name: len(text) + start for name, start in starts.items()}, len(text) + end
    )


class TensorWriter:
    """Takes each tensor's bytes in pieces. Those that follow each other are written together, and digested then."""

    def __init__(self, path: Path, container: Container) -> None:
        self._next, self.size = dict(container.starts), container.size
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w+b", buffering=0)
        self._digest, self._digested = hasher(), 0
        # What waits to be written lies between `_start` and `_end`. The tensors keep their memory alive.
        self._waiting, self._tensors = [memoryview(container.header)], list[torch.Tensor]()
        self._start, self._end = 0, len(container.header)

    def append(self, name: str, piece: torch.Tensor) -> None:
        if self._next[name] != self._end:
            self._flush()
            self._start = self._end = self._next[name]
        # A tensor operation gives up the interpreter lock, and waiting for it again costs more than a small write.
        piece = piece if piece.is_cpu and piece.is_contiguous() else piece.cpu().contiguous()
        self._waiting.append(
            memoryview((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
        )
        self._tensors.append(piece)
        self._next[name] = self._end = self._end + piece.nbytes
        if self._end - self._start >= GATHERED_BYTES or len(self._waiting) >= GATHERED_PIECES:
            self._flush()

    def finish(self) -> str:
        """The file's digest."""
        self._flush()
        self._file.truncate(self.size)  # the last tensor may be padded
        self._file.seek(self._digested)
        while rest := self._file.read(1 << 22):
            self._digest.update(rest)
        return self._digest.hexdigest()

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        waiting, first = self._waiting, self._start
        if self._start == self._digested:
            self._digested = self._end
            for data in waiting:
                self._digest.update(data)
        while self._start < self._end:
            self._start += (count := system.write_at(self._file, waiting, self._start))
            while waiting and count >= len(waiting[0]):
                count -= len(waiting.pop(0))
            waiting[:1] = [data[count:] for data in waiting[:1]]
        system.start_flush(self._file, first, self._end - first)
        self._waiting, self._tensors = [], []
