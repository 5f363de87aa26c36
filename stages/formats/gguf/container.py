"""The GGUF container: typed keys, and tensors that are floats or blocks of bytes."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal as size

from pipeline.entry import Entry
from pipeline.errors import UserError, reading
from pipeline.files import JSON_LIMIT
from pipeline.lazy import torch
from pipeline.system import listing
from pipeline.tensorfile import Container, InFile, dtype_name, refuse_pointer
from stages.targets.gguf_rope import Metadata

ALIGNMENT = 32
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NUMBERS = dict(
    zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
)  # struct's codes, by type
_U32, _I32, _F32, _BOOL, _STRING, _ARRAY, _U64 = range(4, 11)
_INTEGERS = {
    "split.no": 2,
    "split.count": 2,
    "split.tensors.count": 5,
}  # by their types; other keys' are _U32
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.I)


class _Typed:
    """A value that was read in another type than we would write it in. llama.cpp refuses a key of the wrong one."""

    kind: int

    @staticmethod
    def of(value: Any, kind: int) -> Any:
        typed = {int: _TypedInt, float: _TypedFloat, list: _TypedList}[type(value)](value)
        typed.kind = kind
        return typed


class _TypedInt(_Typed, int):
    pass


class _TypedFloat(_Typed, float):
    pass


class _TypedList(_Typed, list[Any]):
    pass


class Blocks(Entry):
    """The bytes of a quantized tensor: uint8 [..., rows, bytes of a row]."""

    __slots__ = ("stored", "type")

    def __init__(self, type: str, stored: Entry) -> None:
        super().__init__(stored.shape, torch.uint8, lambda value: value, stored)
        self.type, self.stored = type, stored

    def pieces(self) -> list[Entry]:
        return self.stored.pieces()

    def describe(self) -> str:
        return f"{self.type} {list(weight_shape(self))}"


def type_of(entry: Entry) -> str:
    floats = {dtype: name for name, dtype in FLOAT_TYPES.items()}
    return entry.type if isinstance(entry, Blocks) else floats[dtype_name(entry.dtype)]


def weight_shape(entry: Entry) -> tuple[int, ...]:
    import gguf

    kind = gguf.GGMLQuantizationType[type_of(entry)]
    return (
        gguf.quant_shape_from_byte_shape(entry.shape, kind)
        if isinstance(entry, Blocks)
        else entry.shape
    )


def gguf_container(metadata: Metadata, entries: Mapping[str, Entry]) -> Container:
    """The package's writer takes a second for a vocabulary, and a sweep or a budget lays out many files."""
    import gguf

    fields = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
    for key, value in metadata.items():
        fields += [_encoded(_STRING, [key]), _typed(key, value)]
    offsets, end = {}, 0
    for name, entry in entries.items():
        shape, kind = weight_shape(entry), gguf.GGMLQuantizationType[type_of(entry)]
        fields += [
            _encoded(_STRING, [name]),
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, end),
        ]
        offsets[name] = end
        end += entry.nbytes + -entry.nbytes % ALIGNMENT
    header = b"".join(fields)
    header += bytes(-len(header) % ALIGNMENT)
    return Container(
        header, {name: len(header) + offset for name, offset in offsets.items()}, len(header) + end
    )


def _typed(key: str, value: Any) -> bytes:
    if isinstance(value, list):
        return _array(value.kind if isinstance(value, _Typed) else _type_of(value[0]), tuple(value))
    is_count = type(value) is int and value >= 0
    kind = (
        value.kind
        if isinstance(value, _Typed)
        else _INTEGERS.get(key, _U32 if is_count else _type_of(value))
    )
    return struct.pack("<I", kind) + _encoded(kind, [value])


@lru_cache(maxsize=16)
def _array(kind: int, items: tuple[Any, ...]) -> bytes:
    return struct.pack("<IIQ", _ARRAY, kind, len(items)) + _encoded(kind, items)


def _type_of(value: Any) -> int:
    import gguf

    return int(gguf.GGUFValueType.get_type(value))


def _encoded(kind: int, items: Sequence[Any]) -> bytes:
    if kind != _STRING:
        return struct.pack(f"<{len(items)}{_NUMBERS[kind]}", *items)
    return b"".join(len(text).to_bytes(8, "little") + text for text in map(str.encode, items))


