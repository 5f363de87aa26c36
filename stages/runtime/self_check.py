"""The check of a layer, as we run it, against transformers' own module."""

from __future__ import annotations

import copy
from collections.abc import Sized
from functools import partial
from typing import Any

import torch

from stages.models.anatomy import expert_layout
from stages.models.live import quietly
from stages.runtime.layer import Layer, filled_copy
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.lazy_weight import LazyWeight
from stages.runtime.modules import first_of, set_tensor

# Both sides run in float32. The norm of their difference may be the sum of these two shares.
TOLERANCE = 1e-3  # of what the layer adds to the residual stream
ROUNDING_TOLERANCE = 1e-6  # of its whole output


def check_layer(layer: Layer, empty: Any, probe: LayerInputs) -> None:
    """Raises ValueError if `layer` and transformers' module differ on the probe.

    `layer` is used up. On both sides every expert gets the first one's weights, so that the check
    needs the memory of one expert.
    """
    original = filled_copy(empty, layer.others)
    for site in layer.sites:
        module = original.get_submodule(site)
        if site in layer.experts:
            _give_all_experts_the_first(layer, site, module)
        else:
            load = partial(layer.site_weight, site)
            set_tensor(module, "weight", LazyWeight(module.weight, probe.budget.device, load))

    positional, named = probe.call(layer.index, 0)
    with torch.no_grad(), quietly():
        expected = first_of(original(*positional, **named))
    # The solver runs a layer several times on one batch, so a list or a mapping among its arguments
    # must not grow with each call.
    containers = []
    for value in (*positional, *named.values()):
        if isinstance(value, Sized) and not torch.is_tensor(value):
            containers.append(value)
    lengths_before = [len(container) for container in containers]
    computed = first_of(layer.run(probe, 0))
    lengths_after = [len(container) for container in containers]
    if lengths_before != lengths_after:
        raise ValueError(f"each call of layer {layer.index} adds to a state that later layers read")

    error = (computed - expected).norm()
    added = (expected - probe.hidden[0]).norm()
    if error > TOLERANCE * added + ROUNDING_TOLERANCE * expected.norm():
        raise ValueError(
            f"layer {layer.index}, as we run it, does not give what transformers' own module gives"
        )


def _give_all_experts_the_first(layer: Layer, site: str, module: Any) -> None:
    """Gives every expert the first one's weights, in `layer` and in transformers' `module`."""
    infos = layer.infos[site]
    first = {info.part: layer.weights[info] for info in infos if info.expert == 0}
    for info in infos:
        layer.weights[info] = first[info.part]
    layout = expert_layout(module)
    if not layout:  # only a declaration says where its weights go
        module.forward = layer.experts[site]
        return
    module.config = _with_eager_experts(getattr(module, "config", None))
    for parameter, parts in layout.parts.items():
        weights = [first[part].weight.float() for part in parts]
        matrix = _joined_rows(weights, layout.interleaved)
        if layout.transposed:
            matrix = matrix.T
        set_tensor(module, parameter, matrix.expand(layout.count, -1, -1))


def _joined_rows(weights: list[torch.Tensor], interleaved: bool) -> torch.Tensor:
    if interleaved:
        return torch.stack(weights, 1).flatten(0, 1)
    return torch.cat(weights)


def _with_eager_experts(config: Any) -> Any:
    """A copy of the config that asks for transformers' eager implementation of experts.

    The others would copy the one weight for each expert.
    """
    if config is not None:
        config = copy.copy(config)
        config._experts_implementation_internal = "eager"
    return config
