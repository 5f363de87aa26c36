"""Compares a GGUF file with the model that it is said to be made from, for `verify`."""

from __future__ import annotations

import math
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
from stages.targets.layout import TargetTensor

METADATA = Fact[Metadata]("gguf_metadata", "load")  # of the file that was read
_UNUSED_TOKEN = 5  # the token type of the pads that fill a vocabulary up


def aligned(store: Store, source: Store) -> tuple[Store, Store, list[str]]:
    """Reads the file again as the source's weights, and compares settings in the file's terms.

    `store` was read from the file. Returns the file's weights under the source's names, the source,
    and the differences. If the shapes differ, both stores come back as they are.
    """
    source_model = model_of(source)
    file_model = model_of(store)
    source = source.copy()
    entries, _ = open_parts(file_model.files)
    tower_files = towers_beside(file_model.files[0]) if file_model.folder.is_dir() else []
    tower = tower_of(source_model) if tower_files else None
    tower_keys: Metadata = {}
    layout = list(layout_of(source_model, file_model.table.tied))
    if tower:
        tower_entries, tower_keys = open_gguf(tower_files[0])
        entries |= tower_entries
        layout += tower.layout()
    # The file may lack the layers that draft further tokens.
    layers = source_model.table.sizes.layers
    layout = [tensor for tensor in layout if tensor.name in entries or (tensor.layer or 0) < layers]
    sizes = {name: math.prod(weight_shape(entry)) for name, entry in entries.items()}
    if any(sizes.get(tensor.name) != math.prod(tensor.shape) for tensor in layout):
        return store, source, []

    renamed = source.copy()
    renamed |= read_weights(layout, Tensors(entries, file_model.folder), dtype=None)
    table = source_model.table
    if file_model.table.tied and table.head:
        renamed[table.head.weight] = renamed[table.embedding.weight]
    _round_small_tensors_alike(layout, renamed, source)

    metadata = METADATA.require(store)
    problems = list(_setting_problems(file_model, metadata, source_model))
    problems += _tokenizer_problems(metadata, source_model, METADATA.get(source))
    if tower:
        problems += tower_problems(tower, tower_keys)
    return renamed, source, problems


def _round_small_tensors_alike(layout: list[TargetTensor], renamed: Store, source: Store) -> None:
    """Takes the source's norms and the like through the file's layout, and both sides to bfloat16.

    The file has them in float32, which hides any rounding on their way there: by the run's dtype,
    or by the 1 that is added to some families' norms. Both stores are changed in place.
    """
    small_groups = {tensor.groups for tensor in layout if not is_matrix(tensor)}
    small = [tensor for tensor in layout if tensor.groups in small_groups]
    written = {tensor.name: in_file(tensor, source) for tensor in small}
    read_back = read_weights(small, Tensors(written, model_of(source).folder), dtype=None)
    for name, entry in read_back.items():
        source[name] = entry.to(torch.bfloat16)
        renamed[name] = renamed[name].to(torch.bfloat16)


def _setting_problems(model: Model, metadata: Metadata, source: Model) -> Iterator[str]:
    """Yields how the file's model, or its pooling, differs from the source's."""
    of_file = settings_for(model, model.table.tied, warn=lambda _: None)
    of_source = settings_for(source, source.table.tied, warn=lambda _: None)
    yield from differences(of_file, of_source)
    if wanted := about.pooling(source):
        architecture = metadata["general.architecture"]
        pooling = {key: metadata.get(f"{architecture}.{key}") for key in wanted}
        yield from differences(pooling, wanted)


def _tokenizer_problems(
    metadata: Metadata, source: Model, source_metadata: Metadata | None
) -> Iterator[str]:
    """Yields how the file's tokenizer differs from the source's, if the source has one."""
    if not (source_metadata or tokenizer_files(source.companions)):
        return
    wanted = source_metadata or vocabulary(source).keys
    yield from differences(_comparable(metadata, wanted), _comparable(wanted, wanted))


def _comparable(metadata: Metadata, wanted: Metadata) -> Metadata:
    """The keys that change ids, stops or prompts, in a form that is the same for every tool.

    Tools differ in how they say those, and in the pads that they add. `wanted` is the source's.
    """
    keys = _tokenizer_keys(metadata)
    wanted_keys = _tokenizer_keys(wanted)
    token_types = wanted["tokenizer.ggml.token_type"]
    real_ids = [index for index, kind in enumerate(token_types) if kind != _UNUSED_TOKEN]
    comparable = {}
    for key, value in keys.items():
        if key in ("model", "merges") or "chat_template" in key:
            comparable[key] = value
    if "scores" in keys and "merges" not in keys:
        comparable["scores"] = _merge_order(keys["scores"], wanted_keys.get("scores", [0]))
    for key in sorted(keys.keys() & {"tokens", "token_type"}):
        by_id = keys[key]
        comparable[key] = [by_id[index] for index in real_ids if index < len(by_id)]
    pre_tokenizer = keys.get("pre", "default")
    comparable["pre"] = ALIASES.get(pre_tokenizer, pre_tokenizer)
    comparable["stop tokens"] = {keys.get(f"{name}_token_id") for name in STOPS} - {None}
    comparable["bos_token_id"] = keys.get("bos_token_id")
    for flag in ("add_bos_token", "add_space_prefix"):  # to leave these out is no difference
        comparable[flag] = keys.get(flag, wanted_keys.get(flag))
    comparable["add_eos_token"] = keys.get("add_eos_token", False)
    return comparable


def _tokenizer_keys(metadata: Metadata) -> Metadata:
    """The chat templates, and the keys under tokenizer.ggml without that prefix."""
    keys = {}
    for key, value in metadata.items():
        if key.startswith(("tokenizer.ggml", "tokenizer.chat_template")):
            keys[key.removeprefix("tokenizer.ggml.")] = value
    return keys


def _merge_order(scores: list[float], wanted_scores: list[float]) -> list[int]:
    """The ids of the tokens that the source reaches by merges, in the order of `scores`.

    SentencePiece merges by score, so only the order of the scores counts, and not their values. The
    tokens that no merge makes share the lowest score.
    """
    never_merged = min(wanted_scores)
    shared = wanted_scores[: len(scores)]
    merged = [index for index, score in enumerate(shared) if score > never_merged]
    return sorted(merged, key=lambda index: scores[index])
