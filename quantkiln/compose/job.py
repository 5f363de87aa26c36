"""Composes a recipe and its overrides into a job."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.errors import UserError, choices, listed, refuse
from pipeline.graph import Job, stages_of
from pipeline.options import parameters
from pipeline.settings import Settings
from pipeline.text import sentence
from quantkiln.compose.checkpoint_files import CHECKPOINT_FILES
from quantkiln.compose.hydra_session import hydra_session
from quantkiln.compose.keys import flattened
from quantkiln.compose.library import BUILT_IN, GROUPS, File, Library
from quantkiln.compose.limits import check_interpolations
from quantkiln.compose.overrides import typed

# Sections that every recipe has, whether or not one of its stages reads them.
_COMMON = (*GROUPS, "dtype", "engine", "parallel", "evaluate")
_OF_DATASETS = ("data.split", "data.files", "data.name")
_ALWAYS_USED = (*parameters(Settings), "stages", "sweep", "only", "hydra", "recipe")
# Keys that are off by default, so that any value asks for something.
_SWITCHES = ("quant", "kv", "engine", "evaluate.path", "evaluate.max_kl")
_REFERENCE = re.compile(r"\$\{(?:[\w.]+:)?\s*\.*(\w+(?:\.\w+)*)")  # the key in ${resolver:key}

# Has Hydra compose the recipe at hand with some overrides.
_Composer = Callable[[Sequence[Override]], DictConfig]


@dataclass(frozen=True)
class Composed:
    """A job, with what the command line needs to know of how it was composed."""

    job: Job
    recipe: File
    sweep: list[str]  # that the recipe declares, as overrides
    only: dict[str, list[str]]  # further overrides, by the swept value of the points that get them
    presets: dict[str, str]  # the one that each group has taken
    read_keys: set[str]  # that a stage refers to, or that the framework reads

    def reads(self, key: str) -> bool:
        return _is_read(key, self.read_keys)


def recipe_in(overrides: Sequence[Override], library: Library) -> File | None:
    """Returns the recipe that the last `recipe=` names, if there is one."""
    naming = [override for override in overrides if override.key_or_group == "recipe"]
    if not naming or naming[-1].value() is None:
        return None
    return library.recipe(_text_of(naming[-1]))


def _text_of(override: Override) -> str:
    """Returns the override's value as text, without any quotes."""
    value = override.value()
    return str(getattr(value, "text", value))


def words_for_hydra(overrides: Sequence[Override], recipe: str | None) -> list[str]:
    """Returns the overrides as words, with the recipe under its name in Hydra's store."""
    words = [f"recipe={recipe}"] if recipe else []
    for override in overrides:
        if override.key_or_group != "recipe":
            words.append(str(override.input_line))
    return words


def compose(
    overrides: Sequence[Override], library: Library | None = None, is_point: bool = False
) -> Composed:
    """Composes the recipe that the overrides name. `is_point` says that it is part of a sweep.

    Most mistakes go into the job's `problems`, to be reported together with those of its graph.
    """
    library = library or Library()
    recipe = recipe_in(overrides, library)
    if recipe is None:
        raise UserError(
            "Name a recipe, as in `run recipe=dbrx_int8kv`. `quantkiln list` shows them all."
        )
    with hydra_session(library.trusted) as hydra:
        command_line = str([override.input_line for override in overrides])
        name = library.register(recipe, command_line)
        refuse(_unknown_presets(overrides, library, recipe))

        def compose_with(chosen: Sequence[Override]) -> DictConfig:
            words = words_for_hydra(chosen, name)
            return hydra.compose_config("config", words, RunMode.RUN, with_log_configuration=False)

        composed, problems = _compose_known_keys(overrides, compose_with, library)
        problems += _clashes(overrides, composed, compose_with, library, recipe)
        OmegaConf.set_struct(composed, False)
        hydra_config = composed.pop("hydra")
        sweeper_parameters = hydra_config.sweeper.get("params") or {}
        raw: Any = OmegaConf.to_container(composed)  # with its interpolations as they are written
        check_interpolations(raw)
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)

    if config.get("output") is None:
        config["output"] = f"outputs/{recipe.path.stem}"
    sweep = [f"{key}={values}" for key, values in sweeper_parameters.items()]
    sweep += _declared_sweep(config.pop("sweep", None))
    only = _only(config.pop("only", None))
    if only and not (sweep or is_point):
        problems.append(
            "only is for some points of a sweep, and this is a single run. "
            "Give the keys themselves."
        )
    files_on_disk = [file.path.absolute() for file in library.used if not file.tree.revision]
    folder = Path.cwd() if recipe.built_in else recipe.path.absolute().parent
    problems += _unused(raw, overrides, recipe)
    job = Job(
        config=config,
        folder=folder if library.trusted else None,
        files=tuple(files_on_disk),
        aliases=_aliases(raw),
        problems=tuple(problems),
        warnings=tuple(_hiding_warnings(library)),
        checkpoint_files=CHECKPOINT_FILES,
    )
    presets = {group: hydra_config.runtime.choices.get(group) for group in GROUPS}
    return Composed(job, recipe, sweep, only, presets, _read_keys(raw))


