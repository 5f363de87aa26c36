"""Where the store keeps the scales of a quantized KV cache."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.store import Fact
from stages.models.table import Table
from stages.numerics.grids import Grid


@dataclass(frozen=True)
class KvScales:
    """How a store's KV cache is quantized."""

    grid: Grid
    # The option kv.per_rank: each tensor-parallel rank has the scale of its own KV heads, so the
    # heads' scales may differ. Without it, all of a layer's heads share one.
    per_rank: bool = False


KV = Fact[KvScales]("kv", "quantize")  # absent if the KV cache is not quantized


def kv_scale(layer: int, which: str) -> str:
    """The store's name for the scales [KV heads] of `which`: q, k or v."""
    return f"model.layers.{layer}.self_attn.{which}_scale"


def kv_scale_names(table: Table) -> set[str]:
    """All the names that such scales may have in the store of that model."""
    names = set()
    for layer in table.attention:
        for which in ("q", "k", "v"):
            names.add(kv_scale(layer, which))
    return names
