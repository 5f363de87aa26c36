"""The format-neutral quantized weight. It is a lazy tensor whose value is the dequantized weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from pipeline.entry import Entry, concat, full
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.numerics.grids import Encoding, in_blocks, spread

Parts: TypeAlias = "dict[str, torch.Tensor]"
"""The values of a `Quantized`'s parts."""


def _by_column(parts: Mapping[str, torch.Tensor], per_block: torch.Tensor) -> torch.Tensor:
    """With a g_idx, each column is a block of its own."""
    return per_block[:, parts["g_idx"].long()] if "g_idx" in parts else per_block


def dequantize(encoding: Encoding, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    rows, columns = parts["codes"].shape
    levels = encoding.grid.decode(parts["codes"]).to(
        parts["scales"].device
    )  # FP8 codes cannot lie on every device
    blocks = in_blocks(levels, (1, 1) if "g_idx" in parts else encoding.block)
    for name, apply in (("zeros", blocks.sub_), ("scales", blocks.mul_), ("offsets", blocks.add_)):
        if name in parts:
            apply(_by_column(parts, parts[name])[:, None, :, None])
    weight = blocks.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
    return weight.mul_(parts["global_scale"]) if "global_scale" in parts else weight


def steps_and_offsets(parts: Parts) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each block. A weight is its level times its step, plus its offset."""
    steps = parts["scales"] * parts.get("global_scale", 1)
    return steps, -steps * parts["zeros"] if "zeros" in parts else parts.get("offsets")


def for_each_weight(
    encoding: Encoding, parts: Parts, per_block: torch.Tensor, shape: tuple[int, ...]
) -> torch.Tensor:
    """One value for each block, made to broadcast against the weight's shape."""
    return spread(
        _by_column(parts, per_block), (1, 1) if "g_idx" in parts else encoding.block, shape
    )


class Quantized(Entry):
    """`parts` holds what the encoding needs of these:

    codes [N, K]; scales, float32, one per block; zeros, int8, likewise; g_idx [K], int32, each column's group;
    global_scale [1] and input_scale [1], float32. Every scale multiplies to dequantize. Some have offsets, which are
    added last, and for each block the super_scales and super_offsets that its own are multiples of.
    """

    __slots__ = ("encoding", "parts")

    def __init__(self, encoding: Encoding, parts: Mapping[str, Entry]) -> None:
        self.encoding, self.parts = encoding, dict(parts)
        names = list(parts)

        def compute(*values: torch.Tensor) -> torch.Tensor:
            return dequantize(encoding, dict(zip(names, values, strict=True)))

        super().__init__(parts["codes"].shape, torch.float32, compute, *parts.values())

    @property
    def _per_block(self) -> list[str]:
        return list(self.encoding.parameters)

    def map(self, function: Callable[..., torch.Tensor], *others: Any, **result: Any) -> Entry:
        raise UserError(
            "A stage changes a weight that is already quantized. Put that stage before quantize."
        )

    def narrow(self, axis: int, start: int, length: int) -> Quantized:
        if length == self.shape[axis]:
            return self
        parts = self.parts | {"codes": self.parts["codes"].narrow(axis, start, length)}
        encoding = self.encoding
        if axis and "g_idx" in parts:
            parts["g_idx"] = parts["g_idx"].narrow(0, start, length)
        elif size := encoding.block[axis]:
            first, end = start // size, -(-(start + length) // size)
            if start % size and end - first > 1:
                raise UserError(
                    f"A layer in {self.encoding} cannot be cut at {start}, inside a block."
                )
            parts |= {
                name: parts[name].narrow(axis, first, end - first) for name in self._per_block
            }
            if axis and end - first == 1:
                encoding = encoding.of_one_block()
        return self.derived(encoding, parts, lambda whole: whole.narrow(axis, start, length))

    def padded(self, axis: int, length: int) -> Quantized:
        shape = (length, self.shape[1]) if axis == 0 else (self.shape[0], length)
        blocks = self.encoding.scale_shape(shape)[axis]
        parts = self.parts | {"codes": pad(self.parts["codes"], axis, length)}
        parts |= {name: pad(parts[name], axis, blocks) for name in self._per_block}
        return self.derived(self.encoding, parts, lambda whole: pad(whole, axis, length))

    def derived(
        self, encoding: Encoding, parts: Mapping[str, Entry], how: Callable[[Entry], Entry]
    ) -> Quantized:
        """The weight that was made of this one. `how` would make it of a float weight."""
        return Quantized(encoding, parts)

    def joined(
        self,
        members: Sequence[Quantized],
        encoding: Encoding,
        parts: Mapping[str, Entry],
        axis: int,
    ) -> Quantized:
        """The weight that was made of several, of which this is the first."""
        return Quantized(encoding, parts)


class Rearranged(Entry):
    """A weight that is quantized in the layout of a target, where its blocks are none of its own rows'."""

    __slots__ = ("tensors",)

    def __init__(
        self, value: Entry, tensors: Mapping[str, tuple[Entry, Callable[[Entry], Entry]]]
    ) -> None:
        """`tensors` are the target's, each with the function that makes it of a float weight."""
        super().__init__(value.shape, value.dtype, lambda each: each, value)
        self.tensors = tensors

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        """A cast, or a check."""
        return Rearranged(super().each(elementwise, dtype), self.tensors)


def pad(entry: Entry, axis: int, length: int) -> Entry:
    """Zeros after the entry, up to `length`."""
    if length == entry.shape[axis]:
        return entry
    if isinstance(entry, Quantized):
        return entry.padded(axis, length)
    shape = list(entry.shape)
    shape[axis] = length - shape[axis]
    return concat([entry, full(shape, 0, entry.dtype)], axis)


def fuse(members: Sequence[Entry], name: str) -> Entry:
    """The rows of layers that share their input, as one layer."""
    quantized = [member for member in members if isinstance(member, Quantized)]
    if len(members) == 1 or not quantized:
        return concat(members)
    first = quantized[0]
    if len(quantized) < len(members) or any(
        member.encoding != first.encoding for member in quantized
    ):
        raise UserError(
            f"The parts of {name} are quantized differently, and engines fuse them. Treat them alike."
        )
    height = first.encoding.block[0]
    if height and any(member.shape[0] % height for member in members[:-1]):
        raise UserError(
            f"The parts of {name} do not end on blocks of {height} rows. Use quant=fp8_dynamic."
        )
    parts = {}
    for part in first.parts:
        each = [member.parts[part] for member in quantized]
        problem = f"The parts of {name} differ in their {part}, so they cannot be joined. Quantize the float model again."
        parts[part] = concat(each) if part in first.encoding.parts_by_row else common(each, problem)
    return first.joined(quantized, first.encoding, parts, axis=0)


def common(entries: Sequence[Entry], problem: str) -> Entry:
    """The value that the entries share. If they turn out to differ, `problem` is raised."""

    def same(first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if not all(torch.equal(first, other) for other in others):
            raise UserError(problem)
        return first

    first, *others = dict.fromkeys(entries)
    return first.map(same, *others) if others else first


def largest(entries: Sequence[Entry]) -> Entry:
    """[1]: the maximum over all the entries' values."""
    unique = dict.fromkeys(entries)
    return Entry(
        (1,),
        torch.float32,
        lambda *values: torch.stack([v.max().float() for v in values]).amax(0, True),
        *unique,
    )
