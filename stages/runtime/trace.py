"""How a layer is built: its steps, its writers, and the readers of its norms.

All of that is found by running the layer on a short batch, the *probe*. A *site* is a linear layer
or a module of experts. A *writer* is a site whose output is added to the residual stream, such as
attention's output projection. The *readers* of a norm are the linear weights that are given its
output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stages.models.table import WeightInfo
from stages.runtime.layer import Layer
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.modules import first_of

TOLERANCE = 1e-3  # for a writer's effect on the layer's output to count as proportional
SMOOTHING_TOLERANCE = 1e-5  # for that output to count as unchanged


@dataclass(frozen=True)
class Block:
    """The outermost module that returns just a site's output.

    Attention is one: it returns its last projection's output.
    """

    name: str
    # The length of the sequence that it returns, whose other items are None. 0 is a bare tensor.
    length: int = 0
    kind: type = tuple  # of that sequence
    feeder: str | None = None  # the norm whose output nothing but this block reads

    def wrapped(self, output: torch.Tensor) -> Any:
        """The site's output in the form in which the block returns it."""
        if not self.length:
            return output
        others = [None] * (self.length - 1)
        return self.kind([output, *others])

    def holds(self, name: str) -> bool:
        """Whether the module of that name lies inside the block."""
        return name.startswith(f"{self.name}.")


@dataclass(frozen=True)
class Step:
    """Sites that get the same tensor, and so are solved on the same moments, such as q, k and v."""

    sites: tuple[str, ...]
    calls: int  # how often each site is called in one run of the layer
    blocks: Mapping[str, Block]  # by site; empty if they are called more than once
    # If the step writes to the stream, this is the factor with which its output is added.
    multiplier: float = 0.0


@dataclass(frozen=True)
class _Call:
    """One call of a module."""

    name: str
    input: object  # the `_identity` of its first argument
    output: object  # and of the hidden states that it returned
    result: Any  # all that it returned
    values: torch.Tensor | None  # a copy of a site's output


def _identity(value: Any) -> object:
    """A token that is equal for the same values in the same memory, and for nothing else.

    `_version` is torch's count of the changes that were made to a tensor in place.
    """
    if type(value) is torch.Tensor:
        return (value.data_ptr(), value.numel(), value._version)
    return object()


