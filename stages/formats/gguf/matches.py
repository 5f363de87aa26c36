"""How a tensor of a converter's file is made of a model's weights.

The file that we write keeps these matches as text, so that it can be read back.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stages.models.table import Table
from stages.targets.layout import TargetTensor
from stages.targets.transforms import Pick, Shape, Transform, Transpose, View


@dataclass(frozen=True)
class Match:
    """Join the `members` by rows, take rows or columns in `order`, and perhaps transpose."""

    # The store's weights, joined by rows. For stacked experts, those of the first expert.
    members: tuple[str, ...]
    experts: int = 0  # how many are stacked
    # The rows or columns that the tensor takes. None if it has all of them in order.
    order: tuple[int, ...] | None = None
    axis: int = 0  # 0 if that order is of rows, and 1 if it is of columns
    # The rows are cut into this many equal stretches, and each is transposed. 0 transposes nothing.
    transposed_runs: int = 0
    # No other order or weight has the same values, so the match holds for changed weights too.
    is_certain: bool = True

    def tensor(self, name: str, shape: Shape, table: Table) -> TargetTensor:
        """Describes the file's tensor of this name and shape as a family's layout would."""
        first = tuple(table.by_name[member] for member in self.members)
        groups = [first]
        for expert in range(1, self.experts):
            groups.append(tuple(table.of_expert(info, expert) for info in first))
        transforms: list[Transform] = []
        if self.order is not None:
            transforms.append(Pick(self.order, self.axis))
        if self.transposed_runs:
            transforms.append(Transpose(self.transposed_runs))
        if len(shape) > 2 and not self.experts:
            transforms.append(View(shape))
        return TargetTensor(
            name,
            layer_in(name),
            groups=tuple(groups),
            is_stacked=bool(self.experts),
            transforms=tuple(transforms),
        )


def layer_in(name: str) -> int | None:
    """The layer in the name of a GGUF file's tensor, or None if it lies outside the layers."""
    numbered = re.match(r"blk\.(\d+)\.", name)
    return int(numbered[1]) if numbered else None


def as_text(matches: Mapping[str, Match], config: Mapping[str, Any]) -> str:
    """The matches and their model's config as JSON. Layers share orders, so each stands once."""
    orders = list(dict.fromkeys(match.order for match in matches.values()))
    tensors = {}
    for name, match in matches.items():
        order = orders.index(match.order)
        tensors[name] = [match.members, match.experts, order, match.axis, match.transposed_runs]
    record = {"config": _without_paths(config), "orders": orders, "tensors": tensors}
    return json.dumps(record, separators=(",", ":"))


def from_text(text: str) -> tuple[dict[str, Match], dict[str, Any]]:
    """The reverse of `as_text`: the matches, and the config of their model."""
    record = json.loads(text)
    orders = [None if order is None else tuple(order) for order in record["orders"]]
    matches = {}
    for name, (members, experts, order, axis, runs) in record["tensors"].items():
        matches[name] = Match(tuple(members), experts, orders[order], axis, runs)
    return matches, record["config"]


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops a config's private keys, and its values that could be paths.

    The file will be published, and no key that a model computes with holds a path.
    """
    public = {}
    for key, value in config.items():
        if isinstance(value, dict):
            public[key] = _without_paths(value)
        elif not key.startswith("_") and not re.search(r"[/\\]", json.dumps(value)):
            public[key] = value
    return public
