"""How a layer is built, found by running it on a short batch: its steps, its writers, and the readers of its norms."""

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

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Block:
    """The outermost module that returns just a site's output, as attention returns its last projection's."""

    name: str
    length: int = (
        0  # of the sequence that it returns, whose other items are None; 0 for a bare tensor
    )
    kind: type = tuple
    feeder: str | None = None  # the norm whose output nothing but this block reads

    def wrapped(self, output: torch.Tensor) -> Any:
        return self.kind([output, *[None] * (self.length - 1)]) if self.length else output

    def holds(self, name: str) -> bool:
        return name.startswith(f"{self.name}.")


@dataclass(frozen=True)
class Step:
    """Sites that get the same tensor, and so are solved on the same sums."""

    sites: tuple[str, ...]
    calls: int  # in one run of the layer
    blocks: Mapping[str, Block]  # by site; empty if they are called more than once
    multiplier: float = (
        0.0  # if the step writes to the stream: the factor with which its output is added
    )


@dataclass(frozen=True)
class _Call:
    name: str
    input: object  # equal for the same values in the same memory
    output: object
    result: Any
    values: torch.Tensor | None  # a copy of a site's output


def _identity(value: Any) -> object:
    return (
        (value.data_ptr(), value.numel(), value._version)
        if type(value) is torch.Tensor
        else object()
    )


