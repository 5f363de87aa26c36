"""A composed job, written back as one recipe that needs no other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf

from pipeline.errors import UserError
from pipeline.graph import stages_of

RECIPE = "recipe.yaml"


def recipe_text(config: Mapping[str, Any], title: str) -> bytes:
    """Stages refer to the keys that they were given, so that those can be overridden. Where it runs is left out."""
    stages, keys = escaped(stages_of(config)), references(config)
    for (name, option), key in keys.items():
        stages[name][option] = f"${{{key}}}"
    used = {
        key: escaped(value)
        for key, value in config.items()
        if key in (*keys.values(), "seed", "device")
    }
    # The default export has keys that others lack.
    return as_yaml(
        {"defaults": [{"override /export": None}, "_self_"], **used, "stages": stages}, title
    )


def as_yaml(recipe: Mapping[str, Any], title: str) -> bytes:
    text = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=120)
    return f"# {title}\n#   run recipe={RECIPE} output=DIR\n{text}".encode()


def with_keys(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A composed config with other values for some dotted keys, also in the stages that were given those."""
    tree = OmegaConf.create(escaped(dict(config)))
    for key, value in values.items():
        if OmegaConf.select(tree, key, default=...) is ...:
            raise UserError(
                f"{key} is no key of this run. Keys that name inputs are such as model.path and data.path."
            )
        OmegaConf.update(tree, key, escaped(value), merge=False)
    changed: Any = OmegaConf.to_container(tree, resolve=True)
    for (name, option), key in references(config).items():
        if changed[key] != config[key]:
            changed["stages"][name][option] = changed[key]
    return dict(changed)


def references(config: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """The options of stages that only repeat a top-level key."""
    return {
        (name, option): key
        for name, stage in stages_of(config).items()
        for option, value in (stage.items() if isinstance(stage, dict) else ())
        for key in config
        if config[key] == value and (key == option or (value and isinstance(value, dict)))
    }


def escaped(value: Any) -> Any:
    """So that OmegaConf takes it as it is."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
