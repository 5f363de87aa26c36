"""The framework: a graph of stages over a lazy tensor store.

What this file exports is public; the rest is internal.
"""

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.ranks import Rank
from pipeline.stage import Stage
from pipeline.store import Fact, Store
from pipeline.work import Cost

__all__ = ["Context", "Cost", "Entry", "Fact", "Rank", "Stage", "Store", "UserError"]
