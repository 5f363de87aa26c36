"""Which layers a scheme takes, and the record of those that stay float."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from pipeline.context import Context
from pipeline.errors import UserError, listed, refuse
from stages.models.table import FusedSet, Row, Table
from stages.numerics.block_types import BlockType
from stages.numerics.grids import Encoding

Sets = Mapping[FusedSet, Encoding]
MISFIT = "its inputs do not fill whole groups"


def matching(table: Table, pattern: str, key: str) -> list[FusedSet]:
    """The fused sets that a glob names, by the store's names or by the files' own. Or the one with that fused name."""
    matched = {
        row
        for place in table.places
        for row in place.rows
        if (row.is_linear or row.float_reason or row is table.embedding)
        and (
            row.fused_name == pattern
            or any(fnmatchcase(name, pattern) for name in (row.name, row.weight, place.name, table.stored_names[row]))
        )
    }
    if not matched:
        example = table.stored_names[table.fused_sets[-1][0]]
        raise UserError(f"{key}: {pattern!r} matches no linear layer. Patterns cover whole names, such as {example}.")
    every = [*table.fused_sets, *((row,) for row in (table.head, table.embedding) if row)]
    sets = [members for members in every if matched.intersection(members)]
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
    experts = {members[0].live for members in uneven if members[0].kind == "expert"}  # engines run them as one
    found = {members for members in sets if members in uneven or members[0].live in experts}
    widths = {members[0].shape[1] for members in sets}
    fitting = [group for group in (256, 128, 64, 32, 16, 8) if not any(width % group for width in widths)]
    problems: dict[int, tuple[str, str]] = {}
    for (first, *_), encoding in uneven.items():
        nearest = min(fitting, key=lambda group: abs(group - encoding.group), default="null")
        has_group_size = encoding.grid.kind == "int" and not isinstance(encoding, BlockType)
        remedy = f"quant.group_size={nearest} fits." if has_group_size else "Use another quant."
        cause = f"Groups of {encoding.group} do not divide the {first.shape[1]} inputs of {first.name}."
        problems.setdefault(encoding.group, (cause, remedy))
    share = weight_count(found) / weight_count(sets)
    if share > 0.5:
        refuse(f"{cause} {remedy}" for cause, remedy in problems.values())
    for cause, remedy in problems.values():
        ctx.warn(f"{cause} So {share:.0%} of the weights stay float. {remedy}")
    return found


def weight_count(sets: Iterable[FusedSet]) -> int:
    return sum(math.prod(row.shape) for members in sets for row in members)


def record_floats(table: Table, left_out: Mapping[str, Iterable[FusedSet]], ctx: Context) -> None:
    """For the summary and the manifest: the files' names of the matrices that stay float, by reason."""
    reasons: dict[Row, str] = {row: row.float_reason for row in table.rows if row.float_reason}
    reasons |= {row: reason for reason, sets in left_out.items() for members in sets for row in members}
    names = defaultdict(list)
    for place in table.places:
        if place.first in reasons:
            names[reasons[place.first]].append(place.name)
    if names:
        ctx.session.report.notes["float"] = dict(names)


def record_rules(table: Table, matched: Mapping[str, Iterable[FusedSet]], ctx: Context) -> None:
    for pattern, sets in matched.items():
        rows = (row for members in sets for row in members)
        ctx.session.report.notes.setdefault("rules", {})[pattern] = list(
            dict.fromkeys(map(table.stored_names.get, rows))
        )
