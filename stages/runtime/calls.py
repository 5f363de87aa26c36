"""What a layer shows to *watchers*: the callbacks that a pass gives to its visit's `run`.

The tensors are float32, and good only until the watcher returns. Their tokens are those of one
batch, with its samples laid end to end. What a watcher returns is ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.lazy import torch
from stages.models.table import WeightInfo


@dataclass(frozen=True)
class WeightCall:
    """Tokens have gone through a linear layer, an expert's projection, a router or a norm."""

    info: WeightInfo
    inputs: torch.Tensor  # [tokens, inputs]
    outputs: torch.Tensor  # [tokens, outputs]

    @property
    def name(self) -> str:
        """The weight's name in the store."""
        return self.info.weight


@dataclass(frozen=True)
class ExpertCall:
    """An expert has computed the tokens that were routed to it."""

    expert: int
    inputs: torch.Tensor  # [tokens, hidden]
    outputs: torch.Tensor  # [tokens, hidden], before the router's weights
    router_weights: torch.Tensor  # [tokens]


@dataclass(frozen=True)
class AttentionCall:
    """What attention reads, after clipping, norm and RoPE. Each is [tokens, heads, head size]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True)
class GradientCall:
    """Gradients have come back to a linear layer."""

    info: WeightInfo
    inputs: torch.Tensor  # [tokens, inputs]
    gradients: torch.Tensor  # [tokens, outputs]
    batch: int

    @property
    def name(self) -> str:
        """The weight's name in the store."""
        return self.info.weight


@dataclass(frozen=True)
class Watchers:
    weights: Callable[[WeightCall], object] | None = None
    experts: Callable[[ExpertCall], object] | None = None
    attention: Callable[[AttentionCall], object] | None = None
