"""The trtllm format: its options, its rules, and the writing of rank files.

`shard` and then `write` run once for each rank, and the last rank's `write` also describes the
whole checkpoint. If the source is rank files, `read` keeps them as `_ORIGIN`. They are passed on
without being packed again if the weights, the sharding and the kernel are still the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
    INPUT_SCALE,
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
from stages.models.architecture import Architecture
from stages.models.family import Family
from stages.models.kv_scales import KV, kv_scale
from stages.models.model import RANK_SHAPES, Declaration, Model, encodings_of, model_of
from stages.models.provenance import record
from stages.models.sharding import Parallel, Sharding
from stages.models.spec import FUSED, MLP, Spec
from stages.models.table import StoredTensor
from stages.numerics.grids import FP8, Grid
from stages.numerics.quantized import Quantized, largest
from stages.numerics.tensorrt_rounding import WithOriginal
from stages.passes.simulation import Simulation

SOURCE_CONFIG = "source_config.json"  # the Hugging Face config, kept beside the rank files
# Each option that sets a key of the config, and a key that a model must have for it to apply.
# Every config has "dtype", so those options always apply.
_OPTION_NEEDS = {
    "logits_dtype": "dtype",
    "dense_context_fmha": "dtype",
    "rotary_scaling": "rotary_base",
    "moe_renorm_mode": "moe",
}


@dataclass(frozen=True)
class _Origin:
    """The rank files that a store was read from, and what they gave."""

    files: RankFiles
    tensors: Mapping[str, Entry]


@dataclass(frozen=True)
class _Sharded:
    """What the shard stage leaves for the writer. It is the same for all ranks."""

    whole: Store  # before it was cut
    sharding: Sharding
    algorithm: Algorithm
    kernel: Kernel
    unchanged: bool  # the ranks hold the tensors of the files that they were read from


_ORIGIN = Fact[_Origin]("rank_files", "load")
_SHARDED = Fact[_Sharded]("sharding", "shard")


@dataclass(frozen=True)
class TrtLlm(Format):
    """A TensorRT-LLM checkpoint: config.json, and a file for each rank.

    An option that is None follows the model or, if the source is rank files, what those have.
    `gpu_arch` is the GPU that integer weights are laid out for. "any" (`ANY`) leaves the layout to
    TensorRT-LLM.
    """

    gpu_arch: str | None = None
    logits_dtype: Literal["float16", "float32"] | None = None
    moe_renorm_mode: Literal[0, 1] | None = None
    rotary_scaling: dict[str, Any] | None = None
    dense_context_fmha: bool | None = None
    weight_only_plugin: bool | None = None

    name = usual_engine = "trtllm"

    def __post_init__(self) -> None:
        if self.gpu_arch:
            gpu_arch = architecture_named(self.gpu_arch, "export.gpu_arch")
            object.__setattr__(self, "gpu_arch", gpu_arch)

    # Sharding.

    def ranks(self, store: Store, parallel: Parallel) -> list[Rank]:
        return self.sharding(store, parallel).layout.ranks()

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        spec = model_of(store).spec
        if DRAFTER_SETTINGS.get(store):
            for name, entry in store.items():
                must_divide = name.startswith(DRAFTER) and "lm_head" not in name
                if must_divide and entry.shape[0] % sharding.layout.tp:
                    return f"the {entry.shape[0]} rows of {name}"

        multiple = self._algorithm(store).multiple
        quantized_roles = {info.part for info in encodings_of(store)}
        for roles in FUSED:
            if quantized_roles.isdisjoint(roles):
                continue
            if not _fits_kernel(spec, sharding, roles, multiple):
                return (
                    f"the {roles[0]} projection of width {spec.hidden} "
                    f"into the kernel's multiples of {multiple}"
                )
        return None

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        """Replaces the store's tensors with the share of the context's rank."""
        assert ctx.rank
        whole = store.copy()
        origin = _ORIGIN.get(store)
        sharding = self.sharding(store, parallel)
        kernel = self._kernel(store)
        if DRAFTER_SETTINGS.get(store) and sharding.layout.pp > 1:
            raise UserError(
                "A drafter needs the embedding and the last layer on one rank. Use parallel.pp=1."
            )
        unchanged = origin is not None and _is_unchanged(store, origin, sharding, kernel)
        if origin and unchanged:
            algorithm = origin.files.algorithm
            tensors = origin.files.tensors[ctx.rank.index].entries
        else:
            algorithm = self._algorithm(store)
            tensors = rank_tensors(store, sharding, ctx.rank, algorithm)
            refuse_merged_scales(tensors)
        store.clear()
        store.update(tensors | other_tensors(whole, ctx.rank))
        _SHARDED.set(store, _Sharded(whole, sharding, algorithm, kernel, unchanged))
        RANK_SHAPES.set(store, {name: entry.shape for name, entry in tensors.items()})

    def check(self, store: Store) -> None:
        refuse_bidirectional(store, self)
        # A missing gpu_arch is refused by `Kernel.stream`, and only if a layer needs it.
        with_gpu = replace(self, gpu_arch=self.gpu_arch or ANY)
        with_gpu._algorithm(store)  # only for its refusals

    def _kernel(self, store: Store) -> Kernel:
        """Returns the options' kernel. What they leave out follows the source's rank files."""
        dtype = model_of(store).dtype
        origin = _ORIGIN.get(store)
        inherited = origin.files.kernel if origin else Kernel(dtype, gpu_arch=None)
        plugin = inherited.plugin if self.weight_only_plugin is None else self.weight_only_plugin
        return Kernel(dtype, self.gpu_arch or inherited.gpu_arch, plugin)

    def _algorithm(self, store: Store) -> Algorithm:
        """Returns the one algorithm for the store's weights, and refuses what none can hold."""
        model = model_of(store)
        spec = model.spec
        encodings = encodings_of(store)
        in_use = dict.fromkeys(encodings.values())
        distinct = list(dict.fromkeys(encoding.of_one_block() for encoding in in_use))
        if model.table.embedding in encodings:
            raise UserError("export=trtllm keeps the embedding float. Use quant.embedding=null.")
        if model.table.head in encodings:
            raise UserError("export=trtllm keeps the head float. Use quant.head=false.")
        if len(distinct) > 1:
            raise UserError(
                f"export=trtllm cannot mix {listed(distinct, 'and')}. Drop quant.rules."
            )
        kernel = self._kernel(store)
        algorithm = algorithm_for(distinct[0], kernel.gpu_arch) if distinct else Algorithm()

        # Float weights may inherit the setting from rank files, but it cannot be asked for them.
        is_inherited_by_floats = algorithm.name is None and self.weight_only_plugin is None
        if not kernel.plugin and algorithm.name != "W8A16" and not is_inherited_by_floats:
            raise UserError(
                "export.weight_only_plugin=false works with 8 bits only, per channel. "
                "Use quant=w8a16."
            )
        is_unusual = spec.experts or spec.qk_norm or spec.clip_qkv or spec.attention_scale
        if isinstance(algorithm, PerToken) and is_unusual:
            raise UserError(
                f"TensorRT-LLM's {algorithm.name} has no experts, q/k norm, clipping or "
                "attention scale, and this model needs some. Use quant=fp8_static."
            )
        return algorithm

    # Writing.

    def write(self, store: Store, to: Destination) -> CheckpointView | None:
        sharded = _SHARDED.require(store)
        rank = to.ctx.rank
        model = model_of(store)
        assert rank
        # Each step takes what it uses out of `remaining`. The rest is written as it is.
        remaining = dict(store)
        tensors: dict[str, Entry] = {}
        if not sharded.unchanged:
            for stored in rank_file_tensors(model, sharded.sharding, rank):
                for suffix, entry in _packed(stored, remaining, sharded, rank).items():
                    tensors[f"{stored.name}.{suffix}"] = entry
        for local, layer in enumerate(sharded.sharding.layers(model.spec, rank)):
            if scale := _layer_kv_scale(remaining, layer, _kv_grid(store), to.ctx):
                tensors[f"{layer_name(local)}.{KV_SCALE}"] = scale
        to.ctx.save_tensors(to.path(f"rank{rank.index}.safetensors"), tensors | remaining)
        if rank != rank.layout.ranks()[-1]:
            return None
        return self._described(sharded, to)

    def _described(self, sharded: _Sharded, to: Destination) -> CheckpointView:
        """Makes the config, and returns the view of the whole checkpoint."""
        whole = sharded.whole.copy()
        model = model_of(whole)
        if origin := _ORIGIN.get(whole):
            config = dict(origin.files.config)
        else:
            config = keys.model_keys(model.spec, model.architecture.served_as)
        if not sharded.unchanged:
            config |= _storage_keys(config, sharded)
        config |= self._option_keys(config)
        if drafter := DRAFTER_SETTINGS.get(whole):
            config |= drafter | _drafter_keys(config)
        keys.check_options(config)
        record(whole, departures=keys.departures(config, model.spec))

        self._warn_about_gpu_arch(sharded, to.ctx)
        if model.source_config:
            to.ctx.save(to.path(SOURCE_CONFIG), json_bytes(float_config(whole)))
        layout = sharded.sharding.layout
        return CheckpointView(self.name, whole, layout, config, gpu_arch=sharded.kernel.gpu_arch)

    def _warn_about_gpu_arch(self, sharded: _Sharded, ctx: Context) -> None:
        if self.gpu_arch and not isinstance(sharded.algorithm, PerChannel | Grouped):
            ctx.warn(
                "Only integer weights are laid out for a GPU, so export.gpu_arch had no effect."
            )
        if sharded.kernel.gpu_arch != ANY:
            return
        entries = sharded.whole.values()
        if any(isinstance(entry, WithOriginal) and not entry.encoding.group for entry in entries):
            ctx.warn(
                f"With export.gpu_arch={ANY} the files hold float weights, "
                "which trtllm-build rounds rank by rank."
            )

    def _option_keys(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys of the config that the options change."""
        changed = {}
        for option, needed in _OPTION_NEEDS.items():
            value = getattr(self, option)
            if value is None:
                continue
            if not config.get(needed):
                raise UserError(
                    f"export.{option} does not apply to this model, which has no {needed}. "
                    "Leave it out."
                )
            if option == "moe_renorm_mode":
                changed["moe"] = config["moe"] | {"normalization_mode": value}
            else:
                changed[option] = value
        return changed

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return "architecture" in source.config and "architectures" not in source.config

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        paths = RankFiles(source).paths
        config_path = source.folder / SOURCE_CONFIG
        if paths and config_path.exists():
            return [*paths, config_path]
        return paths

    @classmethod
    def model(cls, source: Source) -> Model:
        dtype = source.config["dtype"]
        if dtype not in DTYPES:
            raise ValueError(f"its dtype is {dtype!r}")
        config_path = source.folder / SOURCE_CONFIG
        if config_path.exists():
            config = read_json(config_path)
            return source.model(source.declaration(config), config, dtype)
        engine = keys.engine_class(keys.class_name(source.config))
        architecture = source.architecture or _architecture_served_as(engine)
        declaration = Declaration(architecture, keys.spec_of(source.config))
        return source.model(declaration, None, dtype)

    @classmethod
    def read(cls, source: Source) -> Store:
        model = cls.model(source)
        files = RankFiles(source)
        store = files.whole(model)
        record(store, departures=keys.departures(source.config, model.spec))
        # `shard` always cuts a drafter's tensors anew, so they do not count in `_is_unchanged`.
        tensors = {name: entry for name, entry in store.items() if not name.startswith(DRAFTER)}
        _ORIGIN.set(store, _Origin(files, tensors))
        return store

    @classmethod
    def simulator(cls, store: Store) -> Simulation:
        from stages.formats.trtllm.simulator import Simulator

        return Simulator(_ORIGIN.require(store).files)


def _architecture_served_as(engine: keys.EngineClass) -> Architecture:
    """Returns the first built-in declaration that is served as that class."""
    declared = [family.rank_files for family in built_in(Family) if family.rank_files]
    matching = (kind for kind in declared if keys.CLASSES.get(kind.served_as) is engine)
    return next(matching)()


def _fits_kernel(spec: Spec, sharding: Sharding, roles: Sequence[str], multiple: int) -> bool:
    """Says whether a rank's share of the layer that fuses those roles is in whole multiples."""
    rank = Rank(0, sharding.layout)
    lengths = [sharding.share(spec, role, rank, multiple).length for role in roles]
    is_mlp = roles[0] in MLP
    if is_mlp and spec.experts:
        # An expert's gate and up are one tensor.
        return lengths[0] * len(roles) % multiple == 0 and spec.hidden % multiple == 0
    length = lengths[0] if is_mlp else sum(lengths)
    # TensorRT-LLM's weight-only linear layer pads both its dimensions to a multiple of 64 * tp,
    # even the one that is not split. We do not pad the hidden size, so it has to fit as it is.
    return length % multiple == 0 and spec.hidden % (multiple * sharding.layout.tp) == 0


def _is_unchanged(store: Store, origin: _Origin, sharding: Sharding, kernel: Kernel) -> bool:
    """Says whether the rank files that the store was read from can be passed on as they are."""
    files = origin.files
    if (files.sharding, files.kernel) != (sharding, kernel):
        return False
    if any(store.get(name) is not entry for name, entry in origin.tensors.items()):
        return False
    kv_algorithm = files.quantization.get("kv_cache_quant_algo") or ""
    return _kv_grid(store) == KV_GRIDS.get(kv_algorithm)


def _kv_grid(store: Store) -> Grid | None:
    kv = KV.get(store)
    return kv.grid if kv else None


def _layer_kv_scale(
    remaining: dict[str, Entry], layer: int, grid: Grid | None, ctx: Context
) -> Entry | None:
    """Takes a layer's KV scales out of `remaining`, and returns the largest, if there are any."""
    scales = {}
    for which in "qkv":
        name = kv_scale(layer, which)
        if name in remaining:
            scales[which] = remaining.pop(name)
    if grid != FP8:  # only FP8 context attention rounds Q, and with this same scale
        scales.pop("q", None)
    elif scales and "q" not in scales:
        ctx.warn(
            "The source has no scale for Q, so its KV scales are kept as they are. "
            "FP8 context attention may clip Q with them: build without --use_fp8_context_fmha, "
            "or calibrate with recipe=trtllm kv=fp8."
        )
    return largest(list(scales.values())) if scales else None


def _packed(
    stored: StoredTensor, remaining: dict[str, Entry], sharded: _Sharded, rank: Rank
) -> dict[str, Entry]:
    """Returns a module's tensors by suffix, and takes what it uses out of `remaining`."""
    algorithm = sharded.algorithm
    role = stored.first.part
    kernel = replace(sharded.kernel, experts=bool(stored.experts), name=stored.name)
    weights = {}
    for info in stored.weights:
        weights[info.weight] = remaining.pop(info.weight)
    matrices = stored.fused(weights)  # one, or one for each expert
    quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if quantized and len(quantized) < len(matrices):
        raise UserError(
            f"TensorRT-LLM quantizes all the experts of {stored.name}, or none. "
            "Change quant.exclude."
        )

    if quantized:
        packed = [algorithm.pack(matrix, kernel) for matrix in quantized]
    else:
        dtype = torch.float32 if role == "router" else kernel.dtype
        packed = [{"weight": matrix.to(dtype)} for matrix in matrices]
    tensors = _stacked(packed) if stored.experts else packed[0]

    if stored.first.bias in remaining:
        biases = []
        for info in stored.groups[0]:
            biases.append(remaining.pop(info.bias))
        bias = concat(biases)
        # The ranks' outputs of these layers are summed, and the bias must count once. Group-wise
        # layers add it on each rank before the sum, so all ranks but the first get zeros.
        is_summed = role in ("out", "down")
        if quantized and algorithm.adds_bias_on_every_rank and is_summed and rank.tp > 0:
            bias = full(bias.shape, 0, bias.dtype)
        tensors["bias"] = bias
    # The engine's SmoothQuant norms have this tensor. The reader ignores it.
    if algorithm == SMOOTH_QUANT and role in ("attention_norm", "mlp_norm"):
        tensors["scale_to_int"] = full([1], 1, torch.float32)
    return tensors


def _stacked(experts: Sequence[Mapping[str, Entry]]) -> dict[str, Entry]:
    """Stacks the experts' tensors by suffix. They share the largest of their input scales."""
    tensors = {}
    for suffix in experts[0]:
        entries = [expert[suffix] for expert in experts]
        tensors[suffix] = largest(entries) if suffix == INPUT_SCALE else stack(entries)
    return tensors


def _storage_keys(config: Mapping[str, Any], sharded: _Sharded) -> dict[str, Any]:
    """Returns the keys of the config that say how the weights are quantized and split."""
    whole = sharded.whole
    algorithm = sharded.algorithm
    kv_algorithms: dict[Grid | None, str] = {grid: name for name, grid in KV_GRIDS.items()}
    quantization = dict(config.get("quantization") or {})
    quantization.pop("exclude_modules", None)
    quantization["quant_algo"] = algorithm.name
    quantization["kv_cache_quant_algo"] = kv_algorithms.get(_kv_grid(whole))
    quantization |= algorithm.settings()
    if algorithm.name:
        floats = _float_layers(whole, sharded.sharding.layout)
        if floats:
            quantization["exclude_modules"] = [*FLOAT_BY_DEFAULT, *floats]
    return {
        "dtype": dtype_name(model_of(whole).dtype),
        "quantization": quantization,
        **keys.sharding_keys(sharded.sharding),
        "disable_weight_only_quant_plugin": not sharded.kernel.plugin,
    }


def _float_layers(whole: Store, layout: Layout) -> list[str]:
    """Returns patterns for the projections that stay float.

    They use each pipeline stage's own layer numbers, so one name stands for a layer of each stage.
    """
    # For each name, whether the weights under it are quantized: {True}, {False} or both.
    is_quantized = defaultdict(set)
    first_rank_of_each_stage = layout.ranks()[:: layout.tp]
    for rank in first_rank_of_each_stage:
        for stored in rank_file_tensors(model_of(whole), Sharding(layout), rank):
            if stored.first.is_quantized_by_default:
                weight = whole[stored.first.weight]
                is_quantized[quantized_as(stored)].add(isinstance(weight, Quantized))

    patterns = []
    for name, answers in is_quantized.items():
        if len(answers) > 1:
            raise UserError(
                f"TensorRT-LLM cannot leave a part of {name} float: it treats a layer's experts "
                "alike, and the same layer of every pipeline stage. "
                "Change quant.exclude or parallel.pp."
            )
        if answers == {False}:
            patterns.append(f"{name}*")
    return patterns


def _drafter_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that change when a ReDrafter head, which stays float, is added."""
    base = keys.class_name(config)
    drafter = keys.engine_class(base).drafter
    if not drafter:
        bases = listed(name for name, engine in keys.CLASSES.items() if engine.drafter)
        raise UserError(f"TensorRT-LLM has no ReDrafter for a {base}. The base must be a {bases}.")
    changed: dict[str, Any] = {"architecture": drafter, "base_model_architecture": base}
    quantization = config.get("quantization") or {}
    if quantization.get("quant_algo"):
        excluded = quantization.get("exclude_modules") or FLOAT_BY_DEFAULT
        with_drafter = list(dict.fromkeys([*excluded, "drafter*"]))
        changed["quantization"] = quantization | {"exclude_modules": with_drafter}
    return changed
