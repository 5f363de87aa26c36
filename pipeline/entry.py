"""Lazy tensors: shape and dtype are known at once, and values are computed when pulled.

A *piece* is what the writer pulls at a time: a whole entry, or one of the parts that it was stacked
or joined from. A *share* is one of the equal slices of an axis, such as a tensor-parallel rank's.
"""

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

MOST_SHARES = 64  # a tensor is cut into at most this many equal shares in one call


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
        self.shape = tuple(shape)
        self.dtype = dtype
        self.compute = compute
        self.inputs = inputs
        self._cut: weakref.ref[_Cut] | None = None  # the last one that `narrow` made

    @staticmethod
    def of(value: torch.Tensor) -> Entry:
        """Wraps a tensor that is already in memory."""
        return Entry(value.shape, value.dtype, lambda: value)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    def read(self) -> torch.Tensor:
        """Computes the value now.

        A stage calls this only inside lazy functions, as `plan` has no weights.
        """
        return next(pull([self]))

    def evaluate(self, *values: Any) -> torch.Tensor:
        """Computes the value from those of the inputs, and checks its shape and dtype."""
        result = self.compute(*values)
        if result.shape != self.shape or result.dtype != self.dtype:
            raise UserError(
                f"A stage promised {self.dtype} {list(self.shape)} "
                f"and made {result.dtype} {list(result.shape)}. "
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
        """Returns an entry for `function(value, *other values)`.

        State the shape and the dtype if the function changes them.
        """
        if shape is None:
            shape = self.shape
        return Entry(shape, dtype or self.dtype, function, self, *others)

    def to(self, dtype: torch.dtype) -> Entry:
        if dtype == self.dtype:
            return self
        return self.each(lambda value: value.to(dtype), dtype)

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        """Maps with a function that may be given the tensor a piece at a time."""
        return self.map(elementwise, dtype=dtype)

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        """Returns an entry for a slice along one axis, as `torch.narrow` takes it."""
        if length == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        # A small tensor is split into all its shares at once. A large one is sliced for each share
        # apart, as copying shares that nobody wants would cost more than the further calls.
        if self._is_share(axis, start, length) and self.nbytes <= TASK_BYTES:
            return Entry(shape, self.dtype, itemgetter(start // length), self._shares(axis, length))
        return Entry(shape, self.dtype, lambda value: value.narrow(axis, start, length), self)

    def _is_share(self, axis: int, start: int, length: int) -> bool:
        """Whether the slice is one of a few equal shares of the axis."""
        whole = self.shape[axis]
        if not 0 < whole <= MOST_SHARES * length:
            return False
        return start % length == 0 and whole % length == 0

    def _shares(self, axis: int, length: int) -> _Cut:
        """Returns the cut into shares of that length. Equal requests in a row get the same one."""
        cut = self._cut() if self._cut else None
        if cut is None or (cut.axis, cut.length) != (axis, length):
            cut = _Cut(self, axis, length)
            self._cut = weakref.ref(cut)
        return cut

    def reshape(self, *shape: int) -> Entry:
        if shape == self.shape:
            return self
        return _Reshaped(shape, self.dtype, lambda value: value.reshape(shape), self)

    def transpose(self) -> Entry:
        return self.map(lambda value: value.T, shape=tuple(reversed(self.shape)))

    def pieces(self) -> list[Entry]:
        """Returns entries whose bytes, one after another, are this one's.

        A writer holds only one of them at a time.
        """
        return [self]


class _Cut:
    """A small entry's equal shares.

    They are all made in one call, as each torch call releases the GIL, and the thread must then
    wait to get it back.
    """

    __slots__ = ("__weakref__", "axis", "inputs", "length")

    def __init__(self, whole: Entry, axis: int, length: int) -> None:
        self.inputs = (whole,)
        self.axis = axis
        self.length = length

    def evaluate(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        # Shares along axis 0 are contiguous as they are, so they need no copy.
        split: Callable[..., Any] = torch.split if self.axis == 0 else torch.split_copy
        return tuple(split(whole, self.length, self.axis))


class _Reshaped(Entry):
    """The bytes of its inputs, in order, under another shape."""

    __slots__ = ()

    def pieces(self) -> list[Entry]:
        pieces = []
        for part in self.inputs:
            if isinstance(part, Entry):
                pieces += part.pieces()
        return pieces


class _Joined(Entry):
    """Parts along axis 0. Cuts and casts go to the parts, so that the whole is never needed."""

    __slots__ = ("parts", "starts")

    def __init__(self, parts: Sequence[Entry]) -> None:
        row_counts = [part.shape[0] for part in parts]
        shape = (sum(row_counts), *parts[0].shape[1:])
        super().__init__(shape, parts[0].dtype, lambda *values: torch.cat(values), *parts)
        self.parts = parts
        self.starts = list(accumulate(row_counts, initial=0))  # each part's first row, and the end

    def each(
        self, elementwise: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
    ) -> Entry:
        return _Joined([part.each(elementwise, dtype) for part in self.parts])

    def narrow(self, axis: int, start: int, length: int) -> Entry:
        if axis != 0:
            return _Joined([part.narrow(axis, start, length) for part in self.parts])
        end = start + length
        first_part = bisect_right(self.starts, start) - 1
        end_part = bisect_left(self.starts, end)
        kept = []
        for number in range(first_part, end_part):
            part = self.parts[number]
            rows_before = self.starts[number]
            first_row = max(start - rows_before, 0)
            end_row = min(end - rows_before, part.shape[0])
            if first_row < end_row:
                kept.append(part.narrow(0, first_row, end_row - first_row))
        return concat(kept)

    def pieces(self) -> list[Entry]:
        pieces = []
        for part in self.parts:
            pieces += part.pieces()
        return pieces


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
    parts = _in_one_dtype(parts)
    shape = (len(parts), *parts[0].shape)
    return _Reshaped(shape, parts[0].dtype, lambda *values: torch.stack(values), *parts)


def _in_one_dtype(parts: Sequence[Entry]) -> Sequence[Entry]:
    """Casts the parts to the dtype that torch would join them in.

    The parts themselves must have it, as a writer takes their own bytes.
    """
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
    """Returns everything that the roots depend on, themselves included, each once."""
    seen: dict[Lazy, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending.extend(node.inputs)
    return list(seen)
