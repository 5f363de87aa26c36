"""Composes a recipe and its overrides into a job."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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

_COMMON = (*GROUPS, "dtype", "engine", "parallel", "evaluate")
_OF_DATASETS = ("data.split", "data.files", "data.name")
_ALWAYS_USED = (*parameters(Settings), "stages", "sweep", "only", "hydra", "recipe")


@dataclass(frozen=True)
class Composed:
    job: Job
    recipe: File
    sweep: list[str]  # that the recipe declares, as overrides
    only: dict[str, list[str]]  # further overrides, by the swept value of the points that get them
    presets: dict[str, str]  # the one that each group has taken
    read_keys: set[str]  # that a stage refers to, or that the framework reads

    def reads(self, key: str) -> bool:
        return _is_read(key, self.read_keys)


def recipe_in(overrides: Sequence[Override], library: Library) -> File | None:
    named = [each.value() for each in overrides if each.key_or_group == "recipe"]
    return (
        library.recipe(str(getattr(named[-1], "text", named[-1])))
        if named and named[-1] is not None
        else None
    )


def words_for_hydra(overrides: Sequence[Override], recipe: str | None) -> list[str]:
    others = [str(each.input_line) for each in overrides if each.key_or_group != "recipe"]
    return [f"recipe={recipe}", *others] if recipe else others


def compose(
    overrides: Sequence[Override], library: Library | None = None, is_point: bool = False
) -> Composed:
    library = library or Library()
    recipe = recipe_in(overrides, library)
    if recipe is None:
        raise UserError(
            "Name a recipe, as in `run recipe=dbrx_int8kv`. `quantkiln list` shows them all."
        )
    with hydra_session(library.trusted) as hydra:
        name, problems = (
            library.register(recipe, str([each.input_line for each in overrides])),
            list[str](),
        )
        refuse(_unknown_presets(overrides, library, recipe))

        def attempt(chosen: Sequence[Override]) -> DictConfig:
            return hydra.compose_config(
                "config", words_for_hydra(chosen, name), RunMode.RUN, with_log_configuration=False
            )

        try:
            composed = attempt(overrides)
        except (
            HydraException
        ):  # Hydra stops at the first unknown key; the user should hear of all problems at once
            known = attempt(
                [
                    each
                    for each in overrides
                    if each.key_or_group in GROUPS or each.is_add() or each.is_force_add()
                ]
            )
            unknown = {
                each.input_line: problem
                for each in overrides
                if (problem := _unknown_key(each, known, library))
            }
            composed = attempt([each for each in overrides if each.input_line not in unknown])
            problems += unknown.values()
        problems += _clashes(overrides, composed, attempt, library, recipe)
        OmegaConf.set_struct(composed, False)
        of_hydra = composed.pop("hydra")
        parameters_of_sweeper = of_hydra.sweeper.get("params") or {}
        raw: Any = OmegaConf.to_container(composed)
        check_interpolations(raw)
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if config.get("output") is None:
        config["output"] = f"outputs/{recipe.path.stem}"
    sweep = [f"{key}={values}" for key, values in parameters_of_sweeper.items()]
    sweep += _declared(config.pop("sweep", None))
    only = _only(config.pop("only", None))
    if only and not (sweep or is_point):
        problems.append(
            "only is for some points of a sweep, and this is a single run. Give the keys themselves."
        )
    own = [file.path.absolute() for file in library.used if not file.tree.revision]
    folder = Path.cwd() if recipe.built_in else recipe.path.absolute().parent
    problems += _unused(raw, overrides, recipe)
    job = Job(
        config,
        folder if library.trusted else None,
        tuple(own),
        _aliases(raw),
        tuple(problems),
        _hidden(library),
        CHECKPOINT_FILES,
    )
    presets = {group: of_hydra.runtime.choices.get(group) for group in GROUPS}
    return Composed(job, recipe, sweep, only, presets, _read_keys(raw))


def _unknown_presets(
    overrides: Sequence[Override], library: Library, recipe: File
) -> Iterator[str]:
    for each in overrides:
        if (
            each.key_or_group in GROUPS
            and not each.is_delete()
            and not isinstance(each.value(), dict)
        ):
            group, name = each.key_or_group, str(getattr(each.value(), "text", each.value()))
            presets = [
                preset for preset in library.presets(group, recipe) if not preset.startswith("_")
            ]
            if name not in presets:
                path = (
                    f" A folder, file or Hub id is named as {group}.path=..."
                    if group in ("model", "data")
                    else ""
                )
                yield f"{group}={name} is no preset. {choices(name, presets)}{path}"


def _clashes(
    overrides: Sequence[Override],
    composed: DictConfig,
    attempt: Callable[[Sequence[Override]], DictConfig],
    library: Library,
    recipe: File,
) -> Iterator[str]:
    """Hydra puts a recipe's own keys after the presets, so they would overrule one that the command line names."""
    given = {each.key_or_group for each in overrides}
    for each in overrides:
        group, name = each.key_or_group, str(getattr(each.value(), "text", each.value()))
        if group not in GROUPS or not (preset := library.presets(group, recipe).get(name)):
            continue
        values: Any = OmegaConf.to_container(composed[group]) if composed.get(group) else {}
        overruled = {
            f"{group}.{key}": (value, values.get(key))
            for key, value in preset.load().items()
            if key != "defaults"
            and value not in (None, [], values.get(key))
            and f"{group}.{key}" not in given
        }
        if overruled and attempt([]).hydra.runtime.choices.get(group) != name:
            for key, (wanted, found) in overruled.items():
                yield f"{group}={name} sets {key}={wanted}, and the recipe sets {found}. Add {key}=... to say which."


