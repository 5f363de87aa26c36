"""The tensors of a target's files, made from a family's list of places. Reading runs the same list backwards."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from pipeline.entry import Entry, concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.models.model import Model
from stages.models.table import FusedSet, StoredTensor, WeightInfo
from stages.numerics.quantized import Quantized, Rearranged, fuse
from stages.sources.weights import finite, in_row_blocks
from stages.targets.transforms import Pick, Shape, Transform, View


class To:
    """Where a weight goes. Weights that go to one name are joined by rows, and experts are stacked."""

    def __init__(self, name: str, *transforms: Transform) -> None:
        self.name, self.transforms = name, transforms


Places = Mapping[str, str | To | tuple[To, ...]]
"""By a tensor's name within its layer. A module's name stands for its weight and its bias, which keep their endings."""


class Spot(NamedTuple):
    """Where a weight is in its model. Layers that draft further tokens are numbered after the others."""

    layer: int | None
    name: str
    expert: int | None = None


@dataclass(frozen=True, eq=False)
class TargetTensor:
    name: str
    layer: int | None
    groups: tuple[
        FusedSet, ...
    ]  # the weights that it holds: one group of them, or one for each expert
    is_stacked: bool
    transforms: tuple[Transform, ...]

    @property
    def first(self) -> WeightInfo:
        return self.groups[0][0]

    @property
    def weights(self) -> list[WeightInfo]:
        return [info for group in self.groups for info in group]

    @cached_property
    def shapes(self) -> list[Shape]:
        """Of one group: before each transform, and after the last."""
        entries = [Entry(StoredTensor("", self.groups).matrix_shape, torch.float32, torch.empty)]
        for transform in self.transforms:
            entries.append(transform.forth(entries[-1]))
        return [entry.shape for entry in entries]

    @property
    def shape(self) -> Shape:
        return (len(self.groups), *self.shapes[-1]) if self.is_stacked else self.shapes[-1]

    @property
    def keeps_blocks(self) -> bool:
        """Whether its weights can be quantized as they are in the store."""
        return len(self.first.shape) == 2 and all(
            transform.keeps_blocks for transform in self.transforms
        )

    @property
    def pick(self) -> Pick | None:
        return first if self.transforms and isinstance(first := self.transforms[0], Pick) else None

    @property
    def is_part(self) -> bool:
        """Whether other tensors hold the rest of its weights."""
        return bool(self.pick and len(self.pick.order) < self.shapes[0][self.pick.axis])

    def forth(self, source: Entry) -> Entry:
        if isinstance(source, Rearranged) and self.name in source.tensors:
            return source.tensors[self.name][0]
        if isinstance(source, Quantized) and not self.keeps_blocks:
            raise UserError(
                f"{self.name} is a quantized layer, transposed. Start from the float model."
            )
        return reduce(lambda entry, transform: transform.forth(entry), self.transforms, source)

    def as_matrix(self, source: Entry) -> Entry:
        return View((-1, self.shape[-1])).forth(self.forth(source))

    def parts(self, store: Mapping[str, Entry]) -> list[Entry]:
        """One for each group."""
        return [
            self.forth(fuse([store[info.weight] for info in group], self.name))
            for group in self.groups
        ]

    def pieces(self, matrix: Entry) -> list[Entry]:
        """A table is larger than a layer, so it is handled in runs of rows."""
        return in_row_blocks(matrix) if self.layer is None and len(matrix.shape) == 2 else [matrix]

    def matrices_in(self, packed: Entry) -> list[Entry]:
        """Each group's rows of a tensor that is laid out as this one, but for its last axis."""
        return [
            each.reshape(math.prod(each.shape[:-1]), each.shape[-1])
            for each in self._of_groups(packed)
        ]

    def floats_in(self, stored: Entry) -> list[Entry]:
        """The reverse of joining its `parts`."""
        parts = (
            concat(self.pieces(each.reshape(*self.shapes[-1]))) for each in self._of_groups(stored)
        )
        return [finite(part, self.name, stored.dtype) for part in parts]

    def _of_groups(self, stored: Entry) -> list[Entry]:
        return (
            [stored.narrow(0, index, 1) for index in range(len(self.groups))]
            if self.is_stacked
            else [stored]
        )


