"""What all schemes share: their steps, and the choice between rounding and solving.

A scheme is the value of the key `quant`. It gives an encoding to each *set*: the weights that
engines fuse, such as q, k and v, or one weight alone. To *round* is to take each weight's nearest
code. To *solve* is to run GPTQ, with the *parts* that `quant.effort` turns on and `quant.without`
turns off. `numerics/efforts.py` lists them all. This file reads these by name:

- thrift: solve nothing if all the sets are GGUF block types of 8 bits or more.
- guard: damp the Hessian more, the fewer tokens it has seen for each input.
- caution: add a fixed damping, against text that is unlike the samples.
- search: try several scales for each group.
- descent: improve GPTQ's solution by coordinate descent.
- rows: let later rows make up for the errors of earlier ones.
"""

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
    weights_in,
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
        """The rotation that is to come before the scheme."""
        return "none"

    def apply(self, store: Store, ctx: Context, observe: Observe) -> None:
        """Changes the store's weights."""


@dataclass(frozen=True)
class Quantizing(Scheme):
    """A scheme that quantizes. A subclass gives `encodings` and `quantize`."""

    exclude: tuple[str, ...] = ()

    usual_encoding: ClassVar[Encoding] = Encoding(Grid("int", 4), (1, 128))
    """Stands for the scheme where `left_out` asks whether any engine loads its experts."""

    def encodings(self, store: Store, ctx: Context) -> Sets:
        """The encoding that the options give each set, before any is left out."""
        raise NotImplementedError

    def matching(self, store: Store, pattern: str, key: str) -> list[FusedSet]:
        """The keys of `encodings` that a glob names."""
        return matching(model_of(store).table, pattern, key)

    def left_out(self, store: Store) -> dict[str, set[FusedSet]]:
        """The sets that stay as they are whatever the encoding, by reason."""
        excluded = {
            f"quant.exclude {pattern}": set(self.matching(store, pattern, "quant.exclude"))
            for pattern in self.exclude
        }
        model = model_of(store)
        published = published_experts(store)
        kept = {members for members in model.table.fused_sets if members[0] in published}
        unloadable = unloadable_experts(model, self.usual_encoding)
        unloadable = unloadable.difference(kept, *excluded.values())
        return {UNLOADABLE: unloadable, **excluded, KEPT: kept}

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        """The quantized weights of these sets, by name. The store is not changed."""
        raise NotImplementedError

    def apply(self, store: Store, ctx: Context, observe: Observe) -> None:
        self.apply_to(self.chosen(store, ctx), store, ctx, observe)

    def apply_to(self, sets: Sets, store: Store, ctx: Context, observe: Observe) -> None:
        """Puts the quantized weights of these sets into the store, with any static input scales."""
        weights = self.quantize(store.copy(), ctx, sets)
        self._record(store, sets)
        store.update(weights)
        if any(encoding.inputs == "static" for encoding in sets.values()):
            _add_input_scales(store, observe())

    def _record(self, store: Store, sets: Sets) -> None:
        """Records in the provenance how the weights were quantized."""
        record(store, solved=False)

    def chosen(self, store: Store, ctx: Context) -> Sets:
        """The sets that it takes, with their encodings. It records why the others stay float."""
        refuse_rounding_twice(store)
        model = model_of(store)
        table = model.table
        if not table.fused_sets:
            raise UserError(
                f"quantkiln finds no linear layer to quantize in a {model.model_type}. "
                "That is our limit."
            )
        left_out = self.left_out(store)
        excluded = weights_in(left_out)
        wanted = self.encodings(store, ctx)
        sets = {members: wanted[members] for members in wanted if members[0] not in excluded}
        if not sets:
            raise UserError(
                "quant.exclude leaves nothing to quantize. Narrow it, or use quant=none."
            )
        uneven = misfits(sets, ctx)
        # Only `WeightOnly`, `Gptq`, `Gguf` and `Mlx` have rules. `encodings` has applied them, so
        # here they are matched only for the provenance.
        rules = {
            rule.match: self.matching(store, rule.match, "quant.rules")
            for rule in getattr(self, "rules", ())
        }
        taken = {members: encoding for members, encoding in sets.items() if members not in uneven}
        taken |= self._for_drafting(store, taken)
        record_selection(store, rules, left_out, uneven, taken)
        if left_out[UNLOADABLE]:
            # The warning ends: "no engine is known to load them quantized so."
            ctx.warn(
                "This family's experts, which are most of its weights, stay float: "
                f"{UNLOADABLE} so."
            )
        if is_tied(store) and (table.head,) in taken:
            ctx.warn(
                "The head was tied to the embedding. "
                "Quantized, it is stored beside it, so the output grows."
            )
        return taken

    def _for_drafting(self, store: Store, sets: Sets) -> Sets:
        """The drafter's sets that are quantized along with these."""
        return drafting_sets(model_of(store), sets, self.exclude)


