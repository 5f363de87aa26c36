"""One of transformers' decoder layers, filled from the store, with our linear layers standing in for its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stages.models.model import Model
from stages.models.spec import PROJECTIONS, Module
from stages.numerics.served import Linear

ATTENTION = "quantkiln"
Watch = Callable[[str, Module, torch.Tensor], None]
"""Is shown [tokens, *channels] of a module's "input" or "output", or of the q, k or v that attention "reads"."""
Arguments = Callable[[torch.Tensor], tuple[tuple[Any, ...], dict[str, Any]]]


def _attention(module: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    return sdpa_attention_forward(module, *module.tap(query, key, value), *rest, **options)


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)  # without it, sliding windows silently vanish


class StandIn(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class Reached(Exception):
    """Ends a forward pass that has gone as far as it needs to, with the values found there."""


def fill(live: torch.nn.Module, parts: Mapping[str, torch.Tensor]) -> None:
    for name, value in parts.items():
        setattr(live, name, torch.nn.Parameter(value.float(), requires_grad=False))


class Layer:
    """The residual stream and the norms are float32; products run in `dtype`."""

    def __init__(
        self,
        model: Model,
        index: int,
        empty: torch.nn.Module,
        weights: Mapping[Module, Linear],
        arguments: Arguments,
        dtype: torch.dtype,
    ) -> None:
        self.spec, self.index, self.dtype, self.weights = model.spec, index, dtype, dict(weights)
        self.watch: Watch | None = None
        self.cache: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}  # what the KV cache does to k and v
        self._arguments, self._activation = arguments, ACT2FN[model.spec.activation]
        self._stop_at: str | None = None
        self._live, self._filled = copy.deepcopy(empty), {}
        architecture = model.architecture
        for place in architecture.places_of(model.spec, index):
            name, module = place.stored.live or place.stored.name, place.modules[0]
            if module.role not in PROJECTIONS:
                self._filled[module.role] = live = self._live.get_submodule(name)
                fill(live, weights[module].parts)
                live.register_forward_hook(partial(self._saw, module))
            elif module.expert is None:
                self._live.set_submodule(name, StandIn(partial(self._fused, place.modules)))
        self._live.get_submodule(architecture.attention).tap = self._tap  # type: ignore[assignment]
        self._mlp = self._live.get_submodule(architecture.mlp)
        if model.spec.experts:
            self._mlp.experts = StandIn(self._experts)

    def close(self) -> None:
        """The stand-ins refer back to this object, so it would otherwise wait for the garbage collector."""
        self.__dict__.clear()

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        positional, named = self._arguments(hidden)
        output: torch.Tensor = self._live(hidden, *positional, **named)
        return output

    # The layer's steps, for a caller that changes weights between them.

    def normed(self, role: str, hidden: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self._filled[role](hidden)
        return output

    def attended(self, hidden: torch.Tensor) -> torch.Tensor:
        """The input of the attention's output projection."""
        return self._until("out", self, hidden)[0]

    def routed(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The experts chosen and their weights, both [tokens, top k]."""
        return self._until("experts", self._mlp, self.normed("mlp_norm", hidden))

    def activated(self, normed: torch.Tensor, expert: int | None = None) -> torch.Tensor:
        """The input of the down projection."""
        normed = normed.to(self.dtype)
        up = self.project(Module("up", self.index, expert), normed)
        if not self.spec.gated:
            return torch.as_tensor(self._activation(up))
        return torch.mul(self._activation(self.project(Module("gate", self.index, expert), normed)), up)

    def mixed(self, hidden: torch.Tensor) -> torch.Tensor:
        """The whole MLP's output."""
        output: torch.Tensor = self._mlp(self.normed("mlp_norm", hidden))
        return output

    def project(self, module: Module, inputs: torch.Tensor) -> torch.Tensor:
        if module.role == self._stop_at:
            raise Reached(inputs)
        outputs = self.weights[module](inputs, self.dtype)
        self._saw(module, None, (inputs,), outputs)
        return outputs

    def _until(
        self, stop: str, function: Callable[[torch.Tensor], Any], inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        self._stop_at = stop
        try:
            function(inputs)
        except Reached as reached:
            return reached.args
        finally:
            self._stop_at = None
        raise AssertionError(f"layer {self.index} never called its {stop}")

    def _fused(self, modules: list[Module], inputs: torch.Tensor) -> torch.Tensor:
        outputs = [self.project(module, inputs) for module in modules]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def _experts(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self._stop_at == "experts":
            raise Reached(chosen, weights)
        tokens = hidden.flatten(0, -2)
        total = torch.zeros_like(tokens)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            outputs = self.project(Module("down", self.index, expert), self.activated(tokens[rows], expert))
            total.index_add_(0, rows, outputs * weights[rows, slots, None])
        return total.view_as(hidden)

    def _tap(self, *heads: torch.Tensor) -> list[torch.Tensor]:
        """Q, K and V [batch, heads, tokens, head size] as attention gets them: after clipping, norm and RoPE."""
        seen = []
        for role, values in zip("qkv", heads, strict=True):
            if self.watch:
                self.watch("reads", Module(role, self.index), values.transpose(1, 2).flatten(0, 1))
            seen.append((self.cache[role](values) if role in self.cache else values).to(self.dtype))
        return seen

    def _saw(self, module: Module, _live: Any, inputs: tuple[torch.Tensor, ...], outputs: Any) -> None:
        if self.watch and isinstance(outputs, torch.Tensor):  # a router that is no linear layer returns a tuple
            self.watch("input", module, inputs[0].flatten(0, -2))
            self.watch("output", module, outputs.flatten(0, -2))
