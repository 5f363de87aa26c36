"""The command line's KEY=VALUE words, as people really type them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from pipeline.errors import UserError, refuse
from quantkiln.compose.old_flags import replacement

_PATHS = re.compile(r"\+*(output|recipe|.*\.(path|dir|cache_dir|reference|separator))")


def quoted(text: object) -> str:
    return QuotedString(str(text), Quote.single).with_quotes()


def parse(words: Sequence[str], sweeping: bool = False) -> list[Override]:
    refuse(
        replacement(word, following)
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if word.startswith("-")
    )
    parser, overrides = OverridesParser.create(), []
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not word.startswith("~"):
            raise UserError(f"{word} is not KEY=VALUE. A recipe is named as recipe={word}; quote a path with spaces.")
        if (
            _PATHS.fullmatch(key)
            and value not in ("", "null")
            and value[0] not in "'\""
            and not value.startswith("glob(")
        ):
            several = sweeping and key != "output" and "(" not in value[:7] and not Path(value).expanduser().exists()
            word = f"{key}={','.join(map(quoted, value.split(',') if several else [value]))}"
        try:
            overrides.append(override := parser.parse_overrides([word])[0])
        except (HydraException, RecursionError) as error:
            raise UserError(
                f"Hydra cannot parse {word:.200}. "
                f"Quote the value twice: \"{key}='VALUE'\", or \"{key}=['A','B']\" for a list."
            ) from error
        if override.is_sweep_override() and not sweeping:
            raise UserError(f'{word} has several values. Add -m to sweep them, or write a list as "{key}=[{value}]".')
    return overrides
