"""Schemes that quantize a target's tensors, which need not be the store's weights as they are.

A *target* is a format with a layout of its own: GGUF or MLX. A `TargetTensor` is one tensor of its
files. Its `groups` are the sets of the store's weights that it is made from: one set, or one for
each expert. Several tensors have the same `groups` if each takes some rows of those weights.
"""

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
    """A scheme for a format with a layout of its own. It chooses encodings by target tensor."""

    effort: Effort = "full"

    def matrices(self, store: Store) -> tuple[TargetTensor, ...]:
        """The tensors that the target takes quantized."""
        raise NotImplementedError

    def by_tensor(self, store: Store, ctx: Context) -> Mapping[TargetTensor, Encoding]:
        """The encoding of each of the target's tensors that is quantized."""
        raise NotImplementedError

    def encodings(self, store: Store, ctx: Context) -> Sets:
        """The encoding of each set.

        A weight that is split into several tensors is solved as one, on the finest of their grids.
        """
        wanted = self.by_tensor(store, ctx)
        finest = {}
        for tensor in sorted(wanted, key=lambda tensor: wanted[tensor].grid.bits):
            finest[tensor.groups] = wanted[tensor]  # a finer one replaces a coarser one
        sets = {}
        for tensor in self.matrices(store):
            if tensor.groups in finest:
                for members in tensor.groups:
                    sets[members] = finest[tensor.groups]
        return sets

    def left_out(self, store: Store) -> dict[str, set[FusedSet]]:
        """The sets that stay as they are. The target's own engines load any experts."""
        return super().left_out(store) | {UNLOADABLE: set()}

    def _for_drafting(self, store: Store, sets: Sets) -> Sets:
        """Adds nothing: the target's layout has the drafter, or else no place for it."""
        return {}

    def matching(self, store: Store, pattern: str, key: str) -> list[FusedSet]:
        """The sets that a glob names. Nothing is fused but what is one tensor of the target."""
        sets: list[FusedSet] = []
        for tensor in self.named(store, pattern, key):
            sets += tensor.groups
        return sets

    def named(self, store: Store, pattern: str, key: str) -> Sequence[TargetTensor]:
        """The tensors that a glob matches, by the target's names or the source's."""
        matrices = self.matrices(store)
        by_name = _by_name(matrices, model_of(store).table)
        if pattern in by_name:
            names = [pattern]
        else:
            names = [name for name in by_name if fnmatchcase(name, pattern)]
        if not names:
            in_a_layer = next(tensor for tensor in matrices if tensor.layer is not None)
            example = in_a_layer.name.removesuffix(".weight")
            footnote = ", and a tied head is the embedding" if is_tied(store) else ""
            raise UserError(
                f"{key}: {pattern!r} matches no matrix. "
                f"Patterns cover whole names, such as {example}{footnote}."
            )
        tensors = []
        for name in names:
            tensors += by_name[name]
        return list(dict.fromkeys(tensors))

    def column_orders(self, store: Store) -> Mapping[WeightInfo, Pick]:
        orders = {}
        for tensor in self.matrices(store):
            if tensor.pick and tensor.pick.axis and tensor.keeps_blocks:  # its columns move
                for info in tensor.weights:
                    orders[info] = tensor.pick
        return orders

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        """The quantized weights of these sets, by name.

        A weight whose blocks would run across the store's rows, as a transposed one's do, is never
        solved. It is rounded in the target's layout, and `restored` gives it the store's shape.
        """
        matrices = self.matrices(store)
        apart = {tensor.groups[0] for tensor in matrices if not tensor.keeps_blocks}
        wanted = self.by_tensor(store, ctx.on_trial()) if apart else {}
        in_target_layout: dict[TargetTensor, Sequence[Entry]] = {}
        for tensor in matrices:
            members = tensor.groups[0]
            if members not in apart or members not in sets:
                continue
            source = store[tensor.first.weight]
            if encoding := wanted.get(tensor):
                rounding = rounding_for(encoding, search=True)
                in_target_layout[tensor] = rounded_for(ctx, [tensor.as_matrix(source)], rounding)
            else:
                in_target_layout[tensor] = [tensor.forth(source)]
        others = {members: encoding for members, encoding in sets.items() if members not in apart}
        return {**super().quantize(store, ctx, others), **restored(in_target_layout)}


def fallen_back(
    wanted: Mapping[TargetTensor, Encoding], fitted: Mapping[TargetTensor, Encoding]
) -> tuple[list[TargetTensor], float]:
    """The tensors whose rows did not fit the wanted encoding, and their share of the weights."""
    fallen = [tensor for tensor in wanted if fitted.get(tensor) != wanted[tensor]]
    fallen_weights = sum(weight_count(tensor.groups) for tensor in fallen)
    all_weights = sum(weight_count(tensor.groups) for tensor in wanted)
    return fallen, fallen_weights / max(all_weights, 1)


@lru_cache(maxsize=1)  # it is asked once per rule, and a budget's recipe has one for each tensor
def _by_name(tensors: tuple[TargetTensor, ...], table: Table) -> dict[str, list[TargetTensor]]:
    """The tensors under every name that they have, in the target, the store and the source."""
    by_name: dict[str, list[TargetTensor]] = {}
    for tensor in tensors:
        names = {tensor.name, tensor.name.removesuffix(".weight")}
        for info in tensor.weights:
            names.add(info.name)
            names.add(table.stored_names.get(info, info.name))
        for name in names:
            by_name.setdefault(name, []).append(tensor)
    return by_name
