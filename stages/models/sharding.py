"""The `parallel` options, and each rank's share of every module."""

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

KERNEL_TILE = (
    64  # kernels for integer weights take each rank's share in tiles of this many channels
)


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Share(NamedTuple):
    axis: int
    start: int
    length: int
    total: int  # of the axis, with the zeros that pad it


@dataclass(frozen=True)
class Sharding:
    layout: Layout
    embedding: Literal["vocab", "hidden"] | None = None

    def layers(self, spec: Spec, rank: Rank) -> range:
        each, spare = divmod(spec.layers, self.layout.pp)
        first = rank.pp * each + min(rank.pp, spare)
        return range(first, first + each + (rank.pp < spare))

    def experts(self, spec: Spec, rank: Rank) -> range:
        count = spec.experts // self.layout.moe_ep
        return range(rank.moe_ep * count, (rank.moe_ep + 1) * count)

    def kv_heads(self, spec: Sizes, rank: Rank) -> range:
        """With more ranks than heads, neighbours hold copies of one."""
        first = rank.tp * spec.kv_heads // self.layout.tp
        return range(first, first + max(1, spec.kv_heads // self.layout.tp))

    def share(self, spec: Spec, role: str, rank: Rank, ffn_multiple: int = 1) -> Share:
        """A dense MLP is padded until each rank's width is a multiple of `ffn_multiple`."""
        shape, parts, index = spec.shape(role), self.layout.tp, rank.tp
        if role in ("k", "v"):
            heads = self.kv_heads(spec, rank)
            return Share(0, heads.start * spec.head_size, len(heads) * spec.head_size, shape[0])
        axis = 0 if role == "head" else SPLIT_AXIS.get(role)
        if role in ("embedding", "positions") and self.embedding:
            axis = 0 if self.embedding == "vocab" else 1
        if axis is None:
            return Share(0, 0, shape[0], shape[0])
        if role in MLP and spec.experts:
            parts, index = self.layout.moe_tp, rank.moe_tp
        total = rounded_up(
            shape[axis], parts * (ffn_multiple if role in MLP and not spec.experts else 1)
        )
        return Share(axis, index * total // parts, total // parts, total)

    def misfit(self, spec: Sizes) -> str | None:
        tp, moe_tp, moe_ep = self.layout.tp, self.layout.moe_tp, self.layout.moe_ep
        rules = [
            (spec.heads % tp, f"{spec.heads} attention heads"),
            (spec.kv_heads % tp and tp % spec.kv_heads, f"{spec.kv_heads} KV heads"),
            (spec.experts % moe_ep, f"{spec.experts} experts"),
            (spec.ffn % moe_tp, f"an MLP of width {spec.ffn}"),
            (
                self.embedding == "hidden" and spec.hidden % tp,
                f"an embedding of width {spec.hidden}",
            ),
        ]
        return next((what for broken, what in rules if broken), None)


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
        """`inherited` is the layout of rank files that were loaded. `misfit` adds a format's own rules."""
        sharding = self._sharding(spec, inherited)
        layout = sharding.layout
        if layout.pp > spec.layers:
            raise UserError(
                f"parallel.pp={layout.pp} cannot split {spec.layers} layers. Use pp {spec.layers} or less."
            )
        if not (problem := sharding.misfit(spec) or misfit(sharding)):
            return sharding

        def fitting(key: str, others: Parallel) -> list[int]:
            sizes = []
            for size in range(1, spec.heads + 1):
                with suppress(UserError):
                    other = replace(others, **{key: size})._sharding(spec, None)  # type: ignore[arg-type]
                    sizes += [] if other.misfit(spec) or misfit(other) else [size]
            return sizes

        advice = []
        if tps := fitting("tp", Parallel(embedding=self.embedding)):
            advice.append(f"tp {listed(tps, limit=20)}")
        if eps := fitting("moe_ep", Parallel(layout.tp, embedding=self.embedding)):
            advice.append(f"moe_ep {listed(eps, limit=20)} at tp {layout.tp}")
        experts = (
            f" with moe_tp={layout.moe_tp} and moe_ep={layout.moe_ep}" if layout.moe_ep > 1 else ""
        )
        allows = (
            f"This model allows {', or '.join(advice)}."
            if advice
            else "No tp fits: choose another quant."
        )
        raise UserError(f"parallel.tp={layout.tp}{experts} cannot split {problem}. {allows}")

    def _sharding(self, spec: Sizes, inherited: Sharding | None) -> Sharding:
        if inherited and not (
            self.tp or (self.moe_tp and self.moe_ep)
        ):  # what is not given stays as it was
            old, embedding = inherited.layout, self.embedding or inherited.embedding
            experts = self.moe_ep or (None if self.moe_tp else old.moe_ep)
            return Parallel(old.tp, self.pp or old.pp, self.moe_tp, experts, embedding)._sharding(
                spec, None
            )
        tp = self.tp or (self.moe_tp or 1) * (self.moe_ep or 1)
        moe_ep = self.moe_ep or max(1, tp // (self.moe_tp or tp))
        moe_tp = self.moe_tp or max(1, tp // moe_ep)
        if moe_tp * moe_ep != tp:
            divisors = listed(
                (size for size in range(1, min(tp, 1024) + 1) if tp % size == 0), limit=20
            )
            raise UserError(
                f"parallel.moe_tp times parallel.moe_ep must be parallel.tp={tp}. Set one, to {divisors}."
            )
        if moe_ep > 1 and not spec.experts:
            raise UserError(
                "This model has no experts. Leave parallel.moe_tp and parallel.moe_ep out."
            )
        layout = Layout(tp, self.pp or 1, moe_tp, moe_ep)
        kept = inherited.embedding if inherited and inherited.layout == layout else None
        return Sharding(layout, self.embedding or kept)


def rank_shape(info: WeightInfo, sizes: Sizes, layout: Layout) -> tuple[int, ...]:
    """One rank's share of a linear layer, where an engine splits the checkpoint itself."""
    ranks = layout.moe_tp if info.kind == "expert" else layout.tp
    if info.part in ("k", "v"):  # with more ranks than heads, neighbours hold copies of one
        ranks = min(ranks, sizes.kv_heads)
    return tuple(
        -(-length // ranks) if axis == SPLIT_AXIS.get(info.part) else length
        for axis, length in enumerate(info.shape)
    )
