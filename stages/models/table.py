"""The module table: every tensor of a model, under its name in the store, in the files and in transformers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from pipeline.entry import Entry, concat, stack
from pipeline.lazy import torch
from stages.numerics.quantized import Quantized, fuse

Kind = Literal["linear", "expert", "router", "embedding", "head", "buffer", "other"]
Stack = Literal[
    "language", "tower", "audio", "drafter"
]  # a tower is for pictures, and includes its projector
MODULE_LIMIT = 200_000


@dataclass(frozen=True, eq=False, slots=True)
class WeightInfo:
    """One tensor of the store. A linear layer's weight is [outputs, inputs], and each expert has its own."""

    weight: str  # its name in the store
    shape: tuple[int, ...]
    kind: Kind = "other"
    live: str | None = (
        None  # its key in transformers' state dict; for an expert, the name of the experts' module
    )
    layer: int | None = None  # None outside the language model's layers
    expert: int | None = None
    part: str = ""  # q, k, v, out, gate, up, down and so on, where that is known
    fused_as: str = ""  # what engines call it together with the siblings that they fuse it with
    float_reason: str | None = None  # why no scheme takes it, though it is a weight matrix
    stack: Stack = "language"

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def fused_name(self) -> str:
        return f"{self.name.rpartition('.')[0]}.{self.fused_as}" if self.fused_as else self.name

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    @property
    def module(self) -> str | None:
        """The module of transformers that computes with it."""
        return (
            self.live
            if self.live is None or self.kind == "expert"
            else self.live.rpartition(".")[0]
        )

    @property
    def is_linear(self) -> bool:
        return self.kind in ("linear", "expert", "router", "head")

    @property
    def is_solvable(self) -> bool:
        """Whether it is a plain product within the model that transformers runs."""
        return self.kind in ("linear", "expert", "head") and self.live is not None

    @property
    def is_quantized_by_default(self) -> bool:
        return self.kind in ("linear", "expert") and self.float_reason is None


FusedSet = tuple[WeightInfo, ...]


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a float checkpoint, and the weights that it holds: one group of them, or one for each expert."""

    tensor: str
    groups: tuple[tuple[WeightInfo, ...], ...]
    transposed: bool = False  # [inputs, outputs]
    experts: Literal["stacked", "flat"] | None = None  # all in one [E, N, K] or [E*N, K]
    interleaved: bool = False  # the outputs of a group's members alternate
    apart: tuple[
        StoredTensor, ...
    ] = ()  # the tensors that stacked experts become once they are quantized

    @property
    def name(self) -> str:
        return self.tensor.removesuffix(".weight")

    @property
    def first(self) -> WeightInfo:
        return self.groups[0][0]

    @property
    def weights(self) -> list[WeightInfo]:
        return [info for group in self.groups for info in group]

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """Of one group, outputs first."""
        group = self.groups[0]
        return (
            (sum(info.shape[0] for info in group), *group[0].shape[1:])
            if len(group) > 1
            else group[0].shape
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape(self.matrix_shape)

    def stored_shape(self, matrix: tuple[int, ...]) -> tuple[int, ...]:
        """Of a tensor that holds such a matrix for each group, laid out as this one is."""
        each = matrix[::-1] if self.transposed else matrix
        if self.experts == "stacked":
            return len(self.groups), *each
        return (len(self.groups) * each[0], *each[1:]) if self.experts else each

    def matrix(self, entry: Entry, group: int) -> Entry:
        """One group's part of the stored tensor, outputs first."""
        if self.experts == "stacked":
            entry = entry.narrow(0, group, 1).reshape(*entry.shape[1:])
        elif self.experts:
            height = entry.shape[0] // len(self.groups)
            entry = entry.narrow(0, group * height, height)
        return entry.transpose() if self.transposed else entry

    def matrices(self, entry: Entry) -> list[Entry]:
        return [self.matrix(entry, group) for group in range(len(self.groups))]

    def joined(self, matrices: Sequence[Entry]) -> Entry:
        """The reverse of `matrices`."""
        parts = [matrix.transpose() if self.transposed else matrix for matrix in matrices]
        return stack(parts) if self.experts == "stacked" else concat(parts)

    def cut(self, matrices: Sequence[Entry]) -> dict[str, Entry]:
        """Each weight's part of its group's matrix."""
        found = {}
        for group, matrix in zip(self.groups, matrices, strict=True):
            if self.interleaved:
                matrix = _regrouped(matrix, group[0].shape[0])
            start = 0
            for info in group:
                found[info.weight] = (
                    matrix.narrow(0, start, info.shape[0]) if len(group) > 1 else matrix
                )
                start += math.prod(info.shape[:1])
        return found

    def fused(self, store: Mapping[str, Entry]) -> list[Entry]:
        """The reverse of `cut`."""
        matrices = [
            fuse([store[info.weight] for info in group], self.name) for group in self.groups
        ]
        return (
            [_regrouped(each, len(self.groups[0])) for each in matrices]
            if self.interleaved
            else matrices
        )


