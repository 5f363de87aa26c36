"""The solver's results as lazy weights. Each solution goes to disk, so that nothing is ever solved twice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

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
    """`is_embedding` says that the embedding will take the head's solution."""
    # Only a head that makes up for earlier errors depends on whether it is the embedding.
    requests = requests_for(model_of(store).table, solvers, is_embedding and method.drift)
    work = Solving(method, tuple(requests)).plan(store, ctx)
    infos = {info.name: info for members in solvers for info in members}

    def read(request: Request, name: str, solved: Solved) -> torch.Tensor:
        return solved.solutions[request].tensors[name].read()

    weights = {}
    for request in requests:
        for name in request.names:
            info = infos[name]
            tensors = {
                f"{name}.{key}": Entry(*form, partial(read, request, f"{name}.{key}"), work)
                for key, form in stored_layout(info, request.solver).items()
            }
            weights[info.weight] = solved_weight(info, request.solver, tensors.__getitem__)
    return weights


@dataclass(frozen=True)
class FloatModel:
    """The model as the quantize stage was given it, before that stage rotates or quantizes it."""

    store: Store
    ctx: Context

    def measured_inputs(self) -> Work[MeasuredInputs]:
        """From the walk that solves on the float model's inputs. If nothing is solved so, the walk only measures."""
        walk = Solving(Method(), ()).plan(self.store, self.ctx)
        return Work("inputs", lambda: MeasuredInputs(walk.result().records), walk)

    def merged(self, other: FloatModel, base: FloatModel | None) -> FloatModel:
        """Two branches that each quantize other tensors began with the same model."""
        return self


FLOAT_MODEL = Fact[FloatModel]("float model", "quantize")
