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
    """Returns a composed config as the YAML of a recipe. Where it runs is left out.

    Stages refer to the top-level keys that they were given, so that those can be overridden.
    """
    stages = escaped(stages_of(config))
    kept_keys = {"seed", "device"}
    for (stage, option), key in references(config).items():
        stages[stage][option] = "${" + key + "}"
        kept_keys.add(key)

    # Hydra would merge the default `export` preset into this recipe's own, and so add keys that
    # another format lacks. The override takes that preset out.
    recipe: dict[str, Any] = {"defaults": [{"override /export": None}, "_self_"]}
    for key, value in config.items():
        if key in kept_keys:
            recipe[key] = escaped(value)
    recipe["stages"] = stages
    return as_yaml(recipe, title)


def as_yaml(recipe: Mapping[str, Any], title: str) -> bytes:
    """Returns a recipe as YAML, under its title and the command that runs it."""
    text = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=120)
    return f"# {title}\n#   run recipe={RECIPE} output=DIR\n{text}".encode()


def with_keys(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a composed config with other values for some dotted keys.

    The stages that were given those keys get the new values too.
    """
    tree = OmegaConf.create(escaped(dict(config)))
    missing = object()
    for key, value in values.items():
        if OmegaConf.select(tree, key, default=missing) is missing:
            raise UserError(
                f"{key} is no key of this run. "
                "Keys that name inputs are such as model.path and data.path."
            )
        OmegaConf.update(tree, key, escaped(value), merge=False)
    changed: Any = OmegaConf.to_container(tree, resolve=True)
    for (stage, option), key in references(config).items():
        if changed[key] != config[key]:
            changed["stages"][stage][option] = changed[key]
    return dict(changed)


def references(config: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """Finds the options of stages that only repeat a top-level key.

    Returns that key, by stage and option. An option repeats a key if it has the same value, and
    either has the same name too or is a mapping that is not empty.
    """
    keys = {}
    for stage, spec in stages_of(config).items():
        if not isinstance(spec, dict):
            continue
        for option, value in spec.items():
            is_filled_mapping = isinstance(value, dict) and bool(value)
            for key in config:
                if config[key] == value and (key == option or is_filled_mapping):
                    keys[stage, option] = key
    return keys


def escaped(value: Any) -> Any:
    """Escapes each `${` within a value, so that OmegaConf takes it as it is."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, str):
        # The backslashes before it are doubled, and one more is added.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
