"""The stage that writes kv_cache_scales.json from the store's KV scales."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import Context, Stage, Store, UserError
from pipeline.ranks import Rank
from pipeline.work import Work
from stages.engines.sglang import announce_kv_file
from stages.formats import kv_scales_file
from stages.models.kv_scales import KV, kv_scale
from stages.models.model import SOURCE, whole_model_of
from stages.models.provenance import provenance_of
from stages.models.sharding import Parallel
from stages.numerics.grids import FP8


@dataclass(frozen=True)
class SaveKvScales(Stage):
    parallel: Parallel = Parallel()
    name: str = kv_scales_file.NAME
    model_type: str | None = None

    def run(self, store: Store, ctx: Context) -> None:
        kv_scales_file.check_name(self.name)
        if self.parallel.embedding:
            raise UserError(f"{self.name} does not depend on parallel.embedding. Leave it out.")
        model = whole_model_of(store)
        spec, sharding = model.spec, self.parallel.resolve(model.spec)
        if not (kv := KV.get(store)) or kv.grid != FP8:
            raise UserError(f"{self.name} holds FP8 scales. Use kv=fp8.")
        if provenance_of(store).rotation != provenance_of(SOURCE.require(store)).rotation:
            raise UserError(
                f"{self.name} would hold the scales of rotated values. Use quant.rotate=none."
            )
        own_type = model.architecture.model_type
        if self.model_type not in (None, own_type):
            ctx.warn(
                f"The model's type is {own_type}. Given {self.model_type}, an engine serves it with scales of 1."
            )
        layers = [[store[kv_scale(layer, which)] for which in "kv"] for layer in range(spec.layers)]

        def content() -> bytes:
            heads = [k.read().maximum(v.read()) for k, v in layers]
            ranks = [
                sharding.kv_heads(spec, Rank(rank, sharding.layout))
                for rank in range(sharding.layout.tp)
            ]
            scales = [
                [float(layer[mine.start : mine.stop].max()) for layer in heads] for mine in ranks
            ]
            return kv_scales_file.as_bytes(self.model_type or own_type, scales)

        ctx.save(
            self.name, Work("tabulate", content, *(scale for pair in layers for scale in pair))
        )
        announce_kv_file(ctx, ctx.settings.output / self.name, sharding.layout.tp, own_type)
