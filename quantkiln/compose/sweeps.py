"""Expands sweeps into points, each with a folder of its own."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override

from pipeline.digest import digest_of
from pipeline.errors import UserError, choices
from pipeline.graph import Job
from pipeline.work import Wishes, joined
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
    typed = {override.key_or_group for override in overrides}
    swept_values, singled_out = set[str](), set[str]()
    outer = _combinations(overrides)
    for fixed, varied in outer:
        try:
            composed = compose(fixed, is_point=True)
        except UserError as error:
            found.append(Point(_name(varied), error))
            swept_values.update(map(_value, varied))
            continue
        declared = parse(composed.sweep, sweeping=True)
        declared_keys = {override.key_or_group for override in declared}
        pinned = [str(each.input_line) for each in fixed if each.key_or_group in declared_keys]
        singled_out.update(composed.only)
        for more, more_varied in _combinations(
            [each for each in declared if each.key_or_group not in typed], len(outer)
        ):
            # A single point is named as it would be in the recipe's sweep, so that it can join that sweep's others.
            name = _name([*varied, *more_varied] or pinned)
            values = set(map(_value, [*varied, *pinned, *more_varied]))
            swept_values |= values
            own = [word for value, keys in composed.only.items() if value.lower() in values for word in keys]
            found.append(_point(name, composed.job, fixed, [*more, *parse(own)]))
    for value in singled_out:
        if value.lower() not in swept_values:
            raise UserError(f"only.{value} is no value of this sweep. {choices(value, swept_values)}")
    return found


def _point(name: str, job: Job, fixed: Sequence[Override], more: Sequence[Override]) -> Point:
    """`job` is that of the fixed overrides alone."""
    try:
        if more:
            job = compose([*fixed, *more], is_point=True).job
    except UserError as error:
        return Point(name, error)
    output = Path(str(job.config["output"])) / name
    return Point(name, replace(job, config=job.config | {"output": str(output)}))


def _value(word: str) -> str:
    """Of an override, in lower case."""
    return word.partition("=")[2].strip("'\"").lower()


def in_company(jobs: Sequence[Job], wishes: Sequence[Wishes]) -> list[Job]:
    """The jobs, each with all that is wished of the costly work that it shares with others.

    A job leaves the cache untrimmed if a later one needs what it may have put there.
    """
    everything = joined(wishes)
    users = Counter(key for own in wishes for key in own)
    still_to_come = users.copy()
    accompanied = []
    for job, own in zip(jobs, wishes, strict=True):
        still_to_come -= Counter(own.keys())
        shared = {key: everything[key] for key in own if users[key] > 1}
        is_awaited = any(count < users[key] for key, count in still_to_come.items())
        accompanied.append(replace(job, wishes=shared, trims_cache=not is_awaited))
    return accompanied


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
