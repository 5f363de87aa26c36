"""The types of another tool's file, or of a list for `llama-quantize --tensor-type-file`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pipeline.errors import UserError, listed, reading
from stages.formats.gguf.container import is_gguf, open_parts, parts_of, type_of, weight_shape
from stages.formats.gguf.mixes import Mix
from stages.formats.gguf.publishing import mix_label
from stages.targets.layout import TargetTensor

LIST_LIMIT = 1_000_000  # bytes
# A repeated group is what makes a pattern slow on names as short as a tensor's, and no list of types needs one.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_MOST_REPEATS = 6


@dataclass(frozen=True)
class Like:
    types: dict[TargetTensor, str]  # under llama.cpp's names, of the tensors that the file speaks of
    is_whole: bool = False  # it is a model's file, and not a list on top of a mix
    mix: str | None = None  # that the file is labelled with, if that is one of ours


def files_of(path: Path) -> list[Path]:
    """Any part of a split file stands for all."""
    return parts_of(path) if is_gguf(path) else [path]


def read_like(path: Path, tensors: Sequence[TargetTensor], layers: int, warn: Callable[[str], None]) -> Like:
    """Tensors past that many layers draft further tokens, and another tool may have left them out."""
    return _of_model(path, tensors, layers) if is_gguf(path) else _of_list(path, tensors, warn)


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
        raise UserError(f"No pattern in quant.like={path} matches a matrix. Names are such as {tensors[-1].name}.")
    if unmatched:
        warn(f"These patterns of quant.like match no matrix that can be quantized: {listed(unmatched, 'and')}.")
    return Like(types)


def _pairs(path: Path) -> list[tuple[re.Pattern[str], str]]:
    remedy = "Name a GGUF file, or a text file with words such as attn_v=q6_k."
    with reading(f"quant.like={path}", remedy):
        if path.stat().st_size > LIST_LIMIT:
            raise ValueError(f"it is not GGUF, and a list of types has at most {LIST_LIMIT:,} bytes")
        lines = [line.partition("#")[0] for line in path.read_text("utf-8-sig").splitlines()]
        pairs = []
        for word in re.sub(r"[ \t]*=[ \t]*", "=", "\n".join(lines)).split():
            pattern, _, name = word.rpartition("=")
            if not (pattern and name):
                raise ValueError(f"{word!r:.60} is not PATTERN=TYPE")
            if _REPEATED_GROUP.search(pattern) or len(re.findall(r"[*+?{]", pattern)) > _MOST_REPEATS:
                raise ValueError(f"{pattern!r:.60} repeats a group, or has more than {_MOST_REPEATS} repetitions")
            pairs.append((re.compile(pattern, re.IGNORECASE), name.upper()))
        return pairs
