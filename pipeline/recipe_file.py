"""A composed job, written back as one recipe that needs no other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from pipeline.graph import stages_of

RECIPE = "recipe.yaml"


def recipe_text(config: Mapping[str, Any], title: str) -> bytes:
    """Stages refer to the keys that they were given, so that those can be overridden. Where it runs is left out."""
    keys = {key: _escaped(value) for key, value in config.items() if key != "stages"}
    used = {"seed", "device"}

    def referring(option: str, value: Any) -> Any:
        same = (key for key in keys if config[key] == value and (key == option or (value and isinstance(value, dict))))
        if key := next(same, None):
            used.add(key)
            return f"${{{key}}}"
        return _escaped(value)

    stages = {
        name: {option: referring(option, value) for option, value in stage.items()}
        for name, stage in stages_of(config).items()
    }
    # The default export has keys that others lack.
    recipe = {"defaults": [{"override /export": None}, "_self_"]} | {key: keys[key] for key in keys if key in used}
    text = yaml.safe_dump(recipe | {"stages": stages}, sort_keys=False, default_flow_style=None, width=120)
    return f"# {title}\n#   run recipe={RECIPE} output=DIR\n{text}".encode()


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value
