"""What all schemes share: their steps, and the choice between rounding and solving."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from typing import ClassVar

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.store import Store
from pipeline.work import Cost, Work
from stages.data.samples import MEASURED, SAMPLES
from stages.models.fused_scales import quantized_among
from stages.models.model import is_tied, model_of, published_experts, refuse_rounding_twice
from stages.models.provenance import record
from stages.models.table import FusedSet, WeightInfo
from stages.numerics.block_rounding import rounding_for
from stages.numerics.block_types import BlockType
from stages.numerics.descent import Descent
from stages.numerics.device_check import checked
from stages.numerics.efforts import THRIFT_BITS, Effort, Part, parts_of
from stages.numerics.gptq import Solver
from stages.numerics.grids import FP8, Encoding, Grid
from stages.numerics.hessian import ATTENTION_GUARD, CAUTION, GUARD, Damping
from stages.numerics.lazy_rounding import rounded
from stages.numerics.quantized import Quantized, fuse
from stages.numerics.rounding import Rounding, storable
from stages.passes.duration import rounding_seconds
from stages.passes.first_tokens import feeds_attention
from stages.passes.footprint import rounding_gpu_bytes
from stages.passes.method import Method
from stages.passes.statistics import Statistics, usable_peak
from stages.schemes.drafting import drafting_sets
from stages.schemes.selection import (
    KEPT,
    UNLOADABLE,
    Sets,
    matching,
    misfits,
    record_selection,
    unloadable_experts,
)
from stages.schemes.solved_weights import solved_weights
from stages.sources.weights import in_row_blocks
from stages.targets.transforms import Pick
from stages.transforms.rotation import Rotation

Observe = Callable[[], Work[Statistics]]
"""Asks for the statistics of the model as it was before quantization."""


@dataclass(frozen=True)
class Scheme:
    """Leaves the weights as they are."""

    @property
    def rotation(self) -> Rotation:
        """That is to come before it."""
        return "none"

    def apply(self, store: Store, ctx: Context, observe: Observe) -> None:
        """Changes the store's weights."""


@dataclass(frozen=True)
class Quantizing(Scheme):
    exclude: tuple[str, ...] = ()

    usual_encoding: ClassVar[Encoding] = Encoding(Grid("int", 4), (1, 128))

    def encodings(self, store: Store, ctx: Context) -> Sets:
        raise NotImplementedError

    def matching(self, store: Store, pattern: str, key: str) -> list[FusedSet]:
        """The keys of `encodings` that a glob names."""
        return matching(model_of(store).table, pattern, key)

    def left_out(self, store: Store) -> dict[str, set[FusedSet]]:
        """What stays float whatever the encoding, by reason."""
        excluded = {
            f"quant.exclude {each}": {*self.matching(store, each, "quant.exclude")}
            for each in self.exclude
        }
        model, published = model_of(store), published_experts(store)
        kept = {members for members in model.table.fused_sets if members[0] in published}
        return (
            {
                UNLOADABLE: unloadable_experts(model, self.usual_encoding).difference(
                    kept, *excluded.values()
                )
            }
            | excluded
            | {KEPT: kept}
        )

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        raise NotImplementedError

    def apply(self, store: Store, ctx: Context, observe: Observe) -> None:
        self.apply_to(self.chosen(store, ctx), store, ctx, observe)

    def apply_to(self, sets: Sets, store: Store, ctx: Context, observe: Observe) -> None:
        weights = self.quantize(store.copy(), ctx, sets)
        self._record(store, sets)
        store.update(weights)
        if any(encoding.inputs == "static" for encoding in sets.values()):
            _add_input_scales(store, observe())

    def _record(self, store: Store, sets: Sets) -> None:
        record(store, solved=False)

    def chosen(self, store: Store, ctx: Context) -> Sets:
        """The layers that it takes, each with its encoding. Why the others stay float is recorded."""
        refuse_rounding_twice(store)
        model, table = model_of(store), model_of(store).table
        if not table.fused_sets:
            raise UserError(
                f"quantkiln finds no linear layer to quantize in a {model.model_type}. That is our limit."
            )
        left_out = self.left_out(store)
        excluded = {info for each in left_out.values() for members in each for info in members}
        sets = {
            members: each
            for members, each in self.encodings(store, ctx).items()
            if members[0] not in excluded
        }
        if not sets:
            raise UserError(
                "quant.exclude leaves nothing to quantize. Narrow it, or use quant=none."
            )
        uneven = misfits(sets, ctx)
        rules = {
            rule.match: self.matching(store, rule.match, "quant.rules")
            for rule in getattr(self, "rules", ())
        }
        taken = {members: each for members, each in sets.items() if members not in uneven}
        taken |= self._for_drafting(store, taken)
        record_selection(store, rules, left_out, uneven, taken)
        if left_out[UNLOADABLE]:
            ctx.warn(
                f"This family's experts, which are most of its weights, stay float: {UNLOADABLE} so."
            )
        if is_tied(store) and (table.head,) in sets:
            ctx.warn(
                "The head was tied to the embedding. Quantized, it is stored beside it, so the output grows."
            )
        return taken

    def _for_drafting(self, store: Store, sets: Sets) -> Sets:
        return drafting_sets(model_of(store), sets, self.exclude)


