"""The scales of an FP8 KV cache in a folder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.kv_scales import KV, KvScales, kv_scale
from stages.models.model import model_of
from stages.models.table import Table
from stages.numerics.grids import FP8
from stages.sources.weights import Tensors, finite


def kv_names(table: Table, layer: int, which: str) -> list[str]:
    """Returns all names that vLLM accepts for a scale of "q", "k" or "v", the usual one first."""
    attention = table.attention[layer].stored
    if attention.endswith(".attn"):
        suffixes = [f"attn.{which}_scale", f"{which}_scale"]
    else:
        suffixes = [f"{which}_scale", f"attn.{which}_scale"]
    suffixes += [
        f"{which}_proj.{which}_scale",
        f"qkv_proj.{which}_scale",
        f"{which}_proj.output_scale",
        "kv_scale",
    ]
    return [f"{attention}.{suffix}" for suffix in suffixes]


def read_kv(tensors: Tensors, store: Store, quantization: Mapping[str, Any]) -> None:
    """Puts the folder's KV scales into the store, if it has any, as one for each KV head."""
    table = model_of(store).table
    if not any(_stored_name(tensors, table, layer, "k") for layer in table.attention):
        return
    if not _is_for_fp8(quantization):
        raise UserError(
            f"The KV scales in {tensors.source} are not for FP8, and cannot be read. "
            "Use the float model."
        )
    KV.set(store, KvScales(FP8))
    for layer in table.attention:
        for which in "kv":
            store[kv_scale(layer, which)] = _read_scale(tensors, table, layer, which)
        if _stored_name(tensors, table, layer, "q"):
            store[kv_scale(layer, "q")] = _read_scale(tensors, table, layer, "q")


def _stored_name(tensors: Tensors, table: Table, layer: int, which: str) -> str | None:
    return next((name for name in kv_names(table, layer, which) if name in tensors), None)


def _is_for_fp8(quantization: Mapping[str, Any]) -> bool:
    scheme = quantization.get("kv_cache_scheme") or {}
    scheme_is_fp8 = scheme.get("type", "float") == "float" and scheme.get("num_bits", 8) == 8
    algorithm = quantization.get("kv_cache_quant_algo") or "FP8"
    return scheme_is_fp8 and algorithm == "FP8"


def _read_scale(tensors: Tensors, table: Table, layer: int, which: str) -> Entry:
    """Reads a scale that is stored as [1] or [heads, 1, 1], and returns it as [kv_heads]."""
    # One that is missing is refused under its usual name.
    name = _stored_name(tensors, table, layer, which) or kv_names(table, layer, which)[0]
    kv_heads = table.sizes.kv_heads
    heads = table.sizes.heads if which == "q" else kv_heads
    is_per_head = name in tensors and len(tensors.entries[name].shape) == 3
    shape = (heads, 1, 1) if is_per_head else (1,)
    scale = finite(tensors.take(name, shape), name, torch.float32)
    return scale.map(partial(_by_kv_head, heads=heads, kv_heads=kv_heads), shape=[kv_heads])


def _by_kv_head(scales: torch.Tensor, heads: int, kv_heads: int) -> torch.Tensor:
    """Returns, for each KV head, the largest scale of the heads that share it."""
    return scales.flatten().expand(heads).view(kv_heads, -1).amax(1)
