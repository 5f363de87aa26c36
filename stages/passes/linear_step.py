"""Solves linear layers that share their input."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import torch

from stages.models.table import WeightInfo
from stages.numerics.moments import Moments
from stages.passes.first_tokens import feeds_attention, with_first_tokens_stressed
from stages.passes.layer_solutions import LayerSolutions
from stages.passes.method import Method
from stages.passes.two_streams import TwoStreams
from stages.runtime.layer import Layer
from stages.runtime.trace import Step


def solve_linears(step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
    infos = [info for site in step.sites for info in exact.infos[site]]
    if not solutions.wants_inputs_of(infos):
        return
    unsolved = solutions.unsolved_among(infos)
    outputs, width = infos[0].shape
    # The float model's outputs are the target where they are needed or narrower. Its inputs say the same otherwise.
    aims_at_output = len(infos) == step.calls == 1 and (bool(step.multiplier) or outputs <= width)
    moments = (
        solutions.moments(width, outputs if aims_at_output else "inputs") if unsolved else None
    )
    is_last = len(solutions.unsolved) == len(unsolved)
    for number in runs.batches():
        calls = [
            arguments[0].flatten(0, -2) for arguments in runs.quantized.arguments_of(step, number)
        ]
        for inputs in calls:
            solutions.see(infos, inputs)
        if moments is None or not calls:
            continue
        targets = _targets(step, runs, infos, moments, number, solutions.method)
        emphasis = _emphasis(step, runs, infos, number, calls[0], solutions)
        for inputs, target in zip_longest(calls, targets):
            moments.add(inputs, target, emphasis)
        if is_last:
            runs.finish_exact(number)  # at once, so that its outputs need not be kept
    if moments is not None:
        solutions.solve(dict.fromkeys(unsolved, moments), exact.weights)
        solutions.install(runs.quantized.layer)


def _emphasis(
    step: Step,
    runs: TwoStreams,
    infos: Sequence[WeightInfo],
    number: int,
    inputs: torch.Tensor,
    solutions: LayerSolutions,
) -> torch.Tensor | None:
    """[tokens, 1]: a factor on the error of each token of a batch, unless all count alike."""
    emphasis = solutions.token_emphasis(infos, number, len(inputs)) if step.calls == 1 else None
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
    """[tokens, target width] for each of the step's calls. There are none without the float stream."""
    if not runs.exact:
        return []
    calls = [arguments[0] for arguments in runs.exact.arguments_of(step, number)]
    if moments.target == "inputs" or not calls:
        return [inputs.flatten(0, -2) for inputs in calls]
    (info,), exact = infos, runs.exact.layer
    output = exact.project(info, calls[0])
    gap = runs.gap(step, number, method)
    runs.exact.keep_output(step.sites[0], number, output)
    target = output.flatten(0, -2)
    if "bias" in exact.weights[info].parts:
        target = target - exact.weights[info].parts["bias"]
    return [target if gap is None else target + gap]
