"""The float Hugging Face folder.

The quantized ones are subclasses, which differ only in how they pack a layer and describe it.

A `StoredTensor` is one tensor of the float checkpoint. Its `groups` are the store's weights in it:
one tuple of fused weights, or one for each expert. Several experts in one tensor are "stacked", as
[experts, outputs, inputs], or "flat", as [experts * outputs, inputs]. `apart` has the tensors, one
for each expert's projection, that a stack becomes when it is quantized.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.entry import Entry, concat, stack
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.ranks import Layout
from pipeline.store import Fact, Store
from pipeline.tensorfile import dtype_name
from stages.engines.checkpoint_view import CheckpointView
from stages.formats.format import DTYPES, Destination, Format, Source, float_config
from stages.formats.hf import rules
from stages.formats.hf.kv import kv_names, read_kv
from stages.formats.hf.module_names import ListedLinear, listed_linears
from stages.formats.hf.shards import write_shards
from stages.formats.hf.stored_linear import (
    StoredLinear,
    as_w13_and_w2,
    shapes_before_packing,
    tensor_name,
)
from stages.models.discovery import KEPT_FINE, Shapes
from stages.models.kv_scales import KV, kv_scale
from stages.models.model import (
    MODEL,
    Model,
    encodings_of,
    is_tied,
    model_of,
    unknown_tensors,
    whole_model_of,
)
from stages.models.sharding import Parallel, Sharding
from stages.models.table import StoredTensor, Table
from stages.numerics.grids import FP8, MXFP4, Encoding
from stages.numerics.quantized import Quantized, largest
from stages.schemes.per_rank import PerRank
from stages.sources.shards import read_shards, weight_files
from stages.sources.weights import Tensors, finite, one_of_copies

# A folder is never cut for ranks. `shard` only records the layout that an engine will split it by.
SERVED_LAYOUT = Fact[Layout]("served_layout", "shard")


def quantization_of(source: Source) -> dict[str, Any]:
    """Returns a copy of the source's quantization_config, which is empty if it has none."""
    return dict(source.config.get("quantization_config") or {})