def _hidden(library: Library) -> tuple[str, ...]:
    """The user's files that were used in place of built-in ones of the same name."""
    built_in = {
        path.relative_to(path.parents[1]).with_suffix("")
        for path in BUILT_IN.glob("recipes/*.yaml")
    }
    built_in |= {
        path.relative_to(path.parents[1]).with_suffix("")
        for path in BUILT_IN.glob("configs/*/*.yaml")
    }
    own = dict.fromkeys(file.path for file in library.used if not file.built_in)
    hiding = (path for path in own if Path(path.absolute().parent.name, path.stem) in built_in)
    return tuple(
        sentence("{} is used in place of the built-in {}.", path, path.stem) for path in hiding
    )


def _unknown_key(override: Override, config: DictConfig, library: Library) -> str | None:
    key = override.key_or_group
    if override.is_add() or override.is_force_add() or key.startswith(("hydra", "recipe")):
        return None
    node: Any = OmegaConf.to_container(config)
    prefix, section = "", key.partition(".")[0]
    for step in key.split("."):
        if isinstance(node, list):
            return None
        names = list(node) if isinstance(node, dict) else []
        if step not in names:
            built_in = {} if prefix else library.recipes()[-1]
            if owners := [
                f"recipe={name}" for name, file in built_in.items() if section in file.load()
            ]:
                return f"{key} is a key of {listed(owners)}."
            known = [prefix + name for name in names if not name.startswith(("_", "hydra"))]
            hint = (
                choices(prefix + step, known)
                if known
                else f"Choose a preset of {section} that has it."
            )
            return f"{key} is no key of this recipe. {hint} A + in front adds a new key."
        node, prefix = node[step], f"{prefix}{step}."
    return None


def _read_keys(raw: dict[str, Any]) -> set[str]:
    text = json.dumps({**raw, "stages": stages_of(raw)})
    return {*re.findall(r"\$\{(?:[\w.]+:)?\s*\.*(\w+(?:\.\w+)*)", text), *_ALWAYS_USED}


def _is_read(key: str, read_keys: set[str]) -> bool:
    """Whether it, a section around it or a key within it is among those."""
    return any(f"{key}.".startswith(f"{read}.") or read.startswith(f"{key}.") for read in read_keys)


def _unused(raw: dict[str, Any], overrides: Sequence[Override], recipe: File) -> Iterator[str]:
    """Keys that no stage reads, and which would therefore silently do nothing."""
    read = _read_keys(raw)
    is_read = partial(_is_read, read_keys=read)
    given = [
        each.key_or_group
        for each in overrides
        if not each.is_delete() and not each.key_or_group.startswith("hydra")
    ]
    values = flattened(raw)
    for key in values:
        section = key.partition(".")[0]
        if section not in _COMMON and not is_read(key):
            name = key if is_read(section) else section
            yield f"{name} is a key that no stage reads. {choices(name, {*_COMMON, *read})}"
    if Path(str(values.get("data.path"))).expanduser().is_file():
        yield from (
            f"{key} selects nothing within a file. Leave it out."
            for key in given
            if key in _OF_DATASETS
        )
    switched_on = [
        key
        for key in ("quant", "kv", "engine", "evaluate.path", "evaluate.max_kl")
        if raw.get(key) or values.get(key)
    ]
    for key in [*given, *switched_on]:
        if key.partition(".")[0] in _COMMON and not is_read(key):
            yield f"{key} has no effect in recipe={recipe.path.stem}, where no stage reads it. Leave it out."


def _aliases(raw: dict[str, Any]) -> dict[str, str]:
    return {
        f"stages.{name}.{option}": match[1]
        for name, spec in stages_of(raw).items()
        for option, value in (spec.items() if isinstance(spec, dict) else ())
        if isinstance(value, str) and (match := re.fullmatch(r"\$\{([\w.]+)\}", value))
    }


def _declared(sweep: Any) -> Iterator[str]:
    if sweep is not None and not (
        isinstance(sweep, dict) and all(isinstance(each, list) and each for each in sweep.values())
    ):
        raise UserError("sweep must map keys to lists of values, such as {quant.bits: [3, 4]}.")
    for key, values in (sweep or {}).items():
        yield f"{key}={','.join(map(typed, values))}"


def _only(keys_by_value: Any) -> dict[str, list[str]]:
    if keys_by_value is None:
        return {}
    if not isinstance(keys_by_value, dict) or not all(
        isinstance(keys, dict) for keys in keys_by_value.values()
    ):
        raise UserError(
            "only takes a swept value and then a key, as in +only.Q4_K_M.quant.effort=full."
        )
    return {
        str(swept): [f"{key}={typed(value)}" for key, value in flattened(keys).items()]
        for swept, keys in keys_by_value.items()
    }
