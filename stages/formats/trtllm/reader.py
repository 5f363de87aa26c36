"""Reads rank files: each one's layers, and from those the whole model.

`Tensors.take` checks a tensor's shape and dtype, and notes that it was used. What nothing has taken
by the end is refused. A `Piece` is one rank's slice of a weight, with its place in the whole.
"""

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
    INPUT_SCALE,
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
from stages.formats.trtllm.slices import Piece, joined
from stages.models.kv_scales import KV, KvScales, kv_scale
from stages.models.manifests import find_manifest
from stages.models.model import MODEL, Model
from stages.models.sharding import SOURCE_SHARDING, Sharding, Share
from stages.models.spec import Spec, store_name
from stages.models.table import StoredTensor
from stages.numerics.grids import FP8, INT8
from stages.numerics.quantized import Quantized
from stages.sources.weights import FLOATS, Tensors, finite, one_of_copies

KV_GRIDS = {"INT8": INT8, "FP8": FP8}


@dataclass(frozen=True)
class RankFiles:
    """A TensorRT-LLM checkpoint that is being read."""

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
        """The kernel that the files are laid out for. Only a manifest or the user knows the GPU."""
        recorded = None
        if manifest := find_manifest(self.source.folder):
            recorded = manifest.checkpoints.get(".", {}).get("gpu_arch")
        named = None
        if self.source.gpu_arch:
            named = architecture_named(self.source.gpu_arch, "model.gpu_arch")
        if named and recorded and named != recorded:
            raise UserError(
                f"{self.source.folder} is laid out for {recorded}, not {named}. Leave that out; "
                f"export.gpu_arch={named} lays it out anew."
            )
        plugin = not self.config.get("disable_weight_only_quant_plugin")
        return Kernel(getattr(torch, self.config["dtype"]), named or recorded, plugin)

    @cached_property
    def paths(self) -> list[Path]:
        """Each rank's file, or none if the folder has only its config."""
        ranks = self.sharding.layout.ranks()
        paths = [self.source.folder / f"rank{rank.index}.safetensors" for rank in ranks]
        missing = [path for path in paths if not path.is_file()]
        if missing == paths:
            return []
        if missing:
            raise UserError(
                f"{missing[0]} is missing, though config.json says that there are "
                f"{len(paths)} ranks."
            )
        return paths

    @cached_property
    def tensors(self) -> list[Tensors]:
        """Each rank's tensors."""
        return [Tensors(open_tensors(path), path) for path in self.paths]

    def quantizes(self, name: str) -> bool:
        """Says whether the config makes the module of that name a quantized one."""
        excluded = self.quantization.get("exclude_modules")
        if excluded is None:
            excluded = FLOAT_BY_DEFAULT
        if not self.algorithm.name:
            return False
        return not any(fnmatchcase(name, pattern) for pattern in excluded)

    def matrices(
        self, rank: int, name: str, shape: tuple[int, int], experts: int = 0
    ) -> list[Entry]:
        """Returns a rank's projection as [outputs, inputs], or one such for each of its experts."""
        tensors = self.tensors[rank]

        def take(
            expert: int,
            suffix: str,
            shape: Sequence[int],
            dtypes: Sequence[str] = FLOATS,
            finite_as: Any = None,
        ) -> Entry:
            """Takes a tensor of the module or, if it has experts, one expert's part of it.

            With `finite_as` it is cast to that dtype, and NaN and infinity are refused.
            """
            full_name = f"{name}.{suffix}"
            if experts and suffix != INPUT_SCALE:
                stacked = tensors.take(full_name, (experts, *shape), dtypes)
                entry = stacked.narrow(0, expert, 1).reshape(*shape)
            else:
                entry = tensors.take(full_name, shape, dtypes)
            return finite(entry, full_name, finite_as) if finite_as else entry

        kernel = replace(self.kernel, experts=bool(experts), name=name)
        count = experts or 1
        module = name.rpartition(".")[0] if experts else name
        if not self.quantizes(module):
            # Only the config's dtype is taken: the engine warns of another, and does not cast it.
            dtypes = (self.config["dtype"],)
            return [take(expert, "weight", shape, dtypes, kernel.dtype) for expert in range(count)]
        weight = tensors.entries.get(f"{name}.weight")
        stored_dtype = weight.dtype if weight else torch.int8
        return [
            self.algorithm.unpack(partial(take, expert), shape, kernel, stored_dtype)
            for expert in range(count)
        ]

    def whole(self, model: Model) -> Store:
        """Joins the ranks' shares into a store of the whole model."""
        spec = model.spec
        if problem := self.sharding.misfit(spec):
            raise UserError(
                f"The mapping in {self.source.folder / 'config.json'} cannot split {problem}."
            )
        store = Store()
        MODEL.set(store, model)
        SOURCE_SHARDING.set(store, self.sharding)
        self._read_weights(store, model)
        _tie_head(store, spec)
        drop_unused_zeros(store)
        self._read_kv(store, spec)
        self._read_drafter(store, model)
        self._refuse_leftovers()
        return store

    def _read_weights(self, store: Store, model: Model) -> None:
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for rank in self.sharding.layout.ranks():
            for stored in rank_file_tensors(model, self.sharding, rank):
                for name, piece in self._pieces(stored, rank, model.spec).items():
                    pieces[name].append(piece)
        for name, shape in model.table.shapes.items():
            if not pieces[name]:
                continue
            first_share, _ = pieces[name][0]
            weight = joined(pieces[name], shape[first_share.axis], name)
            if not isinstance(weight, Quantized):
                weight = finite(weight, name, model.dtype)
            store[name] = weight

    def _refuse_leftovers(self) -> None:
        """Refuses tensors that nothing took, unless the algorithm is one that cannot be read."""
        # The base class with a name stands for a quant_algo whose tensors we do not know.
        is_unknown = type(self.algorithm) is Algorithm and self.algorithm.name
        if is_unknown:
            return
        ignored = ["*.kv_cache_rcp_scaling_factor"]
        if self.algorithm == SMOOTH_QUANT:
            ignored.append("*.scale_to_int")
        for tensors in self.tensors:
            tensors.finish(ignored)

    def _pieces(self, stored: StoredTensor, rank: Rank, spec: Spec) -> dict[str, Piece]:
        """Cuts one module of a rank's file into its pieces of the store's weights and biases."""
        tensors = self.tensors[rank.index]
        first = stored.first
        is_quantized = first.is_quantized_by_default and self.quantizes(quantized_as(stored))
        multiple = self.algorithm.multiple if is_quantized else 1
        shares = [self.sharding.share(spec, info.part, rank, multiple) for info in stored.groups[0]]
        axis = shares[0].axis
        shape = list(spec.shape(first.part))
        shape[axis] = sum(share.length for share in shares)

        lacks_head = first.kind == "head" and stored.tensor not in tensors
        if lacks_head and self.sharding.layout.ranks() == [rank]:
            return {}  # a lone rank may leave it out, and `_tie_head` gives it the embedding
        if first.is_quantized_by_default:
            experts = len(stored.groups) if stored.experts else 0
            matrices = self.matrices(rank.index, stored.name, (shape[0], shape[1]), experts)
        else:
            dtype = "float32" if first.part == "router" else self.config["dtype"]
            matrices = [tensors.take(stored.tensor, shape, (dtype,))]

        pieces = {}
        for group, matrix in zip(stored.groups, matrices, strict=True):
            names = [info.weight for info in group]
            pieces.update(_unfused(matrix, names, shares))

        if first.part in spec.biased:
            bias = tensors.take(f"{stored.name}.bias", shape[:1], (self.config["dtype"],))
            only_first_rank_has_it = is_quantized and self.algorithm.adds_bias_on_every_rank
            if axis == 0:  # the outputs are split, and the bias with them
                names = [info.bias for info in stored.groups[0]]
                pieces.update(_unfused(bias, names, shares))
            elif rank.tp == 0 or not only_first_rank_has_it:
                all_rows = Share(axis=0, start=0, length=shape[0], total=shape[0])
                pieces[first.bias] = (all_rows, bias)
        return pieces

    def _read_kv(self, store: Store, spec: Spec) -> None:
        """Reads each rank's one KV scale for a layer, and gives it to the heads that it has."""
        kv_algorithm = self.quantization.get("kv_cache_quant_algo")
        if not kv_algorithm:
            return
        KV.set(store, KvScales(KV_GRIDS[kv_algorithm]))
        by_layer = defaultdict(list)
        for rank in self.sharding.layout.ranks():
            for local, layer in enumerate(self.sharding.layers(spec, rank)):
                name = f"{layer_name(local)}.{KV_SCALE}"
                scale = self.tensors[rank.index].take(name, (1,))
                by_layer[layer].append(finite(scale, name, torch.float32))

        def per_head(scales: torch.Tensor) -> torch.Tensor:
            """Turns [tp] into [kv_heads]. A head that several ranks have gets their largest."""
            return scales.repeat_interleave(spec.kv_heads).view(spec.kv_heads, -1).amax(1)

        for layer, rank_scales in by_layer.items():
            head_scales = concat(rank_scales).map(per_head, shape=[spec.kv_heads])
            for which in "qkv":
                store[kv_scale(layer, which)] = head_scales

    def _read_drafter(self, store: Store, model: Model) -> None:
        """Joins a drafter's tensors, which are all split by rows, and reads its settings."""
        for name, entry in self.tensors[0].entries.items():
            if not name.startswith(DRAFTER):
                continue
            shares = [tensors.take(name, entry.shape) for tensors in self.tensors]
            whole = finite(concat(shares), name, model.dtype)
            if name == f"{DRAFTER}lm_head.weight":
                whole = whole.narrow(0, 0, model.spec.vocab)  # without its padding
            store[name] = whole
            settings = {
                key: self.config[key] for key in self.config if key.startswith("redrafter_")
            }
            DRAFTER_SETTINGS.set(store, settings)


def _unfused(fused: Entry, names: Sequence[str], shares: Sequence[Share]) -> dict[str, Piece]:
    """Cuts the rows of a fused tensor into a piece for each name."""
    pieces = {}
    start = 0
    for name, share in zip(names, shares, strict=True):
        entry = fused if len(shares) == 1 else fused.narrow(0, start, share.length)
        pieces[name] = (share, entry)
        start += share.length
    return pieces


def _tie_head(store: Store, spec: Spec) -> None:
    """Makes the head and the embedding one entry, if they are tied or the files have no head."""
    embedding = store_name("embedding")
    head = store_name("head")
    if spec.tied or head not in store:
        copies = [store[name] for name in (embedding, head) if name in store]
        shared = one_of_copies(copies, "the tied embedding and head")
        store[embedding] = shared
        store[head] = shared
