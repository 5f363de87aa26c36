"""The float Hugging Face folder. The quantized ones differ only in how they pack a layer and describe it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.ranks import Layout
from pipeline.store import Fact, Store
from pipeline.tensorfile import dtype_name
from stages.engines.written import Written
from stages.formats.format import DEPARTURES, DRAFTER_SETTINGS, DTYPES, Destination, Format, Source, float_config
from stages.formats.hf import rules
from stages.formats.hf.kv import kv_names, read_kv
from stages.formats.hf.module_names import ListedLinear, listed_linears
from stages.formats.hf.shards import write_shards
from stages.formats.hf.stored_linear import StoredLinear, float_shapes, tensor_name
from stages.models.discovery import KEPT_FINE, Shapes
from stages.models.kv_scales import KV, kv_scale, kv_scale_names
from stages.models.model import MODEL, Model, encodings_of, is_tied, model_of, whole_model_of
from stages.models.sharding import Parallel, Sharding
from stages.models.table import Place
from stages.numerics.block_types import BlockType
from stages.numerics.grids import FP8, Encoding
from stages.numerics.quantized import Quantized, largest
from stages.sources.shards import read_shards, weight_files
from stages.sources.weights import Tensors, finite, one_of_copies

SERVED_LAYOUT = Fact[Layout]("served_layout", "shard")


def quantization_of(source: Source) -> dict[str, Any]:
    return dict(source.config.get("quantization_config") or {})


@dataclass(frozen=True)
class HuggingFace(Format):
    max_shard_gb: Positive = 5.0

    name = "hf"
    method: ClassVar[str | None] = None  # quantization_config.quant_method
    usual_engine: ClassVar[str] = "vllm"
    holds_shuffled_groups: ClassVar[bool] = False
    holds_kv: ClassVar[bool] = False
    holds_head: ClassVar[bool] = False
    holds_embedding: ClassVar[bool] = False
    holds_mixed: ClassVar[bool] = False
    holds_joined_experts: ClassVar[bool] = False

    # What a quantized format overrides.

    def holds(self, encoding: Encoding) -> bool:
        return False

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        """The layer's tensors by suffix."""
        raise NotImplementedError

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        """None for a layer that is float."""
        return None

    def describe(self, linears: Sequence[ListedLinear], store: Store, to: Destination) -> dict[str, Any] | None:
        """The quantization_config."""
        return None

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        return kv_names(model.table, layer, which)[0], scale.reshape()

    # Writing.

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        return rules.misfit(store, sharding)

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding:
            raise UserError(
                f"With export={self.name} the engine splits the embedding itself. Leave parallel.embedding out."
            )
        self._check(store)
        SERVED_LAYOUT.set(store, self.sharding(store, parallel).layout)

    def write(self, store: Store, to: Destination) -> None:
        model = whole_model_of(store)
        self._check(store)
        table, tensors = model.table, dict[str, Entry]()
        for place in table.places_with(encodings_of(store)):
            if place.first is table.head and is_tied(store):
                continue
            matrices = place.fused(store)
            if quantized := [matrix for matrix in matrices if isinstance(matrix, Quantized)]:
                tensors |= self._packed(place, quantized, model)
            else:
                tensors[place.tensor] = place.joined(matrices)
        for layer in table.attention if KV.get(store) else ():
            tensors.update(self.kv_tensor(model, layer, each, largest([store[kv_scale(layer, each)]])) for each in "kv")
        known = {row.weight for row in table.rows} | kv_scale_names(table)
        if extra := {name: entry for name, entry in store.items() if name not in known}:
            to.ctx.warn(f"No engine knows {listed(extra, 'and', limit=3)}, and vLLM refuses unknown tensors.")
        write_shards(tensors | extra, self.max_shard_gb * 1e9, to)
        description = self.describe(listed_linears(store), store, to)
        config = float_config(store) | ({"quantization_config": description} if description else {})
        written = Written(self.name, store, SERVED_LAYOUT.get(store) or Layout(), config, tensors)
        others = [each.name for each in _quantized_formats() if each.name != self.name and each._can_hold(store)]
        to.finish(written, self.usual_engine, others)

    @property
    def _other_way(self) -> str:
        return "Or choose another quant." if self.method else "Or read it as floats, with model.dequantize=true."

    def _can_hold(self, store: Store) -> bool:
        try:
            self._check(store)
        except UserError:
            return False
        return True

    def _check(self, store: Store) -> None:
        encodings, kv = encodings_of(store), KV.get(store)
        distinct = list(dict.fromkeys(encodings.values()))
        if DRAFTER_SETTINGS.get(store):
            raise UserError(f"export={self.name} cannot hold a drafter. Use export=trtllm.")
        if departures := DEPARTURES.get(store):
            raise UserError(
                f"export={self.name} would lose the {listed(departures, 'and')} of the rank files. Use export=trtllm."
            )
        if kv and kv.per_rank:
            raise UserError(f"export={self.name} has one KV scale for all ranks. Use kv.per_rank=false.")
        for encoding in distinct:
            if encoding.per_rank:
                raise UserError(
                    f"export={self.name} cannot hold scales that differ by rank. Quantize with recipe=trtllm."
                )
            if isinstance(encoding, BlockType):
                raise UserError(f"export={self.name} cannot hold {encoding}. Use export=gguf. {self._other_way}")
            if not self.holds(encoding):
                raise UserError(
                    f"export={self.name} cannot hold {encoding}. {_exports_for(encoding)} {self._other_way}"
                )
        if self.method and not distinct and not (kv and self.holds_mixed and self.holds_kv):
            raise UserError(f"export={self.name} needs quantized weights. Choose a quant, or use export=hf.")
        if kv and not (self.holds_kv and kv.grid == FP8):
            remedy = "compressed_tensors" if kv.grid == FP8 else "trtllm"
            raise UserError(
                f"export={self.name} cannot hold {kv.grid} KV scales. Use export={remedy}, or make it with kv=none."
            )
        if model_of(store).table.embedding in encodings and not self.holds_embedding:
            raise UserError(f"export={self.name} cannot hold a quantized embedding. Use export=compressed_tensors.")
        if model_of(store).table.head in encodings and not self.holds_head:
            raise UserError(f"export={self.name} cannot hold a quantized head. Use quant.head=false.")
        shuffled = (isinstance(entry, Quantized) and "g_idx" in entry.parts for entry in store.values())
        if not self.holds_shuffled_groups and any(shuffled):
            raise UserError(f"export={self.name} cannot hold a g_idx. Use export=gptq, or quant.desc_act=false.")
        if len(distinct) > 1 and not self.holds_mixed:
            raise UserError(f"export={self.name} cannot mix {listed(distinct, 'and')}. Use export=compressed_tensors.")
        for place in model_of(store).table.places_with(encodings):
            joined = encodings.get(place.first) if place.experts else None
            if joined and not (self.holds_joined_experts and joined.block == (0, 0) and place.experts == "flat"):
                raise UserError(
                    f"No engine reads this family's experts as {joined} from export={self.name}. "
                    "Use export=trtllm, or quant=fp8_static with export=fp8."
                )
        rules.check_layers(store)

    def _packed(self, place: Place, weights: list[Quantized], model: Model) -> dict[str, Entry]:
        packed = [self.pack(weight, place.name, model) for weight in weights]
        tensors = {}
        for suffix in packed[0]:
            each = [parts[suffix] for parts in packed]
            if suffix == "weight":
                tensors[place.tensor] = place.joined(each)
            else:
                tensors[tensor_name(place, suffix)] = concat([e.reshape(1) for e in each]) if len(each) > 1 else each[0]
        return tensors

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return quantization_of(source).get("quant_method", quantization_of(source) or None) == cls.method

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, shapes: Shapes | None = None) -> Model:
        config = source.config
        return source.model(source.declaration(config), config, _config_dtype(source), shapes)

    @classmethod
    def read(cls, source: Source) -> Store:
        entries = read_shards(source.folder)
        model = cls.model(source, float_shapes(entries) if cls.method else {n: e.shape for n, e in entries.items()})
        table, tensors = model.table, Tensors(_with_prefix(entries, model), source.folder)
        found = (dtype_name(entry.dtype) for entry in entries.values())
        # As in transformers: the config's dtype, or else that of the first tensor.
        usual = next((name for name in (_config_dtype(source), *found) if name in DTYPES), "float32")
        model, store = replace(model, dtype=source.dtype_for(usual)), Store()
        MODEL.set(store, model)
        modules = {name.rpartition(".")[0] for name in tensors.entries}
        unstacked = {place.first for place in table.places if place.apart and place.apart[0].name in modules}
        for place in table.places_with(unstacked):
            if quantized := cls._quantized(place, tensors, source):
                store |= place.cut(quantized)
            elif place.first is not table.head or not table.tied or place.tensor in tensors:
                store |= _floats(place, tensors, model, getattr(torch, str(usual)))
        if table.tied and table.head and not isinstance(head := store.get(table.head.weight), Quantized):
            shared = store[table.embedding.weight]
            shared = one_of_copies([shared, head], "the tied embedding and head") if head else shared
            store[table.embedding.weight] = store[table.head.weight] = shared
        read_kv(tensors, store, quantization_of(source))
        tensors.finish(table.ignored)
        return store

    @classmethod
    def _quantized(cls, place: Place, tensors: Tensors, source: Source) -> list[Quantized]:
        """One for each of the place's groups, or none."""
        if not (cls.method and (place.first.is_linear or place.first.part == "embedding")):
            return []
        linears = (StoredLinear(tensors, place, index) for index in range(len(place.groups)))
        return [weight for linear in linears if (weight := cls.unpack(linear, source))]


