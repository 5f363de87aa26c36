"""The multi-token prediction (MTP) layers, which draft further tokens.

transformers builds no modules for them. So when a stage changes the config, their new shapes are
inferred from those of the model's own layers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from stages.models.table import Table

Shape = tuple[int, ...]
# Matches the config keys that count such layers, such as num_nextn_predict_layers.
DRAFTS_KEY = re.compile("nextn|mtp")
_IN_A_LAYER = re.compile(r"(?P<list>.*?\blayers\.)(?P<index>\d+)\.(?P<rest>.+)")


def drafting_shapes(old: Table, new: Table, changes: Mapping[str, Any]) -> dict[str, Shape]:
    """The names and shapes that the drafting layers of `old` must have once it has become `new`.

    `changes` has the config keys that were changed. One that sets the number of these layers to
    zero removes them all. A tensor that had its twin's shape takes the twin's new shape. In any
    other, each axis is resized if its length was the vocabulary, the hidden size, or twice that.
    """
    if any(DRAFTS_KEY.search(key) and not value for key, value in changes.items()):
        return {}
    # A tensor's twin has the same name within one of the model's own layers.
    old_twins = _by_name_in_layer(old)
    new_twins = _by_name_in_layer(new)
    new_lengths = {
        old.sizes.vocab: new.sizes.vocab,
        # Where a token's embedding is joined with the hidden state:
        2 * old.sizes.hidden: 2 * new.sizes.hidden,
        old.sizes.hidden: new.sizes.hidden,
    }
    shapes = {}
    for stored in old.stored:
        if stored.first.stack != "drafter":
            continue
        name = stored.tensor
        in_layer = _IN_A_LAYER.fullmatch(name)
        if in_layer and "mtp" not in name:  # it is numbered after the last layer
            index = int(in_layer["index"]) + new.sizes.layers - old.sizes.layers
            name = f"{in_layer['list']}{index}.{in_layer['rest']}"
        if not in_layer or old_twins.get(in_layer["rest"]) != stored.shape:
            shapes[name] = tuple(new_lengths.get(length, length) for length in stored.shape)
        elif in_layer["rest"] in new_twins:
            shapes[name] = new_twins[in_layer["rest"]]
        # Any other is gone from the model's own layers too, as a pruned expert is.
    return shapes


def _by_name_in_layer(table: Table) -> dict[str, Shape]:
    """The shapes in the model's own layers, by their names within a layer.

    Experts are listed both apart and stacked, since a drafting layer may have them either way.
    """
    experts = [info for info in table.weights if info.kind == "expert"]
    named: list[tuple[str, Shape]] = [(info.weight, info.shape) for info in experts]
    # Stacked, they are parameters of the experts' module, whose name is `info.live`.
    for info in experts:
        outputs, inputs = info.shape
        if info.fused_as:  # gate and up are one tensor
            outputs *= 2
        parameter = info.fused_as or "down_proj"
        named.append((f"{info.live}.{parameter}", (table.sizes.experts, outputs, inputs)))
    for stored in table.stored:
        if stored.first.layer is not None:
            named.append((stored.tensor, stored.shape))
    shapes = {}
    for name, shape in named:
        if in_layer := _IN_A_LAYER.fullmatch(name):
            shapes[in_layer["rest"]] = shape
    return shapes
