"""Expands sweeps into points, each with a folder of its own."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override

from pipeline.digest import digest_of
from pipeline.errors import UserError, choices
from pipeline.graph import Job
from pipeline.manifest import NAME
from pipeline.text import any_path
from pipeline.work import Wishes, joined
from quantkiln.compose.job import compose
from quantkiln.compose.library import GROUPS, Library
from quantkiln.compose.overrides import parse

POINT_LIMIT = 1000
_VALUE_CHARACTERS = 40  # of each value in a point's name
_NAME_CHARACTERS = 160
_SHORTENED_NAME_CHARACTERS = 150  # which leaves room for a digest


@dataclass(frozen=True)
class Point:
    """One run of a sweep: the name of its folder, and its job or the reason why it has none."""

    name: str
    job: Job | UserError


def points(overrides: Sequence[Override]) -> list[Point]:
    """Expands the command line's sweep and, within each of its points, the recipe's own sweep."""
    jobs = list(_named_jobs(overrides))
    distinct_names = {name for name, _ in jobs}
    spellings = Counter(name.lower() for name in distinct_names)
    return [_point(name, job, has_twin=spellings[name.lower()] > 1) for name, job in jobs]


def _point(name: str, job: Job | UserError, has_twin: bool) -> Point:
    """Gives the job a folder of its own within the sweep's output.

    A twin's name differs only in its case. On a Mac and on Windows, the two would be one folder.
    """
    if isinstance(job, UserError):
        return Point(name, job)
    folder = f"{name}-{digest_of(name)[:6]}" if has_twin else name
    output = Path(str(job.config["output"])) / folder
    return Point(folder, replace(job, config=job.config | {"output": str(output)}))


def _named_jobs(overrides: Sequence[Override]) -> Iterator[tuple[str, Job | UserError]]:
    """Yields each point's job, under a name made of what varies. All still have one output."""
    outer = _combinations(overrides)
    outer_values: set[str] = set()
    for _, varied in outer:
        outer_values.update(map(_value, varied))

    for fixed, varied in outer:
        try:
            composed = compose(fixed, is_point=True)
        except UserError as error:
            yield _name(varied), error
            continue

        # The recipe declares a sweep of some keys. The command line pins those that it sets itself.
        recipes_sweep = parse(composed.sweep, sweeping=True)
        declared = {override.key_or_group: override for override in recipes_sweep}
        typed_keys = {override.key_or_group for override in fixed}
        pinned = _lines(override for override in fixed if override.key_or_group in declared)
        still_swept = [override for key, override in declared.items() if key not in typed_keys]

        known_values = outer_values | set(map(_value, pinned))
        for override in declared.values():
            known_values.update(map(_value, _words(override)))
        _refuse_unknown_values(composed.only, known_values)

        for inner, inner_varied in _combinations(still_swept, len(outer)):
            # If nothing varies, the point is named as it would be in the recipe's sweep, so that
            # it can join that sweep's others.
            words_if_single = [*pinned, *_lines(inner)] or _naming_words(fixed, composed.job)
            name = _name([*varied, *inner_varied] or words_if_single)
            from_only = _keys_for([*varied, *pinned, *inner_varied], composed.only, typed_keys)
            further = [*inner, *from_only]
            if further:
                yield name, _job_or_error([*fixed, *further])
            else:
                yield name, composed.job


def _job_or_error(overrides: Sequence[Override]) -> Job | UserError:
    try:
        return compose(overrides, is_point=True).job
    except UserError as error:
        return error


def _lines(overrides: Iterable[Override]) -> list[str]:
    return [str(override.input_line) for override in overrides]


def _naming_words(overrides: Sequence[Override], job: Job) -> list[str]:
    """Picks the words that name the point of a sweep in which nothing varies.

    Those are the keys that name the points already in its folder, or else the scheme's keys.
    """
    folder = Path(str(job.config["output"])).expanduser()
    siblings = [manifest.parent.name for manifest in folder.glob(f"*/{NAME}")]
    as_siblings = []
    of_the_scheme = []
    for override in overrides:
        key = override.key_or_group
        word = str(override.input_line)
        if any(re.search(rf"(^|_){re.escape(key)}-", name) for name in siblings):
            as_siblings.append(word)
        if key.startswith(("quant.", "budget.")):
            of_the_scheme.append(word)
    return as_siblings or of_the_scheme


