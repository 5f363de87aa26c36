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

# A "location" only says where something is. Cache keys leave it out, as they hold the content
# found there. A "place" is a path or a pattern, whose value is not published.
Location = Annotated[str | None, "location", "place"]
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
    """A value does not fit its annotation."""


def locate(target: object) -> Any:
    """Import what a dotted name refers to."""
    from hydra.utils import get_object

    try:
        return get_object(str(target))
    except Exception as error:
        raise UserError(f"cannot import {target}: {cause(error.__cause__ or error)}") from error


def parameters(cls: type) -> dict[str, tuple[Any, Any]]:
    """Returns each constructor argument's annotation and default, by name."""
    annotated = cls if is_dataclass(cls) else cls.__init__  # type: ignore[misc]
    hints = get_type_hints(annotated, include_extras=True)
    named = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            named[name] = (hints.get(name, Any), parameter.default)
    return named


class Builder:
    """Builds objects from plain config.

    It collects every problem, under the key that the user would type.
    """

    def __init__(self, aliases: Mapping[str, str] | None = None, imports: bool = True) -> None:
        # Whether a nested `_target_` may import a subclass. It is off for saved data, such as a
        # manifest, so that reading it runs no code that it names.
        self.imports = imports
        # Such as stages.quantize.weights -> quant, where the first is just "${quant}".
        self.aliases = aliases or {}
        self.problems: list[str] = []
        # What the built objects' results depend on: their code, their files, their other options.
        self.classes: set[type] = set()
        self.paths: list[Path] = []
        self.settings: dict[str, str] = {}
        # The values, as they were given, of the options that hold a path or a pattern.
        self.places: list[str] = []

    def instance(self, cls: type, options: Mapping[str, Any], key: str) -> Any:
        """Returns `cls(**options)`, or None after noting what is wrong.

        `key` is the dotted name of the options in the config, and is empty at the top level.
        """
        known = parameters(cls)
        problems_before = len(self.problems)
        arguments = {}
        for name, value in options.items():
            full_key = f"{key}.{name}"
            typed_key = self.aliases.get(full_key, full_key).lstrip(".")
            if name not in known:
                self.problems.append(
                    f"{typed_key} is not an option of {cls.__name__}. {choices(str(name), known)}"
                )
                continue
            hint, _ = known[name]
            try:
                arguments[name] = self._convert(value, hint, typed_key)
            except _Mismatch:
                self.problems.append(f"{typed_key} must be {_describe(hint)}, not {value!r}.")
        for name, (hint, default) in known.items():
            if default is inspect.Parameter.empty and name not in options:
                self.problems.append(f"{key}.{name} is required: {_describe(hint)}.".lstrip("."))
        if len(self.problems) > problems_before:
            return None

        try:
            built = cls(**arguments)
        except UserError as error:
            self.problems.append(str(error))
            return None
        self.classes.add(cls)
        self.settings[f"{key}._target_"] = cls.__qualname__
        for name, argument in arguments.items():
            hint, _ = known[name]
            self._note_option(f"{key}.{name}", hint, options[name], argument)
        return built

    def _note_option(self, key: str, hint: Any, as_written: Any, converted: Any) -> None:
        """Adds an option to those of `paths`, `places` and `settings` that it belongs in."""
        self.paths += [leaf for leaf in _leaves(converted) if isinstance(leaf, Path)]
        if _is_place(hint):
            self.places += [str(leaf) for leaf in _leaves(as_written) if leaf]
        if "location" not in get_args(hint) and _is_plain(converted):
            self.settings[key] = repr(converted)

    def _convert(self, value: Any, hint: Any, key: str) -> Any:
        """Returns the value as its annotation wants it, or raises `_Mismatch`."""
        if hint is Any:
            return value
        origin = get_origin(hint)
        if origin is Annotated:
            return self._bounded(value, hint, key)
        if origin in (Union, UnionType):
            return self._one_of(value, hint, key)
        if origin is Literal:
            return _choice(value, hint)
        if (origin or hint) in (list, tuple, Sequence):
            return self._sequence(value, hint, key)
        if (origin or hint) in (dict, Mapping):
            return self._mapping(value, hint, key)
        if hint in _WORDS:
            return _scalar(value, hint)
        if isinstance(value, dict) and isinstance(hint, type):
            return self._nested(value, hint, key)
        raise _Mismatch

    def _bounded(self, value: Any, hint: Any, key: str) -> Any:
        """Converts to an `Annotated` type, and holds the value to the bound that it may name."""
        inner_hint, *marks = get_args(hint)
        result = self._convert(value, inner_hint, key)
        if "positive" in marks and result <= 0:
            raise _Mismatch
        if "not negative" in marks and result < 0:
            raise _Mismatch
        return result

    def _one_of(self, value: Any, hint: Any, key: str) -> Any:
        """Converts to the first member of a union that fits. The value's own type goes first."""
        members = sorted(get_args(hint), key=lambda member: member is not type(value))
        for member in members:
            try:
                return self._convert(value, member, key)
            except _Mismatch:
                continue
        raise _Mismatch

    def _sequence(self, value: Any, hint: Any, key: str) -> Sequence[Any]:
        """Converts to a list or a tuple. A single text stands for a list of one."""
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise _Mismatch
        arguments = get_args(hint)
        item_hint = arguments[0] if arguments else Any
        converted = []
        for index, item in enumerate(items):
            converted.append(self._convert(item, item_hint, f"{key}.{index}"))
        is_list = (get_origin(hint) or hint) is list
        return converted if is_list else tuple(converted)

    def _mapping(self, value: Any, hint: Any, key: str) -> dict[Any, Any]:
        """Converts the values of a mapping. Its keys stay as they are."""
        if not isinstance(value, dict):
            raise _Mismatch
        arguments = get_args(hint)
        item_hint = arguments[1] if arguments else Any
        converted = {}
        for name, item in value.items():
            converted[name] = self._convert(item, item_hint, f"{key}.{name}")
        return converted

    def _nested(self, node: Mapping[str, Any], base: type, key: str) -> Any:
        """Builds a `base` from its options, or the subclass that their `_target_` names."""
        options = dict(node)
        cls = base
        if self.imports and "_target_" in options:
            try:
                cls = locate(options.pop("_target_"))
            except UserError as error:
                self.problems.append(f"{key}._target_: {error}.")
                return None
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise _Mismatch
        return self.instance(cls, options, key)


