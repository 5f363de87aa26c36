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
from stages.engines.written import Written
from stages.formats.format import DEPARTURES, DRAFTER_SETTINGS, Destination, Format, Source
from stages.formats.gguf import rope
from stages.formats.gguf.settings import config_for, settings_for, settings_in
from stages.formats.gguf.tensors import exact_type, read_tensor, stored_tensor
from stages.formats.gguf.vocabulary import vocabulary
from stages.models.gguf_families import can_be_quantized, gguf_family, gguf_places
from stages.models.kv_scales import KV
from stages.models.model import MODEL, Model, is_tied, model_of, whole_model_of
from stages.models.sharding import Parallel
from stages.numerics.quantized import Quantized
from stages.schemes.gguf import MIX
from stages.sources.companions import tokenizer_files
from stages.sources.gguf_file import Metadata, gguf_container, open_gguf, type_of, weight_shape
from stages.sources.weights import Tensors

FILE = "model.gguf"
_KEYS = Fact[Metadata]("gguf_keys", "load")  # of the file that was read: its settings, and its tokenizer's
_COMPARED = tuple(f"tokenizer.ggml.{key}" for key in ("tokens", "add_bos_token"))


@dataclass(frozen=True)
class GgufFile(Format):
    name = "gguf"

    # Writing.

    def parameters(self, model: Model) -> int:
        return sum(math.prod(place.shape) for place in gguf_places(model, model.table.tied))

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding or self.sharding(store, parallel).layout != Layout():
            raise UserError("With export=gguf, llama.cpp splits the one file over devices itself. Leave parallel out.")

    def write(self, store: Store, to: Destination) -> None:
        model, warn = whole_model_of(store), to.ctx.warn
        architecture, places = gguf_family(model).architecture, gguf_places(model, is_tied(store))
        _check(store, to.ctx)
        written = {row.weight for place in places for row in place.rows}
        if left := [
            name
            for name, entry in store.items()
            if name not in written and entry is not store[model.table.embedding.weight]
        ]:
            warn(f"The file holds the language model alone. It leaves out {listed(left, 'and', limit=3)}.")
            self._forget(left, model, to.ctx.session.report.notes)
        settings = settings_for(model, warn)
        tensors = {name: Entry.of(torch.tensor(settings.pop(name))) for name in rope.TENSORS if name in settings}
        tensors |= {place.tensor: stored_tensor(place, store) for place in places}
        metadata = {
            "general.architecture": architecture,
            "general.file_type": _file_type(MIX.get(store), tensors),
            "general.quantization_version": 2,
            **{f"{architecture}.{key}": value for key, value in settings.items()},
            **vocabulary(model, warn),
        }
        to.ctx.save_tensors(to.path(FILE), tensors, partial(gguf_container, metadata))
        to.finish(Written(self.name, store, Layout()), "llama_cpp")

    def _forget(self, left: list[str], model: Model, notes: dict[str, Any]) -> None:
        """What is left out is not left in float, and does not count in the bits for each weight."""
        gone = {place.name for place in model.table.places if place.first.weight in left}
        floats = {
            reason: [name for name in names if name not in gone] for reason, names in notes.get("float", {}).items()
        }
        notes["float"] = {reason: names for reason, names in floats.items() if names}
        notes.setdefault("source", {})["parameters"] = self.parameters(model)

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
        for place in gguf_places(model, table.tied):
            store |= read_tensor(place, tensors, model, None if source.dtype == "auto" else model.dtype)
        if table.tied and table.head:
            store[table.head.weight] = store[table.embedding.weight]
        tensors.finish(rope.TENSORS)
        MODEL.set(store, model)
        _KEYS.set(store, settings | {key: metadata.get(key) for key in _COMPARED})
        return store

    @classmethod
    def beside(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """Settings are compared in the file's terms, and its tensors take the names that the source has for them."""
        model, own, source = model_of(source), model_of(store), source.copy()
        places, stored = (gguf_places(each, is_tied=False) for each in (model, own))
        by_name = {place.tensor: place for place in stored}
        if {place.tensor: place.shape for place in places} != {name: each.shape for name, each in by_name.items()}:
            return store, source, []
        renamed = source.copy()
        for place in places:
            found = by_name[place.tensor].rows
            renamed |= {row.weight: store[other.weight] for row, other in zip(place.rows, found, strict=True)}
            if not can_be_quantized(place):  # float32 does not show how a dtype, or an added one, has rounded them
                there_and_back = Tensors({place.tensor: stored_tensor(place, source)}, model.folder)
                source |= read_tensor(place, there_and_back, model, None)
                for each in (renamed, source):
                    each |= {row.weight: each[row.weight].to(torch.bfloat16) for row in place.rows}
        return renamed, source, list(_key_problems(_KEYS.require(store), model))


def _check(store: Store, ctx: Context) -> None:
    if DRAFTER_SETTINGS.get(store) or DEPARTURES.get(store):
        raise UserError("export=gguf would lose what only rank files hold, such as a drafter. Use export=trtllm.")
    if KV.get(store):
        raise UserError("export=gguf cannot hold KV scales. Use kv=none, and llama.cpp's --cache-type-k.")
    for weight in {(w.encoding, w.shape[1]): w for w in store.values() if isinstance(w, Quantized)}.values():
        if not (kind := exact_type(weight)):
            raise UserError(
                f"No block type of GGUF holds {weight.encoding}{' with a g_idx' * ('g_idx' in weight.parts)} exactly. "
                "Quantize the float model with recipe=gguf."
            )
        if (kind.grid.bits, kind.group) != (weight.encoding.grid.bits, weight.encoding.group):
            ctx.warn(f"{weight.encoding} is stored as {kind}: exactly, but in more bytes. Consider recipe=gguf.")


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
