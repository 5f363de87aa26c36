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

TOLERANCE = 1e-3  # of what the layer adds; both run in float32


def check_layer(layer: Layer, empty: Any, probe: LayerInputs) -> None:
    """Raises ValueError if they differ. `layer` is used up.

    On both sides every expert gets the first one's weights, so that the check needs the memory of one expert.
    """
    own = filled_copy(empty, layer.others)
    for site in layer.sites:
        module = own.get_submodule(site)
        if site not in layer.experts:
            device = probe.budget.device
            set_tensor(
                module,
                "weight",
                LazyWeight(module.weight, device, partial(layer.site_weight, site)),
            )
            continue
        first = {info.part: layer.weights[info] for info in layer.infos[site] if info.expert == 0}
        layer.weights |= {info: first[info.part] for info in layer.infos[site]}
        if not (layout := expert_layout(module)):  # only a declaration says where its weights go
            module.forward = layer.experts[site]
            continue
        module.config = _with_eager_experts(getattr(module, "config", None))
        for parameter, parts in layout.parts.items():
            weights = [first[part].weight.float() for part in parts]
            matrix = (
                torch.stack(weights, 1).flatten(0, 1) if layout.interleaved else torch.cat(weights)
            )
            set_tensor(
                module,
                parameter,
                (matrix.T if layout.transposed else matrix).expand(layout.count, -1, -1),
            )
    positional, named = probe.call(layer.index, 0)
    with torch.no_grad(), quietly():
        expected = first_of(own(*positional, **named))
    state = [
        value
        for value in (*positional, *named.values())
        if isinstance(value, Sized) and not torch.is_tensor(value)
    ]
    lengths = list(map(len, state))
    computed = first_of(layer.run(probe, 0))
    if lengths != list(map(len, state)):
        raise ValueError(f"each call of layer {layer.index} adds to a state that later layers read")
    if (computed - expected).norm() > TOLERANCE * (
        expected - probe.hidden[0]
    ).norm() + 1e-6 * expected.norm():
        raise ValueError(
            f"layer {layer.index}, as we run it, does not give what transformers' own module gives"
        )


def _with_eager_experts(config: Any) -> Any:
    """The other implementations would copy the weights for every expert."""
    if config is not None:
        config = copy.copy(config)
        config._experts_implementation_internal = "eager"
    return config
