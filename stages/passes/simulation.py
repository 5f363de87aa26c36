"""What verification needs of a format whose files an engine runs in a way of its own."""

from __future__ import annotations

from typing import Protocol

from pipeline.errors import UserError
from pipeline.lazy import torch


class Unmodelled(UserError):
    """The files ask for something that the simulation does not compute."""


class Simulation(Protocol):
    """Computes the model piece by piece from the files, as their engine would.

    Ids are [samples, length], and hidden states [samples, length, hidden]. `head` takes the last
    layer's output, applies the final norm, and gives the logits.
    """

    def embed(self, ids: torch.Tensor) -> torch.Tensor: ...

    def layer(self, index: int, hidden: torch.Tensor) -> torch.Tensor: ...

    def head(self, hidden: torch.Tensor) -> torch.Tensor: ...
