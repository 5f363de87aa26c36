"""Scales for each rank's share of a layer, as made by TensorRT-LLM, which shards first."""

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
    """An encoding whose blocks of columns are the shares of tensor-parallel ranks."""

    @staticmethod
    def of(encoding: Encoding, share: int) -> PerRank:
        """The encoding with a scale for each `share` columns of a row."""
        return PerRank(**vars(replace(encoding, block=(1, share))))

    def of_one_block(self) -> Encoding:
        """The encoding within one rank, which has a scale for each row."""
        return Encoding(**vars(replace(self, block=(1, 0))))


def apply_per_rank(
    scheme: Scheme, sharding: Sharding, store: Store, ctx: Context, observe: Observe
) -> None:
    """Applies the scheme as `Scheme.apply` does, with scales for each rank's share."""
    if not isinstance(scheme, Quantizing):
        return
    model = model_of(store)
    chosen = scheme.chosen(store, ctx)
    sets = {
        members: _for_ranks(encoding, model, members[0], sharding)
        for members, encoding in chosen.items()
    }
    scheme.apply_to(sets, store, ctx, observe)


def _for_ranks(encoding: Encoding, model: Model, info: WeightInfo, sharding: Sharding) -> Encoding:
    """A weight's encoding for these ranks.

    Only a layer that has a scale for each row, and is split along its inputs, gets more scales.
    """
    # Weight-only kernels need each rank's share of an MLP padded to whole tiles.
    tile = 1 if encoding.inputs else KERNEL_TILE
    share = sharding.share(model.spec, info.part, Rank(0, sharding.layout), tile)
    splits_inputs = share.axis and share.length != share.total  # axis 1 is the inputs
    if encoding.block != (1, 0) or not splits_inputs:
        return encoding
    return PerRank.of(encoding, share.length)
