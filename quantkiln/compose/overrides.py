"""The command line's KEY=VALUE words, as people really type them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from pipeline.errors import UserError, refuse
from pipeline.recipe_file import escaped
from quantkiln.compose.old_flags import replacement

_PATH_KEY = re.compile(
    r"\+*(output|recipe|.*\.(path|dir|cache_dir|reference|adapter|separator)|quant\.(imatrix|like))"
)
_PATH_START = re.compile(r"/|(\.\.?|~|[A-Za-z]:)[/\\]|\\\\")
_LIST_KEYS = ("data.path", "evaluate.path", "options.path")  # these take several paths
# An item of a list: bare, or in quotes. The group is the quote.
_LIST_ITEM = re.compile(r"""[^\[\],'"]+|(['"]).*?\1""")
_KEYWORDS = ("null", "true", "false", "inf", "nan")  # Hydra does not read these as text


def quoted(text: object) -> str:
    return QuotedString(str(text), Quote.single).with_quotes()


def typed(value: object) -> str:
    """Writes a value as it would be typed in an override."""
    if isinstance(value, Mapping):
        items = [f"{key}:{typed(item)}" for key, item in value.items()]
        return "{" + ",".join(items) + "}"
    if isinstance(value, str):
        return _typed_text(value)
    if isinstance(value, os.PathLike):
        return _typed_text(escaped(os.fspath(value)))  # only text may interpolate
    if isinstance(value, Sequence):
        return f"[{','.join(map(typed, value))}]"
    if value is None:
        return "null"
    if not isinstance(value, Real):
        raise UserError(
            f"A {type(value).__name__} is no value for a key. "
            "Give text, a number, a list or a mapping."
        )
    return str(value).lower()


def _typed_text(text: str) -> str:
    is_plain = text.isidentifier() and text.isascii() and text.lower() not in _KEYWORDS
    return text if is_plain else quoted(text)


def _quoted_paths(key: str, value: str, sweeping: bool) -> str:
    """Quotes the paths in a value for Hydra.

    Unless the whole is a path that exists, brackets make a list, and commas make a sweep.
    """
    if os.path.exists(os.path.expanduser(value)):
        return quoted(value if key == "recipe" else escaped(value))
    if key == "output":
        return quoted(value)
    if key.endswith(_LIST_KEYS) and re.fullmatch(r"\[.*\]", value):
        return _LIST_ITEM.sub(_quoted_item, value)
    is_function_call = "(" in value[: len("choice(")]
    if sweeping and not is_function_call:
        return ",".join(quoted(path) for path in value.split(","))
    return quoted(value)


def _quoted_item(item: re.Match[str]) -> str:
    text, quote = item.group(0, 1)
    return text if quote else quoted(text.strip())


def _meant_by(word: str) -> str:
    """Guesses what a word without a key was meant to name, and says how to write that."""
    is_model = "/" in word or "\\" in word or os.path.isdir(word) or word.lower().endswith(".gguf")
    if is_model and not word.lower().endswith((".yaml", ".yml")):
        override = shlex.quote(f"model.path={word}")
        return f"A model is named with a recipe, as in: run recipe=gguf {override}"
    return f"A recipe is named as recipe={word}"


def parse(words: Sequence[str], sweeping: bool = False) -> list[Override]:
    """Parses KEY=VALUE words. Paths need no quotes, and only a sweep may have several values."""
    flag_problems = []
    for word, following in pairwise([*words, ""]):
        if word.startswith("-"):
            flag_problems.append(replacement(word, following))
    refuse(flag_problems)
    parser = OverridesParser.create()
    return [_parse_word(parser, word, sweeping) for word in words]


def _parse_word(parser: OverridesParser, word: str, sweeping: bool) -> Override:
    key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise UserError(f"{word} is not KEY=VALUE. {_meant_by(word)}; quote a path with spaces.")
    is_path = _PATH_KEY.fullmatch(key) or _PATH_START.match(value)
    is_ready_for_hydra = value in ("", "null") or value.startswith(("'", '"', "glob("))
    if is_path and not is_ready_for_hydra:
        word = f"{key}={_quoted_paths(key, value, sweeping)}"
    try:
        override = parser.parse_overrides([word])[0]
    except (HydraException, RecursionError) as error:
        raise UserError(
            f"Hydra cannot parse {word:.200}. "
            f"Quote the value twice: \"{key}='VALUE'\", or \"{key}=['A','B']\" for a list."
        ) from error
    if override.is_sweep_override() and not sweeping:
        raise UserError(
            f"{word} has several values. "
            f'Add -m to sweep them, or write a list as "{key}=[{value}]".'
        )
    return override
