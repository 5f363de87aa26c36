"""Reads rank files: each one's layers, and from those the whole model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pipeline.entry import Entry, concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.ranks import Rank
from pipeline.store import Store
from pipeline.tensorfile import open_tensors
from stages.formats.format import DRAFTER_SETTINGS, Source
from stages.formats.scales import drop_unused_zeros
from stages.formats.trtllm.algorithms import (
    SHARED,
    SMOOTH_QUANT,
    Algorithm,
    Kernel,
    algorithm_named,
)
from stages.formats.trtllm.config import sharding_of
from stages.formats.trtllm.layouts import architecture_named
from stages.formats.trtllm.names import (
    DRAFTER,
    FLOAT_BY_DEFAULT,
    KV_SCALE,
    layer_name,
    quantized_as,
    rank_file_tensors,
)
from stages.formats.trtllm.slices import joined
from stages.models.kv_scales import KV, KvScales, kv_scale
from stages.models.manifests import find_manifest
from stages.models.model import MODEL, Model
from stages.models.sharding import SOURCE_SHARDING, Sharding, Share
from stages.models.spec import Spec, store_name
from stages.models.table import StoredTensor, WeightInfo
from stages.numerics.grids import FP8, INT8
from stages.numerics.quantized import Quantized
from stages.sources.weights import FLOATS, Tensors, finite, one_of_copies

KV_GRIDS = {"INT8": INT8, "FP8": FP8}


@dataclass(frozen=True)
class RankFiles:
    source: Source

    @property
    def config(self) -> dict[str, Any]:
        return self.source.config

    @property
    def quantization(self) -> Mapping[str, Any]:
        return self.config.get("quantization") or {}

    @cached_property
    def sharding(self) -> Sharding:
        return sharding_of(self.config)

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_named(self.quantization)

    @cached_property
    def kernel(self) -> Kernel:
        manifest = find_manifest(self.source.folder)
        recorded = manifest.checkpoints.get(".", {}).get("gpu_arch") if manifest else None
        given = self.source.gpu_arch and architecture_named(self.source.gpu_arch, "model.gpu_arch")
        if given and recorded and given != recorded:
            raise UserError(
                f"{self.source.folder} is laid out for {recorded}, not {given}. Leave that out; "
                f"export.gpu_arch={given} lays it out anew."
            )
        plugin = not self.config.get("disable_weight_only_quant_plugin")
        return Kernel(getattr(torch, self.config["dtype"]), given or recorded, plugin)

    @cached_property
    def paths(self) -> list[Path]:
        paths = [
            self.source.folder / f"rank{rank.index}.safetensors"
            for rank in self.sharding.layout.ranks()
        ]
        missing = [path for path in paths if not path.is_file()]
        if missing and missing != paths:
            raise UserError(
                f"{missing[0]} is missing, though config.json says that there are {len(paths)} ranks."
            )
        return [] if missing else paths

    @cached_property
    def tensors(self) -> list[Tensors]:
        return [Tensors(open_tensors(path), path) for path in self.paths]

    def quantizes(self, name: str) -> bool:
        patterns = self.quantization.get("exclude_modules")
        return bool(self.algorithm.name) and not any(
            fnmatchcase(name, p) for p in (FLOAT_BY_DEFAULT if patterns is None else patterns)
        )

    def matrices(
        self, rank: int, name: str, shape: tuple[int, int], experts: int = 0
    ) -> list[Entry]:
        """A projection of one rank as [N, K], or one for each of its experts."""
        tensors = self.tensors[rank]

        def take(
            expert: int,
            suffix: str,
            shape: Sequence[int],
            dtypes: Sequence[str] = FLOATS,
            finite_as: Any = None,
        ) -> Entry:
            if experts and suffix != SHARED:
                stacked = tensors.take(f"{name}.{suffix}", (experts, *shape), dtypes)
                entry = stacked.narrow(0, expert, 1).reshape(*shape)
            else:
                entry = tensors.take(f"{name}.{suffix}", shape, dtypes)
            return finite(entry, f"{name}.{suffix}", finite_as) if finite_as else entry

        kernel = replace(self.kernel, experts=bool(experts), name=name)
        if not self.quantizes(name.rpartition(".")[0] if experts else name):
            dtypes = (
                self.config["dtype"],
            )  # the engine only warns about another dtype, and casts nothing
            return [
                take(expert, "weight", shape, dtypes, kernel.dtype)
                for expert in range(experts or 1)
            ]
        stored = (
            tensors.entries[f"{name}.weight"].dtype if f"{name}.weight" in tensors else torch.int8
        )
        return [
            self.algorithm.unpack(partial(take, expert), shape, kernel, stored)
            for expert in range(experts or 1)
        ]

    def whole(self, model: Model) -> Store:
        spec, pieces = model.spec, defaultdict[str, list[tuple[Share, Entry]]](list)
        if problem := self.sharding.misfit(spec):
            raise UserError(
                f"The mapping in {self.source.folder / 'config.json'} cannot split {problem}."
            )
        for rank in self.sharding.layout.ranks():
            for stored in rank_file_tensors(model, self.sharding, rank):
                for name, piece in self._pieces(stored, rank, spec).items():
                    pieces[name].append(piece)
        store = Store()
        MODEL.set(store, model)
        SOURCE_SHARDING.set(store, self.sharding)
        for name, shape in model.table.shapes.items():
            if each := pieces[name]:
                whole = joined(each, shape[each[0][0].axis], name)
                store[name] = (
                    whole if isinstance(whole, Quantized) else finite(whole, name, model.dtype)
                )
        tables = [store_name("embedding"), store_name("head")]
        if spec.tied or tables[1] not in store:
            copies = [store[name] for name in tables if name in store]
            store |= dict.fromkeys(tables, one_of_copies(copies, "the tied embedding and head"))
        drop_unused_zeros(store)
        self._read_kv(store, spec)
        self._read_drafter(store, model)
        ignored = [
            "*.kv_cache_rcp_scaling_factor",
            *(["*.scale_to_int"] if self.algorithm == SMOOTH_QUANT else []),
        ]
        for tensors in (
            self.tensors if type(self.algorithm) is not Algorithm or not self.algorithm.name else ()
        ):
            tensors.finish(ignored)
        return store

    def _pieces(
        self, stored: StoredTensor, rank: Rank, spec: Spec
    ) -> dict[str, tuple[Share, Entry]]:
        tensors, quantized = (
            self.tensors[rank.index],
            stored.first.is_quantized_by_default and self.quantizes(quantized_as(stored)),
        )
        shares = [
            self.sharding.share(spec, m.part, rank, self.algorithm.multiple if quantized else 1)
            for m in stored.groups[0]
        ]
        shape = list(spec.shape(stored.first.part))
        shape[shares[0].axis] = sum(share.length for share in shares)
        if stored.first.is_quantized_by_default:
            matrices = self.matrices(
                rank.index,
                stored.name,
                (shape[0], shape[1]),
                len(stored.groups) if stored.experts else 0,
            )
        elif (
            stored.first.kind == "head"
            and stored.tensor not in tensors
            and self.sharding.layout.ranks() == [rank]
        ):
            return {}
        else:
            dtype = "float32" if stored.first.part == "router" else self.config["dtype"]
            matrices = [tensors.take(stored.tensor, shape, (dtype,))]

        def apart(
            entry: Entry, modules: Sequence[WeightInfo]
        ) -> list[tuple[WeightInfo, Share, Entry]]:
            starts = [sum(share.length for share in shares[:index]) for index in range(len(shares))]
            return [
                (module, share, entry if len(shares) == 1 else entry.narrow(0, start, share.length))
                for module, share, start in zip(modules, shares, starts, strict=True)
            ]

        found = {
            m.weight: (s, e)
            for group, matrix in zip(stored.groups, matrices, strict=True)
            for m, s, e in apart(matrix, group)
        }
        if stored.first.part in spec.biased:
            bias = tensors.take(f"{stored.name}.bias", shape[:1], (self.config["dtype"],))
            if not shares[0].axis:
                found |= {
                    module.bias: (share, entry)
                    for module, share, entry in apart(bias, stored.groups[0])
                }
            elif rank.tp == 0 or not (quantized and self.algorithm.adds_bias_on_every_rank):
                found[stored.first.bias] = (Share(0, 0, shape[0], shape[0]), bias)
        return found

    def _read_kv(self, store: Store, spec: Spec) -> None:
        if not (kind := self.quantization.get("kv_cache_quant_algo")):
            return
        KV.set(store, KvScales(KV_GRIDS[kind]))
        scales = defaultdict(list)
        for rank in self.sharding.layout.ranks():
            for local, layer in enumerate(self.sharding.layers(spec, rank)):
                name = f"{layer_name(local)}.{KV_SCALE}"
                scales[layer].append(
                    finite(self.tensors[rank.index].take(name, (1,)), name, torch.float32)
                )

        def per_head(ranks: torch.Tensor) -> torch.Tensor:
            return ranks.repeat_interleave(spec.kv_heads).view(spec.kv_heads, -1).amax(1)

        for layer, each in scales.items():
            store |= dict.fromkeys(
                [kv_scale(layer, which) for which in "qkv"],
                concat(each).map(per_head, shape=[spec.kv_heads]),
            )

    def _read_drafter(self, store: Store, model: Model) -> None:
        for name, entry in self.tensors[0].entries.items():
            if name.startswith(DRAFTER):
                whole = finite(
                    concat([each.take(name, entry.shape) for each in self.tensors]),
                    name,
                    model.dtype,
                )
                store[name] = (
                    whole.narrow(0, 0, model.spec.vocab)
                    if name == f"{DRAFTER}lm_head.weight"
                    else whole
                )
                DRAFTER_SETTINGS.set(
                    store,
                    {key: v for key, v in self.config.items() if key.startswith("redrafter_")},
                )
