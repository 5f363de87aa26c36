"""Writing a file in a converter's layout, and reading its matrices back.

This is for `export.like`, which names a float file of llama.cpp's converter. converted.py has
matched that file's matrices with the model's weights. The output keeps those matches under the key
`LAYOUT`, from which `verify` reads it back.
"""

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
from stages.models.model import MODEL, Model, is_tied, model_of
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
    if has_adapter_tokenizer(model):
        ctx.warn(
            "The adapter has a tokenizer or a chat template of its own, "
            "and the file has those of export.like."
        )
    tensors = dict(converted.entries)
    for tensor in converted.matrices:
        entry = in_file(tensor, store)
        if not isinstance(entry, Blocks):
            entry = entry.to(converted.entries[tensor.name].dtype)
        tensors[tensor.name] = entry
    _record_shares(converted, store, tensors)

    def is_drafting(name: str) -> bool:
        return (layer_in(name) or 0) >= model.table.sizes.layers

    readable = {name: match for name, match in converted.matches.items() if not is_drafting(name)}
    keys = {key: value for key, value in converted.metadata.items() if not _WRITTEN_ANEW.match(key)}
    keys = about.without_private_text(keys)
    keys[LAYOUT] = as_text(readable, float_config(store))

    # The converter's tensors stand for the whole language model, so none of its weights counts as
    # left out, matched or not.
    weights = [info.weight for info in model.table.stacks["language"]]
    if any(is_drafting(name) for name in tensors):
        weights += [info.weight for info in model.table.stacks["drafter"]]
    weights += weights_in(converted.matrices)
    return Contents(
        architecture=converted.architecture,
        keys=keys,
        tensors=tensors,
        weights=weights,
        habits=TextHabits(),
        is_phi=about.is_named_phi(keys),
    )


def has_adapter_tokenizer(model: Model) -> bool:
    """Whether an adapter has brought any of the tokenizer's files, which then lie elsewhere."""
    files = tokenizer_files(model.companions).values()
    return any(model.folder not in path.parents for path in files)


def _record_shares(converted: Converted, store: Store, tensors: Mapping[str, Entry]) -> None:
    """Records the share of weights that is solved, and the matrices only rounded or not scored."""
    table = model_of(store).table
    layers = table.sizes.layers
    # The weights that some tensor has transposed. All tensors of those are only rounded.
    rearranged = {tensor.groups for tensor in converted.matrices if not tensor.keeps_blocks}

    def is_solved(tensor: TargetTensor) -> bool:
        if not provenance_of(store).solved:
            return False
        if tensor.first is table.embedding and is_tied(store):  # it is solved as the head
            return True
        return is_measured(tensor, layers) and tensor.groups not in rearranged

    solved_weights = 0
    only_rounded = []
    unscored = []
    for tensor in converted.matrices:
        if not isinstance(tensors[tensor.name], Blocks):
            continue
        if is_solved(tensor):
            solved_weights += math.prod(tensor.shape)
        else:
            only_rounded.append(tensor.name)
        if tensor.name in converted.unmatched and (tensor.layer or 0) < layers:
            unscored.append(tensor.name)
    all_weights = sum(math.prod(tensor.shape) for tensor in converted.matrices)
    record(
        store,
        solved_share=solved_weights / all_weights,
        only_rounded=tuple(only_rounded),
        unscored=tuple(unscored),
    )


def read_matrices(source: Source, entries: Mapping[str, Entry], metadata: Metadata) -> Store:
    """Reads the matched matrices of a file that we wrote in a converter's layout.

    The other weights are absent: nothing says what the converter did to them.
    """

    def refuse_reading() -> torch.Tensor:
        raise UserError(
            f"{source.folder} was laid out by llama.cpp's converter, "
            "so it cannot be run without --against."
        )

    matches, config = from_text(metadata[LAYOUT])
    stored_dtype = config.get("dtype") or config.get("torch_dtype")
    model = source.model(source.declaration(config), config, stored_dtype)
    table = model.table
    layout = [
        match.tensor(name, weight_shape(entries[name]), table) for name, match in matches.items()
    ]
    weights = read_weights(layout, Tensors(dict(entries), source.folder), dtype=None)
    read_head = weights.get(table.head.weight) if table.head else None

    absent = [info for info in table.weights if info.weight not in weights]
    if table.tied and table.embedding.weight in weights:  # the embedding stands for the head
        absent = [info for info in absent if info is not table.head]
    for info in absent:
        weights[info.weight] = Entry(info.shape, model.dtype, refuse_reading)
    model = replace(model, is_laid_out_by_file=True, absent=tuple(info.weight for info in absent))
    store = as_store(weights, model)
    if table.head and read_head:  # a file may have a head even where the config ties it
        store[table.head.weight] = read_head
    return store


def with_read_matrices(store: Store, source: Store) -> tuple[Store, Store, list[str]]:
    """Completes a file's matrices with the source's other weights, so that it can be run.

    Returns that store, the source, and the differences between their configs.
    """
    file_model = model_of(store)
    source_model = model_of(source)
    file_config = file_model.live_config().get_text_config().to_dict()
    source_config = source_model.live_config().get_text_config().to_dict()
    if problems := setting_problems(file_config, source_config):
        return store, source, problems
    completed = source.copy()
    completed |= {name: entry for name, entry in store.items() if name not in file_model.absent}
    MODEL.set(completed, replace(source_model, files=file_model.files))
    return completed, source, []
