"""The float Hugging Face folder. The quantized ones differ only in how they pack a layer and describe it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed
from pipeline.files import json_bytes
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.ranks import Layout
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from stages.formats.format import Destination, Format, Source, encodings_of, float_config, is_tied
from stages.formats.hf import rules
from stages.formats.hf.shards import read_shards, weight_files, write_shards
from stages.formats.parallel import Parallel, Sharding
from stages.formats.weights import FLOATS, Tensors, finite, one_of_copies
from stages.models.architecture import Place
from stages.models.model import Model, whole_model_of
from stages.models.spec import EMBEDDING, HEAD, PROJECTIONS, Module, kv_scale
from stages.numerics.grids import FP8, Encoding
from stages.numerics.quantized import Quantized, largest


def quantization_of(source: Source) -> dict[str, Any]:
    return dict(source.config.get("quantization_config") or {})


@dataclass(frozen=True)
class Stock:
    """One linear layer of a folder that is being read."""

    tensors: Tensors
    place: Place
    shape: tuple[int, ...]  # [N, K]
    expert: int  # its number among those that the place holds

    def has(self, suffix: str) -> bool:
        return _tensor_name(self.place, suffix) in self.tensors

    def take(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> Entry:
        name, count = _tensor_name(self.place, suffix), len(self.place.groups)
        if suffix == "weight":  # laid out as the float weight is: engines transpose it by its name
            rows, columns = shape[:: -1 if self.place.stored.transposed else 1]
            return self.place.matrices(self.tensors.take(name, (count * rows, columns), dtypes))[self.expert]
        if self.place.stored.experts:
            return self.tensors.take(name, (count,), dtypes).narrow(0, self.expert, 1)
        return self.tensors.take(name, shape, dtypes)

    def scale(self, suffix: str, *shape: int) -> Entry:
        return finite(self.take(suffix, shape), _tensor_name(self.place, suffix), torch.float32)


def _tensor_name(place: Place, suffix: str) -> str:
    return place.weight if suffix == "weight" else f"{place.name}{'_' if place.stored.bare else '.'}{suffix}"


@dataclass(frozen=True)
class HuggingFace(Format):
    max_shard_gb: Positive = 5.0

    name = "hf"
    method: ClassVar[str | None] = None  # quantization_config.quant_method
    holds_kv: ClassVar[bool] = False
    holds_head: ClassVar[bool] = False
    holds_mixed: ClassVar[bool] = False
    holds_joined_experts: ClassVar[bool] = False

    # What a quantized format overrides.

    def holds(self, encoding: Encoding) -> bool:
        return False

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        """The layer's tensors by suffix."""
        raise NotImplementedError

    @classmethod
    def unpack(cls, stock: Stock, source: Source) -> Quantized | None:
        """None for a layer that is float."""
        return None

    def describe(self, layers: Mapping[str, Quantized | None], store: Store, to: Destination) -> dict[str, Any] | None:
        """The quantization_config, given every linear layer by name, with None for the float ones."""
        return None

    def command(self, layout: Layout, store: Store) -> str:
        command = f"vllm serve DIR --tensor-parallel-size {layout.tp}"
        command += f" --pipeline-parallel-size {layout.pp}" * (layout.pp > 1)
        command += " --enable-expert-parallel" * (layout.moe_ep > 1)
        return command + " --kv-cache-dtype fp8" * ("kv" in store.facts)

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        return _kv_names(model, layer, which)[0], scale.reshape()

    # Writing.

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        return rules.misfit(store, sharding)

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding:
            raise UserError(
                f"With export={self.name} the engine splits the embedding itself. Leave parallel.embedding out."
            )
        self._check(store)
        store.facts["served_layout"] = self.sharding(store, parallel).layout

    def write(self, store: Store, to: Destination) -> None:
        model = whole_model_of(store)
        self._check(store)
        tensors: dict[str, Entry] = {}
        layers: dict[str, Quantized | None] = {}
        for place in model.architecture.places(
            model.spec, {module.layer for module in encodings_of(store) if module.expert is not None}
        ):
            matrices, first = place.fused(store), place.modules[0]
            quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
            if first.role in (*PROJECTIONS, "router", "head"):
                layers[place.name] = quantized[0] if quantized else None
            if quantized:
                tensors |= self._packed(place, quantized, model)
            elif first != HEAD or not is_tied(store):
                tensors[place.weight] = place.joined(matrices)
            if first.role in model.spec.biased:
                tensors[f"{place.name}.bias"] = concat([store[module.bias] for module in place.modules])
        known = set(model.spec.tensors)
        for layer in range(model.spec.layers) if "kv" in store.facts else ():
            known |= {kv_scale(layer, which) for which in "qkv"}
            tensors.update(self.kv_tensor(model, layer, each, largest([store[kv_scale(layer, each)]])) for each in "kv")
        if extra := {name: entry for name, entry in store.items() if name not in known}:
            to.ctx.warn(f"No engine knows {listed(extra, 'and', limit=3)}, and vLLM refuses unknown tensors.")
        write_shards(tensors | extra, self.max_shard_gb * 1e9, to)
        for warning in rules.cautions(store):
            to.ctx.warn(warning)
        description = self.describe(layers, store, to)
        to.finish(store, self.name, self.command(store.facts.get("served_layout", Layout()), store))
        config = float_config(store) | ({"quantization_config": description} if description else {})
        to.ctx.save(to.path("config.json"), json_bytes(config))

    def _check(self, store: Store) -> None:
        encodings, kv = encodings_of(store), store.facts.get("kv")
        distinct = list(dict.fromkeys(encodings.values()))
        if "drafter" in store.facts:
            raise UserError(f"export={self.name} cannot hold a drafter. Use export=trtllm.")
        if departures := store.facts.get("departures"):
            raise UserError(
                f"export={self.name} would lose the {listed(departures, 'and')} of the rank files. Use export=trtllm."
            )
        if store.facts.get("kv_per_rank"):
            raise UserError(f"export={self.name} has one KV scale for all ranks. Use kv.per_rank=false.")
        for encoding in distinct:
            if encoding.per_rank:
                raise UserError(
                    f"export={self.name} cannot hold scales that differ by rank. Quantize with recipe=trtllm."
                )
            if not self.holds(encoding):
                raise UserError(f"export={self.name} cannot hold {encoding}. {_exports_for(encoding)}")
        if self.method and not distinct and not (kv and self.holds_mixed and self.holds_kv):
            raise UserError(f"export={self.name} needs quantized weights. Choose a quant, or use export=hf.")
        if kv and not (self.holds_kv and kv == FP8):
            remedy = "compressed_tensors" if kv == FP8 else "trtllm"
            raise UserError(
                f"export={self.name} cannot hold {kv} KV scales. Use export={remedy}, or make it with kv=none."
            )
        if HEAD in encodings and not self.holds_head:
            raise UserError(f"export={self.name} cannot hold a quantized head. Use quant.head=false.")
        if len(distinct) > 1 and not self.holds_mixed:
            raise UserError(f"export={self.name} cannot mix {listed(distinct, 'and')}. Use export=compressed_tensors.")
        rules.check_layers(store)

    def _packed(self, place: Place, weights: list[Quantized], model: Model) -> dict[str, Entry]:
        if place.stored.experts and not (self.holds_joined_experts and weights[0].encoding.block == (0, 0)):
            raise UserError(
                f"No engine reads this family's experts as {weights[0].encoding} from export={self.name}. "
                "Use export=trtllm, or quant=fp8_static with export=fp8."
            )
        packed = [self.pack(weight, place.name, model) for weight in weights]
        tensors = {}
        for suffix in packed[0]:
            each = [parts[suffix] for parts in packed]
            if suffix == "weight":
                tensors[place.weight] = place.joined(each)
            else:
                tensors[_tensor_name(place, suffix)] = (
                    concat([e.reshape(1) for e in each]) if len(each) > 1 else each[0]
                )
        return tensors

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return quantization_of(source).get("quant_method", quantization_of(source) or None) == cls.method

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, stored: str | None = None) -> Model:
        config = source.config
        return source.model(*source.family(config), config, stored or config.get("dtype") or config.get("torch_dtype"))

    @classmethod
    def read(cls, source: Source) -> Store:
        model, entries = cls.model(source), read_shards(source.folder)
        outer = {place.modules[0]: place for place in model.architecture.places_of(model.spec, None)}
        prefix = model.architecture.layers.rpartition(".")[0] + "."
        if not any(name.startswith(prefix) for name in entries):  # saved from the base model
            entries = {name if name.startswith(outer[HEAD].name) else prefix + name: e for name, e in entries.items()}
        if embedding := entries.get(outer[EMBEDDING].weight):
            model = cls.model(source, dtype_name(embedding.dtype))
        tensors, spec = Tensors(entries, source.folder), model.spec
        store = Store(facts={"model": model, "solved": None})
        owners = {name.rpartition(".")[0] for name in entries}
        apart = [
            p
            for p in model.architecture.places(spec, range(spec.layers))
            if p.modules[0].expert is not None and p.name in owners
        ]
        for place in model.architecture.places(model.spec, {place.modules[0].layer for place in apart}):
            store.update({module.weight: w for module, w in cls._weights(place, tensors, source, model, store).items()})
            if place.modules[0].role in spec.biased:
                bias = tensors.take(f"{place.name}.bias", place.matrix_shape(spec)[:1])
                biases = place.cut([finite(bias, f"{place.name}.bias", model.dtype)], spec)
                store.update({module.bias: entry for module, entry in biases.items()})
        _read_kv(tensors, model, store, quantization_of(source))
        tensors.finish(model.architecture.ignored)
        return store

    @classmethod
    def _weights(
        cls, place: Place, tensors: Tensors, source: Source, model: Model, store: Store
    ) -> dict[Module, Entry]:
        spec, first = model.spec, place.modules[0]
        if first.role in (*PROJECTIONS, "head") and place.stored.experts != "stacked":
            stocks = [Stock(tensors, place, place.matrix_shape(spec), index) for index in range(len(place.groups))]
            if quantized := [weight for stock in stocks if (weight := cls.unpack(stock, source))]:
                return place.cut(quantized, spec)
        if first == HEAD and spec.tied:
            if place.weight in tensors:
                copy = tensors.take(place.weight, place.shape(spec)).to(model.dtype)
                store[EMBEDDING.weight] = one_of_copies([store[EMBEDDING.weight], copy], "the tied embedding and head")
            return {HEAD: store[EMBEDDING.weight]}
        stored = tensors.take(place.weight, place.shape(spec))
        matrices = [one_of_copies([stored], place.weight)] if first.layer is None else place.matrices(stored)
        return {module: finite(entry, place.weight, model.dtype) for module, entry in place.cut(matrices, spec).items()}


