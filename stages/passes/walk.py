"""One walk over a model for the solver: what is wanted of it, and what the cache has of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from pipeline.cache import CachedResult, Part
from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.data.variations import worth_of
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.compact import compact_layout, expanded
from stages.numerics.gptq import Note, Solver
from stages.numerics.quantized import Parts, Quantized, fuse
from stages.passes.method import Method, PartNames, Request, by_layer
from stages.passes.sensitivity import Sensitivity, sensitivity
from stages.sources.weights import in_row_blocks


class Walk:
    """It is for a job's own requests. On its way it also serves those that other jobs have wished for."""

    def __init__(
        self,
        store: Store,
        ctx: Context,
        method: Method,
        names: PartNames,
        requests: Sequence[Request],
        wished: Sequence[Request],
        cached: CachedResult,
    ) -> None:
        self.store, self.ctx, self.method, self.names, self._cached = store, ctx, method, names, cached
        table = model_of(store).table
        self.infos = {info.name: info for info in table.weights if info.is_linear}
        self._own = dict.fromkeys(requests)
        self._wanted = by_layer(dict.fromkeys([*requests, *wished]), table)
        self.parts = {request: part for request in requests if (part := cached.get(names.of_solution(request)))}
        # The float model's head is always measured. A sequential walk comes to it only to solve it.
        has_head = bool(self._wanted[-1]) if method.sequential else table.head is not None
        self.records = [cached.get(names.of_record(layer)) for layer in range(table.sizes.layers + has_head)]

    @cached_property
    def sensitivity(self) -> Work[Sensitivity]:
        return sensitivity(self.store, self.ctx)

    @cached_property
    def token_worth(self) -> float:
        return worth_of(SAMPLES.require(self.store).drawn.result())

    @property
    def is_done(self) -> bool:
        """For this job."""
        return all(self.records) and self.parts.keys() >= self._own.keys()

    def layers_to_do(self) -> list[int]:
        """The head counts as the one after the last."""
        return [layer for layer in range(len(self.records)) if self.missing(layer) or not self.has_record(layer)]

    def is_own(self, request: Request) -> bool:
        return request in self._own

    def missing(self, layer: int) -> list[Request]:
        def is_there(request: Request) -> bool:
            if self.is_own(request):
                return request in self.parts
            return self._cached.has(self.names.of_solution(request))

        return [request for request in self._wanted[layer] if not is_there(request)]

    def cached_solutions(self, layer: int) -> dict[Request, Part]:
        return {request: part for request, part in self.parts.items() if request.layer == layer}

    def has_record(self, layer: int) -> bool:
        return self.records[layer] is not None

    def keep_solution(self, request: Request, weights: Mapping[str, Parts], notes: Sequence[Note]) -> None:
        tensors = {f"{name}.{key}": part for name, parts in weights.items() for key, part in parts.items()}
        part = self._cached.put(self.names.of_solution(request), tensors, notes)
        if self.is_own(request):
            self.parts[request] = part

    def keep_record(self, layer: int, tensors: Mapping[str, torch.Tensor], notes: Sequence[Note]) -> None:
        self.records[layer] = self._cached.put(self.names.of_record(layer), tensors, notes)


def stored_layout(info: WeightInfo, solver: Solver) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the dtype of each tensor that the cache holds of a solved weight."""
    layout = compact_layout(solver.rounding.encoding, info.shape)
    if solver.is_shuffled:
        layout["g_idx"] = (info.shape[1:], torch.int32)
    return layout


def solved_weight(info: WeightInfo, solver: Solver, tensor_named: Callable[[str], Entry]) -> Quantized:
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