def _compose_known_keys(
    overrides: Sequence[Override], compose_with: _Composer, library: Library
) -> tuple[DictConfig, list[str]]:
    """Composes without the overrides of unknown keys, and returns a problem for each of those.

    Hydra stops at the first unknown key, but the user should hear of all problems at once.
    """
    try:
        return compose_with(overrides), []
    except HydraException:
        bringing_keys = []
        for override in overrides:
            if override.key_or_group in GROUPS or _adds_key(override):
                bringing_keys.append(override)
        with_all_keys = compose_with(bringing_keys)
        problems = {}
        for override in overrides:
            if problem := _unknown_key(override, with_all_keys, library):
                problems[override.input_line] = problem
        known = [override for override in overrides if override.input_line not in problems]
        return compose_with(known), list(problems.values())


def _adds_key(override: Override) -> bool:
    return override.is_add() or override.is_force_add()


def _unknown_presets(
    overrides: Sequence[Override], library: Library, recipe: File
) -> Iterator[str]:
    """Yields a problem for each override that names a preset which its group does not have."""
    for override in overrides:
        group = override.key_or_group
        if group not in GROUPS or override.is_delete() or isinstance(override.value(), dict):
            continue
        name = _text_of(override)
        all_presets = library.presets(group, recipe)
        presets = [preset for preset in all_presets if not preset.startswith("_")]
        if name not in presets:
            problem = f"{group}={name} is no preset. {choices(name, presets)}"
            if group in ("model", "data"):
                problem += f" A folder, file or Hub id is named as {group}.path=..."
            yield problem


def _clashes(
    overrides: Sequence[Override],
    composed: DictConfig,
    compose_with: _Composer,
    library: Library,
    recipe: File,
) -> Iterator[str]:
    """Yields a problem for each key where the recipe overrules a preset of the command line's.

    That can happen because Hydra puts a recipe's own keys after the presets.
    """
    typed_keys = {override.key_or_group for override in overrides}
    for override in overrides:
        group = override.key_or_group
        if group not in GROUPS:
            continue
        name = _text_of(override)
        preset = library.presets(group, recipe).get(name)
        if not preset:
            continue
        values: Any = OmegaConf.to_container(composed[group]) if composed.get(group) else {}
        problems = []
        for option, wanted in preset.load().items():
            key = f"{group}.{option}"
            if option == "defaults":
                continue
            actual = values.get(option)
            if wanted not in (None, [], actual) and key not in typed_keys:
                problems.append(
                    f"{group}={name} sets {key}={wanted}, and the recipe sets {actual}. "
                    f"Add {key}=... to say which."
                )
        # A recipe may change the preset that it has chosen itself.
        if problems and compose_with([]).hydra.runtime.choices.get(group) != name:
            yield from problems


def _hiding_warnings(library: Library) -> Iterator[str]:
    """Yields a warning for each file of the user's that was used in place of a built-in one."""
    built_in_paths = [*BUILT_IN.glob("recipes/*.yaml"), *BUILT_IN.glob("configs/*/*.yaml")]
    built_in = {Path(path.parent.name, path.stem) for path in built_in_paths}
    users_paths = dict.fromkeys(file.path for file in library.used if not file.built_in)
    for path in users_paths:
        if Path(path.absolute().parent.name, path.stem) in built_in:
            yield sentence("{} is used in place of the built-in {}.", path, path.stem)


