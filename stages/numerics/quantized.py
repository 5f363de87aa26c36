"""The format-neutral quantized weight: a lazy tensor whose value is the dequantized weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from pipeline.entry import Entry, concat, full
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.grids import Encoding, in_blocks, spread

Parts: TypeAlias = "dict[str, torch.Tensor]"
"""The values of a `Quantized`'s parts."""


def _by_column(parts: Mapping[str, torch.Tensor], per_block: torch.Tensor) -> torch.Tensor:
    """Gives each column its group's value if there is a g_idx, and otherwise changes nothing."""
    if "g_idx" in parts:
        return per_block[:, parts["g_idx"].long()]
    return per_block


def _block_of(encoding: Encoding, parts: Mapping[str, torch.Tensor]) -> tuple[int, int]:
    """Returns the rows and columns that a value of `_by_column` stands for."""
    return (1, 1) if "g_idx" in parts else encoding.block


def dequantize(encoding: Encoding, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns the float32 weight: ((level - zero) * scale + offset) * global scale."""

    def per_block(name: str) -> torch.Tensor:
        return _by_column(parts, parts[name])[:, None, :, None]

    rows, columns = parts["codes"].shape
    device = parts["scales"].device  # FP8 codes cannot lie on every device
    levels = encoding.grid.decode(parts["codes"]).to(device)
    blocks = in_blocks(levels, _block_of(encoding, parts))
    if "zeros" in parts:
        blocks.sub_(per_block("zeros"))
    blocks.mul_(per_block("scales"))
    if "offsets" in parts:
        blocks.add_(per_block("offsets"))
    weight = blocks.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
    if "global_scale" in parts:
        weight.mul_(parts["global_scale"])
    return weight


def steps_and_offsets(parts: Parts) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns each block's step, and its offset if any. A weight is level * step + offset."""
    steps = parts["scales"] * parts.get("global_scale", 1)
    if "zeros" in parts:
        return steps, -steps * parts["zeros"]
    return steps, parts.get("offsets")


def for_each_weight(
    encoding: Encoding, parts: Parts, per_block: torch.Tensor, shape: tuple[int, ...]
) -> torch.Tensor:
    """Repeats one value for each block so that it broadcasts against the weight's shape."""
    return spread(_by_column(parts, per_block), _block_of(encoding, parts), shape)


class Quantized(Entry):
    """A quantized weight [N, K]. `parts` holds what the encoding needs of these:

    - codes [N, K]
    - scales: float32, one per block. Every scale multiplies to dequantize
    - zeros: int8, one per block
    - offsets: one per block, which are added last
    - super_scales and super_offsets: for each block, what its own are multiples of
    - g_idx [K]: int32, each column's group
    - global_scale [1]: float32, NVFP4's factor on all of the blocks' scales
    - input_scale [1]: float32, the static scale of the activations
    """

    __slots__ = ("encoding", "parts")

    def __init__(self, encoding: Encoding, parts: Mapping[str, Entry]) -> None:
        self.encoding = encoding
        self.parts = dict(parts)
        names = list(parts)

        def compute(*values: torch.Tensor) -> torch.Tensor:
            return dequantize(encoding, dict(zip(names, values, strict=True)))

        super().__init__(parts["codes"].shape, torch.float32, compute, *parts.values())

    def map(self, function: Callable[..., torch.Tensor], *others: Any, **result: Any) -> Entry:
        raise UserError(
            "A stage changes a weight that is already quantized. Put that stage before quantize."
        )

    def narrow(self, axis: int, start: int, length: int) -> Quantized:
        """Cuts out some rows or columns, with the scales of their blocks."""
        if length == self.shape[axis]:
            return self
        encoding = self.encoding
        parts = self.parts | {"codes": self.parts["codes"].narrow(axis, start, length)}
        cuts_columns = axis != 0
        if cuts_columns and "g_idx" in parts:
            parts["g_idx"] = parts["g_idx"].narrow(0, start, length)
        elif block_size := encoding.block[axis]:
            first_block = start // block_size
            block_count = math.ceil((start + length) / block_size) - first_block
            if start % block_size and block_count > 1:
                raise UserError(f"A layer in {encoding} cannot be cut at {start}, inside a block.")
            for name in encoding.parameters:
                parts[name] = parts[name].narrow(axis, first_block, block_count)
            if cuts_columns and block_count == 1:
                encoding = encoding.of_one_block()
        return self.derived(encoding, parts, lambda whole: whole.narrow(axis, start, length))

    def padded(self, axis: int, length: int) -> Quantized:
        """Appends zeros to the codes up to `length`, and to the scales for any new blocks."""
        rows, columns = self.shape
        shape = (length, columns) if axis == 0 else (rows, length)
        block_count = self.encoding.scale_shape(shape)[axis]
        parts = self.parts | {"codes": pad(self.parts["codes"], axis, length)}
        for name in self.encoding.parameters:
            parts[name] = pad(parts[name], axis, block_count)
        return self.derived(self.encoding, parts, lambda whole: pad(whole, axis, length))

    def derived(
        self, encoding: Encoding, parts: Mapping[str, Entry], how: Callable[[Entry], Entry]
    ) -> Quantized:
        """Builds a weight that was cut or padded from this one.

        `how` does the same to a float weight, for a subclass that keeps one.
        """
        return Quantized(encoding, parts)

    def joined(
        self,
        members: Sequence[Quantized],
        encoding: Encoding,
        parts: Mapping[str, Entry],
        axis: int,
    ) -> Quantized:
        """Builds a weight that was joined from several `members`, of which this is the first."""
        return Quantized(encoding, parts)


class Rearranged(Entry):
    """A weight that is quantized in a target's layout, whose blocks do not follow its own rows."""

    __slots__ = ("tensors",)

    def __init__(
        self, value: Entry, tensors: Mapping[str, tuple[Entry, Callable[[Entry], Entry]]]
    ) -> None:
        """`value` is the dequantized weight, in the store's layout.

        `tensors` has the target's quantized tensors by name, which are written as they are. Each
        comes with the function that lays a float weight out alike, so that `verify` can compare.
        """
        super().__init__(value.shape, value.dtype, lambda tensor: tensor, value)
        self.tensors = tensors

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        """Applies a cast or a check to the float value, and keeps the target's tensors."""
        return Rearranged(super().each(elementwise, dtype), self.tensors)


def pad(entry: Entry, axis: int, length: int) -> Entry:
    """Appends zeros to the entry along an axis, up to `length`."""
    if length == entry.shape[axis]:
        return entry
    if isinstance(entry, Quantized):
        return entry.padded(axis, length)
    shape = list(entry.shape)
    shape[axis] = length - shape[axis]
    return concat([entry, full(shape, 0, entry.dtype)], axis)


def fuse(members: Sequence[Entry], name: str) -> Entry:
    """Joins the rows of layers that share their input into one layer. `name` is for errors."""
    quantized = [member for member in members if isinstance(member, Quantized)]
    if len(members) == 1 or not quantized:
        return concat(members)

    first = quantized[0]
    encoding = first.encoding
    has_float_member = len(quantized) < len(members)
    if has_float_member or any(member.encoding != encoding for member in quantized):
        raise UserError(
            f"The parts of {name} are quantized differently, and engines fuse them. "
            "Treat them alike."
        )
    height = encoding.block[0]
    if height and any(member.shape[0] % height for member in members[:-1]):
        raise UserError(
            f"The parts of {name} do not end on blocks of {height} rows. Use quant=fp8_dynamic."
        )

    parts = {}
    for part in first.parts:
        entries = [member.parts[part] for member in quantized]
        if part in encoding.parts_by_row:
            parts[part] = concat(entries)
        else:
            problem = (
                f"The parts of {name} differ in their {part}, so they cannot be joined. "
                "Quantize the float model again."
            )
            parts[part] = common(entries, problem)
    return first.joined(quantized, encoding, parts, axis=0)


def common(entries: Sequence[Entry], problem: str) -> Entry:
    """Returns the value that the entries share. If they turn out to differ, `problem` is raised."""

    def same(first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if not all(torch.equal(first, other) for other in others):
            raise UserError(problem)
        return first

    first, *others = dict.fromkeys(entries)  # the same entry twice needs no comparing
    return first.map(same, *others) if others else first


def largest(entries: Sequence[Entry]) -> Entry:
    """Returns an entry [1] with the maximum over all the entries' values."""

    def maximum(*values: torch.Tensor) -> torch.Tensor:
        maxima = [value.max().float() for value in values]
        return torch.stack(maxima).amax(0, keepdim=True)

    unique = dict.fromkeys(entries)
    return Entry((1,), torch.float32, maximum, *unique)