@dataclass(frozen=True)
class Solvable(Quantizing):
    """A scheme on whose grid the solver works.

    `damping` is GPTQ's: the share of the Hessian's mean diagonal that is added to the diagonal.
    """

    effort: Effort = "round"
    damping: Positive = 0.01
    without: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        if self.effort == "round" and (self.damping != Solvable.damping or self.without):
            raise UserError(
                "quant.damping and quant.without need the solver. "
                "Leave them out, or raise quant.effort."
            )

    @property
    def moves_weights(self) -> bool:
        """Whether a code may be another than the nearest."""
        return self.effort != "round"

    @property
    def parts(self) -> set[Part]:
        """The parts of the solver's method that the effort and `without` leave on."""
        return parts_of(self.effort, self.without)

    @property
    def uses_desc_act(self) -> bool:
        return False

    def column_orders(self, store: Store) -> Mapping[WeightInfo, Pick]:
        """For each weight whose columns the format reorders, the order that they have in the file.

        Columns that are neighbours in that order must share a scale.
        """
        return {}

    def column_costs(self, store: Store, ctx: Context) -> Mapping[WeightInfo, Entry]:
        """What a squared error costs in each column, for rounded weights where that is known."""
        return {}

    def _to_solve(self, sets: Sets) -> Sets:
        """The sets that go to the solver.

        The solver needs a layer's inputs. So a weight that transformers does not use in a matrix
        product, such as an embedding or a drafter's, can only be rounded.
        """
        if not self.moves_weights:
            return {}
        products = {members: sets[members] for members in sets if members[0].is_solvable}
        if "thrift" in self.parts and all(map(_is_too_fine_to_solve, products.values())):
            return {}
        return products

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        sets, aliases = _as_stored(store, sets)
        solved = self._to_solve(sets)
        others = {members: encoding for members, encoding in sets.items() if members not in solved}
        weights = self._rounded(store, ctx, others)
        if solved:
            solvers = self._solvers(store, solved)
            method = self._method()
            # The only alias there can be is a tied embedding's, which takes the head's solution.
            weights |= solved_weights(store, ctx, solvers, method, is_embedding=bool(aliases))
        for alias, name in aliases.items():
            weights[alias] = weights[name]
        return weights

    def _record(self, store: Store, sets: Sets) -> None:
        as_stored, _ = _as_stored(store, sets)
        if solved := self._to_solve(as_stored):
            samples = SAMPLES.require(store)
            demand = model_of(store).demand_of(solved)
            record(store, solved=True, samples=samples.most, bounded_samples=samples.is_bounded)
            record(store, tokens_per_input=samples.all_tokens / demand.inputs)
        else:
            record(store, solved=False)
        if self.moves_weights:
            # The result is then scored, even if all of it was too fine to solve.
            MEASURED.set(store, True)

    def _rounded(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Entry]:
        """The weights of these sets, each rounded to its nearest codes."""
        orders = self.column_orders(store)
        costs = self.column_costs(store, ctx)
        by_name: dict[str, Entry] = {}
        for members, encoding in sets.items():
            first = members[0]
            # Block types always get searched scales, as in llama-quantize.
            is_searched = self.moves_weights or isinstance(encoding, BlockType)
            rounding = rounding_for(encoding, is_searched)
            to_grid = partial(rounded_for, ctx, rounding=rounding, costs=costs.get(first))
            weights: Sequence[Entry] = [store[member.weight] for member in members]
            is_table = first.layer is None and len(members) == 1
            if is_table and encoding.block[0] == 1:
                # A table (the embedding or the head) is larger than a layer, so it is rounded some
                # rows at a time. No family's layout reorders a table's columns. If the file of
                # export.like does, `Pick` refuses an order that would tear a group apart.
                pieces = to_grid(in_row_blocks(weights[0]))
                weights = [fuse(pieces, first.name)]
            elif order := orders.get(first):
                reordered = to_grid([order.forth(weight) for weight in weights])
                weights = [order.back(weight, weight.shape) for weight in reordered]
            else:
                weights = to_grid(weights)
            for member, weight in zip(members, weights, strict=True):
                by_name[member.weight] = weight
        return by_name

    def _method(self) -> Method:
        """The parts that concern the whole walk. Each field of `Method` is named after one."""
        return Method(**{part.name: part.name in self.parts for part in fields(Method)})

    def _solvers(self, store: Store, sets: Sets) -> dict[FusedSet, Solver]:
        """The solver for each set, with the parts that concern a single solve."""
        parts = self.parts
        orders = self.column_orders(store)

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
            guard = ATTENTION_GUARD if feeds_attention(members) else GUARD
            solver = solver_for(encoding, guard)
            if order := orders.get(members[0]):
                solver = replace(solver, columns=order.order)
            solvers[members] = solver
        return solvers


