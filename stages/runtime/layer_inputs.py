"""What the layers of one model are called with, for each batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.digest import hasher
from stages.runtime.hidden_states import HiddenStates, Kept, MemoryBudget, bytes_of
from stages.runtime.modules import first_of

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional arguments and keywords
MASK_KINDS = 4  # that one model has at most, such as full and sliding


@dataclass(frozen=True)
class Output:
    """Stands, in a recorded call, for an item of what an earlier layer returns. Item 0 is the hidden states."""

    layer: int
    item: int


def _is_mask(value: torch.Tensor) -> bool:
    return value.ndim == 4 and value.shape[2] == value.shape[3]


def mapped(call: Call, function: Callable[[Any], Any]) -> Call:
    """Looks inside tuples only. A mapping is passed on as it is, since layers leave state in it for later ones."""
    return _each(function, call[0]), {
        name: _each(function, value) for name, value in call[1].items()
    }


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """As a closure, this would refer to itself, and keep the hidden states until the garbage collector runs."""
    return (
        tuple(_each(function, item) for item in value) if type(value) is tuple else function(value)
    )


class LayerInputs:
    """The hidden states before the present layer, and every layer's other arguments."""

    def __init__(self, ids: Mapping[int, torch.Tensor], budget: MemoryBudget) -> None:
        self.ids, self.budget, self.hidden = ids, budget, HiddenStates(budget)
        self._calls: dict[int, list[Call]] = {}
        self._tensors: dict[
            str, Kept
        ] = {}  # by content: most batches have the same masks and rotary tables
        self._masks: list[Kept] = []
        self._carried: dict[Output, dict[int, Any]] = {}
        self._added: dict[
            tuple[int, int], Kept
        ] = {}  # by batch and layer: what the model adds to that one's output
        self._text_rows: dict[int, torch.Tensor] = {}  # by batch, for those with pictures
        self.is_only_hidden = (
            True  # no layer gets another's further outputs, or an object that one could write to
        )

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def copy(self) -> LayerInputs:
        """Stays at the present layer while this one goes on."""
        kept = copy.copy(self)
        kept.hidden, kept._carried = (
            self.hidden.copy(),
            {key: dict(each) for key, each in self._carried.items()},
        )
        return kept

    def add(self, number: int, hidden: torch.Tensor, calls: Sequence[Call]) -> None:
        known: dict[int, Kept] = {}

        def kept(value: Any) -> Any:
            if isinstance(value, Output) and value.item:
                self._carried.setdefault(value, {})
            if not isinstance(value, torch.Tensor):
                is_hidden = isinstance(value, Output) and not value.item
                self.is_only_hidden &= is_hidden or isinstance(value, int | float | str | None)
                return value
            if id(value) not in known:
                known[id(value)] = self._corner(value) or self._kept(value)
            return known[id(value)]

        self.hidden[number], self._calls[number] = hidden, [mapped(call, kept) for call in calls]

    def add_pictures(
        self, number: int, is_text: torch.Tensor, added: Mapping[int, torch.Tensor]
    ) -> None:
        """For a batch with pictures. `added` has, by layer, what the model adds to the hidden states after it."""
        self._text_rows[number] = is_text.flatten().nonzero()[:, 0]
        for layer, values in added.items():
            self._added[number, layer] = self.budget.keep(values)

    def of_text(self, number: int, by_token: torch.Tensor) -> torch.Tensor:
        """The rows of a batch's tokens that are no part of a picture."""
        if number not in self._text_rows:
            return by_token
        return by_token[self._text_rows[number].to(by_token.device)]

    def _kept(self, value: torch.Tensor) -> Kept:
        digest = hasher()
        digest.update(bytes_of(value))
        if (key := f"{digest.hexdigest()} {value.shape} {value.dtype}") not in self._tensors:
            self._tensors[key] = self.budget.keep(value.contiguous())
            if _is_mask(value):
                self._masks.append(self._tensors[key])
        return self._tensors[key]

    def _corner(self, mask: torch.Tensor) -> Kept | None:
        """The mask of a shorter sample is usually a corner of a longer one's, so the longest batch comes first."""
        shape = mask.shape
        for longer in self._masks[:MASK_KINDS] if _is_mask(mask) else ():

            def corner(longer: Kept = longer) -> torch.Tensor:
                return longer()[:1, :, : shape[2], : shape[3]].expand(shape[0], -1, -1, -1)

            if corner().dtype == mask.dtype and torch.equal(corner(), mask):
                return Kept(corner)
        return None

    def call(self, layer: int, number: int, copies_hidden: bool = True) -> Call:
        def value_of(argument: Any) -> Any:
            if isinstance(argument, Output) and argument.item:
                return self._carried[argument][number]
            if isinstance(argument, Output):
                return self.hidden[number].clone() if copies_hidden else self.hidden[number]
            return argument() if isinstance(argument, Kept) else argument

        return mapped(self._calls[number][layer], value_of)

    def advance(self, layer: int, number: int, output: Any) -> torch.Tensor:
        """Takes what a layer returned as the next one's input."""
        for wanted, values in self._carried.items():
            if wanted.layer == layer:
                values[number] = output[wanted.item]
        for wanted, values in self._carried.items():
            if wanted.layer < layer and not self._is_used_after(wanted, layer, number):
                values.pop(number, None)
        hidden = first_of(output)
        if added := self._added.get((number, layer)):
            hidden = hidden + added()
        self.hidden[number] = hidden
        return hidden

    def _is_used_after(self, wanted: Output, layer: int, number: int) -> bool:
        later = self._calls[number][layer + 1 :]
        return any(
            value is wanted
            for positional, named in later
            for value in (*positional, *named.values())
        )
