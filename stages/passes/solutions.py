"""What is wanted of the solver's walk, and what the cache has of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import cast

from pipeline.cache import Part
from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.data.variations import worth_of
from stages.models.table import WeightInfo
from stages.numerics.compact import compact_layout, expanded
from stages.numerics.gptq import Note, Solver
from stages.numerics.quantized import Parts, Quantized, fuse
from stages.passes.method import Method, PartNames, Request, by_layer
from stages.passes.sensitivity import Sensitivity
from stages.passes.walk import Walk
from stages.sources.weights import in_row_blocks


class Solutions:
    """Knows a walk's requests, and which of their solutions the cache has.

    The walk is made for a job's own requests. On its way it also serves those that other jobs have
    wished for.
    """

    def __init__(self, walk: Walk, method: Method, requests: Sequence[Request]) -> None:
        self.walk = walk
        self.method = method
        table = walk.model.table
        self.names = PartNames.of(method, requests, table)
        self.infos = {info.name: info for info in table.weights if info.is_linear}
        self._own_requests = set(requests)
        self.requests = with_wishes(requests, walk)
        self._by_layer = by_layer(self.requests, table)
        # A walk on the float model always records the head's inputs, for the importance matrix. A
        # sequential walk comes to the head only to solve it.
        has_head = table.head is not None
        solves_head = bool(self._by_layer[-1])
        visits_head = solves_head if method.sequential else has_head
        self.recorded_layers = range(walk.layers + 1 if visits_head else walk.layers)

    @property
    def sensitivity(self) -> Sensitivity:
        """The result of `Gradients`, which `Solving.needs` plans if anything will read it."""
        (work,) = self.walk.needs
        return cast(Sensitivity, work.result())

    @cached_property
    def token_worth(self) -> float:
        """How much a token tells on average, where new text counts 1 and its variations less."""
        return worth_of(self.walk.given_samples.drawn.result())

    def solution(self, request: Request) -> Part | None:
        return self.walk.part(self.names.of_solution(request))

    def record(self, layer: int) -> Part | None:
        return self.walk.part(self.names.of_record(layer))

    def is_own(self, request: Request) -> bool:
        """Whether this job asks for it, and does not just grant another's wish."""
        return request in self._own_requests

    def missing(self, layer: int) -> list[Request]:
        """The layer's requests that the cache lacks, wishes included."""

        def is_there(request: Request) -> bool:
            if self.is_own(request):
                return self.solution(request) is not None
            return self.walk.cached.has(self.names.of_solution(request))

        return [request for request in self._by_layer[layer] if not is_there(request)]

    def own_requests(self, layer: int) -> list[Request]:
        return [request for request in self._by_layer[layer] if self.is_own(request)]

    def cached_solutions(self, layer: int) -> dict[Request, Part]:
        """What the cache has of this job's own requests for a layer."""
        parts = {}
        for request in self.own_requests(layer):
            if part := self.solution(request):
                parts[request] = part
        return parts

    def keep_solution(
        self, request: Request, weights: Mapping[str, Parts], notes: Sequence[Note]
    ) -> None:
        tensors = {}
        for name, parts in weights.items():
            for key, part in parts.items():
                tensors[f"{name}.{key}"] = part
        part_name = self.names.of_solution(request)
        if self.is_own(request):
            self.walk.keep(part_name, tensors, notes)
        else:  # another job's is not held open
            self.walk.cached.put(part_name, tensors, notes)

    def keep_record(
        self, layer: int, tensors: Mapping[str, torch.Tensor], notes: Sequence[Note]
    ) -> None:
        self.walk.keep(self.names.of_record(layer), tensors, notes)


def with_wishes(requests: Sequence[Request], walk: Walk) -> list[Request]:
    """A job's own requests, and then those that only other jobs wish of the walk."""
    wished = cast(Sequence[Request], walk.wished)
    return list(dict.fromkeys([*requests, *wished]))


def stored_layout(
    info: WeightInfo, solver: Solver
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the dtype of each tensor that the cache holds of a solved weight."""
    layout = compact_layout(solver.rounding.encoding, info.shape)
    if solver.is_shuffled:
        layout["g_idx"] = (info.shape[1:], torch.int32)
    return layout


def solved_weight(
    info: WeightInfo, solver: Solver, tensor_named: Callable[[str], Entry]
) -> Quantized:
    """A solved weight, lazily unpacked from the tensors of its request's part."""
    encoding = solver.rounding.encoding
    compact = {key: tensor_named(f"{info.name}.{key}") for key in stored_layout(info, solver)}
    if info.layer is not None:
        return Quantized(encoding, expanded(encoding, compact, info.shape))
    # The head is larger than a layer, so it is unpacked some rows at a time. `only_shape` says
    # where to cut, and is never read.
    only_shape = Entry(info.shape, torch.int8, torch.empty)
    runs = []
    first = 0
    for block in in_row_blocks(only_shape):
        height = block.shape[0]
        rows = {key: compact[key].narrow(0, first, height) for key in encoding.parts_by_row}
        runs.append(Quantized(encoding, expanded(encoding, compact | rows, block.shape)))
        first += height
    whole = fuse(runs, info.name)
    assert isinstance(whole, Quantized)
    return whole
