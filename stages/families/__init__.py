"""The families that are built in.

Each module here has all that is known of one family, and is found by being here. Its classes are:

- a `Family`, which names the model types and points to the others; a `Vision` does so for a tower
- `...Gguf` and `...Mlx`, the layouts for those formats. Their base classes in `stages/targets/`
  explain each attribute and method
- an `Architecture`, the declaration that rank files need

In a layout, `inside` and `outside` map the names of weights, in a decoder layer and outside the
layers, to the engine's names. A `To` adds the transforms on the way there.

For GGUF, `settings` makes the file's keys from transformers' config, and `config` makes a config
from those keys. A model is refused if that round trip changes a key that is not `inert`. So what
`config` leaves out or fixes is checked too. RoPE is checked apart, by `gguf_rope.settings_for`.

For MLX, `reads` names the config's keys that mlx-lm obeys, `keys` adds those that it wants in
another form, and `assumed` has the values that it uses whatever the config says.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from stages.models.family import Family, Vision

T = TypeVar("T", Family, Vision)


def built_in(kind: type[T]) -> list[T]:
    """Returns one of each built-in `Family`, or of each `Vision`."""
    return [defined() for defined in _classes() if issubclass(defined, kind)]


@cache
def _classes() -> list[type]:
    """Returns every class that a module of this package defines."""
    classes = []
    for listed in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{listed.name}")
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                classes.append(value)
    return classes


def family_for(config: Mapping[str, Any]) -> Family:
    """Returns the family of the language model in a config.json.

    One that is not built in gets a plain `Family`, which knows nothing particular.
    """
    text_config = config.get("text_config")
    text_type = text_config.get("model_type") if isinstance(text_config, dict) else None
    model_type = text_type or config.get("model_type")
    return _of_type(Family, model_type) or Family()


def vision_for(config: Mapping[str, Any]) -> Vision | None:
    """Returns what is known of the vision model in a config.json, if it is built in."""
    return _of_type(Vision, config.get("model_type"))


def _of_type(kind: type[T], model_type: object) -> T | None:
    return next((known for known in built_in(kind) if model_type in known.model_types), None)
