"""Routed experts, computed one at a time from the store's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from stages.models.table import FusedSet, WeightInfo
from stages.runtime.calls import ExpertCall


@dataclass(frozen=True)
class Routing:
    chosen: torch.Tensor  # [tokens, top k]; -1 for no expert
    weights: torch.Tensor  # [tokens, top k]
    count: int  # of experts

    def of(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The numbers of the expert's tokens, and their weights [its tokens, 1]."""
        positions = self.by_expert.get(expert, self.chosen.new_empty(0, dtype=torch.int64))
        return positions // self.chosen.shape[1], self.weights.reshape(-1, 1)[positions]

    @cached_property
    def by_expert(self) -> dict[int, torch.Tensor]:
        """Places in the flattened choices, for each expert that has any. So a GPU is waited for once, not for each."""
        experts, positions = self.chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(
            experts, torch.arange(self.count + 1, device=experts.device)
        ).tolist()
        return {
            expert: positions[start:end]
            for expert, (start, end) in enumerate(pairwise(starts))
            if start < end
        }


class Experts:
    """Stands in for the forward pass of a module of experts, and keeps that module's activation and norm."""

    def __init__(
        self,
        module: Any,
        infos: Iterable[WeightInfo],
        project: Callable[[WeightInfo, torch.Tensor], torch.Tensor],
        show: Callable[[ExpertCall], None],
    ) -> None:
        self._module, self._project, self._show = module, project, show
        by_expert: dict[int | None, dict[str, WeightInfo]] = {}
        for info in infos:
            by_expert.setdefault(info.expert, {})[info.part] = info
        parts = [by_expert[expert] for expert in range(len(by_expert))]
        self.inward: list[FusedSet] = [
            tuple(each[part] for part in ("gate", "up") if part in each) for each in parts
        ]
        self.down: list[WeightInfo] = [each["down"] for each in parts]

    def __call__(
        self, hidden: torch.Tensor, *positional: torch.Tensor, **named: torch.Tensor
    ) -> torch.Tensor:
        tokens = hidden.flatten(0, -2)
        routing, total = (
            self.routing(tokens, *positional, *named.values()),
            torch.zeros_like(tokens),
        )
        for expert in routing.by_expert:
            rows, weights = routing.of(expert)
            inputs = tokens[rows]
            outputs = self.output(expert, self.activated(expert, inputs))
            self._show(ExpertCall(expert, inputs, outputs, weights[:, 0]))
            total.index_add_(0, rows, outputs * weights)
        return total.view_as(hidden)

    def routing(self, tokens: torch.Tensor, *choices: torch.Tensor) -> Routing:
        """Without choices, there is a copy of every token for each expert, which is zero unless it is routed."""
        if choices:
            chosen, weights = (each.reshape(len(tokens), -1) for each in choices)
            return Routing(chosen, weights.float(), len(self.down))
        owners = torch.arange(len(tokens), device=tokens.device)[:, None] // (
            len(tokens) // len(self.down)
        )
        return Routing(
            owners.where(tokens.any(1, keepdim=True), -1),
            torch.ones_like(tokens[:, :1]),
            len(self.down),
        )

    def activated(self, expert: int, tokens: torch.Tensor) -> torch.Tensor:
        """The input of the expert's down projection."""
        module, outputs = (
            self._module,
            [self._project(info, tokens) for info in self.inward[expert]],
        )
        if len(outputs) == 1:
            return self._activation(self._biased(outputs[0], "up_proj_bias", expert))
        if not hasattr(module, "_apply_gate"):
            return self._activation(outputs[0]) * outputs[1]
        both = (
            torch.cat(outputs, -1)
            if getattr(module, "is_concatenated", True)
            else torch.stack(outputs, -1).flatten(1)
        )
        return torch.as_tensor(module._apply_gate(self._biased(both, "gate_up_proj_bias", expert)))

    def output(self, expert: int, activated: torch.Tensor) -> torch.Tensor:
        output = self._biased(self._project(self.down[expert], activated), "down_proj_bias", expert)
        if self.has_output_norm:
            output = self._module._apply_post_expert_norm(
                output, output.new_full([len(output)], expert).long()
            )
        return output

    @property
    def has_output_norm(self) -> bool:
        return bool(getattr(self._module, "has_post_expert_norm", False))

    def _biased(self, values: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        return (
            values + getattr(self._module, name)[expert]
            if getattr(self._module, "has_bias", False)
            else values
        )

    def _activation(self, values: torch.Tensor) -> torch.Tensor:
        modules = self._module.modules()
        function = next(
            getattr(m, name)
            for m in modules
            for name in ("act_fn", "activation_fn")
            if hasattr(m, name)
        )
        return torch.as_tensor(function(values))
