"""Expands sweeps into points, each with a folder of its own."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override

from pipeline.digest import digest_of
from pipeline.errors import UserError, choices
from pipeline.graph import Job
from pipeline.manifest import NAME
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
    outer = _combinations(overrides)
    swept_values = {_value(word) for _, varied in outer for word in varied}
    for fixed, varied in outer:
        try:
            composed = compose(fixed, is_point=True)
        except UserError as error:
            found.append(Point(_name(varied), error))
            continue
        declared = {
            override.key_or_group: override for override in parse(composed.sweep, sweeping=True)
        }
        typed = {override.key_or_group for override in fixed}
        pinned = [
            str(override.input_line) for override in fixed if override.key_or_group in declared
        ]
        known = [*pinned, *(word for override in declared.values() for word in _words(override))]
        _refuse_unknown_values(composed.only, swept_values | set(map(_value, known)))
        still_swept = [override for key, override in declared.items() if key not in typed]
        for more, more_varied in _combinations(still_swept, len(outer)):
            # A single point is named as it would be in the recipe's sweep, so that it can join that sweep's others.
            single = [*pinned, *(str(override.input_line) for override in more)] or _naming_words(
                fixed, composed.job
            )
            name = _name([*varied, *more_varied] or single)
            its_own = _keys_for([*varied, *pinned, *more_varied], composed.only, typed)
            found.append(_point(name, composed.job, fixed, [*more, *its_own]))
    return _distinct_in_any_case(found)


def _naming_words(overrides: Sequence[Override], job: Job) -> list[str]:
    """For a sweep in which nothing varies: the keys that name the points in its folder, or else the scheme's."""
    siblings = [
        path.parent.name for path in Path(str(job.config["output"])).expanduser().glob(f"*/{NAME}")
    ]
    as_siblings, of_the_scheme = [], []
    for override in overrides:
        key, word = override.key_or_group, str(override.input_line)
        if any(re.search(rf"(^|_){re.escape(key)}-", name) for name in siblings):
            as_siblings.append(word)
        if key.startswith(("quant.", "budget.")):
            of_the_scheme.append(word)
    return as_siblings or of_the_scheme


def _distinct_in_any_case(found: Sequence[Point]) -> list[Point]:
    """On a Mac and on Windows, names that differ only in their case are one folder."""
    spellings = Counter(name.lower() for name in {point.name for point in found})
    distinct = []
    for point in found:
        if spellings[point.name.lower()] > 1 and isinstance(point.job, Job):
            suffix = f"-{digest_of(point.name)[:6]}"
            config = point.job.config | {"output": point.job.config["output"] + suffix}
            point = Point(point.name + suffix, replace(point.job, config=config))
        distinct.append(point)
    return distinct


def _refuse_unknown_values(only: Iterable[str], known: set[str]) -> None:
    for value in only:
        if value.lower() not in known:
            raise UserError(f"only.{value} is no value of this sweep. {choices(value, known)}")


def _keys_for(
    words: Sequence[str], only: Mapping[str, list[str]], typed: set[str]
) -> list[Override]:
    """What `only` gives the point with those overrides. A recipe's own yields to a key on the command line."""
    values = set(map(_value, words))
    overrides = []
    for value, keys in only.items():
        for override in parse(keys) if value.lower() in values else ():
            is_from_recipe = not any(
                f"only.{value}.{override.key_or_group}.".startswith(f"{key}.") for key in typed
            )
            if not (is_from_recipe and override.key_or_group in typed):
                overrides.append(override)
    return overrides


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


def _combinations(
    overrides: Sequence[Override], others: int = 1
) -> list[tuple[list[Override], list[str]]]:
    """For each point: all its overrides, and the words among them that vary."""
    choices = [_words(each) for each in overrides]
    if others * math.prod(map(len, choices)) > POINT_LIMIT:
        raise UserError(
            f"The sweep has more than the limit of {POINT_LIMIT} points. Split it into several."
        )
    parsed = {word: parse([word])[0] for words in choices for word in words}
    swept = [each.is_sweep_override() for each in overrides]
    return [
        ([parsed[word] for word in words], list(compress(words, swept)))
        for words in product(*choices)
    ]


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
        raise UserError(
            f"{override.input_line} gives no values to sweep. List them, as in {key}=A,B."
        )
    return [f"{key}={each}" for each in dict.fromkeys(values)]


def _name(words: Sequence[str]) -> str:
    """Readable, and free of what Hydra or a shell would stumble over. What had to be simplified gets a digest."""
    parts = []
    for word in words:
        key, _, value = word.partition("=")
        value = value.strip("'\"")
        last_name = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
        simple = (
            re.sub(r"[^A-Za-z0-9._-]+", "-", last_name).strip("-")[:40].rstrip(".")
        )  # Windows drops a last dot
        parts.append(
            f"{re.sub(r'[^A-Za-z0-9._]', '', key)}-{simple}"
            + ("" if simple == value else f"-{digest_of(value)[:6]}")
        )
    name = "_".join(parts) or "run"
    return name if len(name) <= 160 else f"{name[:150]}-{digest_of(name)[:8]}"
