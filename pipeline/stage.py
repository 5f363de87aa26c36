"""What a stage is."""

from collections.abc import Sequence

from pipeline.context import Context
from pipeline.ranks import Rank
from pipeline.store import Store


class Stage:
    """One step of a recipe.

    Its options are its typed constructor arguments; a dataclass is the short way.

    `run` describes work and does none: it replaces entries of the store by lazy ones, or names
    files to write. That is why `plan` can run every stage without weights, and why memory follows
    the tensor in hand.
    """

    def run(self, store: Store, ctx: Context) -> None:
        raise NotImplementedError

    def ranks(self, store: Store, ctx: Context) -> Sequence[Rank]:
        """Returns the ranks to split the work among, or none.

        With ranks, this stage and all after it run once for each, with `ctx.rank` set.
        """
        return ()