def _is_place(hint: Any) -> bool:
    """Whether an annotation has `Path` or the mark "place" anywhere in it."""
    if hint in (Path, "place"):
        return True
    if get_origin(hint) is Literal:  # its arguments are values, and no marks
        return False
    return any(map(_is_place, get_args(hint)))


def _choice(value: Any, hint: Any) -> Any:
    """Returns the choice of a `Literal` that the value spells, in upper or lower case."""
    for choice in get_args(hint):
        if type(choice) is type(value) and str(choice).lower() == str(value).lower():
            return choice
    raise _Mismatch


def _scalar(value: Any, hint: type) -> Any:
    """Converts to one of the types in `_WORDS`."""
    kind = type(value)
    if hint is float and kind in (int, float) and math.isfinite(value):
        return float(value)
    is_text = kind in (str, int)  # a folder named 2024 arrives as a number
    if hint is str and is_text:
        return str(value)
    if hint is Path and is_text:
        return Path(str(value)).expanduser()
    if kind is hint and hint is not float:
        return value
    raise _Mismatch


def _describe(hint: Any) -> str:
    """Puts an annotation into words, to follow "must be"."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        bounds = {"positive": " above zero", "not negative": " from zero up"}
        return _describe(arguments[0]) + bounds.get(arguments[1], "")
    if origin in (Union, UnionType):
        return listed(map(_describe, arguments))
    if origin is Literal:
        return listed(arguments, limit=20)
    if (origin or hint) in (list, tuple, Sequence):
        if not arguments:
            return "a list"
        return f"a list, each item {_describe(arguments[0])}"
    if hint in _WORDS:
        return _WORDS[hint]
    if origin:
        return "a mapping"
    return f"the options of a {getattr(hint, '__name__', 'value')}"


def _leaves(value: Any) -> Iterator[Any]:
    """Yields the single values inside any nesting of dicts, lists and tuples."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_plain(value: Any) -> bool:
    """Whether a value is plain data. A path or a built object is not, and is noted by itself."""
    return all(isinstance(leaf, (str, int, float, NoneType)) for leaf in _leaves(value))
