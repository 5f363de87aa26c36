"""Checks a `_target_` node against its constructor's annotations, and builds it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pipeline.errors import UserError, cause, choices, listed

Location = Annotated[str | None, "location", "place"]
"""An option that only says where something is. Cache keys leave it out, as they hold the content found there."""

Locations = Annotated[str | tuple[str, ...] | None, "location", "place"]
Revision = Annotated[str | None, "location"]  # a location that is no path
PathPattern = Annotated[str | None, "place"]

Count = Annotated[int, "positive"]
CountOrZero = Annotated[int, "not negative"]
Positive = Annotated[float, "positive"]

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
    NoneType: "null",
}


class _Mismatch(Exception):
    pass


def locate(target: object) -> Any:
    """Import what a dotted name refers to."""
    from hydra.utils import get_object

    try:
        return get_object(str(target))
    except Exception as error:
        raise UserError(f"cannot import {target}: {cause(error.__cause__ or error)}") from error


def parameters(cls: type) -> dict[str, tuple[Any, Any]]:
    """Each constructor argument's annotation and default."""
    hints = get_type_hints(cls if is_dataclass(cls) else cls.__init__, include_extras=True)  # type: ignore[misc]
    arguments = inspect.signature(cls).parameters.values()
    return {
        p.name: (hints.get(p.name, Any), p.default)
        for p in arguments
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


class Builder:
    """Builds objects from plain config and collects every problem, under the key that the user would type."""

    def __init__(self, aliases: Mapping[str, str] | None = None, imports: bool = True) -> None:
        self.imports = imports  # whether a nested `_target_` may choose a subclass
        self.aliases = (
            aliases or {}
        )  # stages.quantize.weights -> quant, where one is just "${quant}"
        self.problems: list[str] = []
        # What the built objects' results depend on: their code, the files they were given, their other options.
        self.classes: set[type] = set()
        self.paths: list[Path] = []
        self.settings: dict[str, str] = {}
        self.places: list[
            str
        ] = []  # the values, as they were given, of the options that hold a path or a pattern

    def instance(self, cls: type, options: Mapping[str, Any], key: str) -> Any:
        """`cls(**options)`, or None after noting what is wrong."""
        known, before, arguments = parameters(cls), len(self.problems), {}
        for name, value in options.items():
            where = self.aliases.get(f"{key}.{name}", f"{key}.{name}").lstrip(".")
            if name not in known:
                self.problems.append(
                    f"{where} is not an option of {cls.__name__}. {choices(str(name), known)}"
                )
                continue
            try:
                arguments[name] = self._convert(value, known[name][0], where)
            except _Mismatch:
                self.problems.append(f"{where} must be {_describe(known[name][0])}, not {value!r}.")
        for name, (hint, default) in known.items():
            if default is inspect.Parameter.empty and name not in options:
                self.problems.append(f"{key}.{name} is required: {_describe(hint)}.".lstrip("."))
        if len(self.problems) > before:
            return None
        try:
            built = cls(**arguments)
        except UserError as error:
            self.problems.append(str(error))
            return None
        self.classes.add(cls)
        self.paths += [value for value in _leaves(arguments) if isinstance(value, Path)]
        self.places += map(
            str,
            filter(None, _leaves([options[name] for name in options if _is_place(known[name][0])])),
        )
        self.settings |= {
            f"{key}.{name}": cls.__qualname__ if name == "_target_" else repr(arguments[name])
            for name in ("_target_", *arguments)
            if name == "_target_"
            or ("location" not in get_args(known[name][0]) and _is_plain(arguments[name]))
        }
        return built

    def _convert(self, value: Any, hint: Any, key: str) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if hint is Any:
            return value
        if origin is Annotated:
            result = self._convert(value, arguments[0], key)
            if ("positive" in arguments and result <= 0) or (
                "not negative" in arguments and result < 0
            ):
                raise _Mismatch
            return result
        if origin in (Union, UnionType):
            for member in sorted(arguments, key=lambda member: member is not type(value)):
                try:
                    return self._convert(value, member, key)
                except _Mismatch:
                    continue
        elif origin is Literal:
            for choice in arguments:
                if type(choice) is type(value) and str(choice).lower() == str(value).lower():
                    return choice
        elif (origin or hint) in (list, tuple, Sequence):
            items = [value] if isinstance(value, str) else value
            if isinstance(items, list | tuple):
                each = arguments[0] if arguments else Any
                converted = [
                    self._convert(item, each, f"{key}.{i}") for i, item in enumerate(items)
                ]
                return converted if (origin or hint) is list else tuple(converted)
        elif (origin or hint) in (dict, Mapping):
            if isinstance(value, dict):
                return {
                    k: self._convert(v, arguments[1] if arguments else Any, f"{key}.{k}")
                    for k, v in value.items()
                }
        elif hint in _WORDS:
            return _scalar(value, hint)
        elif isinstance(value, dict) and isinstance(hint, type):
            return self._nested(value, hint, key)
        raise _Mismatch

    def _nested(self, node: Mapping[str, Any], base: type, key: str) -> Any:
        options = dict(node)
        try:
            cls = (
                locate(options.pop("_target_")) if self.imports and "_target_" in options else base
            )
        except UserError as error:
            self.problems.append(f"{key}._target_: {error}.")
            return None
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise _Mismatch
        return self.instance(cls, options, key)


def _is_place(hint: Any) -> bool:
    return hint in (Path, "place") or (
        get_origin(hint) is not Literal and any(map(_is_place, get_args(hint)))
    )


def _scalar(value: Any, hint: type) -> Any:
    kind = type(value)
    if hint is float and kind in (int, float) and math.isfinite(value):
        return float(value)
    if hint in (str, Path) and kind in (str, int):  # a folder named 2024 arrives as a number
        return str(value) if hint is str else Path(str(value)).expanduser()
    if kind is hint and hint is not float:
        return value
    raise _Mismatch


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        bounds = {"positive": " above zero", "not negative": " from zero up"}
        return _describe(arguments[0]) + bounds.get(arguments[1], "")
    if origin in (Union, UnionType):
        return listed(map(_describe, arguments))
    if origin is Literal:
        return listed(arguments, limit=20)
    if (origin or hint) in (list, tuple, Sequence):
        return "a list" + (f", each item {_describe(arguments[0])}" if arguments else "")
    return _WORDS.get(hint) or (
        "a mapping" if origin else f"the options of a {getattr(hint, '__name__', 'value')}"
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_plain(value: Any) -> bool:
    """Whether it is data, and not a path or an object that was built, and so noted, by itself."""
    return all(isinstance(leaf, (str, int, float, NoneType)) for leaf in _leaves(value))