def _calls(layer: Layer, probe: LayerInputs) -> tuple[list[_Call], torch.Tensor]:
    """Every module's calls, in the order in which they end, and the layer's output."""
    calls, alive = [], []  # a freed address would be used again

    def record(name: str, forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        alive.append(argument := next(iter((*positional, *named.values())), None))
        identity, result = _identity(argument), forward(*positional, **named)
        values = result.clone() if name in layer.sites else None
        calls.append(
            _Call(
                name,
                identity,
                _identity(first_of(result) if result is not None else None),
                result,
                values,
            )
        )
        return result

    names = [name for name, _ in layer.module.named_modules() if name]
    output = first_of(layer.run(probe, 0, {name: partial(record, name) for name in names}))
    return calls, output


def works_in_place(layer: Layer, probe: LayerInputs) -> bool:
    """Whether anything overwrites the layer's input, or what one of its modules has returned."""
    versions: list[tuple[torch.Tensor, int]] = []

    def record(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        versions.extend(
            (each, each._version)
            for each in (*positional, *named.values())
            if torch.is_tensor(each)
        )
        result = forward(*positional, **named)
        versions.extend(
            (each, each._version) for each in tree_leaves(result) if torch.is_tensor(each)
        )
        return result

    layer.run(probe, 0, {name: record for name, _ in layer.module.named_modules()})
    return any(tensor._version != version for tensor, version in versions)


def steps_of(layer: Layer, probe: LayerInputs) -> list[Step]:
    """In the order of their first calls. A site that is never called is in none."""
    calls, output = _calls(layer, probe)
    by_name = defaultdict(list)
    for call in calls:
        by_name[call.name].append(call)
    groups = defaultdict(list)
    for site in (name for name in by_name if name in layer.sites):
        groups[
            site if site in layer.experts else tuple(call.input for call in by_name[site])
        ].append(site)
    held = {
        site: [call.values for call in by_name[site]] for sites in groups.values() for site in sites
    }
    steps = []
    for sites in groups.values():
        count = len(by_name[sites[0]])
        blocks = (
            {site: _block(by_name[site][0], calls, by_name) for site in sites} if count == 1 else {}
        )
        if len(blocks) == 1:
            block = blocks[sites[0]]
            blocks[sites[0]] = replace(
                block, feeder=_feeder(layer, probe, block, held[sites[0]][0], by_name)
            )
        writes = len(sites) == count == 1 and by_name[sites[0]][0].result.numel() == output.numel()
        steps.append(
            Step(
                tuple(sites),
                count,
                blocks,
                _multiplier(layer, probe, sites[0], held, output) if writes else 0,
            )
        )
    layer.run(
        probe, 0
    )  # so that the state which it leaves for later layers is that of an undisturbed run
    return steps


def _block(site: _Call, calls: Sequence[_Call], by_name: Mapping[str, Sequence[_Call]]) -> Block:
    found = Block(site.name)
    for call in calls:
        if (
            call.output == site.output
            and site.name.startswith(f"{call.name}.")
            and len(by_name[call.name]) == 1
        ):
            items = call.result if isinstance(call.result, tuple | list) else ()
            if first_of(call.result).shape == site.result.shape and all(
                item is None for item in items[1:]
            ):
                found = Block(call.name, len(items), type(items))
    return found


def skipped(_forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
    """In place of a norm's output that nothing will read. If something does after all, the run fails on the NaN."""
    return hidden.new_full((), torch.nan).expand_as(hidden)


def _feeder(
    layer: Layer,
    probe: LayerInputs,
    block: Block,
    values: Any,
    by_name: Mapping[str, Sequence[_Call]],
) -> str | None:
    """The norm before the block, if NaN in place of its output changes nothing while the block's output is held."""
    norms = (
        name
        for name, infos in layer.infos.items()
        if len(infos[0].shape) == 1 and len(by_name.get(name, ())) == 1
    )
    if not (
        norm := next(
            (name for name in norms if by_name[name][0].output == by_name[block.name][0].input),
            None,
        )
    ):
        return None
    held = {block.name: lambda *_, **__: block.wrapped(values.clone())}
    peak = layer.peak
    try:
        torch.testing.assert_close(
            layer.run(probe, 0, held | {norm: skipped}), layer.run(probe, 0, held), rtol=0, atol=0
        )
    except (
        Exception
    ):  # also if the norm takes more than the hidden states, or NaN upsets another reader
        return None
    finally:
        layer.peak = peak
    return norm


def _multiplier(
    layer: Layer,
    probe: LayerInputs,
    site: str,
    held: Mapping[str, Sequence[Any]],
    output: torch.Tensor,
) -> float:
    """m, if adding d to the site's output, with those of all other sites held fixed, adds m times d to the layer's."""
    noise = torch.randn(held[site][0].shape, generator=torch.Generator().manual_seed(0)).to(output)
    change = noise * output.square().mean().sqrt()
    outputs = {name: [each.clone() for each in values] for name, values in held.items()}
    outputs[site][0] += change
    instead = {name: lambda *_, left=left, **__: left.pop(0) for name, left in outputs.items()}
    effect = first_of(layer.run(probe, 0, instead)) - output
    effect, change = effect.flatten().cpu().double(), change.flatten().cpu().double()
    multiplier = effect @ change / (change @ change)
    proportional = (effect - multiplier * change).norm() < TOLERANCE * (multiplier * change).norm()
    return float(f"{multiplier:.5g}") if proportional else 0.0


def norm_readers(layer: Layer, probe: LayerInputs) -> dict[WeightInfo, list[WeightInfo]]:
    """The norms whose weights can be divided by a factor per channel if the weights that read them are multiplied.

    That is tried: it fails where something else reads the norm, or where the norm multiplies by one plus its weight.
    """
    calls, output = _calls(layer, probe)
    found = {}
    for norm in calls:
        infos = layer.infos.get(norm.name, [])
        if len(infos) != 1 or len(infos[0].shape) != 1:
            continue
        names = [
            call.name for call in calls if call.input == norm.output and call.name in layer.infos
        ]
        candidates = [info for name in dict.fromkeys(names) for info in layer.infos[name]]
        readers = [
            info for info in candidates if info.is_linear and info.shape[1:] == infos[0].shape
        ]
        readers = [info for info in readers if info.kind != "expert" or info.part != "down"]
        if readers and _absorb_factors(layer, probe, norm.name, readers, output):
            found[infos[0]] = readers
    layer.run(probe, 0)
    return found


def _absorb_factors(
    layer: Layer, probe: LayerInputs, norm: str, readers: Sequence[WeightInfo], output: torch.Tensor
) -> bool:
    factors = torch.arange(readers[0].shape[1], device=output.device).remainder(3).add(1).exp2()
    module = layer.module.get_submodule(norm)
    changes = [
        (module._parameters, name, 1 / factors)
        for name in ("weight", "bias")
        if name in module._parameters
    ]
    for info in readers:
        if info not in layer.weights:
            changes.append(
                (
                    layer.module.get_submodule(layer.inner(str(info.module)))._parameters,
                    "weight",
                    factors,
                )
            )
    before, weights = [(owner, name, owner[name]) for owner, name, _ in changes], layer.weights
    layer.weights = weights | {
        info: replace(weights[info], input_factors=factors) for info in readers if info in weights
    }
    for owner, name, factor in changes:
        owner[name] = None if owner[name] is None else owner[name] * factor
    try:
        changed = first_of(layer.run(probe, 0))
    finally:
        layer.weights = weights
        for owner, name, value in before:
            owner[name] = value
    return bool((changed - output).norm() <= 1e-5 * output.norm())
