"""Solves linear layers that share their input.

`exact` means the float model's. With `Method.drift`, a step has a *target*: it aims at what the
float layer gives on the float model's inputs, and so makes up for earlier errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import torch

from stages.models.table import WeightInfo
from stages.numerics.moments import Moments, Target
from stages.passes.first_tokens import feeds_attention, with_first_tokens_stressed
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.method import Method
from stages.passes.two_streams import TwoStreams
from stages.runtime.layer import Layer
from stages.runtime.partial_run import PartialRun
from stages.runtime.trace import Step


def solve_linears(step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
    """Runs each batch up to the step, sums the moments of its inputs, and solves its weights."""
    infos = []
    for site in step.sites:
        infos += exact.infos[site]
    if not solutions.wants_inputs_of(infos):
        return
    unsolved = solutions.unsolved_among(infos)
    moments = None
    if unsolved:
        moments = solutions.moments(infos[0].shape[1], _target_of(step, infos))
    # Whether this step has all that is left to solve in the layer.
    is_last = len(solutions.unsolved) == len(unsolved)
    for number in runs.batches():
        calls = _inputs_of_calls(runs.quantized, step, number)
        for inputs in calls:
            solutions.see(infos, inputs)
        if moments is None or not calls:
            continue
        targets = _targets(step, runs, infos, moments, number, solutions.method)
        emphasis = _emphasis(step, runs, infos, number, calls[0], solutions)
        # Without a float stream there are no targets, and each is None.
        for inputs, target in zip_longest(calls, targets):
            moments.add(inputs, target, emphasis)
        if is_last:
            runs.finish_exact(number)  # at once, so that its outputs need not be kept
    if moments is not None:
        solutions.solve(dict.fromkeys(unsolved, moments), exact.weights)
        solutions.install(runs.quantized.layer)


def _target_of(step: Step, infos: Sequence[WeightInfo]) -> Target:
    """What the moments take of the float model: its outputs, given by their number, or "inputs".

    Either lets the solver aim at the float outputs. The outputs are taken where they are no wider,
    which makes the sums smaller, or where the step writes to the residual stream, since the gap
    between the streams is added to them.
    """
    outputs, width = infos[0].shape
    is_one_product = len(infos) == 1 and step.calls == 1
    writes_to_stream = bool(step.multiplier)
    if is_one_product and (writes_to_stream or outputs <= width):
        return outputs
    return "inputs"


def _inputs_of_calls(run: PartialRun, step: Step, number: int) -> list[torch.Tensor]:
    """The inputs [tokens, K] of each of the step's calls in one batch."""
    return [arguments[0].flatten(0, -2) for arguments in run.arguments_of(step, number)]


def _emphasis(
    step: Step,
    runs: TwoStreams,
    infos: Sequence[WeightInfo],
    number: int,
    inputs: torch.Tensor,
    solutions: LayerSolutions,
) -> torch.Tensor | None:
    """A factor [tokens, 1] on the error of each token of a batch, or None if all count alike."""
    emphasis = None
    if step.calls == 1:
        emphasis = solutions.token_emphasis(infos, number, len(inputs))
    if emphasis is None:
        emphasis = runs.emphasis(step, number, solutions.method)
    samples, length = runs.quantized.inputs.ids[number].shape
    has_each_token_once = step.calls == 1 and len(inputs) == samples * length
    if solutions.method.emphasis and has_each_token_once and feeds_attention(infos):
        if emphasis is None:
            emphasis = torch.ones(len(inputs), 1, device=inputs.device)
        emphasis = with_first_tokens_stressed(emphasis, length)
    return emphasis


def _targets(
    step: Step,
    runs: TwoStreams,
    infos: Sequence[WeightInfo],
    moments: Moments,
    number: int,
    method: Method,
) -> list[torch.Tensor]:
    """Runs the float stream up to the step, and gives each call's target [tokens, width].

    That is the float inputs, or the float outputs without their bias and with the gap added.
    """
    if not runs.exact:
        return []
    calls = [arguments[0] for arguments in runs.exact.arguments_of(step, number)]
    if moments.target == "inputs" or not calls:
        return [inputs.flatten(0, -2) for inputs in calls]
    (info,) = infos
    exact = runs.exact.layer
    output = exact.project(info, calls[0])
    gap = runs.gap(step, number, method)
    runs.exact.keep_output(step.sites[0], number, output)
    target = output.flatten(0, -2)
    if "bias" in exact.weights[info].parts:
        target = target - exact.weights[info].parts["bias"]
    if gap is not None:
        target = target + gap
    return [target]
