"""Lazy tensors: shape and dtype are known at once, values are computed when something pulls them."""

from __future__ import annotations

import math
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import accumulate
from operator import itemgetter
from typing import Any

from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.pull import TASK_BYTES, pull
from pipeline.work import Lazy, Work

MOST_SHARES = 64  # that are cut in one go


class Entry:
    """A tensor that `compute` makes from the values of `inputs`. It must not modify them."""

    __slots__ = ("_cut", "compute", "dtype", "inputs", "shape")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        compute: Callable[..., torch.Tensor],
        *inputs: Lazy,
    ) -> None:
        self.shape, self.dtype, self.compute, self.inputs = tuple(shape), dtype, compute, inputs
        self._cut: weakref.ref[_Cut] | None = None

    @staticmethod
    def of(value: torch.Tensor) -> Entry:
        return Entry(value.shape, value.dtype, lambda: value)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    def read(self) -> torch.Tensor:
        """Compute the value now. A stage calls this only inside lazy functions, as `plan` has no weights."""
        return next(pull([self]))

    def evaluate(self, *values: Any) -> torch.Tensor:
        result = self.compute(*values)
        if result.shape != self.shape or result.dtype != self.dtype:
            raise UserError(
                f"A stage promised {self.dtype} {list(self.shape)} and made {result.dtype} {list(result.shape)}. "
                "Give map() the shape= and dtype= of its result."
            )
        return result

    def map(
        self,
        function: Callable[..., torch.Tensor],
        *others: Entry | Work[Any],
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Entry:
        """`function(value, *other values)`, lazily. State the shape and the dtype if it changes them."""
        return Entry(
            self.shape if shape is None else shape, dtype or self.dtype, function, self, *others
        )

    def to(self, dtype: torch.dtype) -> Entry:
        return self if dtype == self.dtype else self.each(lambda value: value.to(dtype), dtype)

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        """Like `map`, for a function that may be given the tensor a piece at a time."""
        return self.map(elementwise, dtype=dtype)

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        if length == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        is_share = 0 < self.shape[axis] <= MOST_SHARES * length and not (
            start % length or self.shape[axis] % length
        )
        if (
            not is_share or self.nbytes > TASK_BYTES
        ):  # for a large one, an unwanted copy costs more than the calls
            return Entry(shape, self.dtype, lambda value: value.narrow(axis, start, length), self)
        cut = self._cut and self._cut()
        if not cut or (cut.axis, cut.length) != (axis, length):
            self._cut = weakref.ref(cut := _Cut(self, axis, length))
        return Entry(shape, self.dtype, itemgetter(start // length), cut)

    def reshape(self, *shape: int) -> Entry:
        return (
            self
            if shape == self.shape
            else _Reshaped(shape, self.dtype, lambda value: value.reshape(shape), self)
        )

    def transpose(self) -> Entry:
        return self.map(lambda value: value.T, shape=self.shape[::-1])

    def pieces(self) -> list[Entry]:
        """Entries whose bytes, one after another, are this one's. A writer holds only one of them at a time."""
        return [self]


class _Cut:
    """A small entry's equal shares, all made in one call: threads queue for the interpreter after each."""

    __slots__ = ("__weakref__", "axis", "inputs", "length")

    def __init__(self, whole: Entry, axis: int, length: int) -> None:
        self.inputs, self.axis, self.length = (whole,), axis, length

    def evaluate(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        split: Callable[..., Any] = (
            torch.split_copy if self.axis else torch.split
        )  # runs of rows need no copy
        return tuple(split(whole, self.length, self.axis))


class _Reshaped(Entry):
    """The bytes of its inputs, in order, under another shape."""

    __slots__ = ()

    def pieces(self) -> list[Entry]:
        return [piece for part in self.inputs if isinstance(part, Entry) for piece in part.pieces()]


class _Joined(Entry):
    """Parts along axis 0. Cuts and casts go to the parts, so that the whole is never needed."""

    __slots__ = ("parts", "starts")

    def __init__(self, parts: Sequence[Entry]) -> None:
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        super().__init__(shape, parts[0].dtype, lambda *values: torch.cat(values), *parts)
        self.parts = parts
        self.starts = list(accumulate((part.shape[0] for part in parts), initial=0))

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        return _Joined([part.each(elementwise, dtype) for part in self.parts])

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        if axis:
            return _Joined([part.narrow(axis, start, length) for part in self.parts])
        kept = []
        for number in range(
            bisect_right(self.starts, start) - 1, bisect_left(self.starts, start + length)
        ):
            part, before = self.parts[number], self.starts[number]
            first, end = max(start - before, 0), min(start + length - before, part.shape[0])
            if first < end:
                kept.append(part.narrow(0, first, end - first))
        return concat(kept)

    def pieces(self) -> list[Entry]:
        return [piece for part in self.parts for piece in part.pieces()]


def concat(parts: Sequence[Entry], axis: int = 0) -> Entry:
    if len(parts) == 1:
        return parts[0]
    parts = _in_one_dtype(parts)
    if axis == 0:
        return _Joined(parts)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Entry(shape, parts[0].dtype, lambda *values: torch.cat(values, axis), *parts)


def stack(parts: Sequence[Entry]) -> Entry:
    parts, shape = _in_one_dtype(parts), (len(parts), *parts[0].shape)
    return _Reshaped(shape, parts[0].dtype, lambda *values: torch.stack(values), *parts)


def _in_one_dtype(parts: Sequence[Entry]) -> Sequence[Entry]:
    """The one that torch would join them in. A writer takes the parts' own bytes."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return parts
    try:
        widest = reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        names = listed(sorted(map(str, dtypes)), "and")
        raise UserError(
            f"Tensors of {names} cannot be joined. Give them one dtype with to()."
        ) from error
    return [part.to(widest) for part in parts]


def full(shape: Sequence[int], value: float, dtype: torch.dtype) -> Entry:
    return Entry(shape, dtype, lambda: torch.full(tuple(shape), value, dtype=dtype))


def upstream(roots: Iterable[Lazy]) -> list[Lazy]:
    """Everything that the roots depend on, themselves included, each once."""
    seen: dict[Lazy, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending.extend(node.inputs)
    return list(seen)
