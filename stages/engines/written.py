"""A checkpoint that is about to be written, in the terms that engines' limits are stated in."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.ranks import Layout
from pipeline.store import Store
from stages.models.kv_scales import KV
from stages.models.model import Model, encodings_of, model_of
from stages.models.sharding import rank_shape
from stages.numerics.grids import Encoding
from stages.numerics.quantized import Quantized


@dataclass(frozen=True)
class KernelCall:
    """A quantized layer as one rank runs it, fused with its siblings."""

    encoding: Encoding
    kind: str  # linear, expert or head
    outputs: int
    inputs: int
    shuffled: bool  # its groups follow a g_idx

    @property
    def is_weight_only_int(self) -> bool:
        return self.encoding.grid.kind == "int" and not self.encoding.inputs

    @property
    def is_w8a8(self) -> bool:
        return self.encoding.grid.kind == "int" and bool(self.encoding.inputs)


@dataclass(frozen=True)
class Written:
    format: str
    store: Store
    layout: Layout
    config: Mapping[str, Any] = field(default_factory=dict)  # its config.json
    tensors: Collection[str] = ()  # the names in its weight files

    @property
    def model(self) -> Model:
        return model_of(self.store)

    @property
    def model_type(self) -> str:
        return self.model.model_type

    @property
    def has_kv_scales(self) -> bool:
        return KV.get(self.store) is not None

    @property
    def has_packed_embedding(self) -> bool:
        return isinstance(self.store[self.model.table.embedding.weight], Quantized)

    @cached_property
    def calls(self) -> list[KernelCall]:
        """Each distinct one."""
        table, found = self.model.table, []
        for members in (*table.fused_sets, *([(table.head,)] if table.head else [])):
            if members[0].expert in (None, 0) and isinstance(weight := self.store[members[0].weight], Quantized):
                shapes = [rank_shape(row, table.sizes, self.layout) for row in members]
                outputs, shuffled = sum(shape[0] for shape in shapes), "g_idx" in weight.parts
                found.append(KernelCall(weight.encoding, members[0].kind, outputs, shapes[0][1], shuffled))
        return list(dict.fromkeys(found))

    @cached_property
    def has_float_experts(self) -> bool:
        """Beside layers that are quantized."""
        rows = (row for row in self.model.table.rows if row.expert == 0)
        return bool(self.calls) and any(not isinstance(self.store[row.weight], Quantized) for row in rows)

    @cached_property
    def rearranges_weights(self) -> bool:
        """Whether it quantizes experts that the float model stacks, or layers that it transposes."""
        quantized = encodings_of(self.store)
        return any(place.first in quantized for place in self.model.table.places if place.transposed or place.experts)
