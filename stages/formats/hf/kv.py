"""The scales of an FP8 KV cache in a folder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.kv_scales import KV, KvScales, kv_scale
from stages.models.model import model_of
from stages.models.table import Table
from stages.numerics.grids import FP8
from stages.sources.weights import Tensors, finite


def kv_names(table: Table, layer: int, which: str) -> list[str]:
    """All that vLLM accepts, the usual one first."""
    attention = table.attention[layer].stored
    inner = [f"{which}_scale", f"attn.{which}_scale"][:: -1 if attention.endswith(".attn") else 1]
    inner += [
        f"{which}_proj.{which}_scale",
        f"qkv_proj.{which}_scale",
        f"{which}_proj.output_scale",
        "kv_scale",
    ]
    return [f"{attention}.{name}" for name in inner]


def read_kv(tensors: Tensors, store: Store, quantization: Mapping[str, Any]) -> None:
    table = model_of(store).table
    if not any(
        name in tensors for layer in table.attention for name in kv_names(table, layer, "k")
    ):
        return
    scheme = quantization.get("kv_cache_scheme") or {}
    scheme_is_fp8 = scheme.get("type", "float") == "float" and scheme.get("num_bits", 8) == 8
    if not scheme_is_fp8 or (quantization.get("kv_cache_quant_algo") or "FP8") != "FP8":
        raise UserError(
            f"The KV scales in {tensors.source} are not for FP8, and cannot be read. Use the float model."
        )
    KV.set(store, KvScales(FP8))
    for layer in table.attention:
        for which in "kvq":
            names = kv_names(table, layer, which)
            name = next((name for name in names if name in tensors), names[0])
            if which == "q" and name not in tensors:
                continue
            heads = table.sizes.heads if which == "q" else table.sizes.kv_heads
            per_head = name in tensors and len(tensors.entries[name].shape) == 3
            scale = finite(
                tensors.take(name, (heads, 1, 1) if per_head else (1,)), name, torch.float32
            )
            by_kv_head = partial(_by_kv_head, heads=heads, kv_heads=table.sizes.kv_heads)
            store[kv_scale(layer, which)] = scale.map(by_kv_head, shape=[table.sizes.kv_heads])


def _by_kv_head(scales: torch.Tensor, heads: int, kv_heads: int) -> torch.Tensor:
    return scales.flatten().expand(heads).view(kv_heads, -1).amax(1)