def in_parts(
    stem: str, metadata: Metadata, tensors: dict[str, Entry], limit: float | None
) -> dict[str, tuple[Metadata, dict[str, Entry]]]:
    """By name: one file or, as llama.cpp splits it, several of at most `limit` bytes, unless a tensor is larger."""
    parts: list[dict[str, Entry]] = [{}]
    room = limit - len(gguf_container(metadata, {}).header) - 256 if limit else math.inf
    for name, entry in tensors.items():
        if (size := entry.nbytes + 160) > room and parts[
            -1
        ]:  # with its line in the header, and its padding
            parts.append({})
            room = (limit or 0) - 256
        parts[-1][name], room = entry, room - size
    if len(parts) == 1:
        return {f"{stem}.gguf": (metadata, tensors)}
    whole = {"split.count": len(parts), "split.tensors.count": len(tensors)}
    return {
        f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf": (
            (dict(list(metadata.items())[:1]) if index else metadata)
            | {"split.no": index, **whole},
            part,
        )
        for index, part in enumerate(parts)
    }


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that this one belongs to, by their names."""
    if not (found := _PART.fullmatch(path.name)) or not int(found[2]):
        return [path]
    return [
        path.with_name(f"{found[1]}-{part + 1:05}-of-{found[2]}{found[3]}")
        for part in range(int(found[2]))
    ]


def towers_beside(path: Path) -> list[Path]:
    """The files of vision towers, by their names, as llama.cpp finds them."""
    return listing(path.parent, "*mmproj*.gguf")


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def open_parts(paths: Sequence[Path]) -> tuple[dict[str, Entry], Metadata]:
    if missing := next((path for path in paths if not path.is_file()), None):
        raise UserError(f"{missing} is missing. It is one part of a split model: download it too.")
    opened = [open_gguf(path) for path in paths]
    entries, metadata = (
        {name: entry for own, _ in opened for name, entry in own.items()},
        opened[0][1],
    )
    places = [(keys.get("split.no", 0), keys.get("split.count") or 1) for _, keys in opened]
    is_whole = len(entries) == metadata.get("split.tensors.count", len(entries))
    if places != [(index, len(paths)) for index in range(len(paths))] or not is_whole:
        raise UserError(
            f"{paths[0]} is of a split model. Put all its parts together, under the names that they had."
        )
    return entries, metadata


def open_gguf(path: Path) -> tuple[dict[str, Entry], Metadata]:
    """Reads and checks the header only. Unlike the package's reader, it limits the header's size."""
    import gguf

    with reading(path, "It is damaged or not GGUF: download it again."), path.open("rb") as file:
        refuse_pointer(path)
        header = _Header(file)
        if header.take(4) != b"GGUF" or header.value(_U32) not in (2, 3):
            raise ValueError(
                "it does not begin as a little-endian GGUF file of version 2 or 3 does"
            )
        tensors, keys = header.numbers(_U64, 2)
        metadata = {header.value(_STRING): header.value(header.value(_U32)) for _ in range(keys)}
        listed = [
            (
                header.value(_STRING),
                header.numbers(_U64, header.value(_U32)),
                header.value(_U32),
                header.value(_U64),
            )
            for _ in range(tensors)
        ]
        start, total = (
            file.tell() + -file.tell() % metadata.get("general.alignment", ALIGNMENT),
            path.stat().st_size,
        )
        entries: dict[str, Entry] = {}
        for name, lengths, number, offset in listed:
            kind, shape = gguf.GGMLQuantizationType(number), lengths[::-1]
            if name in entries or not 0 < len(shape) < 5 or not math.prod(shape):
                raise ValueError(f"{name} is listed twice, or has an impossible shape")
            if kind.name in FLOAT_TYPES:
                entries[name] = InFile(
                    shape, getattr(torch, FLOAT_TYPES[kind.name]), path, start + offset
                )
            else:
                stored = InFile(
                    gguf.quant_shape_to_byte_shape(shape, kind), torch.uint8, path, start + offset
                )
                entries[name] = Blocks(kind.name, stored)
            if start + offset + entries[name].nbytes > total:
                raise ValueError(f"it is cut off before the end of {name}")
        return entries, metadata


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._room = file, JSON_LIMIT

    def take(self, count: int) -> bytes:
        self._room -= count
        if self._room < 0:
            raise ValueError(f"its header is over the limit of {size(JSON_LIMIT)}")
        if len(data := self._file.read(count)) < count:
            raise ValueError("it is cut off inside its header")
        return data

    def numbers(self, kind: int, count: int) -> tuple[Any, ...]:
        code = _NUMBERS[kind]
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")
        if kind != _ARRAY:
            (number,) = self.numbers(kind, 1)
            return number if kind in (_U32, _F32, _BOOL) else _Typed.of(number, kind)
        kind, count = self.value(_U32), self.value(_U64)
        items = (
            [self.value(kind) for _ in range(count)]
            if kind == _STRING
            else list(self.numbers(kind, count))
        )
        return items if items and kind in (_I32, _F32, _BOOL, _STRING) else _Typed.of(items, kind)
