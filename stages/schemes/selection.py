"""Which layers a scheme takes, and the record of those that stay float."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from pipeline.context import Context
from pipeline.errors import UserError, listed, refuse
from pipeline.store import Store
from stages.engines import ENGINES
from stages.engines.names import FOLDERS, form_of
from stages.models.model import Model, model_of
from stages.models.provenance import record
from stages.models.table import FusedSet, Table, WeightInfo
from stages.numerics.block_types import BlockType
from stages.numerics.grids import Encoding

Sets = Mapping[FusedSet, Encoding]
Groups = Mapping[str, Iterable[FusedSet]]
MISFIT, UNLOADABLE = (
    "its inputs do not fill whole groups",
    "no engine is known to load them quantized",
)
KEPT = "they are quantized already"


class _Index(NamedTuple):
    names: list[tuple[str, WeightInfo]]  # each name of each matrix, sorted
    sets: dict[WeightInfo, tuple[int, FusedSet]]  # each one's fused set, with its number
    fused: dict[str, FusedSet]  # by the fused name


@lru_cache(maxsize=1)  # a budget's recipe has a rule for each layer
def _index(table: Table) -> _Index:
    names = [
        (name, info)
        for stored in table.stored
        for info in stored.weights
        if info.is_linear or info.float_reason or info is table.embedding
        for name in {info.name, info.weight, stored.name, table.stored_names[info]}
    ]
    every = [*table.fused_sets, *((info,) for info in (table.head, table.embedding) if info)]
    sets = {info: each for each in enumerate(every) for info in each[1]}
    return _Index(
        sorted(names, key=itemgetter(0)),
        sets,
        {members[0].fused_name: members for members in every},
    )


def matching(table: Table, pattern: str, key: str) -> list[FusedSet]:
    """The fused sets that a glob names, by the store's names or by the files' own. Or the one with that fused name."""
    (names, sets_of, fused), start = _index(table), re.split(r"[*?\[]", pattern)[0]
    first, end = (
        bisect_left(names, start + rest, key=itemgetter(0)) for rest in ("", "\U0010ffff")
    )
    matched = {info for name, info in names[first:end] if fnmatchcase(name, pattern)}.union(
        fused.get(pattern, ())
    )
    if not matched:
        example = table.stored_names[table.fused_sets[-1][0]]
        raise UserError(
            f"{key}: {pattern!r} matches no linear layer. Patterns cover whole names, such as {example}."
        )
    sets = [
        members for _, members in sorted({sets_of[info] for info in matched if info in sets_of})
    ]
    for members in sets:
        if left := [member.name for member in members if member not in matched]:
            raise UserError(
                f"{key}: {pattern!r} leaves out {listed(left, 'and')}, which engines fuse with a layer it matches."
            )
    return sets


def uneven_sets(sets: Sets) -> Sets:
    """Those whose inputs do not fill whole groups."""
    return {
        members: encoding
        for members, encoding in sets.items()
        if encoding.block[0] == 1 and encoding.group and members[0].shape[1] % encoding.group
    }


def misfits(sets: Sets, ctx: Context) -> set[FusedSet]:
    """The sets that stay float because groups do not divide them. If that is most of the model, it is an error."""
    uneven = uneven_sets(sets)
    experts = {
        members[0].live for members in uneven if members[0].kind == "expert"
    }  # engines run them as one
    found = {members for members in sets if members in uneven or members[0].live in experts}
    widths = {members[0].shape[1] for members in sets}
    fitting = [
        group for group in (256, 128, 64, 32, 16, 8) if not any(width % group for width in widths)
    ]
    problems: dict[int, tuple[str, str]] = {}
    for (first, *_), encoding in uneven.items():
        nearest = min(fitting, key=lambda group: abs(group - encoding.group), default="null")
        has_group_size = encoding.grid.kind == "int" and not isinstance(encoding, BlockType)
        remedy = f"quant.group_size={nearest} fits." if has_group_size else "Use another quant."
        cause = (
            f"Groups of {encoding.group} do not divide the {first.shape[1]} inputs of {first.name}."
        )
        problems.setdefault(encoding.group, (cause, remedy))
    share = weight_count(found) / weight_count(sets)
    if share > 0.5:
        refuse(f"{cause} {remedy}" for cause, remedy in problems.values())
    for cause, remedy in problems.values():
        ctx.warn(f"{cause} So {share:.0%} of the weights stay float. {remedy}")
    return found


def weight_count(sets: Iterable[FusedSet]) -> int:
    return sum(math.prod(info.shape) for members in sets for info in members)


def unloadable_experts(model: Model, encoding: Encoding) -> set[FusedSet]:
    """Experts that the float model stacks, in a family for which no engine is known to load them so encoded."""
    form = form_of(encoding)
    engines, formats = ENGINES.values(), [*FOLDERS.split(), "mxfp4"]
    is_known = any(
        each.knows(name, "unstacked", form, model.text_type) for each in engines for name in formats
    )
    stacked = {
        info
        for stored in model.table.stored
        if stored.apart and not is_known
        for info in stored.weights
    }
    return {members for members in model.table.fused_sets if members[0] in stacked}


def record_selection(
    store: Store, rules: Groups, left_out: Groups, uneven: Iterable[FusedSet], taken: Sets
) -> None:
    """What each rule matched, and why the matrices that stay float do so."""
    table, floats = model_of(store).table, defaultdict(list)
    groups = {"": taken, **left_out, MISFIT: uneven}
    reasons = {info: why for why, sets in groups.items() for members in sets for info in members}
    for stored in table.stored:
        if (reason := reasons.get(stored.first, stored.first.float_reason)) and reason != KEPT:
            floats[reason].append(stored.name)

    def stored_name(info: WeightInfo) -> str:
        return table.stored_names.get(info, info.name)  # a target's own matrix has none

    matched = {
        rule: {stored_name(info): 0 for each in sets for info in each}
        for rule, sets in rules.items()
    }
    record(store, floats=dict(floats), rules={rule: list(names) for rule, names in matched.items()})
