"""The `parallel` options, and each rank's share of every module.

tp and pp are the sizes of tensor and pipeline parallelism. In a mixture of experts, the tp ranks
share the experts in two ways: they are dealt out to moe_ep groups, and each expert is sliced over
moe_tp ranks. So moe_tp times moe_ep is tp, and in a dense model moe_tp is tp.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pipeline.errors import UserError, listed
from pipeline.options import Count
from pipeline.ranks import Layout, Rank
from pipeline.store import Fact
from stages.models.fusion import SPLIT_AXIS
from stages.models.spec import MLP, Spec
from stages.models.table import Sizes, WeightInfo

# Kernels for integer weights take each rank's share in tiles of this many channels.
KERNEL_TILE = 64
_LARGEST_ADVISED = 1024  # of the sizes that an error suggests


def rounded_up(count: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


class Share(NamedTuple):
    """The part of a weight that one rank holds: a range along one axis."""

    axis: int
    start: int
    length: int
    total: int  # of the axis, with the zeros that pad it


@dataclass(frozen=True)
class Sharding:
    """How a model is split over ranks: their layout, and along what the embedding is split."""

    layout: Layout
    embedding: Literal["vocab", "hidden"] | None = None  # None: it is not split

    def layers(self, spec: Spec, rank: Rank) -> range:
        """The layers of a rank's pipeline stage. The first stages take one spare layer each."""
        per_stage, spare = divmod(spec.layers, self.layout.pp)
        first = rank.pp * per_stage + min(rank.pp, spare)
        count = per_stage + 1 if rank.pp < spare else per_stage
        return range(first, first + count)

    def experts(self, spec: Spec, rank: Rank) -> range:
        count = spec.experts // self.layout.moe_ep
        return range(rank.moe_ep * count, (rank.moe_ep + 1) * count)

    def kv_heads(self, spec: Sizes, rank: Rank) -> range:
        """A rank's KV heads. With more ranks than heads, neighbours hold copies of one."""
        first = rank.tp * spec.kv_heads // self.layout.tp
        return range(first, first + max(1, spec.kv_heads // self.layout.tp))

    def share(self, spec: Spec, role: str, rank: Rank, ffn_multiple: int = 1) -> Share:
        """A rank's share of the weight with that role.

        A dense MLP is padded until each rank's width is a multiple of `ffn_multiple`.
        """
        shape = spec.shape(role)
        if role in ("k", "v"):
            heads = self.kv_heads(spec, rank)
            return Share(0, heads.start * spec.head_size, len(heads) * spec.head_size, shape[0])
        axis = self._split_axis(role)
        if axis is None:
            return Share(0, 0, shape[0], shape[0])
        ranks = self.layout.tp
        index = rank.tp
        multiple = 1
        if role in MLP and spec.experts:
            ranks = self.layout.moe_tp
            index = rank.moe_tp
        elif role in MLP:
            multiple = ffn_multiple
        total = rounded_up(shape[axis], ranks * multiple)
        return Share(axis, start=index * total // ranks, length=total // ranks, total=total)

    def _split_axis(self, role: str) -> int | None:
        """The axis along which a role's weight is split, or None if each rank has all of it."""
        if role == "head":
            return 0
        if role in ("embedding", "positions") and self.embedding:
            return 0 if self.embedding == "vocab" else 1
        return SPLIT_AXIS.get(role)

    def misfit(self, spec: Sizes) -> str | None:
        """Names the first thing in the model that this layout cannot split, if there is one."""
        tp = self.layout.tp
        if spec.heads % tp:
            return f"{spec.heads} attention heads"
        if spec.kv_heads % tp and tp % spec.kv_heads:
            return f"{spec.kv_heads} KV heads"
        if spec.experts % self.layout.moe_ep:
            return f"{spec.experts} experts"
        if spec.ffn % self.layout.moe_tp:
            return f"an MLP of width {spec.ffn}"
        if self.embedding == "hidden" and spec.hidden % tp:
            return f"an embedding of width {spec.hidden}"
        return None


SOURCE_SHARDING = Fact[Sharding]("source_sharding", "load")  # of rank files that were loaded


@dataclass(frozen=True)
class Parallel:
    """The `parallel` options."""

    tp: Count | None = None
    pp: Count | None = None
    moe_tp: Count | None = None
    moe_ep: Count | None = None
    embedding: Literal["vocab", "hidden"] | None = None

    def resolve(
        self,
        spec: Sizes,
        inherited: Sharding | None = None,
        misfit: Callable[[Sharding], str | None] = lambda _: None,
    ) -> Sharding:
        """Makes the sharding that the options ask for, or refuses it and says which would fit.

        `inherited` is the layout of rank files that were loaded. `misfit` adds a format's own
        rules: it returns None for a sharding that fits, or else words that follow "cannot split".
        """
        sharding = self._sharding(spec, inherited)
        layout = sharding.layout
        if layout.pp > spec.layers:
            raise UserError(
                f"parallel.pp={layout.pp} cannot split {spec.layers} layers. "
                f"Use pp {spec.layers} or less."
            )
        problem = sharding.misfit(spec) or misfit(sharding)
        if not problem:
            return sharding
        asked = f"parallel.tp={layout.tp}"
        if layout.moe_ep > 1:
            asked += f" with moe_tp={layout.moe_tp} and moe_ep={layout.moe_ep}"
        raise UserError(f"{asked} cannot split {problem}. {self._advice(spec, layout.tp, misfit)}")

    def _advice(self, spec: Sizes, tp: int, misfit: Callable[[Sharding], str | None]) -> str:
        """Says which values of tp fit the model, and which of moe_ep do at the given `tp`."""

        def fits(options: Parallel) -> bool:
            with suppress(UserError):
                sharding = options._sharding(spec, None)
                return not (sharding.misfit(spec) or misfit(sharding))
            return False

        sizes = range(1, spec.heads + 1)
        bare = Parallel(embedding=self.embedding)
        fitting_tps = [size for size in sizes if fits(replace(bare, tp=size))]
        fitting_eps = [size for size in sizes if fits(replace(bare, tp=tp, moe_ep=size))]
        choices = []
        if fitting_tps:
            choices.append(f"tp {listed(fitting_tps, limit=20)}")
        if fitting_eps:
            choices.append(f"moe_ep {listed(fitting_eps, limit=20)} at tp {tp}")
        if not choices:
            return "No tp fits: choose another quant."
        return f"This model allows {', or '.join(choices)}."

    def _completed_from(self, inherited: Sharding) -> Parallel:
        """These options, in which what is not given stays as it was."""
        old = inherited.layout
        moe_ep = self.moe_ep
        if not moe_ep and not self.moe_tp:
            moe_ep = old.moe_ep
        return Parallel(
            tp=old.tp,
            pp=self.pp or old.pp,
            moe_tp=self.moe_tp,
            moe_ep=moe_ep,
            embedding=self.embedding or inherited.embedding,
        )

    def _sharding(self, spec: Sizes, inherited: Sharding | None) -> Sharding:
        """Works out the sizes that are not given, such that moe_tp times moe_ep is tp."""
        gives_tp = self.tp or (self.moe_tp and self.moe_ep)
        if inherited and not gives_tp:
            return self._completed_from(inherited)._sharding(spec, None)
        tp = self.tp or (self.moe_tp or 1) * (self.moe_ep or 1)
        moe_ep = self.moe_ep or max(1, tp // (self.moe_tp or tp))
        moe_tp = self.moe_tp or max(1, tp // moe_ep)
        if moe_tp * moe_ep != tp:
            sizes = range(1, min(tp, _LARGEST_ADVISED) + 1)
            divisors = listed((size for size in sizes if tp % size == 0), limit=20)
            raise UserError(
                f"parallel.moe_tp times parallel.moe_ep must be parallel.tp={tp}. "
                f"Set one, to {divisors}."
            )
        if moe_ep > 1 and not spec.experts:
            raise UserError(
                "This model has no experts. Leave parallel.moe_tp and parallel.moe_ep out."
            )
        layout = Layout(tp, self.pp or 1, moe_tp, moe_ep)
        embedding = self.embedding
        if not embedding and inherited and inherited.layout == layout:
            embedding = inherited.embedding
        return Sharding(layout, embedding)


def rank_shape(info: WeightInfo, sizes: Sizes, layout: Layout) -> tuple[int, ...]:
    """One rank's share of a linear layer, where an engine splits the checkpoint itself."""
    ranks = layout.moe_tp if info.kind == "expert" else layout.tp
    if info.part in ("k", "v"):  # with more ranks than heads, neighbours hold copies of one
        ranks = min(ranks, sizes.kv_heads)
    shape = []
    for axis, length in enumerate(info.shape):
        is_split = axis == SPLIT_AXIS.get(info.part)
        shape.append(rounded_up(length, ranks) // ranks if is_split else length)
    return tuple(shape)
