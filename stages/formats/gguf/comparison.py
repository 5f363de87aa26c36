"""Holds a file against the model that it is said to be made from."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from pipeline.lazy import torch
from pipeline.store import Fact, Store
from stages.engines.llama_cpp_pretokenizers import ALIASES
from stages.formats.gguf import about
from stages.formats.gguf.container import open_gguf, open_parts, towers_beside, weight_shape
from stages.formats.gguf.layout import layout_of
from stages.formats.gguf.settings import differences, settings_for
from stages.formats.gguf.tensors import in_file, is_matrix, read_weights
from stages.formats.gguf.towers import tower_of, tower_problems
from stages.formats.gguf.vocabulary import STOPS, vocabulary
from stages.models.model import Model, model_of
from stages.sources.companions import tokenizer_files
from stages.sources.weights import Tensors
from stages.targets.gguf_rope import Metadata

METADATA = Fact[Metadata]("gguf_metadata", "load")  # of the file that was read


def aligned(store: Store, source: Store) -> tuple[Store, Store, list[str]]:
    """Settings are compared in the file's terms, and its tensors are read again as the source's weights."""
    model, own, source = model_of(source), model_of(store), source.copy()
    entries = open_parts(own.files)[0]
    towers = towers_beside(own.files[0]) if own.folder.is_dir() else []
    tower = tower_of(model) if towers else None
    seeing, keys = open_gguf(towers[0]) if tower else ({}, {})
    layout = [
        tensor
        for tensor in (*layout_of(model, own.table.tied), *(tower.layout() if tower else ()))
        if tensor.name in entries
        or tensor.name in seeing
        or (tensor.layer or 0) < model.table.sizes.layers
    ]
    entries |= seeing
    sizes = {name: math.prod(weight_shape(entry)) for name, entry in entries.items()}
    if any(sizes.get(tensor.name) != math.prod(tensor.shape) for tensor in layout):
        return store, source, []
    renamed = source.copy()
    renamed |= read_weights(layout, Tensors(entries, own.folder), None)
    if own.table.tied and model.table.head:
        renamed[model.table.head.weight] = renamed[model.table.embedding.weight]
    # float32 does not show how a dtype, or an added one, has rounded them.
    small = {tensor.groups for tensor in layout if not is_matrix(tensor)}
    floats = [tensor for tensor in layout if tensor.groups in small]
    there = Tensors({tensor.name: in_file(tensor, source) for tensor in floats}, model.folder)
    for name, entry in read_weights(floats, there, None).items():
        source[name], renamed[name] = entry.to(torch.bfloat16), renamed[name].to(torch.bfloat16)
    metadata = METADATA.require(store)
    problems = [
        *_setting_problems(own, metadata, model),
        *_tokenizer_problems(metadata, model, METADATA.get(source)),
    ]
    return renamed, source, problems + (list(tower_problems(tower, keys)) if tower else [])


def _setting_problems(model: Model, metadata: Metadata, source: Model) -> Iterator[str]:
    yield from differences(
        *(settings_for(each, each.table.tied, lambda _: None) for each in (model, source))
    )
    if wanted := about.pooling(source):
        yield from differences(
            {key: metadata.get(f"{metadata['general.architecture']}.{key}") for key in wanted},
            wanted,
        )


def _tokenizer_problems(
    metadata: Metadata, source: Model, source_metadata: Metadata | None
) -> Iterator[str]:
    if not (source_metadata or tokenizer_files(source.companions)):
        return iter(())
    wanted = source_metadata or vocabulary(source).keys
    return differences(*(_comparable(each, wanted) for each in (metadata, wanted)))


def _comparable(metadata: Metadata, wanted: Metadata) -> Metadata:
    """What changes ids, stops or prompts. Tools differ in how they say that, and in the pads that they add."""
    keys = {
        key: value
        for key, value in metadata.items()
        if re.match(r"tokenizer\.(ggml|chat_template)", key)
    }
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    real = [index for index, kind in enumerate(wanted["tokenizer.ggml.token_type"]) if kind != 5]
    found = {
        key: value
        for key, value in own.items()
        if key in ("model", "merges") or "chat_template" in key
    }
    if "scores" in own and "merges" not in own:
        least = min(scores := wanted.get("tokenizer.ggml.scores", [0]))
        merged = (
            index for index, score in enumerate(scores[: len(own["scores"])]) if score > least
        )
        found["scores"] = sorted(merged, key=own["scores"].__getitem__)
    stops = {own.get(f"{name}_token_id") for name in STOPS}
    for key in own.keys() & {"tokens", "token_type"}:
        found[key] = [own[key][index] for index in real if index < len(own[key])]
    return found | {
        "pre": ALIASES.get(name := own.get("pre", "default"), name),
        "stop tokens": stops - {None},
        "bos_token_id": own.get("bos_token_id"),
        **{
            key: own.get(key, wanted.get(f"tokenizer.ggml.{key}"))
            for key in ("add_bos_token", "add_space_prefix")
        },
        "add_eos_token": own.get("add_eos_token", False),
    }
