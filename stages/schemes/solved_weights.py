"""The solver's results as lazy weights. Each solved layer goes to disk, so that nothing is ever solved twice."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.gptq import Method, Solver
from stages.numerics.quantized import Quantized
from stages.passes.duration import Duration
from stages.passes.footprint import solver_footprint
from stages.passes.sensitivity import sensitivity

_ADVICE = {"starved": " Such a layer stays near plain rounding: raise data.samples."}


def solved_weights(
    store: Store, ctx: Context, solvers: Mapping[WeightInfo, Solver], method: Method
) -> dict[str, Quantized]:
    model, samples = model_of(store), SAMPLES.require(store)
    sizes = model.table.sizes
    measured = [sensitivity(store, ctx)] if method.needs_sensitivity else []
    settings = [(info.name, solver) for info, solver in solvers.items()]

    def solve() -> list[Part]:
        with ctx.cached_result("solutions", samples.digest(), settings, method) as cached:
            count = sizes.layers + 1 if model.table.head in solvers else sizes.layers
            parts = [cached.get(str(index)) for index in range(count)]
            if not all(parts):
                from stages.passes.solving import solve_model

                solve_model(
                    store, ctx, solvers, method, cached, parts, next((each.result() for each in measured), None)
                )
        done = [part for part in parts if part]
        troubles: dict[str, list[str]] = {}
        for kind, note in (note for part in done for note in part.notes):
            troubles.setdefault(kind, []).append(note)
        for kind, notes in troubles.items():
            where, advice = f"in {len(notes)} places (the manifest lists them)", _ADVICE.get(kind, "")
            ctx.warn(f"{kind.capitalize()}, {where}: {notes[0]}.{advice}", {kind: notes})
        return done

    needs = solver_footprint(ctx, model, samples, method.drift)
    needs["cached"] = sum(
        math.prod(shape) * dtype.itemsize + 4 * info.shape[1] * solver.is_shuffled
        for info, solver in solvers.items()
        for shape, dtype in solver.rounding.encoding.layout(info.shape).values()
    )
    needs["seconds"] = partial(Duration(ctx, model, samples).solve, solvers, method)
    work = Work(
        "solve", solve, samples.drawn, *measured, *store.values(), key=lambda: ctx.outline(settings, method), **needs
    )

    def read(info: WeightInfo, part: str, parts: list[Part]) -> torch.Tensor:
        return parts[-1 if info.layer is None else info.layer].tensors[f"{info.name}.{part}"].read()

    weights = {}
    for info, solver in solvers.items():
        encoding = solver.rounding.encoding
        layout = encoding.layout(info.shape)
        if solver.is_shuffled:
            layout["g_idx"] = (info.shape[1:], torch.int32)
        parts = {part: Entry(*form, partial(read, info, part), work) for part, form in layout.items()}
        weights[info.weight] = Quantized(encoding, parts)
    return weights