def _exports_for(encoding: Encoding) -> str:
    names = [each.name for each in HuggingFace.__subclasses__() if each().holds(encoding)]
    return (
        f"Use {listed(f'export={name}' for name in names)}."
        if names
        else "Use other options of quant, or export=trtllm."
    )


def _kv_names(model: Model, layer: int, which: str) -> list[str]:
    """All that vLLM accepts, the usual one first."""
    attention = f"{model.architecture.layers}.{layer}.{model.architecture.attention}"
    inner = [f"{which}_scale", f"attn.{which}_scale"][:: -1 if attention.endswith(".attn") else 1]
    inner += [f"{which}_proj.{which}_scale", f"qkv_proj.{which}_scale", f"{which}_proj.output_scale", "kv_scale"]
    return [f"{attention}.{name}" for name in inner]


def _read_kv(tensors: Tensors, model: Model, store: Store, config: Mapping[str, Any]) -> None:
    spec = model.spec
    if not any(name in tensors for layer in range(spec.layers) for name in _kv_names(model, layer, "k")):
        return
    scheme = config.get("kv_cache_scheme") or {}
    scheme_is_fp8 = scheme.get("type", "float") == "float" and scheme.get("num_bits", 8) == 8
    if not scheme_is_fp8 or (config.get("kv_cache_quant_algo") or "FP8") != "FP8":
        raise UserError(f"The KV scales in {model.folder} are not for FP8, and cannot be read. Use the float model.")
    store.facts["kv"] = FP8
    for layer in range(spec.layers):
        for which in "kvq":
            names = _kv_names(model, layer, which)
            name = next((name for name in names if name in tensors), None)
            if name is None and which == "q":
                continue
            per_head = name and len(tensors.entries[name].shape) == 3
            heads = spec.heads if which == "q" else spec.kv_heads
            scale = finite(
                tensors.take(name or names[0], (heads, 1, 1) if per_head else (1,)), str(name), torch.float32
            )
            store[kv_scale(layer, which)] = scale.map(
                lambda value, heads=heads: value.flatten().expand(heads).view(spec.kv_heads, -1).amax(1),
                shape=[spec.kv_heads],
            )
