"""`torch`, imported on first use, so that composing and checking a recipe do not pay for it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Torch:
    """Stands in for the module, and keeps each attribute once it has been asked for."""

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
