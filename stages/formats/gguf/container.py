"""The GGUF container: typed keys, and tensors that are floats or blocks of bytes."""

from __future__ import annotations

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
_VERSION = 3

# The types of values, as a file numbers them.
_U8, _I8, _U16, _I16, _U32, _I32, _F32, _BOOL, _STRING, _ARRAY, _U64, _I64, _F64 = range(13)
_STRUCT_CODES = {
    _U8: "B",
    _I8: "b",
    _U16: "H",
    _I16: "h",
    _U32: "I",
    _I32: "i",
    _F32: "f",
    _BOOL: "?",
    _U64: "Q",
    _I64: "q",
    _F64: "d",
}
# The keys whose numbers are not _U32, as all other counts are.
_SPLIT_KEY_TYPES = {"split.no": _U16, "split.count": _U16, "split.tensors.count": _I32}

_PART_OVERHEAD = 256  # bytes, at most, for a part's own keys
_TENSOR_OVERHEAD = 160  # bytes, at most, for a tensor's line in the header and its padding
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.I)


class _Typed:
    """A value from a file that remembers its GGUF type, where we would by default write another.

    A key that is copied to a new file must keep its type, or llama.cpp refuses it.
    """

    kind: int  # the number of its type or, in a list, of its items' type

    @staticmethod
    def of(value: Any, kind: int) -> Any:
        subclasses = {int: _TypedInt, float: _TypedFloat, list: _TypedList}
        typed = subclasses[type(value)](value)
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
        self.type = type
        self.stored = stored

    def pieces(self) -> list[Entry]:
        return self.stored.pieces()

    def describe(self) -> str:
        return f"{self.type} {list(weight_shape(self))}"


def type_of(entry: Entry) -> str:
    """llama.cpp's name for the type of a file's tensor, such as Q4_K or BF16."""
    if isinstance(entry, Blocks):
        return entry.type
    names = {dtype: name for name, dtype in FLOAT_TYPES.items()}
    return names[dtype_name(entry.dtype)]


def weight_shape(entry: Entry) -> tuple[int, ...]:
    """The shape of a file's tensor in weights, where that of `Blocks` counts bytes."""
    import gguf

    kind = gguf.GGMLQuantizationType[type_of(entry)]
    if isinstance(entry, Blocks):
        return gguf.quant_shape_from_byte_shape(entry.shape, kind)
    return entry.shape


def gguf_container(metadata: Metadata, entries: Mapping[str, Entry]) -> Container:
    """Lays out a file: its header, and where each tensor goes.

    The gguf package's writer is not used: it takes a second for a vocabulary, and a sweep or a
    budget lays out many files.
    """
    fields = [b"GGUF", struct.pack("<IQQ", _VERSION, len(entries), len(metadata))]
    for key, value in metadata.items():
        fields += [_encoded(_STRING, [key]), _typed(key, value)]
    offsets = {}  # from the header's end
    end = 0
    for name, entry in entries.items():
        fields += [_encoded(_STRING, [name]), _tensor_info(entry, offset=end)]
        offsets[name] = end
        end += entry.nbytes + _padding(entry.nbytes)
    header = b"".join(fields)
    header += bytes(_padding(len(header)))
    start = len(header)
    places = {name: start + offset for name, offset in offsets.items()}
    return Container(header, places, start + end)


def _padding(length: int, alignment: int = ALIGNMENT) -> int:
    """How many bytes lead from `length` to the next multiple of the alignment."""
    return -length % alignment


def _tensor_info(entry: Entry, offset: int) -> bytes:
    """What follows a tensor's name: its number of axes, their lengths, its type and its offset."""
    import gguf

    shape = weight_shape(entry)
    kind = gguf.GGMLQuantizationType[type_of(entry)]
    # GGUF lists the innermost axis first, the reverse of torch's order.
    return struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)


def _typed(key: str, value: Any) -> bytes:
    """The bytes of a key's value, after those of its type."""
    if isinstance(value, list):
        item_kind = value.kind if isinstance(value, _Typed) else _type_of(value[0])
        return _array(item_kind, tuple(value))
    if isinstance(value, _Typed):
        kind = value.kind
    elif key in _SPLIT_KEY_TYPES:
        kind = _SPLIT_KEY_TYPES[key]
    elif type(value) is int and value >= 0:
        kind = _U32
    else:
        kind = _type_of(value)
    return struct.pack("<I", kind) + _encoded(kind, [value])


@lru_cache(maxsize=16)
def _array(kind: int, items: tuple[Any, ...]) -> bytes:
    return struct.pack("<IIQ", _ARRAY, kind, len(items)) + _encoded(kind, items)


def _type_of(value: Any) -> int:
    import gguf

    return int(gguf.GGUFValueType.get_type(value))


def _encoded(kind: int, items: Sequence[Any]) -> bytes:
    """The bytes of values of one type. A string is its length and its UTF-8."""
    if kind != _STRING:
        return struct.pack(f"<{len(items)}{_STRUCT_CODES[kind]}", *items)
    return b"".join(len(text).to_bytes(8, "little") + text for text in map(str.encode, items))


