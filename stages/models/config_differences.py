"""Where a checkpoint's config departs from its source's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.text import any_path, is_anchored

# Settings that change nothing of what a model computes. Whether the head is tied to the embedding
# is among them: the tensors show that, and quantizing the head unties it.
_INERT = re.compile(
    r"dtype|version|_name_or_path|use_cache|(bos|eos|pad)_token_id|tie_word_embeddings|tied"
    r"|initializer|transformers_"
)


def setting_problems(config: Mapping[str, Any], source: Mapping[str, Any]) -> list[str]:
    """A sentence for each setting that matters and in which the two configs differ."""
    actual = dict(_flattened(config))
    expected = dict(_flattened(source))
    problems = []
    for name in expected | actual:
        if _public(actual.get(name)) == _public(expected.get(name)) or _INERT.search(name):
            continue
        if name not in actual and _holds_text(expected[name]):
            continue  # a package leaves out text that no loader reads
        problems.append(
            f"Its config gives the model's {name} as {actual.get(name)}, "
            f"and the source's as {expected.get(name)}."
        )
    return problems


def _holds_text(value: Any) -> bool:
    """Whether a value is a string, or has one within it."""
    return "'" in repr(value)


def _public(value: Any) -> Any:
    """The value as a package has it, which keeps only the last name of a local path."""
    if isinstance(value, str) and is_anchored(value):
        return any_path(value).name
    return value


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested settings, with its dotted name."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
