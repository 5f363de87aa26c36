"""A pass's fields as plain values, from which its key is made."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath

from pipeline.errors import UserError
from pipeline.lazy import torch


def key_of(layer_pass: object) -> object:
    """The pass's class and the values of its attributes.

    An attribute that was set without being declared as a field counts too.
    """
    kind = type(layer_pass)
    try:
        values = {name: _plain(value) for name, value in vars(layer_pass).items()}
    except TypeError as error:
        raise UserError(
            f"The fields of a pass are its key in the cache, and {kind.__name__} holds a {error}. "
            "Use numbers, strings, paths, and tuples, mappings or dataclasses of those."
        ) from error
    return [kind.__module__, kind.__qualname__, values]


def _plain(value: object) -> object:
    """A value as nested lists of strings. Raises TypeError for a type that it does not know.

    `repr` would not do for just anything: that of a tensor leaves values out, and a field may be
    hidden from it.
    """
    if value is None:
        return repr(value)
    if isinstance(value, int | float | str | bytes | PurePath | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    if isinstance(value, dict):
        return [[_plain(name), _plain(item)] for name, item in value.items()]
    if is_dataclass(value) and not isinstance(value, type):
        values = [_plain(getattr(value, field.name)) for field in fields(value)]
        return [type(value).__qualname__, *values]
    raise TypeError(type(value).__name__)
