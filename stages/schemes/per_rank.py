"""Scales for each rank's share of a layer, as TensorRT-LLM's converters make them, which shard first."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pipeline.context import Context
from pipeline.ranks import Rank
from pipeline.store import Store
from stages.models.model import Model, model_of
from stages.models.sharding import KERNEL_TILE, Sharding
from stages.models.table import WeightInfo
from stages.numerics.grids import Encoding
from stages.schemes.scheme import Observe, Quantizing, Scheme


@dataclass(frozen=True)
class PerRank(Encoding):
    """Its blocks of columns are the shares of tensor-parallel ranks."""

    @staticmethod
    def of(encoding: Encoding, share: int) -> PerRank:
        return PerRank(**vars(replace(encoding, block=(1, share))))

    def of_one_block(self) -> Encoding:
        """Within a rank, there is a scale for each row."""
        return Encoding(**vars(replace(self, block=(1, 0))))


def apply_per_rank(
    scheme: Scheme, sharding: Sharding, store: Store, ctx: Context, observe: Observe
) -> None:
    if not isinstance(scheme, Quantizing):
        return
    model, chosen = model_of(store), scheme.chosen(store, ctx)
    sets = {
        members: _for_ranks(encoding, model, members[0], sharding)
        for members, encoding in chosen.items()
    }
    scheme.apply_to(sets, store, ctx, observe)


def _for_ranks(encoding: Encoding, model: Model, info: WeightInfo, sharding: Sharding) -> Encoding:
    """Only a layer that is split along its inputs gets more scales."""
    share = sharding.share(
        model.spec, info.part, Rank(0, sharding.layout), 1 if encoding.inputs else KERNEL_TILE
    )
    if encoding.block != (1, 0) or not share.axis or share.length == share.total:
        return encoding
    return PerRank.of(encoding, share.length)
