"""Reaching into transformers' modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


class Reached(Exception):
    """Is raised to end a forward pass early. Its `args` may carry what was found there."""


def set_tensor(root: torch.nn.Module, key: str, value: torch.Tensor) -> None:
    """Sets a parameter or a buffer to the very tensor, of whatever subclass."""
    owner, _, name = key.rpartition(".")
    module = root.get_submodule(owner)
    if name in module._parameters:
        module._parameters[name] = value  # type: ignore[assignment]
    else:
        module._buffers[name] = value


@contextmanager
def intercepting(
    root: torch.nn.Module, functions: Mapping[str, Callable[..., Any]], method: str = "forward"
) -> Iterator[None]:
    """Meanwhile, each named module calls its function in place of `method`.

    The function is given the original method, and then the call's arguments.
    """
    with ExitStack() as undo:
        for name, function in functions.items():
            module = root.get_submodule(name)
            attributes = vars(module)
            if method in attributes:
                undo.callback(attributes.__setitem__, method, attributes[method])
            else:
                undo.callback(attributes.pop, method)
            attributes[method] = partial(function, getattr(module, method))
        yield


def first_of(output: Any) -> torch.Tensor:
    """The hidden states among what a module returns."""
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden
