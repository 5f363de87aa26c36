"""Schemes that quantize a target's tensors, which need not be the store's weights as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.model import is_tied, model_of
from stages.models.table import FusedSet, Table, WeightInfo
from stages.numerics.block_rounding import rounding_for
from stages.numerics.efforts import Effort
from stages.numerics.grids import Encoding
from stages.schemes.scheme import Rotating, rounded_for
from stages.schemes.selection import UNLOADABLE, Sets, weight_count
from stages.targets.layout import TargetTensor, restored
from stages.targets.transforms import Pick


@dataclass(frozen=True)
class Targeted(Rotating):
    effort: Effort = "full"

    def matrices(self, store: Store) -> tuple[TargetTensor, ...]:
        """Those that the target takes quantized."""
        raise NotImplementedError

    def by_tensor(self, store: Store, ctx: Context) -> Mapping[TargetTensor, Encoding]:
        raise NotImplementedError

    def encodings(self, store: Store, ctx: Context) -> Sets:
        """A weight that is split into several tensors is solved as one, on the finest of their grids."""
        rising = sorted(self.by_tensor(store, ctx).items(), key=lambda item: item[1].grid.bits)
        finest = {tensor.groups: encoding for tensor, encoding in rising}
        return {members: finest[each.groups] for each in self.matrices(store) if each.groups in finest
                for members in each.groups}  # fmt: skip

    def left_out(self, store: Store) -> dict[str, set[FusedSet]]:
        return super().left_out(store) | {UNLOADABLE: set()}

    def _for_drafting(self, store: Store, sets: Sets) -> Sets:
        """The target's layout has them, or else no place for them."""
        return {}

    def matching(self, store: Store, pattern: str, key: str) -> list[FusedSet]:
        """Nothing is fused but what is one tensor of the target."""
        return [members for tensor in self.named(store, pattern, key) for members in tensor.groups]

    def named(self, store: Store, pattern: str, key: str) -> Sequence[TargetTensor]:
        """By the target's names or the source's."""
        by_name = _by_name(self.matrices(store), model_of(store).table)
        names = (
            [pattern]
            if pattern in by_name
            else [name for name in by_name if fnmatchcase(name, pattern)]
        )
        if not names:
            example = next(each.name for each in self.matrices(store) if each.layer is not None)
            raise UserError(
                f"{key}: {pattern!r} matches no matrix. Patterns cover whole names, such as "
                f"{example.removesuffix('.weight')}{', and a tied head is the embedding' * is_tied(store)}."
            )
        return list(dict.fromkeys(tensor for name in names for tensor in by_name[name]))

    def column_orders(self, store: Store) -> Mapping[WeightInfo, Pick]:
        moved = (
            each
            for each in self.matrices(store)
            if each.pick and each.pick.axis and each.keeps_blocks
        )
        return {info: each.pick for each in moved for info in each.weights if each.pick}

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        """A weight whose blocks would run across the store's rows is rounded in the target's layout."""
        apart = {each.groups[0] for each in self.matrices(store) if not each.keeps_blocks}
        wanted = self.by_tensor(store, ctx.on_trial()) if apart else {}
        found: dict[TargetTensor, Sequence[Entry]] = {}
        for tensor in self.matrices(store):
            if (members := tensor.groups[0]) in apart and members in sets:
                source, encoding = store[tensor.first.weight], wanted.get(tensor)
                parts = encoding and rounded_for(
                    ctx, [tensor.as_matrix(source)], rounding_for(encoding, search=True)
                )
                found[tensor] = parts or [tensor.forth(source)]
        others = {members: each for members, each in sets.items() if members not in apart}
        return {**super().quantize(store, ctx, others), **restored(found)}


def fallen_back(
    wanted: Mapping[TargetTensor, Encoding], found: Mapping[TargetTensor, Encoding]
) -> tuple[list[TargetTensor], float]:
    """The tensors whose rows did not fit the wanted encoding, and their share of the weights."""
    fallen = [tensor for tensor in wanted if found.get(tensor) != wanted[tensor]]
    part, whole = (
        weight_count(group for each in some for group in each.groups) for some in (fallen, wanted)
    )
    return fallen, part / max(whole, 1)


@lru_cache(maxsize=1)  # a budget's recipe has a rule for each
def _by_name(tensors: tuple[TargetTensor, ...], table: Table) -> dict[str, list[TargetTensor]]:
    found: dict[str, list[TargetTensor]] = {}
    for tensor in tensors:
        own = (
            name
            for info in tensor.weights
            for name in (info.name, table.stored_names.get(info, info.name))
        )
        for name in {tensor.name, tensor.name.removesuffix(".weight"), *own}:
            found.setdefault(name, []).append(tensor)
    return found
