"""Routed experts, computed one at a time from the store's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from stages.models.table import FusedSet, WeightInfo
from stages.runtime.calls import ExpertCall


@dataclass(frozen=True)
class Routing:
    """Which experts each token goes to, and with what weights."""

    chosen: torch.Tensor  # [tokens, top k]; -1 for no expert
    weights: torch.Tensor  # [tokens, top k]
    count: int  # of experts

    def of(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The numbers of the expert's tokens, and their weights [its tokens, 1]."""
        no_positions = self.chosen.new_empty(0, dtype=torch.int64)
        positions = self.by_expert.get(expert, no_positions)
        rows = positions // self.chosen.shape[1]
        return rows, self.weights.reshape(-1, 1)[positions]

    @cached_property
    def by_expert(self) -> dict[int, torch.Tensor]:
        """The positions in the flattened choices, for each expert that has any.

        All are found in one sort, so that a GPU is waited for once, and not for each expert.
        """
        experts, positions = self.chosen.flatten().sort(stable=True)
        numbers = torch.arange(self.count + 1, device=experts.device)
        starts = torch.searchsorted(experts, numbers).tolist()
        by_expert = {}
        for expert, (start, end) in enumerate(pairwise(starts)):
            if start < end:
                by_expert[expert] = positions[start:end]
        return by_expert


class Experts:
    """Stands in for the forward pass of transformers' module of experts.

    The module still gives the activation function, the biases and any norm on an expert's output.
    `project` applies one weight to some tokens, and `show` is called after each expert has run.
    """

    def __init__(
        self,
        module: Any,
        infos: Iterable[WeightInfo],
        project: Callable[[WeightInfo, torch.Tensor], torch.Tensor],
        show: Callable[[ExpertCall], None],
    ) -> None:
        self._module = module
        self._project = project
        self._show = show
        by_expert: dict[int | None, dict[str, WeightInfo]] = {}
        for info in infos:
            by_expert.setdefault(info.expert, {})[info.part] = info
        self.inward: list[FusedSet] = []  # each expert's gate, if it has one, and up projection
        self.down: list[WeightInfo] = []
        for expert in range(len(by_expert)):
            parts = by_expert[expert]
            self.inward.append(tuple(parts[name] for name in ("gate", "up") if name in parts))
            self.down.append(parts["down"])

    def __call__(
        self, hidden: torch.Tensor, *positional: torch.Tensor, **named: torch.Tensor
    ) -> torch.Tensor:
        tokens = hidden.flatten(0, -2)
        routing = self.routing(tokens, *positional, *named.values())
        total = torch.zeros_like(tokens)
        for expert in routing.by_expert:
            rows, weights = routing.of(expert)
            inputs = tokens[rows]
            outputs = self.output(expert, self.activated(expert, inputs))
            self._show(ExpertCall(expert, inputs, outputs, weights[:, 0]))
            total.index_add_(0, rows, outputs * weights)
        return total.view_as(hidden)

    def routing(self, tokens: torch.Tensor, *choices: torch.Tensor) -> Routing:
        """The routing that the module's arguments describe.

        `choices` are the chosen experts and then their weights, each [tokens, top k]. Llama 4
        passes neither. Its `tokens` hold a copy of all tokens for each expert in turn, already
        multiplied by the router's weights, so a row is zero unless it is routed.
        """
        count = len(self.down)
        if choices:
            chosen, weights = (choice.reshape(len(tokens), -1) for choice in choices)
            return Routing(chosen, weights.float(), count)
        rows_per_expert = len(tokens) // count
        owners = torch.arange(len(tokens), device=tokens.device)[:, None] // rows_per_expert
        is_routed = tokens.any(1, keepdim=True)
        return Routing(owners.where(is_routed, -1), torch.ones_like(tokens[:, :1]), count)

    def activated(self, expert: int, tokens: torch.Tensor) -> torch.Tensor:
        """The input of the expert's down projection."""
        module = self._module
        outputs = [self._project(info, tokens) for info in self.inward[expert]]
        if len(outputs) == 1:
            return self._activation(self._biased(outputs[0], "up_proj_bias", expert))
        if not hasattr(module, "_apply_gate"):
            gate, up = outputs
            return self._activation(gate) * up
        if getattr(module, "is_concatenated", True):
            both = torch.cat(outputs, -1)
        else:  # the module expects gate and up interleaved
            both = torch.stack(outputs, -1).flatten(1)
        both = self._biased(both, "gate_up_proj_bias", expert)
        return torch.as_tensor(module._apply_gate(both))

    def output(self, expert: int, activated: torch.Tensor) -> torch.Tensor:
        """The expert's output, before the router's weights."""
        output = self._project(self.down[expert], activated)
        output = self._biased(output, "down_proj_bias", expert)
        if self.has_output_norm:
            expert_of_row = output.new_full([len(output)], expert).long()
            output = self._module._apply_post_expert_norm(output, expert_of_row)
        return output

    @property
    def has_output_norm(self) -> bool:
        return bool(getattr(self._module, "has_post_expert_norm", False))

    def _biased(self, values: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        """Adds the expert's row of the module's bias `name`, if the module has biases."""
        if not getattr(self._module, "has_bias", False):
            return values
        return values + getattr(self._module, name)[expert]

    def _activation(self, values: torch.Tensor) -> torch.Tensor:
        function = next(self._activation_functions())
        return torch.as_tensor(function(values))

    def _activation_functions(self) -> Iterator[Callable[[torch.Tensor], Any]]:
        """Yields the activation functions of the module, and of the modules in it."""
        for module in self._module.modules():
            for name in ("act_fn", "activation_fn"):
                if hasattr(module, name):
                    yield getattr(module, name)
