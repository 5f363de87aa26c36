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

    Only TensorRT-LLM's rank files are split here. In any other format the engine splits the weights
    as it loads them, so the store stays whole, and is only checked against `parallel`.
    """

    format: Format
    parallel: Parallel = Parallel()

    def ranks(self, store: Store, ctx: Context) -> Sequence[Rank]:
        """The ranks that each get a file, or none if the format is written whole.

        The planner calls this first, on the whole store. With ranks, it then runs this stage and
        all after it once for each, with `ctx.rank` set. A store that the format cannot hold is
        refused here, before it is split.
        """
        check_held(self.format, store)
        return self.format.ranks(store, self.parallel)

    def run(self, store: Store, ctx: Context) -> None:
        self.format.shard(store, ctx, self.parallel)