def _calls(layer: Layer, probe: LayerInputs) -> tuple[list[_Call], torch.Tensor]:
    """Every module's calls, in the order in which they end, and the layer's output."""
    calls = []
    alive = []  # holds the inputs, as a freed address would be used again

    def record(name: str, forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        arguments = (*positional, *named.values())
        first_argument = arguments[0] if arguments else None
        alive.append(first_argument)
        input_identity = _identity(first_argument)
        result = forward(*positional, **named)
        values = result.clone() if name in layer.sites else None
        calls.append(_Call(name, input_identity, _identity(first_of(result)), result, values))
        return result

    names = [name for name, _ in layer.module.named_modules() if name]
    recorders = {name: partial(record, name) for name in names}
    output = first_of(layer.run(probe, 0, recorders))
    return calls, output


def works_in_place(layer: Layer, probe: LayerInputs) -> bool:
    """Whether anything overwrites the layer's input, or what one of its modules has returned."""
    versions: list[tuple[torch.Tensor, int]] = []

    def note_versions(values: Sequence[Any]) -> None:
        for value in values:
            if torch.is_tensor(value):
                versions.append((value, value._version))

    def record(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        note_versions((*positional, *named.values()))
        result = forward(*positional, **named)
        note_versions(tree_leaves(result))
        return result

    layer.run(probe, 0, {name: record for name, _ in layer.module.named_modules()})
    return any(tensor._version != version for tensor, version in versions)


def steps_of(layer: Layer, probe: LayerInputs) -> list[Step]:
    """The layer's steps, in the order of their first calls. A site never called is in none."""
    calls, output = _calls(layer, probe)
    by_name = defaultdict(list)
    for call in calls:
        by_name[call.name].append(call)
    groups = _sites_by_input(layer, by_name)
    site_outputs = {}
    for sites in groups:
        for site in sites:
            site_outputs[site] = [call.values for call in by_name[site]]

    steps = []
    for sites in groups:
        first = sites[0]
        call_count = len(by_name[first])
        blocks = {}
        if call_count == 1:
            blocks = {site: _block(by_name[site][0], calls, by_name) for site in sites}
        multiplier: float = 0
        if call_count == 1 and len(sites) == 1:
            (call,) = by_name[first]
            feeder = _feeder(layer, probe, blocks[first], call.values, by_name)
            blocks[first] = replace(blocks[first], feeder=feeder)
            if call.result.numel() == output.numel():  # so it may write to the stream
                multiplier = _multiplier(layer, probe, first, site_outputs, output)
        steps.append(Step(tuple(sites), call_count, blocks, multiplier))
    # The state that the layer leaves for later ones must be that of an undisturbed run.
    layer.run(probe, 0)
    return steps


def _sites_by_input(layer: Layer, by_name: Mapping[str, Sequence[_Call]]) -> list[list[str]]:
    """Groups the sites that got the same tensors. A module of experts is a group by itself."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, calls in by_name.items():
        if name not in layer.sites:
            continue
        if name in layer.experts:
            groups[name].append(name)
        else:
            inputs = tuple(call.input for call in calls)
            groups[inputs].append(name)
    return list(groups.values())


def _block(site: _Call, calls: Sequence[_Call], by_name: Mapping[str, Sequence[_Call]]) -> Block:
    """Finds a site's block. An outer module's call ends later, so the last that fits is it."""
    block = Block(site.name)
    for call in calls:
        holds_site = site.name.startswith(f"{call.name}.")
        is_called_once = len(by_name[call.name]) == 1
        if not (call.output == site.output and holds_site and is_called_once):
            continue
        items = call.result if isinstance(call.result, tuple | list) else ()
        has_same_shape = first_of(call.result).shape == site.result.shape
        returns_nothing_else = all(item is None for item in items[1:])
        if has_same_shape and returns_nothing_else:
            block = Block(call.name, len(items), type(items))
    return block


def skipped(_forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
    """Stands in for a norm whose output nothing will read.

    It gives NaN, so that the run fails if something reads it after all.
    """
    return hidden.new_full((), torch.nan).expand_as(hidden)


def _norm_before(layer: Layer, block: Block, by_name: Mapping[str, Sequence[_Call]]) -> str | None:
    """The norm that is called once and whose output is the block's input, if there is one."""
    block_input = by_name[block.name][0].input
    for name, infos in layer.infos.items():
        is_norm = len(infos[0].shape) == 1
        calls = by_name.get(name, ())
        if is_norm and len(calls) == 1 and calls[0].output == block_input:
            return name
    return None


def _feeder(
    layer: Layer,
    probe: LayerInputs,
    block: Block,
    values: Any,
    by_name: Mapping[str, Sequence[_Call]],
) -> str | None:
    """The norm before the block, if nothing else reads it.

    While the block's output is held at `values`, NaN in place of the norm's must change nothing.
    """
    norm = _norm_before(layer, block, by_name)
    if not norm:
        return None
    held = {block.name: lambda *_, **__: block.wrapped(values.clone())}
    peak = layer.peak  # is put back, since the layer may track the trial's NaN
    try:
        without_norm = layer.run(probe, 0, held | {norm: skipped})
        with_norm = layer.run(probe, 0, held)
        torch.testing.assert_close(without_norm, with_norm, rtol=0, atol=0)
    except Exception:
        # Also if the norm takes more than the hidden states, or NaN upsets another reader.
        return None
    finally:
        layer.peak = peak
    return norm


def _returning_in_turn(outputs: list[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A stand-in for a module, which returns the next of `outputs` at each call."""
    return lambda *_, **__: outputs.pop(0)


def _multiplier(
    layer: Layer,
    probe: LayerInputs,
    site: str,
    site_outputs: Mapping[str, Sequence[Any]],
    output: torch.Tensor,
) -> float:
    """The factor with which a site's output is added to the layer's, or 0 if it is not simply so.

    It is m if adding d to the site's output, with those of all other sites held fixed, adds m times
    d to the layer's.
    """
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(site_outputs[site][0].shape, generator=generator).to(output)
    change = noise * output.square().mean().sqrt()
    instead = {}
    for name, outputs in site_outputs.items():
        copies = [values.clone() for values in outputs]
        if name == site:
            copies[0] += change
        instead[name] = _returning_in_turn(copies)
    effect = first_of(layer.run(probe, 0, instead)) - output

    effect = effect.flatten().cpu().double()
    change = change.flatten().cpu().double()
    multiplier = effect @ change / (change @ change)
    explained = multiplier * change
    if (effect - explained).norm() < TOLERANCE * explained.norm():
        return float(f"{multiplier:.5g}")
    return 0.0


def norm_readers(layer: Layer, probe: LayerInputs) -> dict[WeightInfo, list[WeightInfo]]:
    """The norms that can be smoothed, each with the weights that read it.

    Such a norm's weight can be divided by a factor per channel if its readers' are multiplied. That
    is tried: it fails where something else reads the norm, or where the norm multiplies by one plus
    its weight.
    """
    calls, output = _calls(layer, probe)
    readers_by_norm = {}
    for call in calls:
        infos = layer.infos.get(call.name, [])
        is_norm = len(infos) == 1 and len(infos[0].shape) == 1
        if not is_norm:
            continue
        (norm,) = infos
        readers = _readers_of(layer, norm, call.output, calls)
        if readers and _absorb_factors(layer, probe, call.name, readers, output):
            readers_by_norm[norm] = readers
    layer.run(probe, 0)  # undisturbed, as in `steps_of`
    return readers_by_norm


def _readers_of(
    layer: Layer, norm: WeightInfo, norm_output: object, calls: Sequence[_Call]
) -> list[WeightInfo]:
    """The linear weights that were given a norm's output."""
    callers = [call.name for call in calls if call.input == norm_output]
    readers = []
    for name in dict.fromkeys(callers):
        for info in layer.infos.get(name, []):
            is_expert_down = info.kind == "expert" and info.part == "down"
            if info.is_linear and info.shape[1:] == norm.shape and not is_expert_down:
                readers.append(info)
    return readers


def _absorb_factors(
    layer: Layer, probe: LayerInputs, norm: str, readers: Sequence[WeightInfo], output: torch.Tensor
) -> bool:
    """Whether the layer still gives `output` with factors moved from a norm into its readers."""
    channels = torch.arange(readers[0].shape[1], device=output.device)
    factors = channels.remainder(3).add(1).exp2()  # 2, 4, 8, 2, 4, 8 and so on

    # Each change is a module's parameters, the name of one, and the factor to multiply it by.
    changes = []
    norm_parameters = layer.module.get_submodule(norm)._parameters
    for name in ("weight", "bias"):
        if name in norm_parameters:
            changes.append((norm_parameters, name, 1 / factors))
    weights = layer.weights
    scaled_weights = dict(weights)
    for info in readers:
        if info in weights:
            scaled_weights[info] = replace(weights[info], input_factors=factors)
        else:  # transformers computes with this one itself
            module = layer.module.get_submodule(layer.inner(str(info.module)))
            changes.append((module._parameters, "weight", factors))

    originals = [(parameters, name, parameters[name]) for parameters, name, _ in changes]
    layer.weights = scaled_weights
    for parameters, name, factor in changes:
        if parameters[name] is not None:
            parameters[name] = parameters[name] * factor
    try:
        changed = first_of(layer.run(probe, 0))
    finally:
        layer.weights = weights
        for parameters, name, value in originals:
            parameters[name] = value
    return bool((changed - output).norm() <= SMOOTHING_TOLERANCE * output.norm())