@dataclass(frozen=True)
class Solvable(Quantizing):
    """A scheme on whose grid the solver works."""

    effort: Effort = "round"
    damping: Positive = 0.01
    without: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        if self.effort == "round" and (self.damping != Solvable.damping or self.without):
            raise UserError(
                "quant.damping and quant.without need the solver. Leave them out, or raise quant.effort."
            )

    @property
    def moves_weights(self) -> bool:
        """Whether a code may be another than the nearest."""
        return self.effort != "round"

    @property
    def parts(self) -> set[Part]:
        return parts_of(self.effort, self.without)

    @property
    def uses_desc_act(self) -> bool:
        return False

    def column_orders(self, store: Store) -> Mapping[WeightInfo, Pick]:
        """For the weights whose groups are to be made of columns in another order."""
        return {}

    def column_costs(self, store: Store, ctx: Context) -> Mapping[WeightInfo, Entry]:
        """For the weights that are rounded, where it is known: what a squared error costs in each column."""
        return {}

    def _to_solve(self, sets: Sets) -> Sets:
        """What is no product within the model that transformers runs, such as an embedding, can only be rounded."""
        products = {members: each for members, each in sets.items() if members[0].is_solvable}
        is_too_fine = all(
            isinstance(each, BlockType) and each.grid.bits >= THRIFT_BITS
            for each in products.values()
        )
        if not self.moves_weights or ("thrift" in self.parts and is_too_fine):
            return {}
        return products

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        sets, aliases = _as_stored(store, sets)
        solved = self._to_solve(sets)
        others = {members: encoding for members, encoding in sets.items() if members not in solved}
        weights = self._rounded(store, ctx, others)
        if solved:
            weights |= solved_weights(
                store, ctx, self._solvers(store, solved), self._method(), bool(aliases)
            )
        return weights | {name: weights[same] for name, same in aliases.items()}

    def _record(self, store: Store, sets: Sets) -> None:
        as_stored, _ = _as_stored(store, sets)
        if solved := self._to_solve(as_stored):
            samples, demand = SAMPLES.require(store), model_of(store).demand_of(solved)
            record(store, solved=True, samples=samples.most, bounded_samples=samples.is_bounded)
            record(store, tokens_per_input=samples.all_tokens / demand.inputs)
        else:
            record(store, solved=False)
        if (
            self.moves_weights
        ):  # so that the result is scored, even if all of it was too fine to solve
            MEASURED.set(store, True)

    def _rounded(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Entry]:
        """Block types always get searched scales, as in llama-quantize."""
        orders, costs = self.column_orders(store), self.column_costs(store, ctx)
        found: dict[str, Entry] = {}
        for members, encoding in sets.items():
            first = members[0]
            rounding = rounding_for(encoding, self.moves_weights or isinstance(encoding, BlockType))
            to_grid = partial(rounded_for, ctx, rounding=rounding, costs=costs.get(first))
            weights: Sequence[Entry] = [store[member.weight] for member in members]
            if (
                first.layer is None and len(members) == encoding.block[0] == 1
            ):  # a table is larger than a layer
                weights = [fuse(to_grid(in_row_blocks(weights[0])), first.name)]
            elif order := orders.get(first):
                reordered = to_grid([order.forth(weight) for weight in weights])
                weights = [order.back(weight, weight.shape) for weight in reordered]
            else:
                weights = to_grid(weights)
            found |= {
                member.weight: weight for member, weight in zip(members, weights, strict=True)
            }
        return found

    def _method(self) -> Method:
        return Method(**{part.name: part.name in self.parts for part in fields(Method)})

    def _solvers(self, store: Store, sets: Sets) -> dict[FusedSet, Solver]:
        parts, orders = self.parts, self.column_orders(store)

        @cache
        def solver_for(encoding: Encoding, guard: float) -> Solver:
            damping = Damping(
                self.damping,
                guard if "guard" in parts else 0.0,
                CAUTION if "caution" in parts else 0.0,
            )
            return Solver(
                rounding_for(encoding, "search" in parts),
                damping,
                desc_act=self.uses_desc_act,
                descent="descent" in parts and Descent.suits(encoding),
                rows="rows" in parts,
            )

        solvers = {}
        for members, encoding in sets.items():
            solver = solver_for(encoding, ATTENTION_GUARD if feeds_attention(members) else GUARD)
            order = orders.get(members[0])
            solvers[members] = replace(solver, columns=order.order) if order else solver
        return solvers


