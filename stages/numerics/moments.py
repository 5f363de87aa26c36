"""Sums over a layer's inputs."""

from __future__ import annotations

from typing import Literal

from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.products import add_gram, add_product, mirrored, times, zero_padded

Target = Literal["inputs"] | int | None
"""The outputs T that a layer with the weight W and the inputs Z is to give.

- "inputs": T is X W', where X are its inputs in the float model. `Moments.add` is given X.
- A number: `Moments.add` is given T itself, which has that many columns.
- None: T is Z W', as in plain GPTQ.
"""


class Moments:
    """Sums over tokens: Z'Z (`gram`) of a layer's inputs Z and, for a target T, T'Z (`cross`).

    With the target "inputs", `cross` is (X - Z)'Z, which serves every weight that reads Z. Until
    `finish`, only the upper triangle of `gram` is valid.
    """

    def __init__(
        self, width: int, target: Target, home: torch.device, dtype: torch.dtype, worth: float = 1
    ) -> None:
        """The sums are kept at `home`. The products are in `dtype`, on the device of the inputs.

        For the damping, each token counts as `worth` tokens. That is under 1 where some samples are
        variations of others.
        """
        self.gram = torch.zeros(width, width, device=home)
        self.cross = torch.zeros(_target_width(width, target), width, device=home)
        self.target = target
        self.dtype = dtype
        self.tokens = 0
        self.worth = worth

    @staticmethod
    def size(width: int, target: Target) -> int:
        """Returns the bytes that such moments take."""
        return 4 * (width + _target_width(width, target)) * width

    def add(
        self, inputs: torch.Tensor, target: torch.Tensor | None, emphasis: torch.Tensor | None
    ) -> None:
        """Adds a batch of inputs [tokens, K], with their target [tokens, target width].

        `emphasis` [tokens, 1] is a factor on each token's error.
        """

        def weighted(rows: torch.Tensor) -> torch.Tensor:
            if emphasis is None:
                return zero_padded(rows.float())
            return zero_padded(rows * emphasis)

        self.tokens += len(inputs)
        weighted_inputs = weighted(inputs)
        add_gram(self.gram, weighted_inputs, self.dtype)
        if target is not None:
            if self.target == "inputs":
                target = target - inputs  # only their drift is to be made up for
            add_product(self.cross, weighted(target), weighted_inputs, self.dtype)

    def finish(self, peers: Peers) -> None:
        """Adds up all processes' sums. Call it once, after the last batch."""
        self.tokens = int(peers.reduce(torch.tensor(self.tokens)))
        mirrored(peers.reduce(self.gram))
        if self.target is not None:
            peers.reduce(self.cross)

    def pull(self, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        """Returns the direction in which some rows of a weight W come nearer to the target.

        That is (T - Z W')'Z for those rows.
        """
        weight_rows = weight[rows].float()
        if self.target == "inputs":
            return times(weight_rows, self.cross)
        return self.cross[rows].to(weight_rows.device) - times(weight_rows, self.gram)


def _target_width(width: int, target: Target) -> int:
    if target == "inputs":
        return width
    return target or 0