@dataclass(frozen=True)
class HuggingFace(Format):
    max_shard_gb: Positive = 5.0

    name = "hf"
    method: ClassVar[str | None] = None  # quantization_config.quant_method
    usual_engine = "vllm"
    # What it has a place for, besides linear layers in one encoding:
    #   kv               the scales of an FP8 KV cache
    #   head, embedding  those two, quantized
    #   mixed            several encodings
    #   g_idx            groups whose columns are not neighbours
    #   joined           quantized experts that lie in one tensor
    extras: ClassVar[tuple[str, ...]] = ()

    # What a quantized format overrides.

    def holds(self, encoding: Encoding) -> bool:
        """Says whether the format can store a layer in that encoding."""
        return False

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        """Returns the tensors that store the layer, by the suffix of their names."""
        raise NotImplementedError

    def unstacked(
        self, stored: StoredTensor, encoding: Encoding, model: Model
    ) -> Sequence[StoredTensor]:
        """Returns the tensors that stacked experts become once they are quantized.

        There are none if no engine reads such experts.
        """
        return () if model.family.keeps_experts_stacked else stored.apart

    @classmethod
    def entries(cls, source: Source) -> dict[str, Entry]:
        """Returns the tensors in the source's files, by name."""
        return read_shards(source.folder)

    @classmethod
    def float_shapes(cls, entries: Mapping[str, Entry]) -> Shapes:
        """Returns the names and shapes that the folder's tensors would have in the float model."""
        if cls.method:
            return shapes_before_packing(entries)
        return {name: entry.shape for name, entry in entries.items()}

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        """Reverses `pack`. Returns None for a layer that is float."""
        return None

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any] | None:
        """Returns the quantization_config, and saves any side file that repeats it."""
        return None

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        """Returns the name and the tensor that store a KV scale. `which` is "k" or "v"."""
        usual_name = kv_names(model.table, layer, which)[0]
        return usual_name, scale.reshape()

    # Writing.

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        return rules.misfit(store, sharding)

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding:
            raise UserError(
                f"With export={self.name} the engine splits the embedding itself. "
                "Leave parallel.embedding out."
            )
        SERVED_LAYOUT.set(store, self.sharding(store, parallel).layout)

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model = whole_model_of(store)
        tensors = self._weight_tensors(store, model)
        if KV.get(store):
            tensors |= self._kv_tensors(store, model)
        for name in unknown_tensors(store):
            tensors[name] = store[name]
        write_shards(tensors, self.max_shard_gb * 1e9, to)

        description = self.describe(listed_linears(store), store, to)
        config = float_config(store)
        if description:
            config["quantization_config"] = description
        layout = SERVED_LAYOUT.get(store) or Layout()
        return CheckpointView(self.name, store, layout, config, tensors)

    def _weight_tensors(self, store: Store, model: Model) -> dict[str, Entry]:
        """Returns all that the module table lists, by its name in the files."""
        tensors: dict[str, Entry] = {}
        for stored in self._stored(store):
            if stored.first is model.table.head and is_tied(store):
                continue
            matrices = stored.fused(store)
            quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
            if quantized:
                tensors |= self._packed(stored, quantized, model)
            else:
                tensors[stored.tensor] = stored.joined(matrices)
        return tensors

    def _kv_tensors(self, store: Store, model: Model) -> dict[str, Entry]:
        """Returns each layer's scales for K and V, each the largest of its heads'."""
        tensors = {}
        for layer in model.table.attention:
            for which in "kv":
                scale = largest([store[kv_scale(layer, which)]])
                name, entry = self.kv_tensor(model, layer, which, scale)
                tensors[name] = entry
        return tensors

    def check(self, store: Store) -> None:
        super().check(store)
        self._unstacked_experts(store)  # only for its refusal
        if problem := self._what_it_cannot_hold(store):
            raise UserError(f"export={self.name} cannot hold {problem}.")
        self._check_joined_experts(store)
        rules.check_layers(store)

    def _what_it_cannot_hold(self, store: Store) -> str | None:
        """Returns the first thing that has no place here, worded to follow "cannot hold"."""
        table = model_of(store).table
        encodings = encodings_of(store)
        distinct = list(dict.fromkeys(encodings.values()))
        kv = KV.get(store)

        if table.lacks_tower:
            return "a vision model without its tower, whose config calls for one"
        if kv and kv.per_rank:
            return "a KV scale for each rank. Use kv.per_rank=false"
        if any(isinstance(encoding, PerRank) for encoding in distinct):
            return "scales that differ by rank. Quantize with recipe=trtllm"

        unheld = [encoding for encoding in distinct if not self.holds(encoding)]
        if unheld and self.method:
            return f"{unheld[0]}. Choose another quant"
        if unheld:
            return f"{unheld[0]}. Read it as floats, with model.dequantize=true"

        if kv and not ("kv" in self.extras and kv.grid == FP8):
            return f"{kv.grid} KV scales. Make it with kv=none"
        # A format that can mix encodings can also hold float weights with only KV scales.
        kv_scales_suffice = kv and "mixed" in self.extras
        if self.method and not distinct and not kv_scales_suffice:
            return "a float model. Choose a quant"
        if table.embedding in encodings and "embedding" not in self.extras:
            return "a quantized embedding. Use quant.embedding=null"
        if table.head in encodings and "head" not in self.extras:
            return "a quantized head. Use quant.head=false"
        has_g_idx = any(
            isinstance(entry, Quantized) and "g_idx" in entry.parts for entry in store.values()
        )
        if has_g_idx and "g_idx" not in self.extras:
            return "a g_idx. Use quant.desc_act=false"
        if len(distinct) > 1 and "mixed" not in self.extras:
            return f"both {listed(distinct, 'and')}. Drop quant.rules"
        return None

    def _check_joined_experts(self, store: Store) -> None:
        """Refuses quantized experts in one tensor, unless it is flat and each has one scale.

        The block (0, 0) is a whole weight.
        """
        encodings = encodings_of(store)
        for stored in model_of(store).table.stored_with(encodings):
            encoding = encodings.get(stored.first)
            if not stored.experts or not encoding:
                continue
            if "joined" in self.extras and encoding.block == (0, 0) and stored.experts == "flat":
                continue
            raise UserError(
                f"export={self.name} cannot hold this family's experts as {encoding}. "
                "Use quant=fp8_static with export=fp8."
            )

    def _stored(self, store: Store) -> list[StoredTensor]:
        """Returns the table's tensors, with stacked experts apart where they are quantized."""
        unstacked = self._unstacked_experts(store)
        tensors: list[StoredTensor] = []
        for stored in model_of(store).table.stored:
            tensors += unstacked.get(stored.tensor, [stored])
        return tensors

    def _unstacked_experts(self, store: Store) -> dict[str, Sequence[StoredTensor]]:
        """Returns what each quantized stack of experts becomes, by the stack's name.

        A stack that no engine reads is refused. Both `check` and `write` come here, because a
        budget's search calls `write` without `check`.
        """
        model = model_of(store)
        encodings = encodings_of(store)
        unstacked = {}
        for stored in model.table.stored:
            if not stored.apart or stored.first not in encodings:
                continue
            encoding = encodings[stored.first]
            tensors = self.unstacked(stored, encoding, model)
            if not tensors:
                raise UserError(
                    f"No engine reads this family's experts as {encoding} "
                    f"from export={self.name}. {_remedy_for_experts(encoding, model)}"
                )
            unstacked[stored.tensor] = tensors
        return unstacked

    def _packed(
        self, stored: StoredTensor, weights: list[Quantized], model: Model
    ) -> dict[str, Entry]:
        """Packs a stored tensor's one weight, or its weight for each expert, under full names."""
        packed = [self.pack(weight, stored.name, model) for weight in weights]
        tensors = {}
        for suffix in packed[0]:
            entries = [by_suffix[suffix] for by_suffix in packed]
            if suffix == "weight":
                tensor = stored.joined(entries)
            elif stored.experts == "stacked":
                tensor = stack(entries)
            elif len(entries) > 1:  # flat experts, with one number for each
                tensor = concat([entry.reshape(1) for entry in entries])
            else:
                tensor = entries[0]
            tensors[tensor_name(stored, suffix)] = tensor
        return tensors

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        quantization = quantization_of(source)
        if not quantization:
            return cls.method is None
        return "quant_method" in quantization and quantization["quant_method"] == cls.method

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, shapes: Shapes | None = None) -> Model:
        dtype = _config_dtype(source) or None
        if not dtype and cls.method:  # a quantized model's config may name none
            dtype = "bfloat16"
        return source.model(source.declaration(source.config), source.config, dtype, shapes)

    @classmethod
    def read(cls, source: Source) -> Store:
        entries = cls.entries(source)
        model = cls.model(source, cls.float_shapes(entries))
        tensors = Tensors(_with_prefix(entries, model), source.folder)
        source_dtype = _source_dtype(source, entries)
        model = replace(model, dtype=source.dtype_for(source_dtype))
        table = model.table

        store = Store()
        MODEL.set(store, model)
        for stored in _as_found(model, tensors):
            if quantized := cls._quantized(stored, tensors, source):
                store |= stored.cut(quantized)
                continue
            is_tied_head = table.tied and stored.first is table.head
            if stored.tensor in tensors or not is_tied_head:
                store |= _floats(stored, tensors, model, getattr(torch, source_dtype))
        _tie_head(store, table)
        read_kv(tensors, store, quantization_of(source))
        tensors.finish(table.ignored)
        return store

    @classmethod
    def _quantized(cls, stored: StoredTensor, tensors: Tensors, source: Source) -> list[Quantized]:
        """Reads a weight for each of the tensor's groups, or none if the tensor is float."""
        may_be_quantized = stored.first.is_linear or stored.first.part == "embedding"
        if not cls.method or not may_be_quantized:
            return []
        weights = []
        for expert in range(len(stored.groups)):
            if weight := cls.unpack(StoredLinear(tensors, stored, expert), source):
                weights.append(weight)
        return weights


