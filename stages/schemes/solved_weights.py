"""The solver's results as lazy weights.

Each solution goes to disk, so that nothing is ever solved twice.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Fact, Store
from pipeline.work import Work
from stages.models.model import model_of
from stages.models.table import FusedSet
from stages.numerics.gptq import Solver
from stages.numerics.quantized import Quantized
from stages.passes.input_squares import MeasuredInputs
from stages.passes.method import Method, Request, requests_for
from stages.passes.solutions import solved_weight, stored_layout
from stages.passes.solving import Solved, Solving


def solved_weights(
    store: Store,
    ctx: Context,
    solvers: Mapping[FusedSet, Solver],
    method: Method,
    is_embedding: bool,
) -> dict[str, Quantized]:
    """Plans the solve, and gives the weights that read their parts from it, by name.

    `is_embedding` says that the embedding will take the head's solution.
    """
    # With `drift` a head makes up for the errors of earlier layers, unless it is the embedding too.
    # Without it the flag changes nothing, so it is left out of the request and of its cache key.
    requests = requests_for(model_of(store).table, solvers, is_embedding and method.drift)
    work = Solving(method, tuple(requests)).plan(store, ctx)
    # Requests and solutions use `info.name`, which is the store's `info.weight` without ".weight".
    infos = {info.name: info for info in chain.from_iterable(solvers)}

    def read(request: Request, name: str, solved: Solved) -> torch.Tensor:
        return solved.solutions[request].tensors[name].read()

    weights = {}
    for request in requests:
        for name in request.names:
            info = infos[name]
            tensors = {}
            for part, (shape, dtype) in stored_layout(info, request.solver).items():
                key = f"{name}.{part}"
                tensors[key] = Entry(shape, dtype, partial(read, request, key), work)
            weights[info.weight] = solved_weight(info, request.solver, tensors.__getitem__)
    return weights


@dataclass(frozen=True)
class FloatModel:
    """The model as the quantize stage was given it, before that stage rotates or quantizes it."""

    store: Store
    ctx: Context

    def measured_inputs(self) -> Work[MeasuredInputs]:
        """Plans the measuring of the layers' inputs.

        GGUF's importance matrix is made from them. Any walk of the solver that is not sequential
        records them, so this one has no requests: it finds them in the cache, or only measures.
        """
        walk = Solving(Method(), ()).plan(self.store, self.ctx)
        return Work("inputs", lambda: MeasuredInputs(walk.result().records), walk)

    def merged(self, other: FloatModel, base: FloatModel | None) -> FloatModel:
        """Keeps this one, as two branches that quantize other tensors began with the same model."""
        return self


FLOAT_MODEL = Fact[FloatModel]("float model", "quantize")
