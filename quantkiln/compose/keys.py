"""A composed config as the dotted keys that a user would type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.graph import stages_of
from pipeline.recipe_file import references


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(node, Mapping):
        return {prefix[:-1]: node}
    return {
        key: value
        for name, inner in node.items()
        for key, value in flattened(inner, f"{prefix}{name}.").items()
    }


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the stages' options that only repeat a top-level key."""
    stages, repeated = stages_of(config), references(config)
    for name, spec in stages.items():
        if isinstance(spec, dict):
            stages[name] = {
                option: value for option, value in spec.items() if (name, option) not in repeated
            }
    return flattened({**config, "stages": stages})
