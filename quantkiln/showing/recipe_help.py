"""`run recipe=NAME --help`: what a recipe is for, and its main keys."""

from __future__ import annotations

from collections.abc import Sequence

from hydra.core.override_parser.types import Override

from quantkiln.compose.job import compose
from quantkiln.compose.keys import flattened
from quantkiln.compose.library import GROUPS, Library
from quantkiln.showing.terminal import print_table, say

WIDTH = 120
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
    composed = compose(
        [override for override in overrides if not override.is_sweep_override()], library
    )
    values = flattened(composed.job.config)
    # Several presets may explain one key, so the chosen one has the last word.
    files = sorted(
        library.used, key=lambda file: composed.presets.get(file.path.parent.name) == file.path.stem
    )
    meanings = {}
    recipes_keys, presets_keys = [], []
    for file in files:
        folder = file.path.parent.name
        for name, _, meaning in file.explained_keys():
            key = f"{folder}.{name}" if folder in GROUPS else name
            meanings[key] = meaning
            if folder in ("quant", "kv", "export"):
                presets_keys.append(key)
            elif folder not in ("configs", *GROUPS):
                recipes_keys.append(key)
    main_keys = [*recipes_keys, *_COMMON_KEYS, *presets_keys]
    keys = [
        key
        for key in dict.fromkeys(main_keys)
        if key in meanings and key in values and composed.reads(key)
    ]
    name = composed.recipe.path.stem
    say(
        f"recipe={name}: {composed.recipe.purpose() or 'Its file does not say what it is for.'}", ""
    )
    presets = [
        f"{group}={composed.presets[group]}"
        for group in ("quant", "kv", "export")
        if composed.reads(group)
    ]
    if presets:
        say(f"Its presets are {' '.join(presets)}. `quantkiln list` shows the others.", "")
    if composed.sweep:
        say(f"It sweeps {' '.join(composed.sweep)}.", "")
    print_table(
        ["key", "value", "meaning"], [[key, values[key], meanings[key]] for key in keys], WIDTH
    )
    say("", "Set a key as KEY=VALUE. With --cfg job in place of --help, it prints them all.")
