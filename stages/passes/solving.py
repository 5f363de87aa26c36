"""The solver's walk: takes the samples through the model, and solves each layer while it has that layer's inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stages.numerics.products import fast_dtype
from stages.passes.expert_step import solve_experts
from stages.passes.footprint import budget_for, layers_with_saved_streams
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.linear_step import solve_linears
from stages.passes.overflow import overflow
from stages.passes.saved_streams import SavedStreams
from stages.passes.two_streams import TwoStreams
from stages.passes.walk import Walk
from stages.runtime.layer import Layer
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.partial_run import PartialRun
from stages.runtime.runner import Runner
from stages.runtime.trace import steps_of, works_in_place


def solve_model(walk: Walk) -> None:
    """Puts all that the walk lacks into the cache. Layers that lack nothing are only passed through."""
    ctx, method, samples = walk.ctx, walk.method, walk.method.samples_in(walk.store)
    to_do = walk.layers_to_do()
    wanted = (request for layer in to_do for request in walk.missing(layer))
    if method.gradient_emphasis or any(request.solver.across_rows for request in wanted):
        walk.sensitivity.result()  # before this pass takes its own memory
    batches = samples.batches(ctx)
    runner = Runner(walk.store, budget_for(ctx), fast_dtype(ctx.device) if method.fast_products else torch.float32)
    streams = [runner.embed(batches) for _ in range(2 if method.drift else 1)]
    keys = {layer: walk.names.links[layer - 1] for layer in layers_with_saved_streams(ctx, runner.model)}
    saved = SavedStreams(ctx, samples, keys)
    first, last = saved.restore(streams, to_do[0]), to_do[-1]
    with ctx.progress.track("solve", last + 1 - first) as advance:
        for layer in runner.layers():
            if layer.index < first:
                continue
            if layer.index > first:
                saved.save(streams, layer.index)
            # The last layer's output serves only the warning that float16 would overflow.
            goes_on = layer.index < last or layer.tracks_products
            _solve_layer(runner, layer, streams, LayerSolutions(walk, layer.index, runner), goes_on)
            advance(1)
            if layer.index == last:
                return
        _solve_head(runner, streams, walk)
        advance(1)


def _solve_layer(
    runner: Runner, exact: Layer, streams: Sequence[LayerInputs], solutions: LayerSolutions, goes_on: bool
) -> None:
    """Takes the streams through a layer. In a sequential walk, its twin gets quantized weights as they are found."""
    with runner.trying():
        steps = [] if solutions.is_complete else steps_of(exact, runner.probe)
        twin = runner.twin(exact)
        exact.works_in_place = twin.works_in_place = works_in_place(exact, runner.probe)
    solutions.install(twin)
    runs = TwoStreams(
        *(PartialRun(layer, stream, steps) for layer, stream in zip((twin, exact), streams, strict=False))
    )
    for step in steps:
        solve_step = solve_experts if step.sites[0] in exact.experts else solve_linears
        solve_step(step, runs, exact, solutions)
    while unsolved := solutions.unsolved:  # never called, so there is nothing to solve them on
        width = unsolved[0].shape[1]
        alike = [info for info in unsolved if info.shape[1] == width]
        solutions.solve(dict.fromkeys(alike, solutions.moments(width, None)), exact.weights)
    solutions.install(twin)
    for number in runs.batches() if goes_on else ():
        twin.track(runs.quantized.finish(number))
        runs.finish_exact(number)
    twin.check()
    solutions.record([("overflow", warning.rstrip(".")) for warning in overflow(float(twin.peak), runner.model)])
    twin.close()


def _solve_head(runner: Runner, streams: Sequence[LayerInputs], walk: Walk) -> None:
    """A head that is the embedding too must stay near its own weights, so it does not make up for earlier errors."""
    table = runner.model.table
    head, requests = table.head, walk.missing(table.sizes.layers)
    assert head
    solutions = LayerSolutions(walk, table.sizes.layers, runner)
    aims_at_float = walk.method.drift and not any(request.is_embedding for request in requests)
    moments = solutions.moments(head.shape[1], "inputs" if aims_at_float else None) if requests else None
    for number in streams[0]:
        inputs = runner.head_inputs(streams[0], number)
        solutions.see([head], inputs)
        if moments:
            moments.add(inputs, runner.head_inputs(streams[1], number) if aims_at_float else None, None)
    if moments:
        solutions.solve_table(moments, runner.store[head.weight])
    solutions.record([])
