"""The quantize stage."""

from dataclasses import dataclass

from pipeline import Context, Stage, Store
from stages.formats.parallel import Parallel
from stages.models.model import whole_model_of
from stages.schemes.kv_cache import KvCache
from stages.schemes.scheme import Scheme


@dataclass(frozen=True)
class Quantize(Stage):
    """With `per_rank`, a layer that is split along its inputs gets scales for each share, as if sharded first."""

    weights: Scheme = Scheme()
    kv: KvCache = KvCache()
    per_rank: Parallel | None = None

    def run(self, store: Store, ctx: Context) -> None:
        spec, before = whole_model_of(store).spec, Store(store, store.facts)
        self.weights.apply(store, ctx, self.per_rank.resolve(spec) if self.per_rank else None)
        self.kv.apply(store, before, ctx)