def weights_in(layout: Iterable[TargetTensor]) -> list[str]:
    return [info.weight for tensor in layout for info in tensor.weights]


def spot_of(model: Model, info: WeightInfo) -> Spot | None:
    """None outside of the language model."""
    table = model.table
    if info in (table.embedding, table.head):
        return Spot(None, f"{info.part}.{info.weight.rpartition('.')[2]}")
    layers = "model.layers" if model.declaration else table.layers
    expert = re.search(r"(?<=experts\.)(\d+)\.", info.weight)
    name = info.weight[: expert.start()] + info.weight[expert.end() :] if expert else info.weight
    if found := re.search(r"\bmtp\.(?:layers\.(\d+)\.)?(.+)", name):
        return Spot(
            table.sizes.layers + int(found[1] or 0), found[2], int(expert[1]) if expert else None
        )
    if found := re.fullmatch(rf"{layers}\.(\d+)\.(.+)", name):
        is_unused = int(found[1]) < table.sizes.layers and info.layer is None
        return (
            None if is_unused else Spot(int(found[1]), found[2], int(expert[1]) if expert else None)
        )
    root = layers.removesuffix("layers")
    return Spot(None, name.removeprefix(root)) if name.startswith(root) else None


def places_of(spot: Spot, places: Places) -> list[To]:
    stem, dot, ending = spot.name.rpartition(".")
    is_whole = spot.name in places or ending not in ("weight", "bias")
    found = places.get(spot.name if is_whole else stem, ())
    each = [To(found)] if isinstance(found, str) else [found] if isinstance(found, To) else found
    return [To(to.name if is_whole else to.name + dot + ending, *to.transforms) for to in each]


def target_tensors(placed: Iterable[tuple[WeightInfo, Spot, To]]) -> list[TargetTensor]:
    members: dict[str, dict[int | None, list[WeightInfo]]] = defaultdict(lambda: defaultdict(list))
    how = {}
    for info, spot, to in placed:
        members[to.name][spot.expert].append(info)
        how[to.name] = spot.layer, to.transforms
    return [
        TargetTensor(
            name,
            how[name][0],
            tuple(tuple(groups[expert]) for expert in sorted(groups, key=lambda each: each or 0)),
            None not in groups,
            how[name][1],
        )
        for name, groups in members.items()
    ]


def restored(found: Mapping[TargetTensor, Sequence[Entry]]) -> dict[str, Entry]:
    """The store's weights, from each tensor's `parts`."""
    sharing = defaultdict(list)
    for tensor in found:
        sharing[tensor.groups].append(tensor)
    weights: dict[str, Entry] = {}
    for groups, tensors in sharing.items():
        wholes = [
            _whole({each: found[each][index] for each in tensors}) for index in range(len(groups))
        ]
        weights |= StoredTensor(tensors[0].name, groups).cut(wholes)
    return weights


def _whole(parts: Mapping[TargetTensor, Entry]) -> Entry:
    kinds = {part.encoding if isinstance(part, Quantized) else None for part in parts.values()}
    if kinds == {None} or (len(kinds) == 1 and all(tensor.keeps_blocks for tensor in parts)):
        return _joined(parts)
    floats = {
        tensor: Entry(part.shape, part.dtype, lambda value: value, part).reshape(*tensor.shapes[-1])
        for tensor, part in parts.items()
    }
    return Rearranged(
        _joined(floats), {tensor.name: (part, tensor.as_matrix) for tensor, part in parts.items()}
    )


def _joined(parts: Mapping[TargetTensor, Entry]) -> Entry:
    pieces, picks = [], [tensor.pick for tensor in parts if tensor.pick]
    for tensor, part in parts.items():
        for transform, shape in [*zip(tensor.transforms, tensor.shapes, strict=False)][
            bool(tensor.pick) :
        ][::-1]:
            part = transform.back(part, shape)
        pieces.append(part)
    if not picks:
        return pieces[0]
    whole = concat(pieces, picks[0].axis) if picks[0].axis else fuse(pieces, next(iter(parts)).name)
    return Pick(sum((pick.order for pick in picks), ()), picks[0].axis).back(whole, whole.shape)
