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

_TORN = (
    "This export reorders a layer's inputs, which would tear its groups apart. "
    "Start from the float model."
)


class Transform:
    """One step from the store's layout toward a target's, and the way back."""

    # Whether the weights that share a scale stay together, so that it can take a `Quantized`.
    keeps_blocks: ClassVar[bool] = True

    def forth(self, entry: Entry) -> Entry:
        raise NotImplementedError

    def back(self, entry: Entry, shape: Shape) -> Entry:
        """Undoes `forth`, which was given an entry of that shape."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pick(Transform):
    """Takes rows (axis 0) or columns (axis 1) in another order.

    It comes first among a tensor's transforms, and other tensors take those that it leaves. Only a
    float tensor can be picked along a further axis.
    """

    order: tuple[int, ...]
    axis: int = 0

    @staticmethod
    def run(start: int, end: int, axis: int = 0) -> Pick:
        return Pick(tuple(range(start, end)), axis)

    def forth(self, entry: Entry) -> Entry:
        if not isinstance(entry, Quantized):
            return self._selected(entry, self.order)
        parts = dict(entry.parts)
        if self.axis == 0:
            for name in entry.encoding.parameters:
                parts[name] = self._selected(parts[name], self.order)
        elif "g_idx" in parts:
            # The weight was quantized for this order, by `Solver.columns` or through `back`. In it
            # each group's columns are neighbours, so the g_idx is checked and dropped.
            column_groups = parts.pop("g_idx")
            parts["codes"] = parts["codes"].map(self._checked, column_groups, parts["scales"])
        else:
            groups = self._whole_groups(entry.encoding.group)
            for name in entry.encoding.parameters:
                parts[name] = self._selected(parts[name], groups)
        parts["codes"] = self._selected(parts["codes"], self.order)
        return Quantized(entry.encoding, parts)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        # This needs an order that takes everything. `layout._joined` joins partial picks into one.
        reverse = tuple(sorted(range(len(self.order)), key=lambda place: self.order[place]))
        if self.axis == 0 or not isinstance(entry, Quantized):
            return Pick(reverse, self.axis).forth(entry)
        # The scales stay where they are, and a g_idx says which of them each column has.
        groups = Entry.of(torch.tensor(reverse, dtype=torch.int32) // entry.encoding.group)
        codes = self._selected(entry.parts["codes"], reverse)
        return Quantized(entry.encoding, entry.parts | {"codes": codes, "g_idx": groups})

    def _whole_groups(self, group_size: int) -> tuple[int, ...]:
        """Returns the groups of columns that it takes. It refuses to tear one apart."""
        groups: tuple[int, ...] = ()
        if group_size:
            groups = tuple(column // group_size for column in self.order[::group_size])
        columns: list[int] = []
        for group in groups:
            columns.extend(range(group * group_size, (group + 1) * group_size))
        if tuple(columns) != self.order:
            raise UserError(_TORN)
        return groups

    def _selected(self, entry: Entry, order: tuple[int, ...]) -> Entry:
        shape = (*entry.shape[: self.axis], len(order), *entry.shape[self.axis + 1 :])
        return entry.map(
            lambda value: value.index_select(self.axis, torch.tensor(order)), shape=shape
        )

    def _checked(
        self, codes: torch.Tensor, groups: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        """Returns the codes, if this order puts each group's columns together and in its turn."""
        group_count = scales.shape[1]
        picked_groups = groups[list(self.order)].view(group_count, -1)
        expected = torch.arange(group_count)[:, None]
        if (picked_groups != expected).any():
            raise UserError(_TORN)
        return codes


def regrouped(outer: int, inner: int, length: int = 1, start: int = 0) -> tuple[int, ...]:
    """Returns an order for `outer` groups of `inner` runs of `length`, which begin at `start`.

    It takes the first run of each group, then the second of each, and so on.
    """
    order: list[int] = []
    for run in range(inner):
        for group in range(outer):
            first = start + (group * inner + run) * length
            order.extend(range(first, first + length))
    return tuple(order)


def rope_pairs(heads: int, size: int) -> Pick:
    """Puts side by side the two rows that RoPE turns together.

    transformers has them in the two halves of a head.
    """
    order: list[int] = []
    for head in range(heads):
        order.extend(regrouped(outer=2, inner=size // 2, start=head * size))
    return Pick(tuple(order))


@dataclass(frozen=True)
class PlusOne(Transform):
    """Adds one to the weight of a norm that multiplies by one plus its weight."""

    def forth(self, entry: Entry) -> Entry:
        return entry.map(lambda value: value.float() + 1, dtype=torch.float32)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value - 1)


@dataclass(frozen=True)
class Decay(Transform):
    """Makes a recurrence's rate A = -exp(A_log), as in Mamba."""

    def forth(self, entry: Entry) -> Entry:
        return entry.map(lambda value: -value.float().exp(), dtype=torch.float32)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value.neg().log())


@dataclass(frozen=True)
class View(Transform):
    """Gives the same values another shape, in which -1 is the length that follows from the rest.

    A quantized weight stays a matrix.
    """

    shape: Shape

    def forth(self, entry: Entry) -> Entry:
        free_length = math.prod(entry.shape) // abs(math.prod(self.shape))
        shape = tuple(free_length if length < 0 else length for length in self.shape)
        return self.back(entry, shape)  # which is the same reshaping

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry if isinstance(entry, Quantized) else entry.reshape(*shape)


@dataclass(frozen=True)
class ChannelsLast(Transform):
    """Turns a convolution's kernel from [outputs, channels, ...] to [outputs, ..., channels]."""

    keeps_blocks = False

    def forth(self, entry: Entry) -> Entry:
        outputs, channels, *sides = entry.shape
        return entry.map(lambda value: value.movedim(1, -1), shape=(outputs, *sides, channels))

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return entry.map(lambda value: value.movedim(-1, 1), shape=shape)


@dataclass(frozen=True)
class Transpose(Transform):
    """Cuts a matrix into runs of rows and transposes each. They stay one below the other."""

    runs: int
    keeps_blocks = False

    def forth(self, entry: Entry) -> Entry:
        shape = (self.runs * entry.shape[1], entry.shape[0] // self.runs)

        def transposed(value: torch.Tensor) -> torch.Tensor:
            return value.unflatten(0, (self.runs, -1)).mT.reshape(shape)

        return Entry(shape, entry.dtype, transposed, entry)

    def back(self, entry: Entry, shape: Shape) -> Entry:
        return self.forth(entry)


def latent_halves(config: Any) -> tuple[tuple[Transform, ...], tuple[Transform, ...]]:
    """Returns the transforms that split a latent attention's kv_b_proj into keys and values.

    Each part has a matrix for each head. An engine that caches the latent takes queries into its
    space with the keys' rows, transposed.
    """
    heads = config.num_attention_heads
    rank = config.kv_lora_rank
    key_size = config.qk_nope_head_dim
    head_size = key_size + config.v_head_dim

    key_rows: list[int] = []
    value_rows: list[int] = []
    for head in range(heads):
        start = head * head_size
        key_rows.extend(range(start, start + key_size))
        value_rows.extend(range(start + key_size, start + head_size))
    to_keys = (Pick(tuple(key_rows)), Transpose(heads), View((heads, rank, key_size)))
    to_values = (Pick(tuple(value_rows)), View((heads, -1, rank)))
    return to_keys, to_values
