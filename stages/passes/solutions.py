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
    """They are for a job's own requests. On its way the walk also serves those that other jobs have wished for."""

    def __init__(self, walk: Walk, method: Method, requests: Sequence[Request]) -> None:
        self.walk, self.method = walk, method
        table = walk.model.table
        self.names = PartNames.of(method, requests, table)
        self.infos = {info.name: info for info in table.weights if info.is_linear}
        self._own = dict.fromkeys(requests)
        self.requests = list(dict.fromkeys([*requests, *cast(Sequence[Request], walk.wished)]))
        self._by_layer = by_layer(self.requests, table)
        # The float model's head is always measured. A sequential walk comes to it only to solve it.
        has_head = bool(self._by_layer[-1]) if method.sequential else table.head is not None
        self.recorded_layers = range(walk.layers + has_head)

    @property
    def sensitivity(self) -> Sensitivity:
        (work,) = self.walk.needs
        return cast(Sensitivity, work.result())

    @cached_property
    def token_worth(self) -> float:
        return worth_of(self.walk.given_samples.drawn.result())

    def solution(self, request: Request) -> Part | None:
        return self.walk.part(self.names.of_solution(request))

    def record(self, layer: int) -> Part | None:
        return self.walk.part(self.names.of_record(layer))

    def is_own(self, request: Request) -> bool:
        return request in self._own

    def missing(self, layer: int) -> list[Request]:
        def is_there(request: Request) -> bool:
            if self.is_own(request):
                return self.solution(request) is not None
            return self.walk.cached.has(self.names.of_solution(request))

        return [request for request in self._by_layer[layer] if not is_there(request)]

    def own_requests(self, layer: int) -> list[Request]:
        return list(filter(self.is_own, self._by_layer[layer]))

    def cached_solutions(self, layer: int) -> dict[Request, Part]:
        return {
            request: part
            for request in self.own_requests(layer)
            if (part := self.solution(request))
        }

    def keep_solution(
        self, request: Request, weights: Mapping[str, Parts], notes: Sequence[Note]
    ) -> None:
        tensors = {
            f"{name}.{key}": part for name, parts in weights.items() for key, part in parts.items()
        }
        keep = (
            self.walk.keep if self.is_own(request) else self.walk.cached.put
        )  # another job's is not held open
        keep(self.names.of_solution(request), tensors, notes)

    def keep_record(
        self, layer: int, tensors: Mapping[str, torch.Tensor], notes: Sequence[Note]
    ) -> None:
        self.walk.keep(self.names.of_record(layer), tensors, notes)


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
    """From the tensors of its request's part. A table is larger than a layer, so it is unpacked in runs of rows."""
    encoding = solver.rounding.encoding
    compact = {key: tensor_named(f"{info.name}.{key}") for key in stored_layout(info, solver)}
    if info.layer is not None:
        return Quantized(encoding, expanded(encoding, compact, info.shape))
    runs, first = [], 0
    for block in in_row_blocks(Entry(info.shape, torch.int8, torch.empty)):
        height = block.shape[0]
        rows = {key: compact[key].narrow(0, first, height) for key in encoding.parts_by_row}
        runs.append(Quantized(encoding, expanded(encoding, compact | rows, block.shape)))
        first += height
    whole = fuse(runs, info.name)
    assert isinstance(whole, Quantized)
    return whole
