"""The types of another tool's file, or of a list for `llama-quantize --tensor-type-file`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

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
# A repeated group is what makes a pattern slow on names as short as a tensor's, and no list of types needs one.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_MOST_REPEATS = 6


@dataclass(frozen=True)
class Like:
    types: dict[
        TargetTensor, str
    ]  # under llama.cpp's names, of the tensors that the file speaks of
    is_whole: bool = False  # it is a model's file, and not a list on top of a mix
    mix: str | None = None  # that the file is labelled with, if that is one of ours

    def block_type(self, tensor: TargetTensor, otherwise: BlockType) -> BlockType | None:
        """None for a tensor that stays float."""
        name = self.types.get(tensor, otherwise.name)
        if name not in BLOCK_TYPES and name not in FLOAT_TYPES:
            raise UserError(
                f"quant.like has {tensor.name} as {name}, which quantkiln does not write. "
                f"Give it one of {listed(BLOCK_TYPES, 'and', limit=20)} in quant.rules."
            )
        return BLOCK_TYPES.get(name)

    def floats(self, store: Store) -> dict[str, Entry]:
        """The weights that stay float, each in the very dtype that it has there."""
        cast = {}
        for tensor, name in self.types.items():
            for info in tensor.weights if name in FLOAT_TYPES else ():
                entry = store[info.weight]
                if not isinstance(entry, Quantized):  # as published experts are
                    cast[entry] = finite(entry, tensor.name, getattr(torch, FLOAT_TYPES[name]))
        return {
            name: cast[entry] for name, entry in store.items() if entry in cast
        }  # a tied table has two names


def files_of(path: Path) -> list[Path]:
    """Any part of a split file stands for all."""
    return parts_of(path) if is_gguf(path) else [path]


def read_like(
    path: Path, tensors: Sequence[TargetTensor], layers: int, warn: Callable[[str], None]
) -> Like:
    """Tensors past that many layers draft further tokens, and another tool may have left them out."""
    return _of_model(path, tensors, layers) if is_gguf(path) else _of_list(path, tensors, warn)


def check_outcome(
    name: str, types: Mapping[TargetTensor, BlockType], warn: Callable[[str], None]
) -> None:
    """`types` are those that the matrices get in the end."""
    if not types:
        raise UserError(
            f"quant.like={name} has only floats. Name a quantized file, or use recipe=convert."
        )
    of_source = defaultdict(set)
    for tensor, kind in types.items():
        if tensor.keeps_blocks:
            of_source[tensor.groups].add(kind)
    if joined := [tensor.name for tensor in types if len(of_source[tensor.groups]) > 1]:
        warn(
            f"{listed(joined, 'and', limit=3)} are cut from one weight in each layer, and get the finer type."
        )


def _of_model(path: Path, tensors: Sequence[TargetTensor], layers: int) -> Like:
    entries, metadata = open_parts(parts_of(path))
    remedy = "Name a file of this model."
    for tensor in tensors:
        if tensor.name not in entries:
            if (tensor.layer or 0) < layers:
                raise UserError(f"quant.like={path} has no {tensor.name}. {remedy}")
        elif (shape := weight_shape(entries[tensor.name]))[-2:] != tensor.shape[-2:]:
            raise UserError(
                f"quant.like={path} has {tensor.name} as {list(shape)}, and the model as {list(tensor.shape)}. {remedy}"
            )
    types = {tensor: type_of(entries[tensor.name]) for tensor in tensors if tensor.name in entries}
    label = mix_label(metadata)
    return Like(types, is_whole=True, mix=label if label in get_args(Mix) else None)


def _of_list(path: Path, tensors: Sequence[TargetTensor], warn: Callable[[str], None]) -> Like:
    """As in llama-quantize, a pattern is sought anywhere in a name, and the first that is found wins."""
    types: dict[TargetTensor, str] = {}
    unmatched = []
    for pattern, name in _pairs(path):
        matched = [tensor for tensor in tensors if pattern.search(tensor.name)]
        types = dict.fromkeys(matched, name) | types
        if not matched:
            unmatched.append(pattern.pattern)
    if not types:
        raise UserError(
            f"No pattern in quant.like={path} matches a matrix. Names are such as {tensors[-1].name}."
        )
    if unmatched:
        warn(
            f"These patterns of quant.like match no matrix that can be quantized: {listed(unmatched, 'and')}."
        )
    return Like(types)


def _pairs(path: Path) -> list[tuple[re.Pattern[str], str]]:
    remedy = "Name a GGUF file, or a text file with words such as attn_v=q6_k."
    with reading(f"quant.like={path}", remedy):
        if path.stat().st_size > LIST_LIMIT:
            raise ValueError(
                f"it is not GGUF, and a list of types has at most {LIST_LIMIT:,} bytes"
            )
        lines = [line.partition("#")[0] for line in path.read_text("utf-8-sig").splitlines()]
        pairs = []
        for word in re.sub(r"[ \t]*=[ \t]*", "=", "\n".join(lines)).split():
            pattern, _, name = word.rpartition("=")
            if not (pattern and name):
                raise ValueError(f"{word!r:.60} is not PATTERN=TYPE")
            if (
                _REPEATED_GROUP.search(pattern)
                or len(re.findall(r"[*+?{]", pattern)) > _MOST_REPEATS
            ):
                raise ValueError(
                    f"{pattern!r:.60} repeats a group, or has more than {_MOST_REPEATS} repetitions"
                )
            pairs.append((re.compile(pattern, re.IGNORECASE), name.upper()))
        return pairs
