"""Scales for a quantized KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.kv_scales import KV, KvScales, kv_scale
from stages.models.model import model_of
from stages.numerics.grids import FP8, INT8
from stages.passes.statistics import Statistics, usable_peak
from stages.schemes.scheme import Observe


@dataclass(frozen=True)
class KvCache:
    """The `kv` options."""

    dtype: Literal["int8", "fp8"] | None = None
    per_rank: bool = False

    def apply(self, store: Store, observe: Observe) -> None:
        """Stores a scale for each KV head of each layer that caches keys and values.

        A scale is the largest magnitude that was seen, over the grid's highest level. q, k and v
        each get one. With `per_rank` it is taken for each KV head, so that a rank's can be derived
        from its heads'. Otherwise it is taken over the layer, and repeated for each head.
        """
        if self.dtype is None:
            return
        model = model_of(store)
        grid = INT8 if self.dtype == "int8" else FP8
        if not model.table.attention:
            raise UserError(
                f"quantkiln finds no plain KV cache in a {model.model_type}: "
                "it has no scales for latent or linear attention. Use kv=none."
            )
        heads = model.spec.kv_heads if self.per_rank else model.table.sizes.kv_heads
        observed = observe()

        def scales(layer: int, which: str, statistics: Statistics) -> torch.Tensor:
            # Every engine with an INT8 cache has one scale for both keys and values.
            kinds = ["k", "v"] if grid == INT8 else [which]
            shares = heads if self.per_rank else 1
            by_kind = [statistics.absmax("reads", layer, kind).view(shares, -1) for kind in kinds]
            peaks = torch.cat(by_kind, 1).amax(1)  # [shares]
            return usable_peak(peaks.expand(heads)) / grid.high

        KV.set(store, KvScales(grid, self.per_rank))
        for layer in model.table.attention:
            for which in "qkv":
                compute = partial(scales, layer, which)
                store[kv_scale(layer, which)] = Entry([heads], torch.float32, compute, observed)
