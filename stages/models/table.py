"""The module table: a model's tensors, with their names in the store, files and transformers.

`WeightInfo.weight` is the store's name, `WeightInfo.live` is transformers', and
`StoredTensor.tensor` is the files'.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Literal

from pipeline.entry import Entry, concat, stack
from pipeline.lazy import torch
from stages.numerics.quantized import Quantized, fuse

Kind = Literal["linear", "expert", "router", "embedding", "head", "buffer", "other"]
# A tower is for pictures, and includes its projector.
Stack = Literal["language", "tower", "audio", "drafter"]
MODULE_LIMIT = 200_000  # a config that describes more modules is refused


@dataclass(frozen=True, eq=False, slots=True)
class WeightInfo:
    """One tensor of the store.

    A linear layer's weight is [outputs, inputs], and each expert has its own. Infos compare by
    identity, so those of two tables are never equal.
    """

    weight: str  # its name in the store
    shape: tuple[int, ...]
    kind: Kind = "other"
    # Its key in transformers' state dict. For an expert, it is the name of the experts' module.
    live: str | None = None
    layer: int | None = None  # None outside the language model's layers
    expert: int | None = None
    part: str = ""  # q, k, v, out, gate, up, down and so on, where that is known
    fused_as: str = ""  # the engines' name for its fused set, such as qkv_proj
    float_reason: str | None = None  # why no scheme takes it, though it is a weight matrix
    stack: Stack = "language"

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def fused_name(self) -> str:
        """The name of the layer that engines run it in: that of its fused set, or its own."""
        if not self.fused_as:
            return self.name
        parent = self.name.rpartition(".")[0]
        return f"{parent}.{self.fused_as}"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    @property
    def module(self) -> str | None:
        """The module of transformers that computes with it."""
        if self.live is None or self.kind == "expert":
            return self.live
        return self.live.rpartition(".")[0]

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
    """One tensor of a float checkpoint, and the weights that it holds.

    A *group* is the weights that make one matrix, joined along their outputs. It has nothing to do
    with quantization groups. So `groups` is `((q,),)` for a plain q_proj, `((q, k, v),)` for a
    fused qkv tensor, and `((gate, up), (gate, up), ...)` for stacked experts, with a group for
    each.

    Reading goes from the tensor through `matrices` and `cut` to the weights. Writing goes back
    through `fused` and `joined`.
    """

    tensor: str
    groups: tuple[tuple[WeightInfo, ...], ...]
    transposed: bool = False  # [inputs, outputs]
    # How it holds E experts, each of N outputs and K inputs: stacked is [E, N, K], flat [E*N, K].
    experts: Literal["stacked", "flat"] | None = None
    interleaved: bool = False  # the outputs of a group's members alternate
    # For stacked experts, the separate tensors of each expert that a checkpoint has in this one's
    # place once they are quantized.
    apart: tuple[StoredTensor, ...] = ()

    @property
    def name(self) -> str:
        return self.tensor.removesuffix(".weight")

    @property
    def first(self) -> WeightInfo:
        return self.groups[0][0]

    @property
    def weights(self) -> list[WeightInfo]:
        return list(chain.from_iterable(self.groups))

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape of one group's matrix, outputs first."""
        group = self.groups[0]
        if len(group) == 1:
            return self.first.shape
        outputs = sum(info.shape[0] for info in group)
        return outputs, *self.first.shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape(self.matrix_shape)

    def stored_shape(self, matrix: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a tensor that has such a matrix for each group, laid out as this one is."""
        if self.transposed:
            matrix = tuple(reversed(matrix))
        if self.experts == "stacked":
            return len(self.groups), *matrix
        if self.experts == "flat":
            return len(self.groups) * matrix[0], *matrix[1:]
        return matrix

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
        """Makes the stored tensor from each group's matrix. It is the reverse of `matrices`."""
        parts = [matrix.transpose() if self.transposed else matrix for matrix in matrices]
        return stack(parts) if self.experts == "stacked" else concat(parts)

    def cut(self, matrices: Sequence[Entry]) -> dict[str, Entry]:
        """Each weight's part of its group's matrix."""
        weights = {}
        for group, matrix in zip(self.groups, matrices, strict=True):
            if self.interleaved:
                matrix = _regrouped(matrix, group[0].shape[0])
            start = 0
            for info in group:
                if len(group) == 1:
                    weights[info.weight] = matrix
                else:
                    weights[info.weight] = matrix.narrow(0, start, info.shape[0])
                    start += info.shape[0]
        return weights

    def fused(self, store: Mapping[str, Entry]) -> list[Entry]:
        """Makes each group's matrix from its weights. It is the reverse of `cut`."""
        matrices = []
        for group in self.groups:
            matrices.append(fuse([store[info.weight] for info in group], self.name))
        if self.interleaved:
            return [_regrouped(matrix, len(self.groups[0])) for matrix in matrices]
        return matrices


def _regrouped(matrix: Entry, runs: int) -> Entry:
    """Interleaves a matrix's rows, or undoes that.

    It reads the rows as `runs` blocks of equal length, and takes the first row of each block, then
    the second, and so on. With two blocks, g0 g1 g2 u0 u1 u2 becomes g0 u0 g1 u1 g2 u2. With three,
    that turns back.
    """
    if isinstance(matrix, Quantized):
        # Every format that holds such experts has scales for each row.
        parts = {name: _regrouped(part, runs) for name, part in matrix.parts.items()}
        return Quantized(matrix.encoding, parts)
    return matrix.map(lambda value: value.unflatten(0, (runs, -1)).transpose(0, 1).flatten(0, 1))


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model that limit samples and parallel layouts."""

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

    stored: str  # its name in the files
    live: str  # its name in transformers


@dataclass(frozen=True)
class Conversion:
    """A tensor that transformers makes from stored ones while it loads them."""

    sources: tuple[str, ...]  # their names in the store
    compute: Callable[..., torch.Tensor]  # takes their values, in that order


@dataclass(frozen=True, eq=False)
class Table:
    """Says what a model is, without reading a weight."""

    stored: Sequence[StoredTensor]  # in the order of the files
    sizes: Sizes
    layers: str  # the list of decoder layers, in transformers
    tied: bool  # the config makes the head and the embedding one tensor
    attention: Mapping[int, Attention]  # by layer
    ignored: Sequence[str] = ()  # globs of stored buffers that mean nothing
    # Maps a tied key of transformers to the store's tensor that it shares. The head and the
    # embedding are not here: each has an info of its own.
    ties: Mapping[str, str] = field(default_factory=dict)
    conversions: Mapping[str, Conversion] = field(default_factory=dict)  # by key of transformers
    lacks_tower: bool = False  # the config has a vision tower, and the files have no tensor of it

    @cached_property
    def weights(self) -> list[WeightInfo]:
        return list(chain.from_iterable(stored.weights for stored in self.stored))

    @cached_property
    def by_layer(self) -> Mapping[int | None, list[WeightInfo]]:
        weights = defaultdict(list)
        for info in self.weights:
            weights[info.layer].append(info)
        return weights

    @cached_property
    def stacks(self) -> Mapping[Stack, list[WeightInfo]]:
        weights = defaultdict(list)
        for info in self.weights:
            weights[info.stack].append(info)
        return weights

    @cached_property
    def by_part(self) -> Mapping[tuple[int | None, str], list[WeightInfo]]:
        """The weights by layer and part: there is one, or one for each expert."""
        weights = defaultdict(list)
        for info in self.weights:
            weights[info.layer, info.part].append(info)
        return dict(weights)

    @cached_property
    def by_name(self) -> Mapping[str, WeightInfo]:
        return {info.weight: info for info in self.weights}

    def of_expert(self, info: WeightInfo, expert: int) -> WeightInfo:
        """The same projection of another expert."""
        return self._experts[info.live, info.part, expert]

    @cached_property
    def _experts(self) -> Mapping[tuple[str | None, str, int | None], WeightInfo]:
        experts = [info for info in self.weights if info.kind == "expert"]
        return {(info.live, info.part, info.expert): info for info in experts}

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
        """The layers that schemes take by default, in the sets that engines fuse.

        Engines run each set as one layer, so it gets one scheme.
        """
        sets = defaultdict(list)
        for info in self.weights:
            if info.is_quantized_by_default:
                sets[info.fused_name].append(info)
        return [tuple(members) for members in sets.values()]

    @cached_property
    def input_sets(self) -> list[list[WeightInfo]]:
        """The sets of layers that get one static input scale.

        Each is a fused set, taken over all the experts of a module.
        """
        sets: dict[object, list[WeightInfo]] = defaultdict(list)
        for members in self.fused_sets:
            first = members[0]
            if first.kind == "expert":
                sets[first.live, first.part].extend(members)
            else:
                sets[first.weight].extend(members)
        return list(sets.values())

    @cached_property
    def stored_names(self) -> dict[WeightInfo, str]:
        """What the files call each weight's module, with experts apart where they can be."""
        names = {}
        for stored in self.stored_with(set(self.weights)):
            for info in stored.weights:
                names[info] = stored.name
        return names

    @property
    def parameters(self) -> int:
        """The number of values in all tensors. A tied head does not count."""
        tied_head = self.head if self.tied else None
        return sum(math.prod(info.shape) for info in self.weights if info is not tied_head)

    def with_one_expert(self) -> Table:
        """A table with only each layer's first expert.

        Engines run a layer's experts alike, so the first stands for all where only that is asked.
        """
        kept = []
        for stored in self.stored:
            if stored.first.expert:  # it holds one of the later experts
                continue
            apart = tuple(single for single in stored.apart if not single.first.expert)
            kept.append(replace(stored, groups=stored.groups[:1], apart=apart))
        return replace(self, stored=kept)

    def stored_with(self, quantized: Container[WeightInfo]) -> Iterator[StoredTensor]:
        """The tensors of a checkpoint in which those weights are quantized."""
        for stored in self.stored:
            if stored.apart and stored.first in quantized:
                yield from stored.apart
            else:
                yield stored
