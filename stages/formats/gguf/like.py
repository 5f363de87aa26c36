"""The types of another tool's file, or of a list for `llama-quantize --tensor-type-file`.

`quant.like` names such a file, and only its choice of a block type for each tensor is taken.
`export.like`, which takes a whole layout, is in converted.py.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import get_args

from pipeline.digest import stamp
from pipeline.entry import Entry
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.container import (
    FLOAT_TYPES,
    is_gguf,
    open_parts,
    parts_of,
    type_of,
    weight_shape,
)
from stages.formats.gguf.mixes import Mix
from stages.formats.gguf.publishing import mix_label
from stages.numerics.block_types import BLOCK_TYPES, BlockType
from stages.numerics.quantized import Quantized
from stages.sources.weights import finite
from stages.targets.layout import TargetTensor

LIST_LIMIT = 1_000_000  # bytes
# A repeated group is what makes a pattern slow on names as short as a tensor's, and no list of
# types needs one.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_MOST_REPEATS = 6


@dataclass(frozen=True)
class Like:
    """What the file that `quant.like` names asks for."""

    types: dict[TargetTensor, str]  # llama.cpp's name for the type of each tensor that it speaks of
    is_whole: bool = False  # it is a model's file, and not a list on top of a mix
    mix: str | None = None  # the preset in its general.file_type, such as Q4_K_M, if we have that
    unmatched: tuple[str, ...] = ()  # the patterns of a list that match no matrix

    def block_type(self, tensor: TargetTensor, otherwise: BlockType) -> BlockType | None:
        """The file's type for a tensor, or `otherwise` if it names none. None means float."""
        name = self.types.get(tensor, otherwise.name)
        if name not in BLOCK_TYPES and name not in FLOAT_TYPES:
            raise UserError(
                f"quant.like has {tensor.name} as {name}, which quantkiln does not write. "
                f"Give it one of {listed(BLOCK_TYPES, 'and', limit=20)} in quant.rules."
            )
        return BLOCK_TYPES.get(name)

    def floats(self, store: Store) -> dict[str, Entry]:
        """The weights that stay float, each in the very dtype that the file has for it."""
        cast = {}  # by entry, since a tied table has two names
        for tensor, type_name in self.types.items():
            if type_name not in FLOAT_TYPES:
                continue
            dtype = getattr(torch, FLOAT_TYPES[type_name])
            for info in tensor.weights:
                entry = store[info.weight]
                if not isinstance(entry, Quantized):  # published experts stay as they are
                    cast[entry] = finite(entry, tensor.name, dtype)
        return {name: cast[entry] for name, entry in store.items() if entry in cast}


def files_of(path: Path) -> list[Path]:
    """The files that a path stands for: a list of types, or all parts of a GGUF file."""
    return parts_of(path) if is_gguf(path) else [path]


def read_like(
    path: Path, tensors: Sequence[TargetTensor], layers: int, warn: Callable[[str], None]
) -> Like:
    """Reads the types that a GGUF file or a list gives these tensors.

    Tensors past that many `layers` draft further tokens, and another tool may have left them out.
    """
    stamps = tuple(stamp(file) for file in files_of(path))
    like = _parsed(path, stamps, tuple(tensors), layers)
    if like.unmatched:
        warn(
            "These patterns of quant.like match no matrix that can be quantized: "
            f"{listed(like.unmatched, 'and')}."
        )
    return like


@lru_cache(maxsize=1)  # a scheme asks when it chooses types, and again when it quantizes
def _parsed(path: Path, stamps: object, tensors: tuple[TargetTensor, ...], layers: int) -> Like:
    """Parses the file. `stamps` is only for the cache, so that a changed file is parsed again."""
    if is_gguf(path):
        return _of_model(path, tensors, layers)
    return _of_list(path, tensors)


def check_outcome(
    name: str, types: Mapping[TargetTensor, BlockType], warn: Callable[[str], None]
) -> None:
    """Refuses a file that quantizes nothing, and warns of types that cannot be followed.

    `types` are those that the matrices get in the end.
    """
    if not types:
        raise UserError(
            f"quant.like={name} has only floats. Name a quantized file, or use recipe=convert."
        )
    # Tensors with the same `groups` are cut from the same weights. Those are solved as one, on the
    # finest of the tensors' grids.
    types_by_weight = defaultdict(set)
    for tensor, kind in types.items():
        if tensor.keeps_blocks:
            types_by_weight[tensor.groups].add(kind)
    joined = [tensor.name for tensor in types if len(types_by_weight[tensor.groups]) > 1]
    if joined:
        warn(
            f"{listed(joined, 'and', limit=3)} are cut from one weight in each layer, "
            "and get the finer type."
        )


def _of_model(path: Path, tensors: Sequence[TargetTensor], layers: int) -> Like:
    """The types in another GGUF file of the same model."""
    entries, metadata = open_parts(parts_of(path))
    remedy = "Name a file of this model."
    types = {}
    for tensor in tensors:
        if tensor.name not in entries:
            if (tensor.layer or 0) < layers:
                raise UserError(f"quant.like={path} has no {tensor.name}. {remedy}")
            continue
        shape = weight_shape(entries[tensor.name])
        if shape[-2:] != tensor.shape[-2:]:
            raise UserError(
                f"quant.like={path} has {tensor.name} as {list(shape)}, "
                f"and the model as {list(tensor.shape)}. {remedy}"
            )
        types[tensor] = type_of(entries[tensor.name])
    label = mix_label(metadata)
    mix = label if label in get_args(Mix) else None
    return Like(types, is_whole=True, mix=mix)


def _of_list(path: Path, tensors: Sequence[TargetTensor]) -> Like:
    """The types that a list of patterns gives.

    As in llama-quantize, a pattern is sought anywhere in a name, and the first that is found wins.
    """
    types: dict[TargetTensor, str] = {}
    unmatched = []
    for pattern, name in _pairs(path):
        matched = [tensor for tensor in tensors if pattern.search(tensor.name)]
        types = dict.fromkeys(matched, name) | types  # the earlier patterns' types stay
        if not matched:
            unmatched.append(pattern.pattern)
    if not types:
        raise UserError(
            f"No pattern in quant.like={path} matches a matrix. "
            f"Names are such as {tensors[-1].name}."
        )
    return Like(types, unmatched=tuple(unmatched))


def _pairs(path: Path) -> list[tuple[re.Pattern[str], str]]:
    """Parses a list of words such as attn_v=q6_k, with comments after #."""
    remedy = "Name a GGUF file, or a text file with words such as attn_v=q6_k."
    with reading(f"quant.like={path}", remedy):
        if path.stat().st_size > LIST_LIMIT:
            raise ValueError(
                f"it is not GGUF, and a list of types has at most {LIST_LIMIT:,} bytes"
            )
        lines = [line.partition("#")[0] for line in path.read_text("utf-8-sig").splitlines()]
        words = re.sub(r"[ \t]*=[ \t]*", "=", "\n".join(lines)).split()
        return [_pair(word) for word in words]


def _pair(word: str) -> tuple[re.Pattern[str], str]:
    """The pattern and the type's name in one word of a list."""
    pattern, _, name = word.rpartition("=")
    if not (pattern and name):
        raise ValueError(f"{word!r:.60} is not PATTERN=TYPE")
    repeats = len(re.findall(r"[*+?{]", pattern))
    if _REPEATED_GROUP.search(pattern) or repeats > _MOST_REPEATS:
        raise ValueError(
            f"{pattern!r:.60} repeats a group, or has more than {_MOST_REPEATS} repetitions"
        )
    return re.compile(pattern, re.IGNORECASE), name.upper()
