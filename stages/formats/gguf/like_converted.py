"""Writing a file in a converter's layout, and reading its matrices back."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.engines.checkpoint_view import TextHabits
from stages.formats.format import Source, float_config
from stages.formats.gguf import about
from stages.formats.gguf.container import Blocks, weight_shape
from stages.formats.gguf.contents import Contents
from stages.formats.gguf.converted import Converted
from stages.formats.gguf.imatrix import is_measured
from stages.formats.gguf.matches import as_text, from_text, layer_in
from stages.formats.gguf.tensors import in_file, read_weights
from stages.formats.laid_out import as_store
from stages.models.config_differences import setting_problems
from stages.models.model import MODEL, is_tied, model_of
from stages.models.provenance import provenance_of, record
from stages.sources.companions import tokenizer_files
from stages.sources.weights import Tensors
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import TargetTensor, weights_in

LAYOUT = "quantkiln.layout"  # a key of the file: how its matrices are made of the model's weights
_WRITTEN_ANEW = re.compile(r"general\.(file_type|quantization_version|alignment)|split\.")


def like_contents(converted: Converted, store: Store, ctx: Context) -> Contents:
    """The converter's keys and tensors, with our matrices in the place of its own."""
    model = model_of(store)
    if any(model.folder not in path.parents for path in tokenizer_files(model.companions).values()):
        ctx.warn(
            "The adapter has a tokenizer or a chat template of its own, and the file has those of export.like."
        )
    tensors = dict(converted.entries)
    for tensor in converted.matrices:
        entry = in_file(tensor, store)
        tensors[tensor.name] = (
            entry if isinstance(entry, Blocks) else entry.to(tensors[tensor.name].dtype)
        )
    _record_shares(converted, store, tensors)
    layers = model.table.sizes.layers
    readable = {
        name: match for name, match in converted.matches.items() if (layer_in(name) or 0) < layers
    }
    keys = {key: value for key, value in converted.metadata.items() if not _WRITTEN_ANEW.match(key)}
    keys = about.without_private_text(keys) | {LAYOUT: as_text(readable, float_config(store))}
    has_drafter = any((layer_in(name) or 0) >= layers for name in tensors)
    stacks = model.table.stacks
    weights = [
        info.weight for info in (*stacks["language"], *(stacks["drafter"] if has_drafter else ()))
    ]
    weights += weights_in(converted.matrices)
    return Contents(
        converted.architecture, keys, tensors, weights, TextHabits(), about.is_named_phi(keys)
    )


def _record_shares(converted: Converted, store: Store, tensors: Mapping[str, Entry]) -> None:
    table = model_of(store).table
    rearranged = {tensor.groups for tensor in converted.matrices if not tensor.keeps_blocks}

    def is_solved(tensor: TargetTensor) -> bool:
        is_head = tensor.first is table.embedding and is_tied(store)
        is_reached = is_head or (
            is_measured(tensor, table.sizes.layers) and tensor.groups not in rearranged
        )
        return is_reached and bool(provenance_of(store).solved)

    quantized = [
        tensor for tensor in converted.matrices if isinstance(tensors[tensor.name], Blocks)
    ]
    solved = sum(math.prod(tensor.shape) for tensor in quantized if is_solved(tensor))
    unmatched = [tensor for tensor in quantized if tensor.name in converted.unmatched]
    record(
        store,
        solved_share=solved / sum(math.prod(tensor.shape) for tensor in converted.matrices),
        only_rounded=tuple(tensor.name for tensor in quantized if not is_solved(tensor)),
        unscored=tuple(
            tensor.name for tensor in unmatched if (tensor.layer or 0) < table.sizes.layers
        ),
    )


def read_matrices(source: Source, entries: Mapping[str, Entry], metadata: Metadata) -> Store:
    """The other weights are absent: nothing says what the converter did to them."""

    def absent() -> torch.Tensor:
        raise UserError(
            f"{source.folder} was laid out by llama.cpp's converter, so it cannot be run without --against."
        )

    matches, config = from_text(metadata[LAYOUT])
    model = source.model(
        source.declaration(config), config, config.get("dtype") or config.get("torch_dtype")
    )
    layout = [
        match.tensor(name, weight_shape(entries[name]), model.table)
        for name, match in matches.items()
    ]
    weights = read_weights(layout, Tensors(dict(entries), source.folder), None)
    table = model.table
    is_shared = table.tied and table.embedding.weight in weights
    others = [
        info
        for info in table.weights
        if info.weight not in weights and not (is_shared and info is table.head)
    ]
    weights |= {info.weight: Entry(info.shape, model.dtype, absent) for info in others}
    own_head = table.head and weights.get(table.head.weight)
    store = as_store(
        weights,
        replace(model, is_laid_out_by_file=True, absent=tuple(info.weight for info in others)),
    )
    if table.head and own_head and table.head.weight not in model_of(store).absent:
        store[table.head.weight] = own_head
    return store


def with_read_matrices(store: Store, source: Store) -> tuple[Store, Store, list[str]]:
    """The source with the file's matrices in it, the source, and the differences between their configs."""
    own, model = model_of(store), model_of(source)
    problems = setting_problems(
        *(each.live_config().get_text_config().to_dict() for each in (own, model))
    )
    if problems:
        return store, source, problems
    completed = source.copy()
    completed |= {name: entry for name, entry in store.items() if name not in own.absent}
    MODEL.set(completed, replace(model, files=own.files))
    return completed, source, []
