"""The tensors of a target's files, made from a family's list of places.

A *target* is a format with a layout of its own. Reading runs the same list backwards.

A tensor's *group* is the weights that are joined by rows in it, and has nothing to do with scales.
It has one group, or one for each expert that it stacks. Its `parts` are those groups after its
transforms. *Blocks* are the weights that share a scale.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
    """Where a weight goes: a tensor's name, and the transforms on the way there.

    Weights that go to one name are joined by rows, and experts are stacked.
    """

    def __init__(self, name: str, *transforms: Transform) -> None:
        self.name = name
        self.transforms = transforms


Places = Mapping[str, str | To | tuple[To, ...]]
"""Where weights go, by their names within a layer.

A module's name stands for its weight and its bias, which keep their endings.
"""


class Spot(NamedTuple):
    """Where a weight is in its model.

    `layer` is None outside the layers. Those that draft further tokens are numbered after the
    others.
    """

    layer: int | None
    name: str
    expert: int | None = None


@dataclass(frozen=True, eq=False)
class TargetTensor:
    """One tensor of a target's files: the weights that it holds, and how it is made of them."""

    name: str
    layer: int | None
    # The weights that it holds: one group of them, or one for each expert.
    groups: tuple[FusedSet, ...]
    is_stacked: bool  # it has a first axis for the experts
    transforms: tuple[Transform, ...]

    @property
    def first(self) -> WeightInfo:
        return self.groups[0][0]

    @property
    def weights(self) -> list[WeightInfo]:
        weights: list[WeightInfo] = []
        for group in self.groups:
            weights.extend(group)
        return weights

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shapes of one group: before each transform, and after the last."""
        matrix_shape = StoredTensor("", self.groups).matrix_shape
        stand_in = Entry(matrix_shape, torch.float32, torch.empty)  # it is never computed
        shapes = [stand_in.shape]
        for transform in self.transforms:
            stand_in = transform.forth(stand_in)
            shapes.append(stand_in.shape)
        return shapes

    @property
    def shape(self) -> Shape:
        if self.is_stacked:
            return (len(self.groups), *self.shapes[-1])
        return self.shapes[-1]

    @property
    def keeps_blocks(self) -> bool:
        """Whether its weights can be quantized as they are in the store.

        If not, they are rounded after the transforms, and the store holds them as `Rearranged`.
        """
        is_matrix = len(self.first.shape) == 2
        return is_matrix and all(transform.keeps_blocks for transform in self.transforms)

    @property
    def pick(self) -> Pick | None:
        """Its first transform, if that is a `Pick`: some or all rows or columns, in some order."""
        if self.transforms and isinstance(self.transforms[0], Pick):
            return self.transforms[0]
        return None

    @property
    def is_part(self) -> bool:
        """Whether other tensors hold the rest of its weights."""
        pick = self.pick
        if pick is None:
            return False
        return len(pick.order) < self.shapes[0][pick.axis]

    def forth(self, source: Entry) -> Entry:
        """Takes one group's joined weights through the transforms."""
        if isinstance(source, Rearranged) and self.name in source.tensors:
            already_transformed, _ = source.tensors[self.name]
            return already_transformed
        if isinstance(source, Quantized) and not self.keeps_blocks:
            raise UserError(
                f"{self.name} is a quantized layer, transposed. Start from the float model."
            )
        entry = source
        for transform in self.transforms:
            entry = transform.forth(entry)
        return entry

    def as_matrix(self, source: Entry) -> Entry:
        """Returns what `forth` does, with all axes but the last as one."""
        return View((-1, self.shape[-1])).forth(self.forth(source))

    def parts(self, store: Mapping[str, Entry]) -> list[Entry]:
        """Makes the tensor of the store's weights, as one entry for each group."""
        parts = []
        for group in self.groups:
            joined = fuse([store[info.weight] for info in group], self.name)
            parts.append(self.forth(joined))
        return parts

    def pieces(self, matrix: Entry) -> list[Entry]:
        """Cuts an embedding or a head into runs of rows, to save memory. Others stay whole."""
        is_table = self.layer is None and len(matrix.shape) == 2
        return in_row_blocks(matrix) if is_table else [matrix]

    def matrices_in(self, packed: Entry) -> list[Entry]:
        """Cuts a stored tensor, such as packed codes, into a matrix for each group.

        It must have this tensor's shape, but for the length of its last axis.
        """
        matrices = []
        for part in self._of_groups(packed):
            rows = math.prod(part.shape[:-1])
            matrices.append(part.reshape(rows, part.shape[-1]))
        return matrices

    def floats_in(self, stored: Entry) -> list[Entry]:
        """Cuts a float tensor of a file into the `parts` that it was joined from."""
        parts = []
        for part in self._of_groups(stored):
            pieces = self.pieces(part.reshape(*self.shapes[-1]))
            parts.append(finite(concat(pieces), self.name, stored.dtype))
        return parts

    def _of_groups(self, stored: Entry) -> list[Entry]:
        if not self.is_stacked:
            return [stored]
        return [stored.narrow(0, index, 1) for index in range(len(self.groups))]


def weights_in(layout: Iterable[TargetTensor]) -> list[str]:
    """Returns the store's names for the weights that the tensors hold."""
    names: list[str] = []
    for tensor in layout:
        names.extend(info.weight for info in tensor.weights)
    return names


