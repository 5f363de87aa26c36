"""Where a checkpoint's config departs from its source's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.text import any_path, is_anchored

# Settings that change nothing of what a model computes. The tie shows in the tensors: quantizing the head undoes it.
_INERT = re.compile(
    r"dtype|version|_name_or_path|use_cache|(bos|eos|pad)_token_id|tie_word_embeddings|tied|initializer|transformers_"
)


def setting_problems(config: Mapping[str, Any], source: Mapping[str, Any]) -> list[str]:
    own, expected = dict(_flattened(config)), dict(_flattened(source))
    return [
        f"Its config gives the model's {name} as {own.get(name)}, and the source's as {expected.get(name)}."
        for name in {**expected, **own}
        if _public(own.get(name)) != _public(expected.get(name)) and not _INERT.search(name)
        if name in own
        or "'" not in repr(expected[name])  # a package leaves out text that no loader reads
    ]


def _public(value: Any) -> Any:
    """Of a local path, a package keeps only the last name."""
    return any_path(value).name if isinstance(value, str) and is_anchored(value) else value


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from (
            _flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else [(f"{prefix}{key}", value)]
        )
