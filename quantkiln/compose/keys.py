"""A composed config as the dotted keys that a user would type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.graph import stages_of
from pipeline.recipe_file import references


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested mappings by their dotted keys."""
    if not isinstance(node, Mapping):
        return {prefix[:-1]: node}  # without the prefix's last dot
    leaves: dict[str, Any] = {}
    for name, inner in node.items():
        leaves |= flattened(inner, f"{prefix}{name}.")
    return leaves


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a config, without the stages' options that only repeat a top-level key."""
    stages = stages_of(config)
    repeated = references(config)
    for name, spec in stages.items():
        if isinstance(spec, dict):
            stages[name] = {
                option: value for option, value in spec.items() if (name, option) not in repeated
            }
    return flattened({**config, "stages": stages})
