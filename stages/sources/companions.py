"""The files that go with a model's weights into every output."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

TOKENIZER = (
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken",
    "chat_template*", "additional_chat_templates/*",
)  # fmt: skip
_OTHERS = ("*processor_config.json", "generation_config.json", "*.py")


def companions_in(folder: Path, patterns: Sequence[str] = (*TOKENIZER, *_OTHERS)) -> dict[str, Path]:
    """By their names within the folder."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {str(path.relative_to(folder)): path for path in sorted(paths)}
