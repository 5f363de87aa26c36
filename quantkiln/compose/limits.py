"""YAML that is safe to load: a recipe may be someone else's text."""

from __future__ import annotations

import re
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader
from rich.filesize import decimal as size

from pipeline.errors import UserError, reading

FILE_BYTES = 256_000
DEPTH = 32
VALUES = 20_000
_CHARACTERS_PER_VALUE = 100  # a long text counts as several values
# An interpolation's leading dots, which make it relative, and its key.
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*)?(\.*)([\w.\[\]-]+)")

_KeyPath = tuple[str, ...]


def load_yaml(content: bytes, name: object) -> dict[str, Any]:
    return deepcopy(_parsed(content, str(name)))


@lru_cache(maxsize=256)  # a sweep composes the same files for every point
def _parsed(content: bytes, name: str) -> dict[str, Any]:
    if len(content) > FILE_BYTES:
        raise UserError(f"{name} is larger than the limit of {size(FILE_BYTES)} for a recipe.")
    with reading(name, "Correct the YAML."):
        text = content.decode("utf-8-sig")
        _check_expansion(text, name)
        loader = get_yaml_loader()  # OmegaConf's safe one, which refuses duplicate keys
        loaded = yaml.load(text, loader) or {}
        if not isinstance(loaded, dict):
            raise ValueError("it holds no mapping of keys to values")
        return {str(key): value for key, value in loaded.items()}


def _check_expansion(text: str, name: object) -> None:
    """Refuses YAML that is too deep, or whose aliases give too many values. It expands none."""
    total = 0
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the total then
    sizes: dict[str | None, int] = {}  # in values, by anchor
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _values_in(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            holds_itself = any(event.anchor == anchor for anchor, _ in opened)
            total += VALUES if holds_itself else sizes.get(event.anchor, 1)
        if len(opened) > DEPTH:
            raise UserError(f"{name} nests deeper than the limit of {DEPTH} levels. Flatten it.")
        if total > VALUES:
            raise UserError(
                f"{name} expands to more than the limit of {VALUES} values. Check its aliases."
            )


def _values_in(text: str) -> int:
    return 1 + len(text) // _CHARACTERS_PER_VALUE


def check_interpolations(config: dict[str, Any]) -> None:
    """Refuses a config whose `${...}` would expand to more values than the limit."""
    sizes: dict[_KeyPath, int] = {}

    def expanded_size(node: Any, path: _KeyPath, depth: int) -> int:
        if depth > 2 * DEPTH:
            raise UserError(
                f"The interpolations at {'.'.join(path)} form a cycle, or nest past the limit. "
                "Remove one."
            )
        if path not in sizes:
            total = _values_in(node) if isinstance(node, str) else 1
            for part, part_path in _parts(config, node, path):
                total += expanded_size(part, part_path, depth + 1)
            sizes[path] = total
        return sizes[path]

    if expanded_size(config, (), 0) > VALUES:
        raise UserError(
            f"The recipe expands to more than the limit of {VALUES} values. "
            "Check its interpolations."
        )


def _parts(config: dict[str, Any], node: Any, path: _KeyPath) -> list[tuple[Any, _KeyPath]]:
    """Returns the nodes that this one holds or, if it is a text, refers to. Each has its path."""
    if not isinstance(node, str):
        return [(child, (*path, str(key))) for key, child in _children(node).items()]
    targets = []
    for dots, key in _REFERENCE.findall(node):
        start = path[: -len(dots)] if dots else ()
        steps = re.findall(r"[\w-]+", key)
        targets.append(_find(config, (*start, *steps)))
    return targets


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, dict):
        return node
    if isinstance(node, list):
        return dict(enumerate(node))
    return {}


def _find(node: Any, path: _KeyPath) -> tuple[Any, _KeyPath]:
    """Follows the path, and returns the node where it ends, with that node's path."""
    for depth, step in enumerate(path):
        if isinstance(node, str):  # the path goes on through another interpolation
            return node, path[:depth]
        children = _children(node)
        is_index = step.isdigit() and step not in children
        node = children.get(int(step) if is_index else step)
    return node, path
