"""How a tensor of a converter's file is made of a model's weights, and that as text for the file that we write."""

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
    members: tuple[
        str, ...
    ]  # weights of the store, joined by rows. For stacked experts, those of the first
    experts: int = 0  # how many are stacked
    order: tuple[int, ...] | None = (
        None  # of the rows that it takes, or of the columns, unless it has all in order
    )
    axis: int = 0  # of that order
    transposed_runs: int = 0  # of rows, each of which is transposed
    is_certain: bool = (
        True  # no other order or weight has the same values, so it holds for changed weights too
    )

    def tensor(self, name: str, shape: Shape, table: Table) -> TargetTensor:
        first = tuple(table.by_name[member] for member in self.members)
        groups = [
            first,
            *(
                tuple(table.of_expert(info, expert) for info in first)
                for expert in range(1, self.experts)
            ),
        ]
        transforms: list[Transform] = []
        if self.order is not None:
            transforms.append(Pick(self.order, self.axis))
        if self.transposed_runs:
            transforms.append(Transpose(self.transposed_runs))
        if len(shape) > 2 and not self.experts:
            transforms.append(View(shape))
        return TargetTensor(
            name, layer_in(name), tuple(groups), bool(self.experts), tuple(transforms)
        )


def layer_in(name: str) -> int | None:
    """Of a tensor of a GGUF file."""
    numbered = re.match(r"blk\.(\d+)\.", name)
    return int(numbered[1]) if numbered else None


def as_text(matches: Mapping[str, Match], config: Mapping[str, Any]) -> str:
    """Each order stands once, as all layers share a few."""
    orders = list(dict.fromkeys(match.order for match in matches.values()))
    tensors = {
        name: [
            match.members,
            match.experts,
            orders.index(match.order),
            match.axis,
            match.transposed_runs,
        ]
        for name, match in matches.items()
    }
    return json.dumps(
        {"config": _without_paths(config), "orders": orders, "tensors": tensors},
        separators=(",", ":"),
    )


def from_text(text: str) -> tuple[dict[str, Match], dict[str, Any]]:
    """The matches, and the config of their model."""
    record = json.loads(text)
    orders = [order and tuple(order) for order in record["orders"]]
    matches = {
        name: Match(tuple(members), experts, orders[order], axis, runs)
        for name, (members, experts, order, axis, runs) in record["tensors"].items()
    }
    return matches, record["config"]


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """The file will be published, and no key that a model computes with holds a path."""
    public = {}
    for key, value in config.items():
        if isinstance(value, dict):
            public[key] = _without_paths(value)
        elif not key.startswith("_") and not re.search(r"[/\\]", json.dumps(value)):
            public[key] = value
    return public
