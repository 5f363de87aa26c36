"""The layers that draft further tokens (MTP). transformers builds none, so their shapes follow the other layers'."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from stages.models.table import Table

Shape = tuple[int, ...]
DRAFTS_KEY = re.compile("nextn|mtp")  # of a config: how many such layers there are
_IN_A_LAYER = re.compile(r"(?P<list>.*?\blayers\.)(?P<index>\d+)\.(?P<rest>.+)")


def drafting_shapes(old: Table, new: Table, changes: Mapping[str, Any]) -> dict[str, Shape]:
    """The names and shapes that the drafting layers of the model `old` must have once it has become `new`."""
    if any(DRAFTS_KEY.search(key) and not value for key, value in changes.items()):
        return {}
    old_twins, new_twins = _by_name_in_layer(old), _by_name_in_layer(new)
    lengths = {
        old.sizes.vocab: new.sizes.vocab,
        2 * old.sizes.hidden: 2
        * new.sizes.hidden,  # where a token's embedding is joined with the hidden state
        old.sizes.hidden: new.sizes.hidden,
    }
    shapes = {}
    for stored in (each for each in old.stored if each.first.stack == "drafter"):
        name, found = stored.tensor, _IN_A_LAYER.fullmatch(stored.tensor)
        if found and "mtp" not in name:  # it is numbered after the last layer
            name = f"{found['list']}{int(found['index']) + new.sizes.layers - old.sizes.layers}.{found['rest']}"
        if not found or old_twins.get(found["rest"]) != stored.shape:
            shapes[name] = tuple(lengths.get(length, length) for length in stored.shape)
        elif (
            found["rest"] in new_twins
        ):  # or else it is gone from the other layers too, as a pruned expert is
            shapes[name] = new_twins[found["rest"]]
    return shapes


def _by_name_in_layer(table: Table) -> dict[str, Shape]:
    """Of the model's own layers. A drafting layer may have its experts stacked where they have them apart, or not."""
    experts = [info for info in table.weights if info.kind == "expert"]
    named: list[tuple[str, Shape]] = [(info.weight, info.shape) for info in experts]
    for info in experts:
        outputs, inputs = info.shape
        stacked = table.sizes.experts, outputs * (2 if info.fused_as else 1), inputs
        named.append((f"{info.live}.{info.fused_as or 'down_proj'}", stacked))
    named += [
        (stored.tensor, stored.shape) for stored in table.stored if stored.first.layer is not None
    ]
    return {found["rest"]: shape for name, shape in named if (found := _IN_A_LAYER.fullmatch(name))}
