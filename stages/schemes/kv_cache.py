"""Scales for a quantized KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.spec import Module, kv_scale
from stages.models.statistics import Statistics, statistics
from stages.numerics.grids import FP8, INT8


@dataclass(frozen=True)
class KvCache:
    dtype: Literal["int8", "fp8"] | None = None
    per_rank: bool = False

    def apply(self, store: Store, before: Store, ctx: Context) -> None:
        """Stores a scale for each KV head, from the model `before` quantization."""
        if self.dtype is None:
            return
        grid, spec, observed = INT8 if self.dtype == "int8" else FP8, model_of(store).spec, statistics(before, ctx)

        def scales(layer: int, which: str, found: Statistics) -> torch.Tensor:
            roles = "kv" if grid == INT8 else which  # every engine with an INT8 cache has one scale for both
            peaks = torch.cat([found.absmax("reads", Module(role, layer)).view(spec.kv_heads, -1) for role in roles], 1)
            return (peaks.amax(1) if self.per_rank else peaks.max().expand(spec.kv_heads)).clamp(min=2**-24) / grid.high

        store.facts.update(kv=grid, kv_per_rank=self.per_rank)
        for layer in range(spec.layers):
            for which in "qkv":
                store[kv_scale(layer, which)] = Entry(
                    [spec.kv_heads], torch.float32, partial(scales, layer, which), observed
                )
