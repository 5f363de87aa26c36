"""The GGUF file's writer and reader."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.ranks import Layout
from pipeline.store import Fact, Store
from pipeline.tensorfile import dtype_name
from stages.engines.checkpoint_view import CheckpointView
from stages.formats.format import Destination, Format, Source
from stages.formats.gguf import rope
from stages.formats.gguf.settings import config_for, settings_for, settings_in
from stages.formats.gguf.tensors import exact_type, read_tensor, stored_tensor
from stages.formats.gguf.vocabulary import vocabulary
from stages.models.gguf_families import can_be_quantized, gguf_family, gguf_tensors
from stages.models.kv_scales import KV
from stages.models.model import MODEL, Model, is_tied, model_of, whole_model_of
from stages.models.provenance import provenance_of, record
from stages.models.sharding import Parallel
from stages.numerics.quantized import Quantized
from stages.sources.companions import tokenizer_files
from stages.sources.gguf_file import Metadata, gguf_container, open_gguf, type_of, weight_shape
from stages.sources.weights import Tensors

FILE = "model.gguf"
_KEYS = Fact[Metadata]("gguf_keys", "load")  # of the file that was read: its settings, and its tokenizer's
_COMPARED = tuple(f"tokenizer.ggml.{key}" for key in ("tokens", "add_bos_token"))


@dataclass(frozen=True)
class GgufFile(Format):
    name = "gguf"
    usual_engine = "llama_cpp"

    # Writing.

    def parameters(self, model: Model) -> int:
        return sum(math.prod(stored.shape) for stored in gguf_tensors(model, model.table.tied))

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding or self.sharding(store, parallel).layout != Layout():
            raise UserError("With export=gguf, llama.cpp splits the one file over devices itself. Leave parallel out.")

    def check(self, store: Store) -> None:
        super().check(store)
        gguf_family(model_of(store))
        if KV.get(store):
            raise UserError("export=gguf cannot hold KV scales. Use kv=none, and llama.cpp's --cache-type-k.")
        for weight in _distinct_weights(store):
            if not exact_type(weight):
                raise UserError(
                    f"No block type of GGUF holds {weight.encoding}{' with a g_idx' * ('g_idx' in weight.parts)} "
                    "exactly. Quantize the float model with recipe=gguf."
                )

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model, warn, store = whole_model_of(store), to.ctx.warn, store.copy()
        architecture, stored_tensors = gguf_family(model).architecture, gguf_tensors(model, is_tied(store))
        for weight in _distinct_weights(store):
            kind, encoding = exact_type(weight), weight.encoding
            if kind and (kind.grid.bits, kind.group) != (encoding.grid.bits, encoding.group):
                warn(f"{encoding} is stored as {kind}: exactly, but in more bytes. Consider recipe=gguf.")
        written = {store[info.weight] for stored in stored_tensors for info in stored.weights}
        if left := [name for name, entry in store.items() if entry not in written]:
            warn(f"The file holds the language model alone. It leaves out {listed(left, 'and', limit=3)}.")
            gone = {stored.name for stored in model.table.stored if store[stored.first.weight] not in written}
            floats = {why: [n for n in names if n not in gone] for why, names in provenance_of(store).floats.items()}
            record(store, left_out=tuple(left), floats={why: names for why, names in floats.items() if names})
        settings = settings_for(model, warn)
        tensors = {name: Entry.of(torch.tensor(settings.pop(name))) for name in rope.TENSORS if name in settings}
        tensors |= {stored.tensor: stored_tensor(stored, store) for stored in stored_tensors}
        metadata = {
            "general.architecture": architecture,
            "general.file_type": _file_type(provenance_of(store).mix, tensors),
            "general.quantization_version": 2,
            **{f"{architecture}.{key}": value for key, value in settings.items()},
            **vocabulary(model, warn),
        }
        to.ctx.save_tensors(to.path(FILE), tensors, partial(gguf_container, metadata))
        return CheckpointView(self.name, store, Layout())

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.gguf is not None

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return [source.gguf] if source.gguf else []

    @classmethod
    def read(cls, source: Source) -> Store:
        entries, metadata = open_gguf(file := cls.files(source)[0])
        family, settings = settings_in(metadata, entries)
        config = config_for(family, settings, entries)
        narrow = (dtype_name(entry.dtype) for entry in entries.values() if entry.dtype.itemsize == 2)
        model = source.model(source.declaration(config), config, next(narrow, "float32"))
        model = replace(model, source_config=config | {"dtype": dtype_name(model.dtype)})
        store, tensors, table = Store(), Tensors(entries, file), model.table
        for stored in gguf_tensors(model, table.tied):
            store |= read_tensor(stored, tensors, model, None if source.dtype == "auto" else model.dtype)
        if table.tied and table.head:
            store[table.head.weight] = store[table.embedding.weight]
        tensors.finish(rope.TENSORS)
        MODEL.set(store, model)
        _KEYS.set(store, settings | {key: metadata.get(key) for key in _COMPARED})
        return store

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """Settings are compared in the file's terms, and its tensors take the names that the source has for them."""
        model, own, source = model_of(source), model_of(store), source.copy()
        stored_tensors, in_file = (gguf_tensors(each, is_tied=False) for each in (model, own))
        by_name = {stored.tensor: stored for stored in in_file}
        if {stored.tensor: stored.shape for stored in stored_tensors} != {
            name: each.shape for name, each in by_name.items()
        }:
            return store, source, []
        renamed = source.copy()
        for stored in stored_tensors:
            found = by_name[stored.tensor].weights
            renamed |= {info.weight: store[other.weight] for info, other in zip(stored.weights, found, strict=True)}
            if not can_be_quantized(stored):  # float32 does not show how a dtype, or an added one, has rounded them
                there_and_back = Tensors({stored.tensor: stored_tensor(stored, source)}, model.folder)
                source |= read_tensor(stored, there_and_back, model, None)
                for each in (renamed, source):
                    each |= {info.weight: each[info.weight].to(torch.bfloat16) for info in stored.weights}
        return renamed, source, list(_key_problems(_KEYS.require(store), model))


