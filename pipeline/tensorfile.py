"""Files of tensors: read lazily, and written a piece at a time.

The usual container is safetensors: the header's length, the header as JSON, and the tensors' bytes.
"""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline import system
from pipeline.digest import hasher
from pipeline.entry import Entry
from pipeline.errors import UserError, reading
from pipeline.files import JSON_LIMIT
from pipeline.lazy import torch

MAP_FROM = 1 << 19  # smaller tensors are copied: every mapping holds a file descriptor
# Pieces are gathered for one write until they reach either of these.
GATHERED_BYTES = 2 << 20
GATHERED_PIECES = 32

_LENGTH_BYTES = 8  # at the start of a file, which give its header's length
_ALIGNMENT = 8  # bytes, of the widest dtype
_MOST_AXES = 8
_NUMBER_LIMIT = 1 << 48  # no axis or offset in a header reaches this
_READ_BYTES = 1 << 22  # that are read back at a time for a digest
_LFS_POINTER = b"version https://git-lfs"
# safetensors' names of dtypes, and torch's.
_CODES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U32": "uint32",
    "BOOL": "bool", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _code_of(dtype: torch.dtype) -> str:
    codes_by_name = {name: code for code, name in _CODES.items()}
    return codes_by_name[dtype_name(dtype)]


class InFile(Entry):
    """A tensor whose bytes lie in a file.

    A slice of consecutive rows is an `InFile` of its own. So only those rows are mapped, and their
    pages are released together with the slice's value.
    """

    __slots__ = ("offset", "path")

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, path: Path, offset: int) -> None:
        super().__init__(shape, dtype, lambda: _load(shape, dtype, path, offset))
        self.path = path
        self.offset = offset

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        if axis != 0:
            return super().narrow(axis, start, length)
        row_bytes = self.nbytes // self.shape[0]
        offset = self.offset + start * row_bytes
        return InFile((length, *self.shape[1:]), self.dtype, self.path, offset)

    def reshape(self, *shape: int) -> Entry:
        return InFile(shape, self.dtype, self.path, self.offset)


def _load(shape: Sequence[int], dtype: torch.dtype, path: Path, offset: int) -> torch.Tensor:
    count = math.prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(tuple(shape), dtype=dtype)
    with reading(path, "Was it changed during the run?"), open(path, "rb") as file:
        can_be_mapped = count >= MAP_FROM and offset % dtype.itemsize == 0
        read = system.view_of if can_be_mapped else system.copy_of
        return torch.frombuffer(read(file, offset, count), dtype=dtype).view(tuple(shape))


def refuse_pointer(path: Path) -> None:
    """Refuses the small file that Git LFS leaves in place of one that it has not fetched."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its folder."
            )


def open_tensors(path: Path) -> dict[str, Entry]:
    return open_with_metadata(path)[0]


def open_with_metadata(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns a safetensors file's tensors and metadata. It reads and checks the header only."""
    with reading(path, "It is damaged or not safetensors: download it again."):
        refuse_pointer(path)
        file_size = path.stat().st_size
        header, data_start = _read_header(path, file_size)
        metadata = header.pop("__metadata__", None) or {}

        entries: dict[str, Entry] = {}
        data_size = 0  # of the tensors so far, which must follow each other without a gap
        for name, record in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape = record["shape"]
            start, stop = record["data_offsets"]
            if record["dtype"] not in _CODES:
                raise ValueError(f"{name} has the unknown dtype {record['dtype']}")
            if not all(map(_is_possible, (*shape, start, stop))) or len(shape) > _MOST_AXES:
                raise ValueError(f"{name} has an impossible shape or place")
            dtype = getattr(torch, _CODES[record["dtype"]])
            entry = InFile(shape, dtype, path, data_start + start)
            if start != data_size or stop - start != entry.nbytes:
                raise ValueError(f"the place of {name} does not fit its shape or its neighbours")
            entries[name] = entry
            data_size = stop

        needed = data_start + data_size
        if file_size != needed:
            state = "cut off" if file_size < needed else "too long"
            raise ValueError(
                f"it is {state}, with {file_size} bytes where its header needs {needed}"
            )
        return entries, dict(metadata)


