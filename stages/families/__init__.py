"""The families that are built in. Each module here has all that is known of one, and is found by being here."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from stages.models.family import Family, Vision

T = TypeVar("T", Family, Vision)


def built_in(kind: type[T]) -> list[T]:
    """The families, or the vision models."""
    return [defined() for defined in _classes() if issubclass(defined, kind)]


@cache
def _classes() -> list[type]:
    classes = []
    for listed in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{listed.name}")
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                classes.append(value)
    return classes


def family_for(config: Mapping[str, Any]) -> Family:
    """Of the language model in a config.json. Of one that is not here, nothing particular is known."""
    language = config.get("text_config")
    model_type = language.get("model_type") if isinstance(language, dict) else None
    return _of_type(Family, model_type or config.get("model_type")) or Family()


def vision_for(config: Mapping[str, Any]) -> Vision | None:
    return _of_type(Vision, config.get("model_type"))


def _of_type(kind: type[T], model_type: object) -> T | None:
    return next((known for known in built_in(kind) if model_type in known.model_types), None)
