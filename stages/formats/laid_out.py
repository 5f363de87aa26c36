"""The base of the formats that lay a model out by its family, and not as transformers does."""

from __future__ import annotations

from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.ranks import Layout
from pipeline.store import Store
from stages.formats.format import Format, refuse_bidirectional
from stages.models.kv_scales import KV
from stages.models.model import MODEL, Model
from stages.models.sharding import Parallel


class LaidOutFormat(Format):
    kv_flag: ClassVar[str]  # the flag with which its engine quantizes the KV cache itself

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        if parallel.embedding or self.sharding(store, parallel).layout != Layout():
            raise UserError(
                f"With export={self.name}, the engine splits the model itself. Leave parallel out."
            )

    def check(self, store: Store) -> None:
        super().check(store)
        refuse_bidirectional(store, self)
        if KV.get(store):
            raise UserError(
                f"export={self.name} cannot hold KV scales. Use kv=none, and {self.kv_flag}."
            )


def as_store(weights: dict[str, Any], model: Model) -> Store:
    """Makes a store of the weights that were read, and adds a tied head, which files lack."""
    store = Store(weights)
    table = model.table
    if table.tied and table.head:
        store[table.head.weight] = store[table.embedding.weight]
    MODEL.set(store, model)
    return store
