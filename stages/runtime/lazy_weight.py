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
    """Has a shape, dtype and device at once. So a vision tower that text never reaches is never read."""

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
        """With `table`, looking up an embedding reads only the rows that it needs."""
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        self.load, self.table = load, table
        return self

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:  # type: ignore[override]
        if (
            function is torch.ops.aten.embedding.default
            and isinstance(weight := args[0], cls)
            and weight.table
        ):
            wanted, places = args[1].unique(return_inverse=True)
            return rows_of(weight.table, wanted.cpu()).to(weight.device, weight.dtype)[places]
        args, kwargs = tree_map_only(cls, lambda weight: weight.load(), (args, kwargs or {}))
        return function(*args, **kwargs)


class FastLinears(TorchFunctionMode):
    """Takes a model's own linear layers by the fastest route on the device."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return linear(*tree_map_only(LazyWeight, lambda weight: weight.load(), args))
        return function(*args, **kwargs or {})


def rows_of(table: Entry, wanted: torch.Tensor) -> torch.Tensor:
    """Sorted rows of a table."""
    found, step = [], max(1, TABLE_BLOCK // table.shape[1])
    for block in (wanted // step).unique().tolist():
        first = block * step
        rows = table.narrow(0, first, min(step, table.shape[0] - first)).read()
        found.append(rows[wanted[wanted // step == block] - first])
    return torch.cat(found)