def _refuse_unknown_values(only: Iterable[str], known: set[str]) -> None:
    for value in only:
        if value.lower() not in known:
            raise UserError(f"only.{value} is no value of this sweep. {choices(value, known)}")


def _keys_for(
    words: Sequence[str], only: Mapping[str, list[str]], typed_keys: set[str]
) -> list[Override]:
    """Returns the overrides that `only` gives to the point with these words.

    What a recipe's own `only` sets gives way to the same key on the command line.
    """
    values = set(map(_value, words))
    overrides = []
    for value, keys in only.items():
        if value.lower() not in values:
            continue
        for override in parse(keys):
            full_key = f"only.{value}.{override.key_or_group}."
            is_from_recipe = not any(full_key.startswith(f"{key}.") for key in typed_keys)
            gives_way = is_from_recipe and override.key_or_group in typed_keys
            if not gives_way:
                overrides.append(override)
    return overrides


def _value(word: str) -> str:
    """Returns the value of a KEY=VALUE word, in lower case and without quotes."""
    return word.partition("=")[2].strip("'\"").lower()


def in_company(jobs: Sequence[Job], wishes: Sequence[Wishes]) -> list[Job]:
    """Gives each job all that is wished of the costly work that it shares with others.

    A job leaves the cache untrimmed if a later one needs what it may have put there.
    """
    everything = joined(wishes)
    users: Counter[str] = Counter()  # how many jobs have each work
    for job_wishes in wishes:
        users.update(job_wishes.keys())
    still_to_come = users.copy()
    accompanied = []
    for job, job_wishes in zip(jobs, wishes, strict=True):
        still_to_come -= Counter(job_wishes.keys())
        shared = {key: everything[key] for key in job_wishes if users[key] > 1}
        is_awaited = any(count < users[key] for key, count in still_to_come.items())
        accompanied.append(replace(job, wishes=shared, trims_cache=not is_awaited))
    return accompanied


def _combinations(
    overrides: Sequence[Override], repeats: int = 1
) -> list[tuple[list[Override], list[str]]]:
    """Returns for each point all its overrides, and the words among them that vary.

    `repeats` is the number of points of the sweep around this one, which counts for the limit.
    """
    alternatives = [_words(override) for override in overrides]
    if repeats * math.prod(map(len, alternatives)) > POINT_LIMIT:
        raise UserError(
            f"The sweep has more than the limit of {POINT_LIMIT} points. Split it into several."
        )
    parsed = {}
    for words in alternatives:
        for word in words:
            parsed[word] = parse([word])[0]
    is_swept = [override.is_sweep_override() for override in overrides]
    combinations = []
    for chosen in product(*alternatives):
        point_overrides = [parsed[word] for word in chosen]
        varied = list(compress(chosen, is_swept))
        combinations.append((point_overrides, varied))
    return combinations


def _words(override: Override) -> list[str]:
    """Returns one KEY=VALUE word for each value of the override."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    key = override.get_key_element()
    value = override.value()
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
    return [f"{key}={single}" for single in dict.fromkeys(values)]


def _name(words: Sequence[str]) -> str:
    """Makes a folder's name that is readable, and that neither Hydra nor a shell stumbles over."""
    name = "_".join(map(_name_part, words)) or "run"
    if len(name) <= _NAME_CHARACTERS:
        return name
    return f"{name[:_SHORTENED_NAME_CHARACTERS]}-{digest_of(name)[:8]}"


def _name_part(word: str) -> str:
    """Turns KEY=VALUE into KEY-VALUE. A value that had to be simplified gets a digest."""
    key, _, value = word.partition("=")
    value = value.strip("'\"")
    simple_key = re.sub(r"[^A-Za-z0-9._]", "", key)
    simple_value = re.sub(r"[^A-Za-z0-9._-]+", "-", any_path(value).name).strip("-")
    simple_value = simple_value[:_VALUE_CHARACTERS].rstrip(".")  # Windows drops a last dot
    part = f"{simple_key}-{simple_value}"
    if simple_value != value:
        part += f"-{digest_of(value)[:6]}"
    return part
