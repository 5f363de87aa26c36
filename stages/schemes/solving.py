"""The solver's results as lazy weights. Each solved layer goes to disk, so that nothing is ever solved twice."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.entry import Entry, Work
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.passes import Samples, footprint
from stages.models.spec import HEAD, Module
from stages.numerics.gptq import Method, Solver
from stages.numerics.quantized import Quantized


def solved(store: Store, ctx: Context, solvers: Mapping[Module, Solver], method: Method) -> dict[str, Quantized]:
    model = model_of(store)
    spec = model.spec
    samples: Samples = store.fact("samples", "calibrate")

    def solve() -> list[Part]:
        with ctx.shelf("solutions", samples.digest(), list(solvers.items()), method) as shelf:
            parts = [shelf.get(str(index)) for index in range(spec.layers + (HEAD in solvers))]
            if not all(parts):
                from stages.models.solve import solve_model

                solve_model(store, ctx, solvers, method, shelf, parts)
        done = [part for part in parts if part]
        troubles: dict[str, list[str]] = {}
        for kind, note in (note for part in done for note in part.notes):
            troubles.setdefault(kind, []).append(note)
        for kind, notes in troubles.items():
            ctx.session.notes.setdefault(kind, []).extend(notes)
            ctx.warn(f"{kind.capitalize()}, in {len(notes)} layers (the manifest lists them): {notes[0]}.")
        return done

    streams = 4 * spec.hidden * (1 + method.drift + bool(spec.experts)) + 2 * spec.ffn
    matrices = 4 * (12 * max(spec.hidden, spec.ffn) ** 2 + 16 * spec.hidden * spec.ffn)
    needs = footprint(ctx, model, samples, streams, layers=2.5, extra=matrices)
    needs["cached"] = sum(math.prod(spec.shape(module.role)) for module in solvers) * 9 // 8
    work = Work("solve", solve, samples.ids, *store.values(), **needs)

    def read(module: Module, part: str, parts: list[Part]) -> torch.Tensor:
        return parts[-1 if module.layer is None else module.layer].tensors[f"{module.name}.{part}"].read()

    weights = {}
    for module, solver in solvers.items():
        encoding, shape = solver.rounding.encoding, spec.shape(module.role)
        layout = {"codes": (shape, encoding.grid.code_dtype), "scales": (encoding.scale_shape(shape), torch.float32)}
        if not encoding.grid.symmetric:
            layout["zeros"] = (encoding.scale_shape(shape), torch.int8)
        if solver.desc_act and encoding.group:
            layout["g_idx"] = (shape[1:], torch.int32)
        if encoding.precision == "e4m3":
            layout["global_scale"] = ((1,), torch.float32)
        parts = {part: Entry(*form, partial(read, module, part), work) for part, form in layout.items()}
        weights[module.weight] = Quantized(encoding, parts)
    return weights
