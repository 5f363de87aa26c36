"""The solver's results as lazy weights. Each solution goes to disk, so that nothing is ever solved twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Fact, Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.models.model import model_of
from stages.models.table import FusedSet
from stages.numerics.gptq import Solver
from stages.numerics.quantized import Quantized
from stages.passes.duration import Duration
from stages.passes.footprint import Footprint, layers_with_saved_streams
from stages.passes.input_squares import MeasuredInputs
from stages.passes.method import Method, PartNames, Request, requests_for
from stages.passes.sensitivity import sensitivity
from stages.passes.walk import Walk, solved_weight, stored_layout

_ADVICE = {"starved": " Such a layer stays near plain rounding: raise data.samples."}
PART_HEADER_BYTES = 4096  # and what is left of a file's last block on the disk


def solved_weights(
    store: Store, ctx: Context, solvers: Mapping[FusedSet, Solver], method: Method, is_embedding: bool
) -> dict[str, Quantized]:
    """`is_embedding` says that the embedding will take the head's solution."""
    # Only a head that makes up for earlier errors depends on whether it is the embedding.
    requests = requests_for(model_of(store).table, solvers, is_embedding and method.drift)
    planned = _PlannedWalk(store, ctx, method, requests)
    work = planned.work()

    def read(request: Request, name: str, walk: Walk) -> torch.Tensor:
        return walk.parts[request].tensors[name].read()

    weights = {}
    for request in requests:
        for name in request.names:
            info = planned.infos[name]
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
        walk = _PlannedWalk(self.store, self.ctx, Method(), []).work()
        return Work("inputs", lambda: MeasuredInputs([record for record in walk.result().records if record]), walk)

    def merged(self, other: FloatModel, base: FloatModel | None) -> FloatModel:
        """Two branches that each quantize other tensors began with the same model."""
        return self


FLOAT_MODEL = Fact[FloatModel]("float model", "quantize")


class _PlannedWalk:
    def __init__(self, store: Store, ctx: Context, method: Method, requests: Sequence[Request]) -> None:
        self.store, self.ctx, self.method, self.requests = store, ctx, method, requests
        self.model, self.samples = model_of(store), SAMPLES.require(store)
        self._walked_samples = method.samples_in(store)
        self.infos = {info.name: info for info in self.model.table.weights if info.is_linear}

    def work(self) -> Work[Walk]:
        solvers = {request.solver for request in self._all_requests()}
        needs_sensitivity = self.method.gradient_emphasis or any(solver.across_rows for solver in solvers)
        measured = [sensitivity(self.store, self.ctx)] if needs_sensitivity else []
        has_vectors = any(solver.rounding.encoding.grid.width > 1 for solver in solvers)
        return Work(
            "solve",
            self._walked,
            self.samples.drawn,
            *measured,
            *self.store.values(),
            key=self._key,
            wishes=None if self.method.sequential else self.requests,
            seconds=self._seconds,
            cached=self._cached_bytes,
            **Footprint(self.ctx, self.model, self._walked_samples).solve(self.method, has_vectors),
        )

    @cached_property
    def _names(self) -> PartNames:
        return PartNames.of(self.method, self.requests, self.model.table)

    def _key(self) -> str:
        """On the float model's inputs, this does not depend on the requests."""
        return self.ctx.outline(self._names.links[-1])

    def _all_requests(self) -> list[Request]:
        """This job's, and then those that other jobs wish of the same walk."""
        wished = () if self.method.sequential else self.ctx.wishes(self._key)
        return list(dict.fromkeys([*self.requests, *wished]))

    def _walked(self) -> Walk:
        # Sequential walks that agree in their first layer share a result.
        with self.ctx.cached_result("solutions", self.samples.digest(), self._names.links[0]) as cached:
            walk = Walk(self.store, self.ctx, self.method, self._names, self.requests, self._all_requests(), cached)
            if not walk.is_done:
                from stages.passes.solving import solve_model

                solve_model(walk)
        if self.requests:
            self._warn([*(walk.parts[request] for request in self.requests), *filter(None, walk.records)])
        return walk

    def _warn(self, parts: Iterable[Part]) -> None:
        troubles = defaultdict(list)
        for part in parts:
            for kind, note in part.notes:
                troubles[kind].append(note)
        for kind, notes in troubles.items():
            where = f"in {len(notes)} places (the manifest lists them)"
            self.ctx.warn(f"{kind.capitalize()}, {where}: {notes[0]}.{_ADVICE.get(kind, '')}", {kind: notes})

    def _seconds(self) -> dict[Hashable, float]:
        pieces = Duration(self.ctx, self.model, self._walked_samples).solve(
            self.method, self._all_requests(), self.infos
        )
        key = self._key()
        return {(key, piece): seconds for piece, seconds in pieces.items()}

    def _cached_bytes(self) -> dict[Hashable, float]:
        sizes, key = self.model.table.sizes, self._key()
        streams = len(layers_with_saved_streams(self.ctx, self.model)) * (2 if self.method.drift else 1)
        records = sum(4 * info.shape[1] + 256 for info in self.infos.values())
        pieces: dict[Hashable, float] = {key: 4 * streams * self._walked_samples.most_tokens * sizes.hidden + records}
        for request in self._all_requests():
            forms = (
                form for name in request.sets[0] for form in stored_layout(self.infos[name], request.solver).values()
            )
            of_one_set = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
            pieces[key, request] = len(request.sets) * of_one_set + PART_HEADER_BYTES
        return pieces
