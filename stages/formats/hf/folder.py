"""The float Hugging Face folder. The quantized ones differ only in how they pack a layer and describe it."""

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
from stages.formats.hf.stored_linear import StoredLinear, as_w13_and_w2, float_shapes, tensor_name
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
from stages.models.table import StoredTensor
from stages.numerics.grids import FP8, MXFP4, Encoding
from stages.numerics.quantized import Quantized, largest
from stages.schemes.per_rank import PerRank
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
    usual_engine = "vllm"
    # What it has a place for besides one encoding of linear layers: kv, head, embedding, mixed, g_idx, joined.
    extras: ClassVar[tuple[str, ...]] = ()

    # What a quantized format overrides.

    def holds(self, encoding: Encoding) -> bool:
        return False

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        """The layer's tensors by suffix."""
        raise NotImplementedError

    def unstacked(
        self, stored: StoredTensor, encoding: Encoding, model: Model
    ) -> Sequence[StoredTensor]:
        """The tensors that stacked experts become once they are quantized. None at all if no engine reads any."""
        return () if model.family.keeps_experts_stacked else stored.apart

    @classmethod
    def entries(cls, source: Source) -> dict[str, Entry]:
        return read_shards(source.folder)

    @classmethod
    def float_shapes(cls, entries: Mapping[str, Entry]) -> Shapes:
        return (
            float_shapes(entries)
            if cls.method
            else {name: entry.shape for name, entry in entries.items()}
        )

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        """None for a layer that is float."""
        return None

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any] | None:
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
        SERVED_LAYOUT.set(store, self.sharding(store, parallel).layout)

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model = whole_model_of(store)
        table, tensors = model.table, dict[str, Entry]()
        for stored in self._stored(store):
            if stored.first is table.head and is_tied(store):
                continue
            matrices = stored.fused(store)
            if quantized := [matrix for matrix in matrices if isinstance(matrix, Quantized)]:
                tensors |= self._packed(stored, quantized, model)
            else:
                tensors[stored.tensor] = stored.joined(matrices)
        for layer in table.attention if KV.get(store) else ():
            tensors.update(
                self.kv_tensor(model, layer, each, largest([store[kv_scale(layer, each)]]))
                for each in "kv"
            )
        tensors |= {name: store[name] for name in unknown_tensors(store)}
        write_shards(tensors, self.max_shard_gb * 1e9, to)
        description = self.describe(listed_linears(store), store, to)
        config = float_config(store) | ({"quantization_config": description} if description else {})
        return CheckpointView(
            self.name, store, SERVED_LAYOUT.get(store) or Layout(), config, tensors
        )

    def check(self, store: Store) -> None:
        super().check(store)
        self._stored(store)
        table, encodings, kv = model_of(store).table, encodings_of(store), KV.get(store)
        distinct, extras = list(dict.fromkeys(encodings.values())), self.extras
        other_way = (
            "Choose another quant"
            if self.method
            else "Read it as floats, with model.dequantize=true"
        )
        shuffled = any(
            isinstance(entry, Quantized) and "g_idx" in entry.parts for entry in store.values()
        )
        unheld = {
            "a vision model without its tower, whose config calls for one": table.lacks_tower,
            "a KV scale for each rank. Use kv.per_rank=false": kv and kv.per_rank,
            "scales that differ by rank. Quantize with recipe=trtllm": any(
                isinstance(each, PerRank) for each in distinct
            ),
            **{f"{each}. {other_way}": not self.holds(each) for each in distinct},
            f"{kv and kv.grid} KV scales. Make it with kv=none": kv
            and not ("kv" in extras and kv.grid == FP8),
            "a float model. Choose a quant": self.method
            and not distinct
            and not (kv and "mixed" in extras),
            "a quantized embedding. Use quant.embedding=null": table.embedding in encodings
            and "embedding" not in extras,
            "a quantized head. Use quant.head=false": table.head in encodings
            and "head" not in extras,
            "a g_idx. Use quant.desc_act=false": shuffled and "g_idx" not in extras,
            f"both {listed(distinct, 'and')}. Drop quant.rules": len(distinct) > 1
            and "mixed" not in extras,
        }
        if what := next((what for what, is_so in unheld.items() if is_so), None):
            raise UserError(f"export={self.name} cannot hold {what}.")
        for stored in table.stored_with(encodings):
            joined = encodings.get(stored.first) if stored.experts else None
            if joined and not (
                "joined" in extras and joined.block == (0, 0) and stored.experts == "flat"
            ):
                raise UserError(
                    f"export={self.name} cannot hold this family's experts as {joined}. "
                    "Use quant=fp8_static with export=fp8."
                )
        rules.check_layers(store)

    def _stored(self, store: Store) -> list[StoredTensor]:
        model, encodings, found = model_of(store), encodings_of(store), list[StoredTensor]()
        for stored in model.table.stored:
            encoding = encodings.get(stored.first) if stored.apart else None
            if not (tensors := self.unstacked(stored, encoding, model) if encoding else [stored]):
                if encoding != MXFP4:
                    remedy = "Use symmetric integers with export=compressed_tensors, or 'quant.exclude=[*experts*]'."
                elif "quantization_config" in model.config:
                    remedy = "Use recipe=convert export=mxfp4, or read them as floats with model.dequantize=true."
                else:
                    remedy = "Use export=mxfp4 'quant.exclude=[*self_attn*]'."
                raise UserError(
                    f"No engine reads this family's experts as {encoding} from export={self.name}. {remedy}"
                )
            found += tensors
        return found

    def _packed(
        self, stored: StoredTensor, weights: list[Quantized], model: Model
    ) -> dict[str, Entry]:
        packed = [self.pack(weight, stored.name, model) for weight in weights]
        tensors = {}
        for suffix in packed[0]:
            each = [parts[suffix] for parts in packed]
            if suffix == "weight":
                tensors[stored.tensor] = stored.joined(each)
            elif stored.experts == "stacked":
                tensors[tensor_name(stored, suffix)] = stack(each)
            else:
                tensors[tensor_name(stored, suffix)] = (
                    concat([e.reshape(1) for e in each]) if len(each) > 1 else each[0]
                )
        return tensors

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return (
            quantization_of(source).get("quant_method", quantization_of(source) or None)
            == cls.method
        )

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, shapes: Shapes | None = None) -> Model:
        config, usual = (
            source.config,
            "bfloat16" if cls.method else None,
        )  # a quantized one may name no dtype
        return source.model(
            source.declaration(config), config, _config_dtype(source) or usual, shapes
        )

    @classmethod
    def read(cls, source: Source) -> Store:
        entries = cls.entries(source)
        model = cls.model(source, cls.float_shapes(entries))
        table, tensors = model.table, Tensors(_with_prefix(entries, model), source.folder)
        found = (dtype_name(entry.dtype) for entry in entries.values())
        # As in transformers: the config's dtype, or else that of the first tensor.
        usual = next(
            (name for name in (_config_dtype(source), *found) if name in DTYPES), "float32"
        )
        model, store = replace(model, dtype=source.dtype_for(usual)), Store()
        MODEL.set(store, model)
        for stored in _as_found(model, tensors):
            if quantized := cls._quantized(stored, tensors, source):
                store |= stored.cut(quantized)
            elif stored.first is not table.head or not table.tied or stored.tensor in tensors:
                store |= _floats(stored, tensors, model, getattr(torch, str(usual)))
        if (
            table.tied
            and table.head
            and not isinstance(head := store.get(table.head.weight), Quantized)
        ):
            shared = store[table.embedding.weight]
            shared = (
                one_of_copies([shared, head], "the tied embedding and head") if head else shared
            )
            store[table.embedding.weight] = store[table.head.weight] = shared
        read_kv(tensors, store, quantization_of(source))
        tensors.finish(table.ignored)
        return store

    @classmethod
    def _quantized(cls, stored: StoredTensor, tensors: Tensors, source: Source) -> list[Quantized]:
        """One for each of the tensor's groups, or none."""
        if not (cls.method and (stored.first.is_linear or stored.first.part == "embedding")):
            return []
        linears = (StoredLinear(tensors, stored, index) for index in range(len(stored.groups)))
        return [weight for linear in linears if (weight := cls.unpack(linear, source))]


