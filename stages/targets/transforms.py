"""The reversible steps between a weight of the store and a tensor of a target's files."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.quantized import Quantized

Shape = tuple[int, ...]


class Transform:
    keeps_blocks: ClassVar[bool] = True  # so that it may follow quantizing

    def forth(self, entry: Entry) -> Entry:
        raise NotImplementedError

    def back(self, entry: Entry, shape: Shape) -> Entry:
        """`shape` is the one that `forth` was given."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pick(Transform):
    """Rows or columns in another order. It comes first, and other tensors take those that it leaves."""

    order: tuple[int, ...]
    axis: int = 0

    @staticmethod
    def run(start: int, end: int, axis: int = 0) -> Pick:
        return Pick(tuple(range(start, end)), axis)

    def forth(self, entry: Entry) -> Entry:
        if not isinstance(entry, Quantized):
            return self._of(entry, self.order)
        parts, group = dict(entry.parts), entry.encoding.group
        order = self.order[::group] if self.axis and group else self.order
        if not self.axis:
            parts |= {name: self._of(parts[name], order) for name in entry.encoding.parameters}
        elif (
            "g_idx" in parts
        ):  # a solver has made its groups of columns that this order puts together
            parts["codes"] = parts["codes"].map(self._checked, parts.pop("g_idx"), parts["scales"])
        elif self.order == tuple(
            first - first % group + each for first in order for each in range(group)
        ):
            groups = tuple(first // group for first in order)
            parts |= {name: self._of(parts[name], groups) for name in entry.encoding.parameters}
        else:
            raise UserError(_TORN)
        return Quantized(entry.encoding, parts | {"codes": self._of(parts["codes"], self.order)})

    def back(self, entry: Entry, shape: Shape) -> Entry:
        reverse = tuple(sorted(range(len(self.order)), key=self.order.__getitem__))
        if not (self.axis and isinstance(entry, Quantized)):
            return Pick(reverse, self.axis).forth(entry)
        groups = Entry.of(torch.tensor(reverse, dtype=torch.int32) // entry.encoding.group)
        codes = self._of(entry.parts["codes"], reverse)
        return Quantized(entry.encoding, entry.parts | {"codes": codes, "g_idx": groups})

    def _of(self, entry: Entry, order: tuple[int, ...]) -> Entry:
        shape = (*entry.shape[: self.axis], len(order), *entry.shape[self.axis + 1 :])
        return entry.map(
            lambda value: value.index_select(self.axis, torch.tensor(order)), shape=shape
        )

    def _checked(
        self, codes: torch.Tensor, groups: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        if (
            torch.arange(scales.shape[1]) != groups[list(self.order)].view(scales.shape[1], -1).T
        ).any():
            raise UserError(_TORN)
        return codes


_TORN = "This export reorders a layer's inputs, which would tear its groups apart. Start from the float model."


def regrouped(outer: int, inner: int, length: int = 1, start: int = 0) -> tuple[int, ...]:
    """An order for `outer` groups of `inner` runs of `length`: the first run of each group, then the second, ..."""
    firsts = (
        start + (group * inner + run) * length for run in range(inner) for group in range(outer)
    )
    return tuple(first + each for first in firsts for each in range(length))


def rope_pairs(heads: int, size: int) -> Pick:
    """Puts side by side the two rows that RoPE turns together, which transformers has in the halves of a head."""
    return Pick(
        tuple(row for head in range(heads) for row in regrouped(2, size // 2, start=head * size))
    )


@dataclass(frozen=True)
class PlusOne(Transform):
    """For a norm that multiplies by one plus its weight."""

    def forth(self, entry: Entry) -> Entry:
        return entry.map(lambda value: value.float() + 1, dtype=torch.float32)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value - 1)


@dataclass(frozen=True)
class Decay(Transform):
    """A recurrence's rate, from the logarithm of its magnitude."""

    def forth(self, entry: Entry) -> Entry:
        return entry.map(lambda value: -value.float().exp(), dtype=torch.float32)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value.neg().log())


@dataclass(frozen=True)
class View(Transform):
    """The same values under another shape, with -1 for the length that follows. A quantized weight stays a matrix."""

    shape: Shape

    def forth(self, entry: Entry) -> Entry:
        rest = math.prod(entry.shape) // abs(math.prod(self.shape))
        return self.back(entry, tuple(rest if length < 0 else length for length in self.shape))

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry if isinstance(entry, Quantized) else entry.reshape(*shape)


@dataclass(frozen=True)
class ChannelsLast(Transform):
    """A convolution's kernel, from [outputs, channels, ...] to [outputs, ..., channels]."""

    keeps_blocks = False

    def forth(self, entry: Entry) -> Entry:
        outputs, channels, *sides = entry.shape
        return entry.map(lambda value: value.movedim(1, -1), shape=(outputs, *sides, channels))

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value.movedim(-1, 1), shape=shape)


@dataclass(frozen=True)
class Transpose(Transform):
    """Of each of some runs of rows, which stay one below the other."""

    runs: int
    keeps_blocks = False

    def forth(self, entry: Entry) -> Entry:
        shape = (self.runs * entry.shape[1], entry.shape[0] // self.runs)
        return Entry(
            shape,
            entry.dtype,
            lambda value: value.unflatten(0, (self.runs, -1)).mT.reshape(shape),
            entry,
        )

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return self.forth(entry)


def latent_halves(config: Any) -> tuple[tuple[Transform, ...], tuple[Transform, ...]]:
    """The keys' and the values' part of a latent attention's projection, a matrix for each head.

    An engine that caches the latent takes queries into its space with the keys' rows, transposed.
    """
    heads, rank, width = config.num_attention_heads, config.kv_lora_rank, config.qk_nope_head_dim
    size = width + config.v_head_dim
    keys, values = (
        Pick(tuple(head * size + row for head in range(heads) for row in rows))
        for rows in (range(width), range(width, size))
    )
    return (keys, Transpose(heads), View((heads, rank, width))), (values, View((heads, -1, rank)))
