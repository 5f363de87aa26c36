"""Expands sweeps into points, each with a folder of its own."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override

from pipeline.digest import digest_of
from pipeline.errors import UserError
from pipeline.graph import Job
from quantkiln.compose.job import compose
from quantkiln.compose.library import GROUPS, Library
from quantkiln.compose.overrides import parse

POINT_LIMIT = 1000


@dataclass(frozen=True)
class Point:
    name: str
    job: Job | UserError


def points(overrides: Sequence[Override]) -> list[Point]:
    """The command line's sweep, and within each of its points the one that the recipe declares."""
    found: list[Point] = []
    outer = _combinations(overrides)
    for fixed, varied in outer:
        try:
            composed = compose(fixed)
        except UserError as error:
            found.append(Point(_name(varied), error))
            continue
        typed = {each.key_or_group for each in overrides}
        declared = [each for each in parse(composed.sweep, sweeping=True) if each.key_or_group not in typed]
        inner = _combinations(declared, others=len(outer))
        for more, more_varied in inner:
            name = _name([*varied, *more_varied])
            try:
                job = compose([*fixed, *more]).job if more else composed.job
                output = Path(str(job.config["output"])) / name
                found.append(Point(name, replace(job, config=job.config | {"output": str(output)})))
            except UserError as error:
                found.append(Point(name, error))
    return found


def _combinations(overrides: Sequence[Override], others: int = 1) -> list[tuple[list[Override], list[str]]]:
    """For each point: all its overrides, and the words among them that vary."""
    choices = [_words(each) for each in overrides]
    if others * math.prod(map(len, choices)) > POINT_LIMIT:
        raise UserError(f"The sweep has more than the limit of {POINT_LIMIT} points. Split it into several.")
    parsed = {word: parse([word])[0] for words in choices for word in words}
    swept = [each.is_sweep_override() for each in overrides]
    return [([parsed[word] for word in words], list(compress(words, swept))) for words in product(*choices)]


def _words(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    key, value = override.get_key_element(), override.value()
    if isinstance(value, Glob) and key in ("recipe", *GROUPS):
        names = Library().recipe_names() if key == "recipe" else Library().presets(key)
        values = value.filter([name for name in names if not name.startswith("_")])
    elif override.is_discrete_sweep() and not isinstance(value, Glob):
        values = list(islice(override.sweep_string_iterator(), POINT_LIMIT + 1))
    else:
        values = []
    if not values:
        raise UserError(f"{override.input_line} gives no values to sweep. List them, as in {key}=A,B.")
    return [f"{key}={each}" for each in dict.fromkeys(values)]


def _name(words: Sequence[str]) -> str:
    """Readable, and free of what Hydra or a shell would stumble over. What had to be simplified gets a digest."""
    parts = []
    for word in words:
        key, _, value = word.partition("=")
        value = value.strip("'\"")
        simple = re.sub(r"[^A-Za-z0-9._-]+", "-", value.rstrip("/").rpartition("/")[2]).strip("-")[:40]
        parts.append(
            f"{re.sub(r'[^A-Za-z0-9._]', '', key)}-{simple}" + ("" if simple == value else f"-{digest_of(value)[:6]}")
        )
    name = "_".join(parts) or "run"
    return name if len(name) <= 160 else f"{name[:150]}-{digest_of(name)[:8]}"