def _regrouped(matrix: Entry, runs: int) -> Entry:
    """Reads the rows as `runs` runs, and takes the first of each run, then the second of each, and so on."""
    if isinstance(
        matrix, Quantized
    ):  # every format that holds such experts has scales for each row
        return Quantized(
            matrix.encoding, {name: _regrouped(part, runs) for name, part in matrix.parts.items()}
        )
    return matrix.map(lambda value: value.unflatten(0, (runs, -1)).transpose(0, 1).flatten(0, 1))


@dataclass(frozen=True)
class Sizes:
    """What limits samples and parallel layouts."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int  # of one expert, if there are any
    vocab: int
    positions: int
    experts: int = 0


@dataclass(frozen=True)
class Attention:
    """A layer's module that caches keys and values."""

    stored: str
    live: str


@dataclass(frozen=True)
class Conversion:
    """A tensor that transformers makes from stored ones while it loads them."""

    sources: tuple[str, ...]
    compute: Callable[..., torch.Tensor]


@dataclass(frozen=True, eq=False)
class Table:
    stored: Sequence[StoredTensor]  # in the order of the files
    sizes: Sizes
    layers: str  # the list of decoder layers, in transformers
    tied: bool  # the config makes the head and the embedding one tensor
    attention: Mapping[int, Attention]  # by layer
    ignored: Sequence[str] = ()  # globs of stored buffers that mean nothing
    ties: Mapping[str, str] = field(
        default_factory=dict
    )  # further keys of transformers for a tensor of the store
    conversions: Mapping[str, Conversion] = field(default_factory=dict)  # by key of transformers
    lacks_tower: bool = (
        False  # the config has a vision tower, and the files have none of its tensors
    )

    @cached_property
    def weights(self) -> list[WeightInfo]:
        return [info for stored in self.stored for info in stored.weights]

    @cached_property
    def by_layer(self) -> Mapping[int | None, list[WeightInfo]]:
        found = defaultdict(list)
        for info in self.weights:
            found[info.layer].append(info)
        return found

    @cached_property
    def stacks(self) -> Mapping[Stack, list[WeightInfo]]:
        found = defaultdict(list)
        for info in self.weights:
            found[info.stack].append(info)
        return found

    @cached_property
    def by_part(self) -> Mapping[tuple[int | None, str], list[WeightInfo]]:
        """For a layer and a part: its one weight, or one for each expert."""
        found = defaultdict(list)
        for info in self.weights:
            found[info.layer, info.part].append(info)
        return dict(found)

    @cached_property
    def by_name(self) -> Mapping[str, WeightInfo]:
        return {info.weight: info for info in self.weights}

    def of_expert(self, info: WeightInfo, expert: int) -> WeightInfo:
        """The same projection of another expert."""
        return self._experts[info.live, info.part, expert]

    @cached_property
    def _experts(self) -> Mapping[tuple[str | None, str, int | None], WeightInfo]:
        return {
            (info.live, info.part, info.expert): info
            for info in self.weights
            if info.kind == "expert"
        }

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {info.weight: info.shape for info in self.weights}

    @cached_property
    def embedding(self) -> WeightInfo:
        return self.by_part[None, "embedding"][0]

    @cached_property
    def head(self) -> WeightInfo | None:
        return next((info for info in self.by_layer[None] if info.kind == "head"), None)

    @cached_property
    def fused_sets(self) -> list[FusedSet]:
        """The layers that schemes take by default. Engines run each set as one layer, so it gets one scheme."""
        sets = defaultdict(list)
        for info in self.weights:
            if info.is_quantized_by_default:
                sets[info.fused_name].append(info)
        return [tuple(members) for members in sets.values()]

    @cached_property
    def input_sets(self) -> list[list[WeightInfo]]:
        """The layers that get one static input scale: a fused set, taken over all the experts of a module."""
        sets: dict[object, list[WeightInfo]] = defaultdict(list)
        for members in self.fused_sets:
            first = members[0]
            sets[(first.live, first.part) if first.kind == "expert" else first.weight].extend(
                members
            )
        return list(sets.values())

    @cached_property
    def stored_names(self) -> dict[WeightInfo, str]:
        """What the files call each weight's module, with experts apart where they can be."""
        return {
            info: stored.name
            for stored in self.stored_with(set(self.weights))
            for info in stored.weights
        }

    @property
    def parameters(self) -> int:
        return sum(
            math.prod(info.shape) for info in self.weights if info is not self.head or not self.tied
        )

    def with_one_expert(self) -> Table:
        """Engines run a layer's experts alike, so the first stands for all where only that is asked."""

        def first_of(stored: StoredTensor) -> StoredTensor:
            apart = tuple(each for each in stored.apart if not each.first.expert)
            return replace(stored, groups=stored.groups[:1], apart=apart)

        return replace(
            self, stored=[first_of(stored) for stored in self.stored if not stored.first.expert]
        )

    def stored_with(self, quantized: Container[WeightInfo]) -> Iterator[StoredTensor]:
        """The tensors of a checkpoint in which those weights are quantized."""
        for stored in self.stored:
            yield from stored.apart if stored.apart and stored.first in quantized else (stored,)
