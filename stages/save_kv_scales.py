"""The stage that writes kv_cache_scales.json from the store's KV scales."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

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
    """Writes an FP8 scale for each rank and layer: the largest of that rank's K and V scales."""

    parallel: Parallel = Parallel()
    name: str = kv_scales_file.NAME
    model_type: str | None = None

    def run(self, store: Store, ctx: Context) -> None:
        kv_scales_file.check_name(self.name)
        if self.parallel.embedding:
            raise UserError(f"{self.name} does not depend on parallel.embedding. Leave it out.")
        model = whole_model_of(store)
        spec = model.spec
        sharding = self.parallel.resolve(spec)
        kv = KV.get(store)
        if not kv or kv.grid != FP8:
            raise UserError(f"{self.name} holds FP8 scales. Use kv=fp8.")
        if provenance_of(store).rotation != provenance_of(SOURCE.require(store)).rotation:
            raise UserError(
                f"{self.name} would hold the scales of rotated values. Use quant.rotate=none."
            )
        true_type = model.architecture.model_type
        if self.model_type not in (None, true_type):
            ctx.warn(
                f"The model's type is {true_type}. "
                f"Given {self.model_type}, an engine serves it with scales of 1."
            )
        pairs = [
            (store[kv_scale(layer, "k")], store[kv_scale(layer, "v")])
            for layer in range(spec.layers)
        ]

        def content() -> bytes:
            by_layer = [key.read().maximum(value.read()) for key, value in pairs]  # [KV heads]
            by_rank = []
            for rank in range(sharding.layout.tp):
                heads = sharding.kv_heads(spec, Rank(rank, sharding.layout))
                largest = [float(scales[heads.start : heads.stop].max()) for scales in by_layer]
                by_rank.append(largest)
            return kv_scales_file.as_bytes(self.model_type or true_type, by_rank)

        ctx.save(self.name, Work("tabulate", content, *chain.from_iterable(pairs)))
        announce_kv_file(ctx, ctx.settings.output / self.name, sharding.layout.tp, true_type)