def _distinct_weights(store: Store) -> list[Quantized]:
    return list(
        {(each.encoding, each.shape[1]): each for each in store.values() if isinstance(each, Quantized)}.values()
    )


def _file_type(mix: str | None, tensors: dict[str, Entry]) -> int:
    """Only a label. Without a mix, it is the type that most weights have."""
    from gguf import LlamaFileType

    counts = Counter[str]()
    for entry in tensors.values():
        counts[type_of(entry)] += math.prod(weight_shape(entry))
    name = mix or counts.most_common(1)[0][0]
    labels = LlamaFileType.__members__
    return int(labels.get(f"MOSTLY_{name}") or labels.get(f"MOSTLY_{name}_M") or LlamaFileType.ALL_F32)


def _key_problems(keys: Metadata, source: Model) -> Iterator[str]:
    expected = settings_for(source, lambda _: None)
    if tokenizer_files(source.companions):
        expected |= {key: value for key, value in vocabulary(source, lambda _: None).items() if key in _COMPARED}
    scalings = [key for key in keys if key in ("rope.scaling.factor", *rope.TENSORS)]
    for key in dict.fromkeys([*expected, *scalings]):
        own, wanted = keys.get(key), expected.get(key)
        if not _are_same(own, wanted):
            shown = "" if isinstance(own or wanted, list) else f": {own}, and not {wanted}"
            yield f"The file's {key} is not the source's{shown}."


def _are_same(own: Any, wanted: Any) -> bool:
    if isinstance(own, list) and isinstance(wanted, list):
        return len(own) == len(wanted) and all(map(_are_same, own, wanted))
    return math.isclose(own, wanted, rel_tol=1e-5) if type(own) is type(wanted) is float else bool(own == wanted)
