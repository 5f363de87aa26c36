"""`run recipe=NAME --help`: what a recipe is for, and its main keys."""

from __future__ import annotations

from collections.abc import Sequence

from hydra.core.override_parser.types import Override

from quantkiln.compose.job import Composed, compose
from quantkiln.compose.keys import flattened
from quantkiln.compose.library import GROUPS, File, Library
from quantkiln.showing.terminal import print_table, say

WIDTH = 120
_MAIN_GROUPS = ("quant", "kv", "export")
_COMMON_KEYS = (
    "model.path",
    "model.adapter",
    "output",
    "data.path",
    "data.samples",
    "evaluate.path",
    "engine",
)


def print_recipe_help(overrides: Sequence[Override]) -> None:
    library = Library()
    fixed = [override for override in overrides if not override.is_sweep_override()]
    composed = compose(fixed, library)
    rows = _main_keys(composed, library)

    purpose = composed.recipe.purpose() or "Its file does not say what it is for."
    say(f"recipe={composed.recipe.path.stem}: {purpose}", "")
    groups = [group for group in _MAIN_GROUPS if composed.reads(group)]
    if groups:
        presets = " ".join(f"{group}={composed.presets[group]}" for group in groups)
        say(f"Its presets are {presets}. `quantkiln list` shows the others.", "")
    if composed.sweep:
        say(f"It sweeps {' '.join(composed.sweep)}.", "")
    print_table(["key", "value", "meaning"], rows, WIDTH)
    say("", "Set a key as KEY=VALUE. With --cfg job in place of --help, it prints them all.")


def _main_keys(composed: Composed, library: Library) -> list[list[object]]:
    """Returns a row for each main key that has an effect: its name, its value and its comment."""

    def is_chosen_preset(file: File) -> bool:
        return composed.presets.get(file.path.parent.name) == file.path.stem

    meanings = {}
    recipes_keys = []
    presets_keys = []
    # Several presets may explain one key, so the chosen one has the last word.
    for file in sorted(library.used, key=is_chosen_preset):
        folder = file.path.parent.name
        for name, _, meaning in file.explained_keys():
            key = f"{folder}.{name}" if folder in GROUPS else name
            meanings[key] = meaning
            if folder in _MAIN_GROUPS:
                presets_keys.append(key)
            elif folder not in ("configs", *GROUPS):
                recipes_keys.append(key)

    values = flattened(composed.job.config)
    rows = []
    for key in dict.fromkeys([*recipes_keys, *_COMMON_KEYS, *presets_keys]):
        if key in meanings and key in values and composed.reads(key):
            rows.append([key, values[key], meanings[key]])
    return rows