def _read_header(path: Path, file_size: int) -> tuple[dict[str, Any], int]:
    """Returns a safetensors file's header, and the offset at which its tensors start."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > JSON_LIMIT:
            raise ValueError(
                f"its header claims {size(length)}, over the limit of {size(JSON_LIMIT)}"
            )
        data_start = _LENGTH_BYTES + length
        if data_start > file_size:
            raise ValueError("it is cut off inside its header")
        return json.loads(file.read(length)), data_start


def _is_possible(number: object) -> bool:
    """Whether a value in a header can be the length of an axis, or an offset."""
    return type(number) is int and 0 <= number < _NUMBER_LIMIT


@dataclass(frozen=True)
class Container:
    """The layout of a file of tensors: its header, where each tensor starts, and where it ends."""

    header: bytes
    starts: Mapping[str, int]
    size: int


def safetensors_container(
    entries: Mapping[str, Entry], metadata: Mapping[str, str] | None = None
) -> Container:
    """Lays the entries out as a safetensors file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offsets = {}  # from the end of the header
    data_size = 0
    for name in _in_file_order(entries):
        entry = entries[name]
        offsets[name] = data_size
        data_size += entry.nbytes
        header[name] = {
            "dtype": _code_of(entry.dtype),
            "shape": entry.shape,
            "data_offsets": (offsets[name], data_size),
        }

    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    starts = {name: len(head) + offset for name, offset in offsets.items()}
    return Container(header=head, starts=starts, size=len(head) + data_size)


def _in_file_order(entries: Mapping[str, Entry]) -> list[str]:
    """Returns the entries' names in their order of arrival, as far as alignment allows.

    Those whose size would misalign their successors go last, the widest dtype first.
    """
    aligned = []
    misaligning = []
    for name, entry in entries.items():
        if entry.nbytes % _ALIGNMENT == 0:
            aligned.append(name)
        else:
            misaligning.append(name)
    misaligning.sort(key=lambda name: -entries[name].dtype.itemsize)
    return aligned + misaligning


class TensorWriter:
    """Writes a file of tensors, and takes each tensor's bytes in pieces.

    Pieces that follow each other in the file are written together, and digested then.
    """

    def __init__(self, path: Path, container: Container) -> None:
        self.size = container.size
        self._next = dict(container.starts)  # by tensor: the offset of its next piece
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w+b", buffering=0)
        self._digest = hasher()
        self._digested = 0  # the digest covers the file up to this offset
        # What waits to be written belongs between the offsets `_start` and `_end`.
        self._waiting = [memoryview(container.header)]
        self._start = 0
        self._end = len(container.header)
        self._tensors: list[torch.Tensor] = []  # they keep the memory of what waits alive

    def append(self, name: str, piece: torch.Tensor) -> None:
        """Takes the next piece of a tensor."""
        offset = self._next[name]
        if offset != self._end:  # it does not follow what waits
            self._flush()
            self._start = self._end = offset
        # Tensor operations are avoided here. Each gives up the interpreter lock, and waiting for
        # that again costs more than a small write.
        if not (piece.is_cpu and piece.is_contiguous()):
            piece = piece.cpu().contiguous()
        raw_bytes = (ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())
        self._waiting.append(memoryview(raw_bytes))
        self._tensors.append(piece)
        self._end += piece.nbytes
        self._next[name] = self._end
        if self._end - self._start >= GATHERED_BYTES or len(self._waiting) >= GATHERED_PIECES:
            self._flush()

    def finish(self) -> str:
        """Completes the file, and returns its digest."""
        self._flush()
        self._file.truncate(self.size)  # the last tensor may be padded
        # What was not written in the file's order is read back for the digest.
        self._file.seek(self._digested)
        while block := self._file.read(_READ_BYTES):
            self._digest.update(block)
        return self._digest.hexdigest()

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        """Writes what waits, and digests it if the digest has come just so far."""
        if self._start == self._digested:
            for data in self._waiting:
                self._digest.update(data)
            self._digested = self._end
        first_offset = self._start
        while self._start < self._end:  # the system may write only a part at a time
            written = system.write_at(self._file, self._waiting, self._start)
            self._start += written
            self._drop_waiting(written)
        system.start_flush(self._file, first_offset, self._end - first_offset)
        self._waiting = []
        self._tensors = []

    def _drop_waiting(self, count: int) -> None:
        """Takes the first `count` bytes off what waits."""
        waiting = self._waiting
        while waiting and count >= len(waiting[0]):
            count -= len(waiting.pop(0))
        if waiting:
            waiting[0] = waiting[0][count:]