def spot_of(model: Model, info: WeightInfo) -> Spot | None:
    """Returns where a weight is, or None if the language model does not use it."""
    table = model.table
    if info in (table.embedding, table.head):
        _, _, ending = info.weight.rpartition(".")
        return Spot(None, f"{info.part}.{ending}")

    layers_prefix = "model.layers" if model.declaration else table.layers
    name, expert = _without_expert_number(info.weight)
    # A drafter's weights are under mtp. Those outside its layers count as in its first.
    if in_drafter := re.search(r"\bmtp\.(?:layers\.(\d+)\.)?(.+)", name):
        drafter_layer = int(in_drafter[1] or 0)
        return Spot(table.sizes.layers + drafter_layer, in_drafter[2], expert)
    if in_layer := re.fullmatch(rf"{layers_prefix}\.(\d+)\.(.+)", name):
        layer = int(in_layer[1])
        # A stored tensor that no module of transformers takes has no `layer`, whatever its name.
        is_unused = layer < table.sizes.layers and info.layer is None
        if is_unused:
            return None
        return Spot(layer, in_layer[2], expert)
    root = layers_prefix.removesuffix("layers")
    if name.startswith(root):
        return Spot(None, name.removeprefix(root))
    return None


def _without_expert_number(name: str) -> tuple[str, int | None]:
    """Splits "mlp.experts.3.up_proj" into "mlp.experts.up_proj" and 3."""
    number = re.search(r"(?<=experts\.)(\d+)\.", name)
    if not number:
        return name, None
    return name[: number.start()] + name[number.end() :], int(number[1])


def places_of(spot: Spot, places: Places) -> list[To]:
    """Returns all that `places` lists for a weight, under its own name or its module's."""
    module, dot, ending = spot.name.rpartition(".")
    if spot.name in places or ending not in ("weight", "bias"):
        listed = places.get(spot.name, ())
        suffix = ""
    else:
        listed = places.get(module, ())
        suffix = dot + ending
    if isinstance(listed, str):
        listed = To(listed)
    if isinstance(listed, To):
        listed = (listed,)
    return [To(to.name + suffix, *to.transforms) for to in listed]


def target_tensors(placed: Iterable[tuple[WeightInfo, Spot, To]]) -> list[TargetTensor]:
    """Gathers the weights that go to one name into one tensor."""
    # By the tensor's name, and then by the expert.
    members: dict[str, dict[int | None, list[WeightInfo]]] = defaultdict(lambda: defaultdict(list))
    layers = {}
    transforms = {}
    for info, spot, to in placed:
        members[to.name][spot.expert].append(info)
        layers[to.name] = spot.layer
        transforms[to.name] = to.transforms

    tensors = []
    for name, by_expert in members.items():
        experts = sorted(by_expert, key=lambda expert: expert or 0)
        tensor = TargetTensor(
            name=name,
            layer=layers[name],
            groups=tuple(tuple(by_expert[expert]) for expert in experts),
            is_stacked=None not in by_expert,
            transforms=transforms[name],
        )
        tensors.append(tensor)
    return tensors


def restored(parts_by_tensor: Mapping[TargetTensor, Sequence[Entry]]) -> dict[str, Entry]:
    """Returns the store's weights, from each tensor's `parts`."""
    # Several tensors may each hold some rows or columns of the same weights.
    tensors_by_groups = defaultdict(list)
    for tensor in parts_by_tensor:
        tensors_by_groups[tensor.groups].append(tensor)

    weights: dict[str, Entry] = {}
    for groups, tensors in tensors_by_groups.items():
        wholes = []
        for index in range(len(groups)):
            parts = {tensor: parts_by_tensor[tensor][index] for tensor in tensors}
            wholes.append(_whole(parts))
        weights |= StoredTensor(tensors[0].name, groups).cut(wholes)
    return weights


def _whole(parts: Mapping[TargetTensor, Entry]) -> Entry:
    """Returns one group's joined weights, from what each tensor holds of them.

    If quantized parts make no single `Quantized` in the store's layout, it is a `Rearranged`.
    """
    encodings = {part.encoding if isinstance(part, Quantized) else None for part in parts.values()}
    are_floats = encodings == {None}
    are_alike = len(encodings) == 1
    if are_floats or (are_alike and all(tensor.keeps_blocks for tensor in parts)):
        return _joined(parts)

    floats = {}
    in_target = {}
    for tensor, part in parts.items():
        # A plain entry, so that the transforms act on the floats and not on the codes.
        dequantized = Entry(part.shape, part.dtype, lambda value: value, part)
        floats[tensor] = dequantized.reshape(*tensor.shapes[-1])
        # With the part goes the function that lays a float weight out alike, for `verify`.
        in_target[tensor.name] = (part, tensor.as_matrix)
    return Rearranged(_joined(floats), in_target)


def _joined(parts: Mapping[TargetTensor, Entry]) -> Entry:
    """Undoes each tensor's transforms, and puts what they picked back in its order."""
    pieces = [_back_to_pick(tensor, part) for tensor, part in parts.items()]
    picks = [tensor.pick for tensor in parts if tensor.pick]
    if not picks:
        return pieces[0]

    axis = picks[0].axis
    if axis == 0:
        first_tensor = next(iter(parts))
        whole = fuse(pieces, first_tensor.name)
    else:
        whole = concat(pieces, axis)
    order: list[int] = []
    for pick in picks:
        order.extend(pick.order)
    return Pick(tuple(order), axis).back(whole, whole.shape)


def _back_to_pick(tensor: TargetTensor, part: Entry) -> Entry:
    """Undoes a tensor's transforms, but for a pick: that takes the other tensors' parts too."""
    steps = list(zip(tensor.transforms, tensor.shapes[:-1], strict=True))
    if tensor.pick:
        steps = steps[1:]
    for transform, shape_before in reversed(steps):
        part = transform.back(part, shape_before)
    return part