@dataclass(frozen=True)
class Rotating(Solvable):
    """A scheme that gains from rotation.

    If `rotate` is not set, it is "auto" at effort=best, and "none" at any other.
    """

    rotate: Rotation | None = field(default=None, kw_only=True)

    @property
    def rotation(self) -> Rotation:
        if self.rotate:
            return self.rotate
        return "auto" if self.effort == "best" else "none"


def rounded_for(
    ctx: Context, weights: Sequence[Entry], rounding: Rounding, costs: Entry | None = None
) -> list[Quantized]:
    """Rounds weights lazily, and gives a search for scales its device and its estimates.

    Plain rounding stays on the CPU, so its bytes are the same anywhere.
    """
    if not rounding.search:
        return rounded(weights, rounding)
    sizes = [math.prod(weight.shape) for weight in weights]
    has_vectors = rounding.encoding.grid.width > 1
    cost = Cost(
        gpu_memory=rounding_gpu_bytes(max(sizes), has_vectors, ctx),
        writing_seconds=partial(rounding_seconds, rounding.encoding, sum(sizes), ctx),
    )
    # A device is checked by running a trial on it, which a plan must not do. As a `Work`, the check
    # waits until a weight is pulled, and it carries the rounding's estimates into the plan.
    device = Work("round", lambda: checked(ctx.device), cost=cost)
    return rounded(weights, rounding, device, costs)


def _is_too_fine_to_solve(encoding: Encoding) -> bool:
    return isinstance(encoding, BlockType) and encoding.grid.bits >= THRIFT_BITS


def _as_stored(store: Store, sets: Sets) -> tuple[Sets, dict[str, str]]:
    """The sets as they are quantized, and the weights that are only another's alias.

    An embedding that stays tied is quantized as the head, its more delicate use. Its name then maps
    to the head's.
    """
    table = model_of(store).table
    head = table.head
    embedding = table.embedding
    if not head or not is_tied(store):
        return sets, {}
    if (head,) in sets or (embedding,) not in sets:
        return sets, {}
    as_head: dict[FusedSet, Encoding] = {}
    for members, encoding in sets.items():
        key = (head,) if members == (embedding,) else members
        as_head[key] = encoding
    return as_head, {embedding.weight: head.weight}


def _add_input_scales(store: Store, observed: Work[Statistics]) -> None:
    """Gives each quantized weight a static input scale, which its input set shares."""
    for infos in model_of(store).table.input_sets:
        weights = quantized_among(store, infos)
        if not weights:
            continue
        first = next(iter(weights.values()))
        scale = Entry([1], torch.float32, partial(_input_scale, infos, first.encoding), observed)
        for name, weight in weights.items():
            store[name] = Quantized(weight.encoding, weight.parts | {"input_scale": scale})


def _input_scale(
    infos: list[WeightInfo], encoding: Encoding, statistics: Statistics
) -> torch.Tensor:
    """The scale that puts the largest input of these layers at the end of the grid.

    That is max|input| / grid.high. In NVFP4 it is the inputs' global scale, max|input| / (6 * 448):
    an engine finds an FP8 scale for each 16 inputs as it runs, and multiplies that by this one.
    """
    peaks = [statistics.absmax("input", info.layer or 0, info.name).max() for info in infos]
    peak = torch.stack(peaks).amax(0, keepdim=True)
    scale = usable_peak(peak) / encoding.grid.high
    if encoding.precision == "e4m3":  # NVFP4
        return storable(scale / FP8.high, "float32")
    return storable(scale, encoding.precision)
