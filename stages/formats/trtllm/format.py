"""The trtllm format: its options, its rules, and the writing of rank files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pipeline.context import Context
from pipeline.entry import Entry, concat, full, stack
from pipeline.errors import UserError, listed
from pipeline.files import json_bytes, read_json
from pipeline.lazy import torch
from pipeline.ranks import Layout, Rank
from pipeline.store import Fact, Store
from pipeline.tensorfile import dtype_name
from stages.engines.checkpoint_view import CheckpointView
from stages.families import built_in
from stages.formats.format import (
    DRAFTER_SETTINGS,
    DTYPES,
    Destination,
    Format,
    Source,
    float_config,
    refuse_bidirectional,
)
from stages.formats.trtllm import config as keys
from stages.formats.trtllm.algorithms import (
    SHARED,
    SMOOTH_QUANT,
    Algorithm,
    Grouped,
    Kernel,
    PerChannel,
    PerToken,
    algorithm_for,
)
from stages.formats.trtllm.layouts import ANY, architecture_named
from stages.formats.trtllm.names import (
    DRAFTER,
    FLOAT_BY_DEFAULT,
    KV_SCALE,
    layer_name,
    quantized_as,
    rank_file_tensors,
)
from stages.formats.trtllm.reader import KV_GRIDS, RankFiles
from stages.formats.trtllm.slices import other_tensors, rank_tensors, refuse_merged_scales
from stages.models.family import Family
from stages.models.kv_scales import KV, kv_scale
from stages.models.model import RANK_SHAPES, Declaration, Model, encodings_of, model_of
from stages.models.provenance import record
from stages.models.sharding import Parallel, Sharding
from stages.models.spec import FUSED, MLP
from stages.models.table import StoredTensor
from stages.numerics.grids import FP8, Grid
from stages.numerics.quantized import Quantized, largest
from stages.numerics.tensorrt_rounding import WithOriginal
from stages.passes.simulation import Simulation

SOURCE_CONFIG = "source_config.json"


@dataclass(frozen=True)
class _Origin:
    """The rank files that a store was read from, and what they gave."""

    files: RankFiles
    tensors: Mapping[str, Entry]


@dataclass(frozen=True)
class _Sharded:
    """What all ranks share."""

    whole: Store
    sharding: Sharding
    algorithm: Algorithm
    kernel: Kernel
    unchanged: bool  # the ranks hold the tensors of the files that they were read from


_ORIGIN = Fact[_Origin]("rank_files", "load")
_SHARDED = Fact[_Sharded]("sharding", "shard")


@dataclass(frozen=True)
class TrtLlm(Format):
    """An option that is None follows the model or, for rank files, what those have."""

    gpu_arch: str | None = None
    logits_dtype: Literal["float16", "float32"] | None = None
    moe_renorm_mode: Literal[0, 1] | None = None
    rotary_scaling: dict[str, Any] | None = None
    dense_context_fmha: bool | None = None
    weight_only_plugin: bool | None = None

    name = usual_engine = "trtllm"

    def __post_init__(self) -> None:
        if self.gpu_arch:
            object.__setattr__(
                self, "gpu_arch", architecture_named(self.gpu_arch, "export.gpu_arch")
            )

    # Sharding.

    def ranks(self, store: Store, parallel: Parallel) -> list[Rank]:
        return self.sharding(store, parallel).layout.ranks()

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        spec, rank, tp = model_of(store).spec, Rank(0, sharding.layout), sharding.layout.tp
        for name, entry in store.items() if DRAFTER_SETTINGS.get(store) else ():
            if name.startswith(DRAFTER) and "lm_head" not in name and entry.shape[0] % tp:
                return f"the {entry.shape[0]} rows of {name}"
        multiple, quantized = (
            self._algorithm(store).multiple,
            {info.part for info in encodings_of(store)},
        )
        for roles in FUSED:
            if quantized.isdisjoint(roles):
                continue
            shares = [sharding.share(spec, role, rank, multiple) for role in roles]
            experts = spec.experts and roles[0] in MLP
            split = shares[0].length if roles[0] in MLP else sum(share.length for share in shares)
            if split * (len(roles) if experts else 1) % multiple or spec.hidden % (
                multiple if experts else multiple * tp
            ):
                return f"the {roles[0]} projection of width {spec.hidden} into the kernel's multiples of {multiple}"
        return None

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        assert ctx.rank
        whole, origin = store.copy(), _ORIGIN.get(store)
        sharding, kernel = self.sharding(store, parallel), self._kernel(store)
        if DRAFTER_SETTINGS.get(store) and sharding.layout.pp > 1:
            raise UserError(
                "A drafter needs the embedding and the last layer on one rank. Use parallel.pp=1."
            )
        unchanged = bool(
            origin
            and (origin.files.sharding, origin.files.kernel) == (sharding, kernel)
            and all(store.get(name) is entry for name, entry in origin.tensors.items())
            and _kv_grid(store)
            == KV_GRIDS.get(origin.files.quantization.get("kv_cache_quant_algo") or "")
        )
        algorithm = origin.files.algorithm if origin and unchanged else self._algorithm(store)
        if origin and unchanged:
            tensors = origin.files.tensors[ctx.rank.index].entries
        else:
            tensors = rank_tensors(store, sharding, ctx.rank, algorithm)
            refuse_merged_scales(tensors)
        store.clear()
        store.update(tensors | other_tensors(whole, ctx.rank))
        _SHARDED.set(store, _Sharded(whole, sharding, algorithm, kernel, unchanged))
        RANK_SHAPES.set(store, {name: entry.shape for name, entry in tensors.items()})

    def check(self, store: Store) -> None:
        refuse_bidirectional(store, self)
        replace(self, gpu_arch=self.gpu_arch or ANY)._algorithm(store)

    def _kernel(self, store: Store) -> Kernel:
        origin = _ORIGIN.get(store)
        kernel = origin.files.kernel if origin else Kernel(model_of(store).dtype, None)
        plugin = kernel.plugin if self.weight_only_plugin is None else self.weight_only_plugin
        return Kernel(model_of(store).dtype, self.gpu_arch or kernel.gpu_arch, plugin)

    def _algorithm(self, store: Store) -> Algorithm:
        spec, encodings = model_of(store).spec, encodings_of(store)
        distinct = list(
            dict.fromkeys(encoding.of_one_block() for encoding in dict.fromkeys(encodings.values()))
        )
        if model_of(store).table.embedding in encodings:
            raise UserError("export=trtllm keeps the embedding float. Use quant.embedding=null.")
        if model_of(store).table.head in encodings:
            raise UserError("export=trtllm keeps the head float. Use quant.head=false.")
        if len(distinct) > 1:
            raise UserError(
                f"export=trtllm cannot mix {listed(distinct, 'and')}. Drop quant.rules."
            )
        kernel = self._kernel(store)
        algorithm = algorithm_for(distinct[0], kernel.gpu_arch) if distinct else Algorithm()
        if not kernel.plugin and algorithm.name not in (
            "W8A16",
            *([None] if self.weight_only_plugin is None else []),
        ):
            raise UserError(
                "export.weight_only_plugin=false works with 8 bits only, per channel. Use quant=w8a16."
            )
        if isinstance(algorithm, PerToken) and (
            spec.experts or spec.qk_norm or spec.clip_qkv or spec.attention_scale
        ):
            raise UserError(
                f"TensorRT-LLM's {algorithm.name} has no experts, q/k norm, clipping or attention scale, "
                "and this model needs some. Use quant=fp8_static."
            )
        return algorithm

    # Writing.

    def write(self, store: Store, to: Destination) -> CheckpointView | None:
        sharded = _SHARDED.require(store)
        rank, spec = to.ctx.rank, model_of(store).spec
        assert rank
        left, tensors = dict(store), dict[str, Entry]()
        for stored in (
            () if sharded.unchanged else rank_file_tensors(model_of(store), sharded.sharding, rank)
        ):
            tensors |= {
                f"{stored.name}.{suffix}": entry
                for suffix, entry in _packed(stored, left, sharded, rank).items()
            }
        for local, layer in enumerate(sharded.sharding.layers(spec, rank)):
            scales = {
                which: left.pop(name) for which in "qkv" if (name := kv_scale(layer, which)) in left
            }
            if (
                _kv_grid(store) != FP8
            ):  # only FP8 context attention rounds Q, and with this same scale
                scales.pop("q", None)
            elif scales and "q" not in scales:
                to.ctx.warn(
                    "The source has no scale for Q, so its KV scales are kept as they are. FP8 context attention may "
                    "clip Q with them: build without --use_fp8_context_fmha, or calibrate with recipe=trtllm kv=fp8."
                )
            if scales:
                tensors[f"{layer_name(local)}.{KV_SCALE}"] = largest(list(scales.values()))
        to.ctx.save_tensors(to.path(f"rank{rank.index}.safetensors"), tensors | left)
        return self._described(sharded, to) if rank == rank.layout.ranks()[-1] else None

    def _described(self, sharded: _Sharded, to: Destination) -> CheckpointView:
        whole, kernel, model = sharded.whole.copy(), sharded.kernel, model_of(sharded.whole)
        origin = _ORIGIN.get(whole)
        config = (
            dict(origin.files.config)
            if origin
            else keys.model_keys(model.spec, model.architecture.served_as)
        )
        if not sharded.unchanged:
            kv = next((name for name, grid in KV_GRIDS.items() if grid == _kv_grid(whole)), None)
            quantization = {
                **{
                    key: value
                    for key, value in (config.get("quantization") or {}).items()
                    if key != "exclude_modules"
                },
                "quant_algo": sharded.algorithm.name,
                "kv_cache_quant_algo": kv,
                **sharded.algorithm.settings(),
            }
            if sharded.algorithm.name and (floats := _float_layers(whole, sharded.sharding.layout)):
                quantization["exclude_modules"] = [*FLOAT_BY_DEFAULT, *floats]
            config |= {"dtype": dtype_name(model.dtype), "quantization": quantization}
            config |= keys.sharding_keys(sharded.sharding)
            config["disable_weight_only_quant_plugin"] = not kernel.plugin
        config |= dict(self._options(config))
        if drafter := DRAFTER_SETTINGS.get(whole):
            config |= drafter | _drafter_keys(config)
        keys.check_options(config)
        record(whole, departures=keys.departures(config, model.spec))
        if self.gpu_arch and not isinstance(sharded.algorithm, PerChannel | Grouped):
            to.ctx.warn(
                "Only integer weights are laid out for a GPU, so export.gpu_arch had no effect."
            )
        if kernel.gpu_arch == ANY and any(
            isinstance(e, WithOriginal) and not e.encoding.group for e in whole.values()
        ):
            to.ctx.warn(
                f"With export.gpu_arch={ANY} the files hold float weights, which trtllm-build rounds rank by rank."
            )
        if model.source_config:
            to.ctx.save(to.path(SOURCE_CONFIG), json_bytes(float_config(whole)))
        return CheckpointView(
            self.name, whole, sharded.sharding.layout, config, gpu_arch=kernel.gpu_arch
        )

    def _options(self, config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        needed = {
            "logits_dtype": "dtype",
            "dense_context_fmha": "dtype",
            "rotary_scaling": "rotary_base",
        }
        for key, needs in (needed | {"moe_renorm_mode": "moe"}).items():
            if (value := getattr(self, key)) is None:
                continue
            if not config.get(needs):
                raise UserError(
                    f"export.{key} does not apply to this model, which has no {needs}. Leave it out."
                )
            yield (
                ("moe", config["moe"] | {"normalization_mode": value})
                if needs == "moe"
                else (key, value)
            )

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return "architecture" in source.config and "architectures" not in source.config

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        paths, config = RankFiles(source).paths, source.folder / SOURCE_CONFIG
        return [*paths, config] if paths and config.exists() else paths

    @classmethod
    def model(cls, source: Source) -> Model:
        if source.config["dtype"] not in DTYPES:
            raise ValueError(f"its dtype is {source.config['dtype']!r}")
        if (path := source.folder / SOURCE_CONFIG).exists():
            config = read_json(path)
            return source.model(source.declaration(config), config, source.config["dtype"])
        engine = keys.engine_class(keys.class_name(source.config))
        declared = (known.rank_files for known in built_in(Family) if known.rank_files)
        family = source.architecture or next(
            each() for each in declared if keys.CLASSES.get(each.served_as) is engine
        )
        return source.model(
            Declaration(family, keys.spec_of(source.config)), None, source.config["dtype"]
        )

    @classmethod
    def read(cls, source: Source) -> Store:
        model, files = cls.model(source), RankFiles(source)
        store = files.whole(model)
        record(store, departures=keys.departures(source.config, model.spec))
        _ORIGIN.set(
            store,
            _Origin(files, {name: e for name, e in store.items() if not name.startswith(DRAFTER)}),
        )
        return store

    @classmethod
    def simulator(cls, store: Store) -> Simulation:
        from stages.formats.trtllm.simulator import Simulator

        return Simulator(_ORIGIN.require(store).files)


def _kv_grid(store: Store) -> Grid | None:
    return kv.grid if (kv := KV.get(store)) else None


def _packed(
    stored: StoredTensor, left: dict[str, Entry], sharded: _Sharded, rank: Rank
) -> dict[str, Entry]:
    """By suffix. Takes what it uses out of `left`."""
    algorithm = sharded.algorithm
    matrices = stored.fused({info.weight: left.pop(info.weight) for info in stored.weights})
    quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    kernel = replace(sharded.kernel, experts=bool(stored.experts), name=stored.name)
    if quantized and len(quantized) < len(matrices):
        raise UserError(
            f"TensorRT-LLM quantizes all the experts of {stored.name}, or none. Change quant.exclude."
        )
    dtype = torch.float32 if stored.first.part == "router" else kernel.dtype
    packed = [algorithm.pack(each, kernel) for each in quantized] or [
        {"weight": each.to(dtype)} for each in matrices
    ]
    tensors = packed[0]
    if stored.experts:
        tensors = {
            suffix: (largest if suffix == SHARED else stack)([each[suffix] for each in packed])
            for suffix in tensors
        }
    if stored.first.bias in left:
        tensors["bias"] = bias = concat([left.pop(info.bias) for info in stored.groups[0]])
        if (
            quantized
            and algorithm.adds_bias_on_every_rank
            and stored.first.part in ("out", "down")
            and rank.tp
        ):
            tensors["bias"] = full(bias.shape, 0, bias.dtype)
    if algorithm == SMOOTH_QUANT and stored.first.part in ("attention_norm", "mlp_norm"):
        tensors["scale_to_int"] = full([1], 1, torch.float32)
    return tensors


def _float_layers(whole: Store, layout: Layout) -> list[str]:
    """Patterns for the projections that stay float. They use each pipeline stage's own layer numbers."""
    states = defaultdict(set)
    for rank in layout.ranks()[:: layout.tp]:
        for stored in rank_file_tensors(model_of(whole), Sharding(layout), rank):
            if stored.first.is_quantized_by_default:
                states[quantized_as(stored)].add(isinstance(whole[stored.first.weight], Quantized))
    if mixed := [name for name, each in states.items() if len(each) > 1]:
        raise UserError(
            f"TensorRT-LLM cannot leave a part of {mixed[0]} float: it treats a layer's experts alike, and the same "
            "layer of every pipeline stage. Change quant.exclude or parallel.pp."
        )
    return [f"{name}*" for name, each in states.items() if each == {False}]


def _drafter_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    base = keys.class_name(config)
    if not (drafter := keys.engine_class(base).drafter):
        bases = listed(name for name, engine in keys.CLASSES.items() if engine.drafter)
        raise UserError(f"TensorRT-LLM has no ReDrafter for a {base}. The base must be a {bases}.")
    added: dict[str, Any] = {"architecture": drafter, "base_model_architecture": base}
    if (quantization := config.get("quantization") or {}).get("quant_algo"):
        excluded = dict.fromkeys(
            [*(quantization.get("exclude_modules") or FLOAT_BY_DEFAULT), "drafter*"]
        )
        added["quantization"] = quantization | {"exclude_modules": list(excluded)}
    return added
