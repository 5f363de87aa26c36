"""The shard stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline import Context, Stage, Store
from pipeline.ranks import Rank
from stages.formats.format import Format
from stages.formats.writing import check_held
from stages.models.sharding import Parallel


@dataclass(frozen=True)
class Shard(Stage):
    """Leaves each rank its share of the store.

    A format that the engine splits itself is only checked.
    """

    format: Format
    parallel: Parallel = Parallel()

    def ranks(self, store: Store, ctx: Context) -> Sequence[Rank]:
        check_held(self.format, store)
        return self.format.ranks(store, self.parallel)

    def run(self, store: Store, ctx: Context) -> None:
        self.format.shard(store, ctx, self.parallel)
