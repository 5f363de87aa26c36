"""A composed config as the dotted keys that a user would type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.graph import stages_of


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(node, Mapping):
        return {prefix[:-1]: node}
    return {key: value for name, inner in node.items() for key, value in flattened(inner, f"{prefix}{name}.").items()}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the stages' options that only repeat a top-level key."""

    def repeats(option: str, value: Any) -> bool:
        return value in config.values() if isinstance(value, dict) else option in config and config[option] == value

    stages = {
        name: {option: value for option, value in spec.items() if not repeats(option, value)}
        if isinstance(spec, dict)
        else spec
        for name, spec in stages_of(config).items()
    }
    return flattened({**config, "stages": stages})
