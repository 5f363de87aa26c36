"""Which layers a scheme takes, and the record of those that stay float."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, product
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
Groups = Mapping[str, Iterable[FusedSet]]  # by a rule, or by a reason to stay float

# Reasons why a scheme leaves layers as they are.
MISFIT = "its inputs do not fill whole groups"
UNLOADABLE = "no engine is known to load them quantized"
KEPT = "they are quantized already"

_GROUP_SIZES = (256, 128, 64, 32, 16, 8)  # that a remedy may suggest
_LAST_CHARACTER = "\U0010ffff"  # every other sorts before it


class _Index(NamedTuple):
    """A table's matrices, arranged so that a glob finds them quickly."""

    names: list[tuple[str, WeightInfo]]  # each name of each matrix, sorted
    sets: dict[WeightInfo, tuple[int, FusedSet]]  # each one's fused set, with its number
    fused: dict[str, FusedSet]  # by the fused name


@lru_cache(maxsize=1)  # it is asked once per rule, and a budget's recipe has one for each layer
def _index(table: Table) -> _Index:
    names = []
    for stored in table.stored:
        for info in stored.weights:
            if info.is_linear or info.float_reason or info is table.embedding:
                for name in {info.name, info.weight, stored.name, table.stored_names[info]}:
                    names.append((name, info))
    names.sort(key=itemgetter(0))

    tables = [(info,) for info in (table.head, table.embedding) if info]
    sets = {}
    fused = {}
    for number, members in enumerate([*table.fused_sets, *tables]):
        fused[members[0].fused_name] = members
        for info in members:
            sets[info] = (number, members)
    return _Index(names, sets, fused)


def _weights_matching(index: _Index, pattern: str) -> set[WeightInfo]:
    # Only the names that start as the glob does can match, and they lie together.
    prefix = re.split(r"[*?\[]", pattern)[0]
    start = bisect_left(index.names, prefix, key=itemgetter(0))
    end = bisect_left(index.names, prefix + _LAST_CHARACTER, key=itemgetter(0))
    matched = {info for name, info in index.names[start:end] if fnmatchcase(name, pattern)}
    return matched.union(index.fused.get(pattern, ()))


def matching(table: Table, pattern: str, key: str) -> list[FusedSet]:
    """The fused sets that a glob names, in the table's order. `key` is its option, for messages.

    It may match the store's names or the files' own, or be the fused name of one set.
    """
    index = _index(table)
    matched = _weights_matching(index, pattern)
    if not matched:
        example = table.stored_names[table.fused_sets[-1][0]]
        raise UserError(
            f"{key}: {pattern!r} matches no linear layer. "
            f"Patterns cover whole names, such as {example}."
        )
    numbered_sets = {index.sets[info] for info in matched if info in index.sets}
    sets = [members for _, members in sorted(numbered_sets)]
    for members in sets:
        missed = [member.name for member in members if member not in matched]
        if missed:
            raise UserError(
                f"{key}: {pattern!r} leaves out {listed(missed, 'and')}, "
                "which engines fuse with a layer it matches."
            )
    return sets


def uneven_sets(sets: Sets) -> Sets:
    """The sets whose inputs do not fill whole groups."""
    uneven = {}
    for members, encoding in sets.items():
        has_groups = encoding.block[0] == 1 and encoding.group
        if has_groups and members[0].shape[1] % encoding.group:
            uneven[members] = encoding
    return uneven


def misfits(sets: Sets, ctx: Context) -> set[FusedSet]:
    """The sets that stay float because groups do not divide them.

    It warns of them or, if they are most of the model, refuses.
    """
    uneven = uneven_sets(sets)
    # Engines run a layer's experts as one, so all of them stay float if one does. An expert's
    # `live` is the name of the module that holds them all.
    experts = {members[0].live for members in uneven if members[0].kind == "expert"}
    floats = {members for members in sets if members in uneven or members[0].live in experts}
    problems = _causes_and_remedies(uneven, sets)
    share = weight_count(floats) / weight_count(sets)
    if share > 0.5:
        refuse(f"{cause} {remedy}" for cause, remedy in problems)
    for cause, remedy in problems:
        ctx.warn(f"{cause} So {share:.0%} of the weights stay float. {remedy}")
    return floats


def _causes_and_remedies(uneven: Sets, sets: Sets) -> list[tuple[str, str]]:
    """For each group size in `uneven`: the first layer that it misses, and what fits all `sets`."""
    widths = {members[0].shape[1] for members in sets}
    common_divisor = math.gcd(*widths)
    fitting = [group for group in _GROUP_SIZES if common_divisor % group == 0]
    by_group: dict[int, tuple[str, str]] = {}
    for members, encoding in uneven.items():
        first = members[0]
        cause = (
            f"Groups of {encoding.group} do not divide the {first.shape[1]} inputs of {first.name}."
        )
        if encoding.grid.kind == "int" and not isinstance(encoding, BlockType):
            nearest = min(fitting, key=lambda group: abs(group - encoding.group), default="null")
            remedy = f"quant.group_size={nearest} fits."
        else:
            remedy = "Use another quant."
        by_group.setdefault(encoding.group, (cause, remedy))
    return list(by_group.values())


def weight_count(sets: Iterable[FusedSet]) -> int:
    """How many numbers the matrices of these sets hold."""
    return sum(math.prod(info.shape) for info in chain.from_iterable(sets))


def weights_in(groups: Groups) -> set[WeightInfo]:
    """The members of all the sets in all the groups."""
    weights: set[WeightInfo] = set()
    for sets in groups.values():
        weights.update(chain.from_iterable(sets))
    return weights


def unloadable_experts(model: Model, encoding: Encoding) -> set[FusedSet]:
    """The experts that the float model stacks, unless an engine is known to load them encoded."""
    form = form_of(encoding)
    formats = [*FOLDERS.split(), "mxfp4"]
    for engine, format in product(ENGINES.values(), formats):
        if engine.knows(format, "unstacked", form, model.text_type):
            return set()
    stacked: set[WeightInfo] = set()
    for stored in model.table.stored:
        if stored.apart:  # stacked experts, which become a tensor each once they are quantized
            stacked.update(stored.weights)
    return {members for members in model.table.fused_sets if members[0] in stacked}


def record_selection(
    store: Store, rules: Groups, left_out: Groups, uneven: Iterable[FusedSet], taken: Sets
) -> None:
    """Records what each rule matched, and why the matrices that stay float do so."""
    table = model_of(store).table
    by_reason = {"": taken, **left_out, MISFIT: uneven}  # what is quantized has no reason
    reasons = {}
    for why, sets in by_reason.items():
        for info in chain.from_iterable(sets):
            reasons[info] = why

    floats = defaultdict(list)
    for stored in table.stored:
        reason = reasons.get(stored.first, stored.first.float_reason)
        if reason and reason != KEPT:
            floats[reason].append(stored.name)

    matched = {}
    for rule, sets in rules.items():
        # A target's own matrix has no stored name.
        names = [table.stored_names.get(info, info.name) for info in chain.from_iterable(sets)]
        matched[rule] = list(dict.fromkeys(names))
    record(store, floats=dict(floats), rules=matched)