def _config_dtype(source: Source) -> object:
    return source.config.get("dtype") or source.config.get("torch_dtype")


def _with_prefix(entries: Mapping[str, Entry], model: Model) -> Mapping[str, Entry]:
    """A declaration has the names of the model with its head, and some checkpoints were saved without that."""
    table, prefix = model.table, model.table.layers.rpartition(".")[0] + "."
    if not (model.declaration and table.head) or any(name.startswith(prefix) for name in entries):
        return entries
    head = table.stored_names[table.head]
    return {name if name.startswith(head) else prefix + name: entry for name, entry in entries.items()}


def _floats(place: Place, tensors: Tensors, model: Model, usual: torch.dtype) -> dict[str, Entry]:
    """`usual` is the source's dtype."""
    first, found = place.first, tensors.entries.get(place.tensor)
    if first.kind == "buffer" and found and not dtype_name(found.dtype).startswith("float8"):  # that needs its scales
        return {first.weight: tensors.take(place.tensor, place.shape, [dtype_name(found.dtype)])}
    stored = tensors.take(place.tensor, place.shape)
    # Some models keep what is delicate, such as a router's bias or a recurrence's decay, in a finer dtype.
    is_delicate = first.float_reason in KEPT_FINE or not first.weight.endswith((".weight", ".bias"))
    finer = stored.dtype.itemsize > usual.itemsize and is_delicate and not model.declaration
    is_table = first.kind in ("embedding", "head")
    matrices = [one_of_copies([stored], place.tensor)] if is_table else place.matrices(stored)
    dtype = stored.dtype if finer else model.dtype
    return {name: finite(entry, place.tensor, dtype) for name, entry in place.cut(matrices).items()}


def _quantized_formats() -> list[HuggingFace]:
    return sorted((kind() for kind in HuggingFace.__subclasses__()), key=lambda each: each.name != "compressed_tensors")


def _exports_for(encoding: Encoding) -> str:
    names = [each.name for each in _quantized_formats() if each.holds(encoding)]
    return (
        f"Use {listed(f'export={name}' for name in names)}."
        if names
        else "Use other options of quant, or export=trtllm."
    )
