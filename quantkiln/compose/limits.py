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

FILE_BYTES, DEPTH, VALUES = 256_000, 32, 20_000
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*)?(\.*)([\w.\[\]-]+)")


def load_yaml(content: bytes, name: object) -> dict[str, Any]:
    return deepcopy(_parsed(content, str(name)))


@lru_cache(maxsize=256)  # a sweep composes the same files for every point
def _parsed(content: bytes, name: str) -> dict[str, Any]:
    if len(content) > FILE_BYTES:
        raise UserError(f"{name} is larger than the limit of {size(FILE_BYTES)} for a recipe.")
    with reading(name, "Correct the YAML."):
        text = content.decode("utf-8-sig")
        _check_expansion(text, name)
        loaded = (
            yaml.load(text, get_yaml_loader()) or {}
        )  # OmegaConf's safe loader, which refuses duplicate keys
        if not isinstance(loaded, dict):
            raise ValueError("it holds no mapping of keys to values")
        return {str(key): value for key, value in loaded.items()}


def _check_expansion(text: str, name: object) -> None:
    """Counts the values that aliases would expand to, without expanding them."""
    total, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            total += (
                VALUES
                if any(event.anchor == anchor for anchor, _ in opened)
                else sizes.get(event.anchor, 1)
            )
        if len(opened) > DEPTH:
            raise UserError(f"{name} nests deeper than the limit of {DEPTH} levels. Flatten it.")
        if total > VALUES:
            raise UserError(
                f"{name} expands to more than the limit of {VALUES} values. Check its aliases."
            )


def check_interpolations(config: dict[str, Any]) -> None:
    """The same limit for what `${...}` would expand to."""
    known: dict[tuple[str, ...], int] = {}

    def weight(node: Any, path: tuple[str, ...], depth: int) -> int:
        if depth > 2 * DEPTH:
            raise UserError(
                f"The interpolations at {'.'.join(path)} form a cycle, or nest past the limit. Remove one."
            )
        if path not in known:
            items = (
                node.items()
                if isinstance(node, dict)
                else enumerate(node)
                if isinstance(node, list)
                else ()
            )
            inner = [(item, (*path, str(key))) for key, item in items]
            for dots, key in _REFERENCE.findall(node) if isinstance(node, str) else ():
                inner.append(
                    _find(
                        config, (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
                    )
                )
            own = 1 + len(node) // 100 if isinstance(node, str) else 1
            known[path] = own + sum(weight(item, place, depth + 1) for item, place in inner)
        return known[path]

    if weight(config, (), 0) > VALUES:
        raise UserError(
            f"The recipe expands to more than the limit of {VALUES} values. Check its interpolations."
        )


def _find(node: Any, path: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    for depth, step in enumerate(path):
        if isinstance(node, str):  # the path goes on through another interpolation
            return node, path[:depth]
        items = (
            node
            if isinstance(node, dict)
            else dict(enumerate(node))
            if isinstance(node, list)
            else {}
        )
        node = items.get(int(step) if step.isdigit() and step not in items else step)
    return node, path
