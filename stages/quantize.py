"""The quantize stage."""

from dataclasses import dataclass
from functools import cache

from pipeline import Context, Stage, Store
from stages.models.model import whole_model_of
from stages.models.sharding import Parallel
from stages.passes.statistics import Peaks
from stages.schemes.kv_cache import KvCache
from stages.schemes.per_rank import apply_per_rank
from stages.schemes.scheme import Scheme
from stages.schemes.solved_weights import FLOAT_MODEL, FloatModel
from stages.transforms.rotation import rotate


@dataclass(frozen=True)
class Quantize(Stage):
    """Quantizes the weights by a scheme, and adds the scales of a quantized KV cache.

    With `per_rank`, a layer that is split along its inputs gets scales for each share, as if
    sharded first.
    """

    weights: Scheme = Scheme()
    kv: KvCache = KvCache()
    per_rank: Parallel | None = None

    def run(self, store: Store, ctx: Context) -> None:
        FLOAT_MODEL.set(store, FloatModel(store.copy(), ctx))
        if self.weights.rotation != "none":
            ctx = rotate(store, ctx, self.weights.rotation)
        model = whole_model_of(store)
        unquantized = store.copy()
        # The statistics are planned only if the weights or the KV cache ask for them, and once.
        peaks = Peaks(attention=self.kv.dtype is not None)
        observe = cache(lambda: peaks.plan(unquantized, ctx))
        if self.per_rank:
            apply_per_rank(self.weights, self.per_rank.resolve(model.spec), store, ctx, observe)
        else:
            self.weights.apply(store, ctx, observe)
        self.kv.apply(store, observe)