def in_parts(
    stem: str, metadata: Metadata, tensors: dict[str, Entry], limit: float | None
) -> dict[str, tuple[Metadata, dict[str, Entry]]]:
    """The keys and tensors of each file, by its name: one file, or several as llama.cpp splits it.

    A file has at most `limit` bytes, unless a single tensor is larger.
    """
    parts = _split(metadata, tensors, limit) if limit else [tensors]
    if len(parts) == 1:
        return {f"{stem}.gguf": (metadata, tensors)}
    first_key = next(iter(metadata))  # the architecture, which is all that later parts repeat
    files = {}
    for index, part in enumerate(parts):
        keys = dict(metadata) if index == 0 else {first_key: metadata[first_key]}
        keys["split.no"] = index
        keys["split.count"] = len(parts)
        keys["split.tensors.count"] = len(tensors)
        files[f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"] = (keys, part)
    return files


def _split(metadata: Metadata, tensors: dict[str, Entry], limit: float) -> list[dict[str, Entry]]:
    """Fills one part after another with the tensors. The first also has the metadata."""
    parts: list[dict[str, Entry]] = [{}]
    room = limit - len(gguf_container(metadata, {}).header) - _PART_OVERHEAD
    for name, entry in tensors.items():
        needed = entry.nbytes + _TENSOR_OVERHEAD
        if needed > room and parts[-1]:
            parts.append({})
            room = limit - _PART_OVERHEAD
        parts[-1][name] = entry
        room -= needed
    return parts


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that this one belongs to, by their names."""
    match = _PART.fullmatch(path.name)
    if not match:
        return [path]
    stem, count, suffix = match.groups()
    if int(count) == 0:
        return [path]
    numbers = range(1, int(count) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]


def towers_beside(path: Path) -> list[Path]:
    """The files of vision towers, by their names, as llama.cpp finds them."""
    return listing(path.parent, "*mmproj*.gguf")


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def open_parts(paths: Sequence[Path]) -> tuple[dict[str, Entry], Metadata]:
    """The tensors of all of a model's files, and the first one's keys. No part may be missing."""
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing. It is one part of a split model: download it too.")
    opened = [open_gguf(path) for path in paths]
    _, metadata = opened[0]
    entries: dict[str, Entry] = {}
    places = []  # what each file says that it is: which part, of how many
    for part_entries, keys in opened:
        entries |= part_entries
        places.append((keys.get("split.no", 0), keys.get("split.count") or 1))
    are_in_place = places == [(index, len(paths)) for index in range(len(paths))]
    is_whole = len(entries) == metadata.get("split.tensors.count", len(entries))
    if not (are_in_place and is_whole):
        raise UserError(
            f"{paths[0]} is of a split model. "
            "Put all its parts together, under the names that they had."
        )
    return entries, metadata


def open_gguf(path: Path) -> tuple[dict[str, Entry], Metadata]:
    """The tensors and the keys of one file. Only its header is read and checked.

    Unlike the gguf package's reader, this limits the header's size.
    """
    import gguf

    with reading(path, "It is damaged or not GGUF: download it again."), path.open("rb") as file:
        refuse_pointer(path)
        metadata, infos = _Header(file).read()
        start = file.tell() + _padding(file.tell(), metadata.get("general.alignment", ALIGNMENT))
        file_size = path.stat().st_size
        entries: dict[str, Entry] = {}
        for name, shape, type_number, offset in infos:
            kind = gguf.GGMLQuantizationType(type_number)
            if name in entries or not 1 <= len(shape) <= 4 or 0 in shape:
                raise ValueError(f"{name} is listed twice, or has an impossible shape")
            place = start + offset
            if kind.name in FLOAT_TYPES:
                entries[name] = InFile(shape, getattr(torch, FLOAT_TYPES[kind.name]), path, place)
            else:
                byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
                entries[name] = Blocks(kind.name, InFile(byte_shape, torch.uint8, path, place))
            if place + entries[name].nbytes > file_size:
                raise ValueError(f"it is cut off before the end of {name}")
        return entries, metadata


class _Header:
    """Reads a file's header from its start, and never more than a limit of bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._room = JSON_LIMIT

    def read(self) -> tuple[Metadata, list[tuple[str, tuple[int, ...], int, int]]]:
        """The keys, and each tensor's name, shape, type and offset."""
        if self._take(4) != b"GGUF" or self._value(_U32) not in (2, 3):
            raise ValueError(
                "it does not begin as a little-endian GGUF file of version 2 or 3 does"
            )
        tensor_count, key_count = self._numbers(_U64, 2)
        metadata = {}
        for _ in range(key_count):
            key = self._value(_STRING)
            kind = self._value(_U32)
            metadata[key] = self._value(kind)
        infos = []
        for _ in range(tensor_count):
            name = self._value(_STRING)
            axes = self._value(_U32)
            shape = tuple(reversed(self._numbers(_U64, axes)))
            kind = self._value(_U32)
            offset = self._value(_U64)
            infos.append((name, shape, kind, offset))
        return metadata, infos

    def _take(self, count: int) -> bytes:
        self._room -= count
        if self._room < 0:
            raise ValueError(f"its header is over the limit of {size(JSON_LIMIT)}")
        data = self._file.read(count)
        if len(data) < count:
            raise ValueError("it is cut off inside its header")
        return data

    def _numbers(self, kind: int, count: int) -> tuple[Any, ...]:
        code = _STRUCT_CODES[kind]
        data = self._take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def _value(self, kind: int) -> Any:
        """The next value. It is `_Typed` unless we would write it in the same type anyway."""
        if kind == _STRING:
            length = int.from_bytes(self._take(8), "little")
            return self._take(length).decode(errors="replace")
        if kind == _ARRAY:
            return self._list()
        (number,) = self._numbers(kind, 1)
        if kind in (_U32, _F32, _BOOL):
            return number
        return _Typed.of(number, kind)

    def _list(self) -> Any:
        kind = self._value(_U32)
        count = self._value(_U64)
        if kind == _STRING:
            items = [self._value(kind) for _ in range(count)]
        else:
            items = list(self._numbers(kind, count))
        if items and kind in (_I32, _F32, _BOOL, _STRING):
            return items
        return _Typed.of(items, kind)
