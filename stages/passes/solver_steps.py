"""The steps of the solver's walk: it solves each layer while it has that layer's inputs."""

from __future__ import annotations

from stages.passes.expert_step import solve_experts
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.linear_step import solve_linears
from stages.passes.overflow import overflow
from stages.passes.solutions import Solutions
from stages.passes.two_streams import TwoStreams
from stages.passes.visits import HeadVisit, LayerVisit
from stages.runtime.partial_run import PartialRun
from stages.runtime.trace import steps_of, works_in_place


def solve_layer(visit: LayerVisit, wanted: Solutions) -> None:
    """Takes the streams through a layer. In a sequential walk, its twin gets quantized weights as they are found."""
    runner, exact, streams = visit.runner, visit.layer, visit.streams
    solutions = LayerSolutions(wanted, visit.index, runner)
    with runner.trying():
        steps = [] if solutions.is_complete else steps_of(exact, runner.probe)
        twin = runner.twin(exact)
        exact.works_in_place = twin.works_in_place = works_in_place(exact, runner.probe)
    solutions.install(twin)
    runs = TwoStreams(
        *(
            PartialRun(layer, stream, steps)
            for layer, stream in zip((twin, exact), streams, strict=False)
        )
    )
    for step in steps:
        solve_step = solve_experts if step.sites[0] in exact.experts else solve_linears
        solve_step(step, runs, exact, solutions)
    while unsolved := solutions.unsolved:  # never called, so there is nothing to solve them on
        width = unsolved[0].shape[1]
        alike = [info for info in unsolved if info.shape[1] == width]
        solutions.solve(dict.fromkeys(alike, solutions.moments(width, None)), exact.weights)
    solutions.install(twin)
    # The last layer's output serves only the warning that float16 would overflow.
    for number in runs.batches() if visit.goes_on or exact.tracks_products else ():
        twin.track(runs.quantized.finish(number))
        runs.finish_exact(number)
    visit.has_run = True
    twin.check()
    solutions.record(
        [("overflow", warning.rstrip(".")) for warning in overflow(float(twin.peak), runner.model)]
    )
    twin.close()


def solve_head(visit: HeadVisit, wanted: Solutions) -> None:
    """A head that is the embedding too must stay near its own weights, so it does not make up for earlier errors."""
    runner = visit.runner
    head, requests = runner.model.table.head, wanted.missing(visit.index)
    assert head
    solutions = LayerSolutions(wanted, visit.index, runner)
    aims_at_float = wanted.method.drift and not any(request.is_embedding for request in requests)
    moments = (
        solutions.moments(head.shape[1], "inputs" if aims_at_float else None) if requests else None
    )
    for number in visit.streams[0]:
        inputs = visit.inputs(number)
        solutions.see([head], inputs)
        if moments:
            moments.add(inputs, visit.inputs(number, stream=1) if aims_at_float else None, None)
    if moments:
        solutions.solve_table(moments, runner.store[head.weight])
    solutions.record([])