def _remedy_for_experts(encoding: Encoding, model: Model) -> str:
    if encoding != MXFP4:
        return (
            "Use symmetric integers with export=compressed_tensors, or 'quant.exclude=[*experts*]'."
        )
    if "quantization_config" in model.config:  # the source is quantized already
        return "Use recipe=convert export=mxfp4, or read them as floats with model.dequantize=true."
    return "Use export=mxfp4 'quant.exclude=[*self_attn*]'."


def _config_dtype(source: Source) -> object:
    return source.config.get("dtype") or source.config.get("torch_dtype")


def _source_dtype(source: Source, entries: Mapping[str, Entry]) -> str:
    """Returns the config's dtype, or else that of the first float tensor, as transformers does."""
    declared = _config_dtype(source)
    if declared in DTYPES:
        return str(declared)
    for entry in entries.values():
        name = dtype_name(entry.dtype)
        if name in DTYPES:
            return name
    return "float32"


def _tie_head(store: Store, table: Table) -> None:
    """Makes a tied head and the embedding one entry, unless the head is quantized by itself."""
    if not table.tied or not table.head:
        return
    head = store.get(table.head.weight)
    if isinstance(head, Quantized):
        return
    shared = store[table.embedding.weight]
    if head:
        shared = one_of_copies([shared, head], "the tied embedding and head")
    store[table.embedding.weight] = shared
    store[table.head.weight] = shared


