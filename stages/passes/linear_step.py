"""Solves linear layers that share their input."""

from __future__ import annotations

import torch

from stages.passes.layer_solutions import LayerSolutions, Task
from stages.passes.two_streams import TwoStreams
from stages.runtime.layer import Layer
from stages.runtime.trace import Step


def solve_linears(step: Step, runs: TwoStreams, exact: Layer, solutions: LayerSolutions) -> None:
    infos = [info for site in step.sites for info in exact.infos[site]]
    if not (sets := solutions.unsolved_among(infos)):
        return
    (outputs, width), method = infos[0].shape, solutions.method
    # The float model's outputs are the target where they are needed or narrower. Its inputs say the same otherwise.
    aims_at_output = len(infos) == step.calls == 1 and (bool(step.multiplier) or outputs <= width)
    is_last = len(solutions.unsolved) == len(sets)
    moments = solutions.moments(width, outputs if aims_at_output else width)
    for number in runs.batches():
        calls = [arguments[0] for arguments in runs.quantized.arguments_of(step, number)]
        targets: list[torch.Tensor | None] = [None] * len(calls)
        if runs.exact:
            targets = [arguments[0] for arguments in runs.exact.arguments_of(step, number)]
        if runs.exact and aims_at_output and targets:
            output = exact.project(infos[0], torch.as_tensor(targets[0]))
            gap, bias = runs.gap(step, number, method), exact.weights[infos[0]].parts.get("bias")
            runs.exact.keep_output(step.sites[0], number, output)
            target = output.flatten(0, -2) if bias is None else output.flatten(0, -2) - bias
            targets = [target if gap is None else target + gap]
        emphasis = None
        if step.calls == len(calls) == 1:
            emphasis = solutions.token_emphasis(exact.index, sum(sets, ()), number, calls[0].shape[:-1].numel())
        emphasis = runs.emphasis(step, number, method) if emphasis is None else emphasis
        for inputs, aim in zip(calls, targets, strict=True):
            moments.add(number, inputs.flatten(0, -2), None if aim is None else aim.flatten(0, -2), emphasis)
        if is_last:
            runs.finish_exact(number)  # at once, so that its outputs need not be kept
    solutions.solve([Task(members, moments, not aims_at_output) for members in sets], exact.weights)
    solutions.install(runs.quantized.layer)