def _unknown_key(override: Override, config: DictConfig, library: Library) -> str | None:
    """Returns a problem if the config lacks the override's key, and otherwise None."""
    key = override.key_or_group
    if _adds_key(override) or key.startswith(("hydra", "recipe")):
        return None
    node: Any = OmegaConf.to_container(config)
    prefix = ""  # the part of the key that leads to the node
    for step in key.split("."):
        if isinstance(node, list):
            return None
        names = list(node) if isinstance(node, dict) else []
        if step in names:
            node = node[step]
            prefix += f"{step}."
            continue
        section = key.partition(".")[0]
        owners = [] if prefix else _built_in_recipes_with(section, library)
        if owners:
            return f"{key} is a key of {listed(owners)}."
        known = [prefix + name for name in names if not name.startswith(("_", "hydra"))]
        hint = f"Choose a preset of {section} that has it."
        if known:
            hint = choices(prefix + step, known)
        return f"{key} is no key of this recipe. {hint} A + in front adds a new key."
    return None


def _built_in_recipes_with(section: str, library: Library) -> list[str]:
    built_in = library.recipes()[-1]
    return [f"recipe={name}" for name, file in built_in.items() if section in file.load()]


def _read_keys(raw: dict[str, Any]) -> set[str]:
    """Returns the keys that an interpolation refers to, and those that the framework reads."""
    text = json.dumps({**raw, "stages": stages_of(raw)})
    return {*_REFERENCE.findall(text), *_ALWAYS_USED}


def _is_read(key: str, read_keys: set[str]) -> bool:
    """Says whether the key, a section around it or a key within it is among `read_keys`."""
    return any(f"{key}.".startswith(f"{read}.") or read.startswith(f"{key}.") for read in read_keys)


def _unused(raw: dict[str, Any], overrides: Sequence[Override], recipe: File) -> Iterator[str]:
    """Yields a problem for each key that no stage reads, as it would silently do nothing."""
    read_keys = _read_keys(raw)
    typed_keys = []
    for override in overrides:
        if not override.is_delete() and not override.key_or_group.startswith("hydra"):
            typed_keys.append(override.key_or_group)
    values = flattened(raw)

    for key in values:
        section = key.partition(".")[0]
        if section not in _COMMON and not _is_read(key, read_keys):
            name = key if _is_read(section, read_keys) else section
            yield f"{name} is a key that no stage reads. {choices(name, {*_COMMON, *read_keys})}"

    data_path = Path(str(values.get("data.path"))).expanduser()
    if data_path.is_file():
        for key in typed_keys:
            if key in _OF_DATASETS:
                yield f"{key} selects nothing within a file. Leave it out."

    switched_on = [key for key in _SWITCHES if raw.get(key) or values.get(key)]
    for key in [*typed_keys, *switched_on]:
        section = key.partition(".")[0]
        if section in _COMMON and not _is_read(key, read_keys):
            yield (
                f"{key} has no effect in recipe={recipe.path.stem}, where no stage reads it. "
                "Leave it out."
            )


def _aliases(raw: dict[str, Any]) -> dict[str, str]:
    """Maps each stage's option that is just `${key}` to that key, which is what a user types."""
    aliases = {}
    for name, spec in stages_of(raw).items():
        if not isinstance(spec, dict):
            continue
        for option, value in spec.items():
            if not isinstance(value, str):
                continue
            if reference := re.fullmatch(r"\$\{([\w.]+)\}", value):
                aliases[f"stages.{name}.{option}"] = reference[1]
    return aliases


def _declared_sweep(sweep: Any) -> list[str]:
    """Turns a recipe's `sweep` section into overrides, such as quant.bits=3,4."""
    if sweep is None:
        return []
    is_valid = isinstance(sweep, dict) and all(
        isinstance(values, list) and values for values in sweep.values()
    )
    if not is_valid:
        raise UserError("sweep must map keys to lists of values, such as {quant.bits: [3, 4]}.")
    return [f"{key}={','.join(map(typed, values))}" for key, values in sweep.items()]


def _only(keys_by_value: Any) -> dict[str, list[str]]:
    """Turns the `only` section into overrides, by the swept value of the points that get them."""
    if keys_by_value is None:
        return {}
    is_valid = isinstance(keys_by_value, dict) and all(
        isinstance(keys, dict) for keys in keys_by_value.values()
    )
    if not is_valid:
        raise UserError(
            "only takes a swept value and then a key, as in +only.Q4_K_M.quant.effort=full."
        )
    words = {}
    for swept, keys in keys_by_value.items():
        words[str(swept)] = [f"{key}={typed(value)}" for key, value in flattened(keys).items()]
    return words
