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

_PATHS = re.compile(
    r"\+*(output|recipe|.*\.(path|dir|cache_dir|reference|adapter|separator)|quant\.(imatrix|like))"
)
_PATH_START = re.compile(r"/|(\.\.?|~|[A-Za-z]:)[/\\]|\\\\")


def quoted(text: object) -> str:
    return QuotedString(str(text), Quote.single).with_quotes()


def typed(value: object) -> str:
    """As it would be typed in an override."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | os.PathLike):
        text = (
            value if isinstance(value, str) else escaped(os.fspath(value))
        )  # only text may interpolate
        is_plain = (
            text.isidentifier()
            and text.isascii()
            and text.lower() not in ("null", "true", "false", "inf", "nan")
        )
        return text if is_plain else quoted(text)
    if isinstance(value, Sequence):
        return f"[{','.join(map(typed, value))}]"
    if not isinstance(value, Real | None):
        raise UserError(
            f"A {type(value).__name__} is no value for a key. Give text, a number, a list or a mapping."
        )
    return "null" if value is None else str(value).lower()


def _paths(key: str, value: str, sweeping: bool) -> str:
    """Quoted for Hydra. Unless the whole is a path that exists, brackets make a list and commas a sweep."""
    if os.path.exists(os.path.expanduser(value)):
        return quoted(value if key == "recipe" else escaped(value))
    if key == "output":
        return quoted(value)
    if key.endswith(("data.path", "evaluate.path", "options.path")) and re.fullmatch(
        r"\[.*\]", value
    ):
        return re.sub(
            r"""[^\[\],'"]+|(['"]).*?\1""",
            lambda item: item[0] if item[1] else quoted(item[0].strip()),
            value,
        )
    return ",".join(map(quoted, value.split(",") if sweeping and "(" not in value[:7] else [value]))


def _meant_by(word: str) -> str:
    is_model = "/" in word or "\\" in word or os.path.isdir(word) or word.lower().endswith(".gguf")
    if is_model and not word.lower().endswith((".yaml", ".yml")):
        return f"A model is named with a recipe, as in: run recipe=gguf {shlex.quote(f'model.path={word}')}"
    return f"A recipe is named as recipe={word}"


def parse(words: Sequence[str], sweeping: bool = False) -> list[Override]:
    refuse(
        replacement(word, following)
        for word, following in pairwise([*words, ""])
        if word.startswith("-")
    )
    parser, overrides = OverridesParser.create(), []
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not word.startswith("~"):
            raise UserError(
                f"{word} is not KEY=VALUE. {_meant_by(word)}; quote a path with spaces."
            )
        is_path = _PATHS.fullmatch(key) or _PATH_START.match(value)
        if is_path and value not in ("", "null") and not value.startswith(("'", '"', "glob(")):
            word = f"{key}={_paths(key, value, sweeping)}"
        try:
            overrides.append(override := parser.parse_overrides([word])[0])
        except (HydraException, RecursionError) as error:
            raise UserError(
                f"Hydra cannot parse {word:.200}. "
                f"Quote the value twice: \"{key}='VALUE'\", or \"{key}=['A','B']\" for a list."
            ) from error
        if override.is_sweep_override() and not sweeping:
            raise UserError(
                f'{word} has several values. Add -m to sweep them, or write a list as "{key}=[{value}]".'
            )
    return overrides