def _config_dtype(source: Source) -> object:
    return source.config.get("dtype") or source.config.get("torch_dtype")


def _as_found(model: Model, tensors: Tensors) -> Iterator[StoredTensor]:
    """Experts that the float model stacks may lie apart."""
    modules = {name.rpartition(".")[0] for name in tensors.entries}
    for stored in model.table.stored:
        if not stored.apart:
            yield stored
        elif stored.apart[0].name in modules:
            yield from stored.apart
        else:
            apart = as_w13_and_w2(stored)
            yield from apart if tensor_name(apart[0], "weight_packed") in tensors else [stored]


def _with_prefix(entries: Mapping[str, Entry], model: Model) -> Mapping[str, Entry]:
    """A declaration has the names of the model with its head, and some checkpoints were saved without that."""
    table, prefix = model.table, model.table.layers.rpartition(".")[0] + "."
    if not (model.declaration and table.head) or any(name.startswith(prefix) for name in entries):
        return entries
    head = table.stored_names[table.head]
    return {
        name if name.startswith(head) else prefix + name: entry for name, entry in entries.items()
    }


def _floats(
    stored: StoredTensor, tensors: Tensors, model: Model, usual: torch.dtype
) -> dict[str, Entry]:
    """`usual` is the source's dtype."""
    first, found = stored.first, tensors.entries.get(stored.tensor)
    if (
        first.kind == "buffer" and found and not dtype_name(found.dtype).startswith("float8")
    ):  # that needs its scales
        return {first.weight: tensors.take(stored.tensor, stored.shape, [dtype_name(found.dtype)])}
    in_file = tensors.take(stored.tensor, stored.shape)
    # Some models keep what is delicate, such as a router's bias or a recurrence's decay, in a finer dtype.
    is_delicate = first.float_reason in KEPT_FINE or not first.weight.endswith((".weight", ".bias"))
    finer = in_file.dtype.itemsize > usual.itemsize and is_delicate and not model.declaration
    is_table = first.kind in ("embedding", "head")
    matrices = [one_of_copies([in_file], stored.tensor)] if is_table else stored.matrices(in_file)
    dtype = in_file.dtype if finer else model.dtype
    return {
        name: finite(entry, stored.tensor, dtype) for name, entry in stored.cut(matrices).items()
    }