@dataclass(frozen=True)
class Rotating(Solvable):
    """A scheme that gains from rotation. Without `rotate`, the best effort takes whichever is free."""

    rotate: Rotation | None = field(default=None, kw_only=True)

    @property
    def rotation(self) -> Rotation:
        return self.rotate or ("auto" if self.effort == "best" else "none")


def rounded_for(
    ctx: Context, weights: Sequence[Entry], rounding: Rounding, costs: Entry | None = None
) -> list[Quantized]:
    """A search for scales runs on the device. Plain rounding stays on the CPU, so its bytes are the same anywhere."""
    if not rounding.search:
        return rounded(weights, rounding)
    sizes = [math.prod(weight.shape) for weight in weights]
    cost = Cost(
        gpu_memory=rounding_gpu_bytes(max(sizes), rounding.encoding.grid.width > 1, ctx),
        writing_seconds=partial(rounding_seconds, rounding.encoding, sum(sizes), ctx),
    )
    return rounded(weights, rounding, Work("round", lambda: checked(ctx.device), cost=cost), costs)


def _as_stored(store: Store, sets: Sets) -> tuple[Sets, dict[str, str]]:
    """An embedding that stays tied is quantized as the head, its more delicate use. Also gives that alias, if any."""
    head, embedding = model_of(store).table.head, model_of(store).table.embedding
    if not (head and is_tied(store)) or (head,) in sets or (embedding,) not in sets:
        return sets, {}
    as_head: Sets = {
        (head,) if members == (embedding,) else members: each for members, each in sets.items()
    }
    return as_head, {embedding.weight: head.weight}


def _add_input_scales(store: Store, observed: Work[Statistics]) -> None:
    def scale_of(infos: list[WeightInfo], encoding: Encoding) -> Entry:
        def compute(found: Statistics) -> torch.Tensor:
            peaks = [found.absmax("input", info.layer or 0, info.name).max() for info in infos]
            scale = usable_peak(torch.stack(peaks).amax(0, True)) / encoding.grid.high
            if encoding.precision == "e4m3":
                return storable(scale / FP8.high, "float32")
            return storable(scale, encoding.precision)

        return Entry([1], torch.float32, compute, observed)

    for infos in model_of(store).table.input_sets:
        if weights := quantized_among(store, infos):
            scale = scale_of(infos, next(iter(weights.values())).encoding)
            store |= {
                name: Quantized(w.encoding, w.parts | {"input_scale": scale})
                for name, w in weights.items()
            }
