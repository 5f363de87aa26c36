"""The steps of the solver's walk: it solves each layer while it has that layer's inputs."""

from __future__ import annotations

from stages.passes.expert_step import solve_experts
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.linear_step import solve_linears
from stages.passes.overflow import overflow
from stages.passes.solutions import Solutions
from stages.passes.two_streams import TwoStreams
from stages.passes.visits import HeadVisit, LayerVisit
from stages.runtime.layer import Layer
from stages.runtime.partial_run import PartialRun
from stages.runtime.trace import steps_of, works_in_place


def solve_layer(visit: LayerVisit, wanted: Solutions) -> None:
    """Takes the streams through a layer, and solves its steps in turn.

    The first stream goes through a twin of the layer. In a sequential walk, the twin gets the
    quantized weights as they are found. The second stream, which only `Method.drift` has, goes
    through `exact`, the float layer.
    """
    runner = visit.runner
    exact = visit.layer
    solutions = LayerSolutions(wanted, visit.index, runner)
    with runner.trying():
        steps = [] if solutions.is_complete else steps_of(exact, runner.probe)
        twin = runner.twin(exact)
        exact.works_in_place = works_in_place(exact, runner.probe)
        twin.works_in_place = exact.works_in_place
    solutions.install(twin)  # those that the cache has

    quantized_run = PartialRun(twin, visit.streams[0], steps)
    exact_run = None
    if len(visit.streams) > 1:
        exact_run = PartialRun(exact, visit.streams[1], steps)
    runs = TwoStreams(quantized_run, exact_run)
    for step in steps:
        if step.sites[0] in exact.experts:
            solve_experts(step, runs, exact, solutions)
        else:
            solve_linears(step, runs, exact, solutions)
    _solve_uncalled(exact, solutions)
    solutions.install(twin)

    # If no later step needs the output, it is computed only to warn that float16 would overflow.
    if visit.goes_on or exact.tracks_products:
        for number in runs.batches():
            twin.track(runs.quantized.finish(number))
            runs.finish_exact(number)
    visit.has_run = True  # so that `visit.finish` does not run the layer again
    twin.check()
    warnings = overflow(float(twin.peak), runner.model)
    solutions.record([("overflow", warning.rstrip(".")) for warning in warnings])
    twin.close()


def _solve_uncalled(exact: Layer, solutions: LayerSolutions) -> None:
    """Solves the weights that no step has reached. They saw no inputs, so their sums are empty."""
    while unsolved := list(solutions.unsolved):
        width = unsolved[0].shape[1]
        alike = [info for info in unsolved if info.shape[1] == width]
        solutions.solve(dict.fromkeys(alike, solutions.moments(width, None)), exact.weights)


def solve_head(visit: HeadVisit, wanted: Solutions) -> None:
    """Measures the head's inputs, and solves the head if that is asked for."""
    runner = visit.runner
    head = runner.model.table.head
    requests = wanted.missing(visit.index)
    assert head
    solutions = LayerSolutions(wanted, visit.index, runner)
    # A head that is the embedding too must stay near its own weights, so it does not make up for
    # earlier errors.
    is_embedding = any(request.is_embedding for request in requests)
    aims_at_float = wanted.method.drift and not is_embedding
    moments = None
    if requests:
        moments = solutions.moments(head.shape[1], "inputs" if aims_at_float else None)
    for number in visit.streams[0]:
        inputs = visit.inputs(number)
        solutions.see([head], inputs)
        if moments and aims_at_float:
            moments.add(inputs, visit.inputs(number, stream=1), None)
        elif moments:
            moments.add(inputs, None, None)
    if moments:
        solutions.solve_table(moments, runner.store[head.weight])
    solutions.record([])