def _as_found(model: Model, tensors: Tensors) -> Iterator[StoredTensor]:
    """Yields the table's tensors as the files have them.

    Stacked experts have three forms there: a tensor for each expert's gate, up and down, vLLM's w13
    (gate and up) and w2 (down) for each expert, or the stack itself.
    """
    modules = {name.rpartition(".")[0] for name in tensors.entries}
    for stored in model.table.stored:
        if not stored.apart:
            yield stored
        elif stored.apart[0].name in modules:
            yield from stored.apart
        else:
            experts = as_w13_and_w2(stored)
            if tensor_name(experts[0], "weight_packed") in tensors:
                yield from experts
            else:
                yield stored


def _with_prefix(entries: Mapping[str, Entry], model: Model) -> Mapping[str, Entry]:
    """Adds a prefix such as "model." to the names of a checkpoint that was saved without it.

    A declaration has the names of the model with its head, which have that prefix.
    """
    table = model.table
    if not model.declaration or not table.head:
        return entries
    prefix = table.layers.rpartition(".")[0] + "."
    if any(name.startswith(prefix) for name in entries):
        return entries
    head_name = table.stored_names[table.head]
    renamed = {}
    for name, entry in entries.items():
        full_name = name if name.startswith(head_name) else prefix + name
        renamed[full_name] = entry
    return renamed


def _floats(
    stored: StoredTensor, tensors: Tensors, model: Model, source_dtype: torch.dtype
) -> dict[str, Entry]:
    """Reads a tensor that is not quantized, and returns its weights by their names in the store."""
    info = stored.first
    if info.kind == "buffer" and stored.tensor in tensors:
        # A buffer keeps its dtype, unless that is FP8, which means nothing without its scales.
        buffer_dtype = dtype_name(tensors.entries[stored.tensor].dtype)
        if not buffer_dtype.startswith("float8"):
            return {info.weight: tensors.take(stored.tensor, stored.shape, [buffer_dtype])}

    in_file = tensors.take(stored.tensor, stored.shape)
    # Some models keep what is delicate, such as a router's bias or a recurrence's decay, in a
    # finer dtype. That is kept, except in a declared family, whose weights all take the model's.
    is_delicate = info.float_reason in KEPT_FINE or not info.weight.endswith((".weight", ".bias"))
    is_finer = in_file.dtype.itemsize > source_dtype.itemsize
    stays_fine = is_delicate and is_finer and not model.declaration
    dtype = in_file.dtype if stays_fine else model.dtype

    if info.kind in ("embedding", "head"):
        matrices = [one_of_copies([in_file], stored.tensor)]  # which reads it in blocks of rows
    else:
        matrices = stored.matrices(in_file)
    weights = stored.cut(matrices)
    return {name: finite(entry, stored.tensor, dtype) for name, entry in weights.items()}
