"""A composed job, written back as one recipe that needs no other."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

import yaml

from pipeline.errors import UserError
from pipeline.graph import stages_of

RECIPE = "recipe.yaml"


def recipe_text(config: Mapping[str, Any], title: str) -> bytes:
    """Stages refer to the keys that they were given, so that those can be overridden. Where it runs is left out."""
    stages, references = _escaped(stages_of(config)), _references(config)
    for (name, option), key in references.items():
        stages[name][option] = f"${{{key}}}"
    used = {key: _escaped(value) for key, value in config.items() if key in (*references.values(), "seed", "device")}
    # The default export has keys that others lack.
    return as_yaml({"defaults": [{"override /export": None}, "_self_"], **used, "stages": stages}, title)


def as_yaml(recipe: Mapping[str, Any], title: str) -> bytes:
    text = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=120)
    return f"# {title}\n#   run recipe={RECIPE} output=DIR\n{text}".encode()


def with_keys(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A composed config with other values for some dotted keys, also in the stages that were given those."""
    changed = json.loads(json.dumps(config))
    for key, value in values.items():
        *steps, last = key.split(".")
        node = reduce(lambda inner, step: inner.get(step) if isinstance(inner, dict) else None, steps, changed)
        if not isinstance(node, dict) or last not in node:
            raise UserError(f"{key} is no key of this run. Keys that name inputs are such as model.path and data.path.")
        node[last] = value
    for (name, option), key in _references(config).items():
        if changed[key] != config[key]:
            changed["stages"][name][option] = changed[key]
    return dict(changed)


def _references(config: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """The options of stages that only repeat a top-level key."""
    return {
        (name, option): key
        for name, stage in stages_of(config).items()
        for option, value in stage.items()
        for key in config
        if config[key] == value and (key == option or (value and isinstance(value, dict)))
    }


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value
