"""The solver's results as lazy weights. Each solved layer goes to disk, so that nothing is ever solved twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.digest import digest_of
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
from stages.passes.footprint import layers_with_saved_streams, solver_footprint
from stages.passes.sensitivity import sensitivity

_ADVICE = {"starved": " Such a layer stays near plain rounding: raise data.samples."}


def solved_weights(
    store: Store, ctx: Context, solvers: Mapping[WeightInfo, Solver], method: Method
) -> dict[str, Quantized]:
    model, samples = model_of(store), SAMPLES.require(store)
    sizes = model.table.sizes
    saved_at = layers_with_saved_streams(ctx, model)
    measured = [sensitivity(store, ctx)] if method.needs_sensitivity else []

    @cache
    def names() -> list[str]:
        return _chained(solvers, method, sizes.layers, model.table.head)

    def solve() -> list[Part]:
        # Jobs that share their first layer share a result, whose parts are named by the chain.
        with ctx.cached_result("solutions", samples.digest(), names()[0]) as cached:
            parts = [cached.get(name) for name in names()]
            if not all(parts):
                from stages.passes.saved_streams import SavedStreams
                from stages.passes.solving import solve_model

                def put(index: int, *content: Any) -> Part:
                    return cached.put(names()[index], *content)

                saved = SavedStreams(ctx, samples, {layer: names()[layer - 1] for layer in saved_at})
                known = next((each.result() for each in measured), None)
                solve_model(store, ctx, solvers, method, put, parts, known, saved)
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
    needs["cached"] += len(saved_at) * (2 if method.drift else 1) * samples.most_tokens * sizes.hidden * 4
    needs["seconds"] = partial(Duration(ctx, model, samples).solve, solvers, method)
    work = Work(
        "solve", solve, samples.drawn, *measured, *store.values(), key=lambda: ctx.outline(names()[-1]), **needs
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


def _chained(solvers: Mapping[WeightInfo, Solver], method: Method, layers: int, head: WeightInfo | None) -> list[str]:
    """A name for each layer's solution, and one for the head's if it is solved. Each covers all those before it."""
    settings: dict[int | None, list[object]] = defaultdict(list)
    described = {solver: repr(solver) for solver in set(solvers.values())}
    for info, solver in solvers.items():
        settings[info.layer].append((info.name, described[solver]))
    links = [*(settings[layer] for layer in range(layers)), *[(settings[None], method.tied)] * (head in solvers)]
    _, *keys = accumulate(links, digest_of, initial=digest_of(replace(method, tied=False)))
    return [f"{index}_{key}" for index, key in enumerate(keys)]
