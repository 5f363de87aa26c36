"""What the layers of one model are called with, for each batch.

`OuterModel.start` records each batch's call of every layer. In a recorded call, a tensor is
replaced by a `Kept`, and anything that an earlier layer returns by an `Output`. `LayerInputs.call`
puts the values back. The *present* layer is the one that a batch is to go through next, and
`advance` moves the batch on by one. A `number` is a batch's, counted over all processes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pipeline.digest import hasher
from stages.runtime.hidden_states import HiddenStates, Kept, MemoryBudget, bytes_of
from stages.runtime.modules import first_of

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional arguments and keywords
MASK_KINDS = 4  # the most kinds of attention mask in one model, such as full and sliding


@dataclass(frozen=True)
class Output:
    """Stands, in a recorded call, for an item of what an earlier layer returns.

    Item 0 is the hidden states.
    """

    layer: int
    item: int


def _is_mask(value: torch.Tensor) -> bool:
    return value.ndim == 4 and value.shape[2] == value.shape[3]


def mapped(call: Call, function: Callable[[Any], Any]) -> Call:
    """Applies a function to each argument of a call, and to each item of a tuple among them.

    It does not look inside a mapping, since layers leave state in that for later ones.
    """
    positional, named = call
    new_positional = _map_inside(function, positional)
    new_named = {name: _map_inside(function, value) for name, value in named.items()}
    return new_positional, new_named


def _map_inside(function: Callable[[Any], Any], value: Any) -> Any:
    # As a closure in `mapped`, this would refer to itself, and so keep the hidden states until the
    # garbage collector runs.
    if type(value) is tuple:
        return tuple(_map_inside(function, item) for item in value)
    return function(value)


class LayerInputs:
    """The hidden states before the present layer, and every layer's other arguments."""

    def __init__(self, ids: Mapping[int, torch.Tensor], budget: MemoryBudget) -> None:
        self.ids = ids  # [samples, length], by the batch's number
        self.budget = budget
        self.hidden = HiddenStates(budget)
        self._calls: dict[int, list[Call]] = {}  # by batch, and then by layer
        # By content, since most batches have the same masks and rotary tables.
        self._tensors: dict[str, Kept] = {}
        self._masks: list[Kept] = []
        # The further outputs of earlier layers (the items after the hidden states) that later ones
        # are given, each by batch.
        self._carried: dict[Output, dict[int, Any]] = {}
        # By batch and layer: what the model adds to that layer's output.
        self._added: dict[tuple[int, int], Kept] = {}
        self._text_rows: dict[int, torch.Tensor] = {}  # by batch, for those with pictures
        # Whether the hidden states are all that layers hand on, so that a pass can resume from
        # them. It is false if a layer gets another's further outputs, or an object that one could
        # write to.
        self.is_only_hidden = True

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def copy(self) -> LayerInputs:
        """A copy that stays at the present layer while this one goes on."""
        other = copy.copy(self)
        other.hidden = self.hidden.copy()
        other._carried = {output: dict(by_batch) for output, by_batch in self._carried.items()}
        return other

    def add(self, number: int, hidden: torch.Tensor, calls: Sequence[Call]) -> None:
        """Keeps a batch's first hidden states, and its recorded call of each layer."""
        by_identity: dict[int, Kept] = {}

        def keep(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) not in by_identity:
                    by_identity[id(value)] = self._corner(value) or self._kept(value)
                return by_identity[id(value)]
            if isinstance(value, Output):
                if value.item:
                    self._carried.setdefault(value, {})
                    self.is_only_hidden = False
            elif not isinstance(value, int | float | str | None):
                self.is_only_hidden = False
            return value

        self._calls[number] = [mapped(call, keep) for call in calls]
        self.hidden[number] = hidden

    def add_pictures(
        self, number: int, is_text: torch.Tensor, added: Mapping[int, torch.Tensor]
    ) -> None:
        """Keeps which tokens of a batch are text, and what the model adds after each layer."""
        self._text_rows[number] = is_text.flatten().nonzero()[:, 0]
        for layer, values in added.items():
            self._added[number, layer] = self.budget.keep(values)

    def of_text(self, number: int, by_token: torch.Tensor) -> torch.Tensor:
        """The rows of a batch's tokens that are no part of a picture."""
        if number not in self._text_rows:
            return by_token
        return by_token[self._text_rows[number].to(by_token.device)]

    def _kept(self, value: torch.Tensor) -> Kept:
        """Keeps a tensor, unless an equal one is kept already."""
        digest = hasher()
        digest.update(bytes_of(value))
        key = f"{digest.hexdigest()} {value.shape} {value.dtype}"
        if key not in self._tensors:
            self._tensors[key] = self.budget.keep(value.contiguous())
            if _is_mask(value):
                self._masks.append(self._tensors[key])
        return self._tensors[key]

    def _corner(self, mask: torch.Tensor) -> Kept | None:
        """The corner of a kept mask that equals this tensor, if there is one.

        The mask of a shorter sample is usually a corner of a longer one's. That is why the longest
        batch is added first.
        """
        if not _is_mask(mask):
            return None
        for longer in self._masks[:MASK_KINDS]:
            corner = partial(_corner_of, longer, mask.shape)
            if corner().dtype == mask.dtype and torch.equal(corner(), mask):
                return Kept(corner)
        return None

    def call(self, layer: int, number: int, copies_hidden: bool = True) -> Call:
        """The arguments with which to call a layer for one batch."""

        def value_of(argument: Any) -> Any:
            if isinstance(argument, Kept):
                return argument()
            if not isinstance(argument, Output):
                return argument
            if argument.item:
                return self._carried[argument][number]
            hidden = self.hidden[number]
            return hidden.clone() if copies_hidden else hidden

        return mapped(self._calls[number][layer], value_of)

    def advance(self, layer: int, number: int, output: Any) -> torch.Tensor:
        """Takes what a layer returned as the next one's input."""
        for wanted, by_batch in self._carried.items():
            if wanted.layer == layer:
                by_batch[number] = output[wanted.item]
            elif wanted.layer < layer and not self._is_used_after(wanted, layer, number):
                by_batch.pop(number, None)
        hidden = first_of(output)
        if added := self._added.get((number, layer)):
            hidden = hidden + added()
        self.hidden[number] = hidden
        return hidden

    def _is_used_after(self, wanted: Output, layer: int, number: int) -> bool:
        for positional, named in self._calls[number][layer + 1 :]:
            arguments = (*positional, *named.values())
            if any(isinstance(value, Output) and value == wanted for value in arguments):
                return True
        return False


def _corner_of(longer: Kept, shape: torch.Size) -> torch.Tensor:
    """Cuts a mask [samples, heads, queries, keys] of that shape from a longer one's first."""
    samples, _, queries, keys = shape
    return longer()[:1, :, :queries, :keys].expand(samples, -1, -1, -1)
