"""A parameter whose values are read only if something computes with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pipeline.entry import Entry
from stages.numerics.products import linear

TABLE_BLOCK = 1 << 22  # elements of an embedding table that are read at a time


class LazyWeight(torch.Tensor):
    """A tensor that has a shape, dtype and device at once, and loads its values at each use.

    So a vision tower that text never reaches is never read.
    """

    load: Callable[[], torch.Tensor]
    table: Entry | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        like: torch.Tensor,
        device: torch.device,
        load: Callable[[], torch.Tensor],
        table: Entry | None = None,
    ) -> LazyWeight:
        """`like` gives the shape and the dtype.

        `table` is the same matrix as an entry of the store. With it, looking up an embedding reads
        only the rows that it needs.
        """
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        self.load = load
        self.table = table
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.embedding.default:
            weight, ids = args[:2]
            if isinstance(weight, cls) and weight.table:
                distinct_ids, places = ids.unique(return_inverse=True)
                rows = rows_of(weight.table, distinct_ids.cpu()).to(weight.device, weight.dtype)
                return rows[places]
        return function(*_loaded(args), **_loaded(kwargs or {}))


def _loaded(arguments: Any) -> Any:
    """Some arguments, with the values of each lazy weight in its place."""
    return tree_map_only(LazyWeight, lambda weight: weight.load(), arguments)


class FastLinears(TorchFunctionMode):
    """Meanwhile, torch's `linear` goes to `products.linear`, the fastest route on the device."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return linear(*_loaded(args))
        return function(*args, **(kwargs or {}))


def rows_of(table: Entry, wanted: torch.Tensor) -> torch.Tensor:
    """Reads some rows of a table, a block at a time. Their numbers, `wanted`, must be sorted."""
    height = table.shape[0]
    block_height = max(1, TABLE_BLOCK // table.shape[1])
    blocks = wanted // block_height
    pieces = []
    for block in blocks.unique().tolist():
        first = block * block_height
        rows = table.narrow(0, first, min(block_height, height - first)).read()
        pieces.append(rows[wanted[blocks == block] - first])
    return torch.cat(pieces)
