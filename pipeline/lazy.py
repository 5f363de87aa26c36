"""`torch`, imported on first use, so that recipes can be composed and checked without paying for it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Torch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(import_module("torch"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()

__all__ = ["torch"]
