"""The sequential pass of GPTQ: solves each layer on the inputs that the layers solved before it give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.store import Store
from stages.data.samples import SAMPLES
from stages.models.table import WeightInfo
from stages.numerics.gptq import Method, Solver
from stages.numerics.products import fast_dtype
from stages.passes.expert_step import solve_experts
from stages.passes.footprint import budget_for
from stages.passes.layer_solutions import LayerSolutions, Task
from stages.passes.linear_step import solve_linears
from stages.passes.overflow import overflow
from stages.passes.saved_streams import SavedStreams
from stages.passes.sensitivity import Sensitivity
from stages.passes.two_streams import TwoStreams
from stages.runtime.layer import Layer
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.partial_run import PartialRun
from stages.runtime.runner import Runner
from stages.runtime.trace import steps_of, works_in_place


def solve_model(
    store: Store,
    ctx: Context,
    solvers: Mapping[WeightInfo, Solver],
    method: Method,
    put: Callable[..., Part],
    parts: list[Part | None],
    sensitivity: Sensitivity | None,
    saved: SavedStreams,
) -> None:
    """Fills `parts`: one for each layer and, if it has a solver, one for the head. Those present are replayed.

    `put` stores a new one, given its number, its tensors and its notes.
    """
    batches = SAMPLES.require(store).batches(ctx)
    runner = Runner(store, budget_for(ctx), fast_dtype(ctx.device) if method.fast_products else torch.float32)
    streams = [runner.embed(batches) for _ in range(2 if method.drift else 1)]  # quantized, and float
    first = saved.restore(streams, parts.index(None))

    def solutions_for(layer: int | None, part: Part | None) -> LayerSolutions:
        own = {info: solver for info, solver in solvers.items() if info.layer == layer}
        return LayerSolutions(own, method, ctx.peers, runner.dtype, ctx.device, part, sensitivity)

    def keep(index: int, solutions: LayerSolutions) -> None:
        parts[index] = parts[index] or put(index, solutions.tensors, solutions.notes)

    with ctx.progress.track("solve", len(parts) - first) as advance, ThreadPoolExecutor(1) as writer:
        keeping = writer.submit(lambda: None)
        for layer in islice(runner.layers(), first, None):
            if layer.index > first:
                saved.save(streams, layer.index)
            solutions = solutions_for(layer.index, parts[layer.index])
            # The last layer's output serves only a head, or the warning that float16 would overflow.
            _solve_layer(runner, layer, streams, solutions, layer.index + 1 < len(parts) or layer.tracks_products)
            keeping.result()
            if ctx.peers.count == 1:  # while the next is solved. Several processes must store in step
                keeping = writer.submit(keep, layer.index, solutions)
            else:
                keep(layer.index, solutions)
            advance(1)
        keeping.result()
        if not parts[-1]:
            _solve_head(runner, streams, solutions := solutions_for(None, None), method.tied)
            keep(len(parts) - 1, solutions)
            advance(1)


def _solve_layer(
    runner: Runner, exact: Layer, streams: Sequence[LayerInputs], solutions: LayerSolutions, goes_on: bool
) -> None:
    """Takes the streams through a layer. Its twin gets the quantized weights as they are found."""
    with runner.trying():
        steps = steps_of(exact, runner.probe) if solutions.unsolved else []
        quantized = runner.twin(exact)
        exact.works_in_place = quantized.works_in_place = works_in_place(exact, runner.probe)
    solutions.install(quantized)
    runs = TwoStreams(
        *(PartialRun(layer, each, steps) for layer, each in zip((quantized, exact), streams, strict=False))
    )
    for step in steps:
        solve_step = solve_experts if step.sites[0] in exact.experts else solve_linears
        solve_step(step, runs, exact, solutions)
    for members in solutions.unsolved:  # never called, so there is nothing to solve them on
        solutions.solve([Task(members, solutions.moments(members[0].shape[1], 0))], exact.weights)
    solutions.install(quantized)
    for number in runs.batches() if goes_on else ():
        quantized.track(runs.quantized.finish(number))
        runs.finish_exact(number)
    quantized.check()
    solutions.notes += [("overflow", warning.rstrip(".")) for warning in overflow(float(quantized.peak), runner.model)]
    quantized.close()


def _solve_head(runner: Runner, streams: Sequence[LayerInputs], solutions: LayerSolutions, is_embedding: bool) -> None:
    """A head that is the embedding too must stay near its own weights, so it does not make up for earlier errors."""
    ((head,),) = solutions.unsolved
    width = head.shape[1]
    moments = solutions.moments(width, 0 if is_embedding else width)
    for number in streams[0]:
        inputs, *exact = (runner.head_inputs(stream, number) for stream in streams[: 1 if is_embedding else None])
        moments.add(number, inputs, exact[0] if exact else None, None)
    solutions.solve_table(head, moments, runner.store[head.weight])
