"""The metadata of a source's model card, as far as it holds for an output and may be published."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pipeline.errors import reading

CARD = "README.md"
_KEYS = ("license", "license_name", "license_link", "language", "pipeline_tag", "tags")
# Tags that tell how the source's weights are stored, or what it was made from.
_OF_THE_SOURCE = re.compile(
    r"base_model:.*|onnx|safetensors|pytorch|tf|tflite|jax|rust|coreml|openvino|tensorboard"
    r"|transformers(\.js)?|peft"
    r"|gguf|mlx|gptq|awq|fp8|bitsandbytes|compressed-tensors|modelopt|exl\d|\d+-?bit",
    re.IGNORECASE,
)
_LINK_OR_WORD = re.compile(r"https?://\S+|[^/\\]*")  # a word has no slash of either kind


def card_facts(card: Path) -> dict[str, Any]:
    """Returns what an output's card takes over from the top of its source's card.

    All values are read as text, since the language "no" is Norwegian, and not false.
    """
    import yaml
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    with reading(card, "Correct the metadata at the top of the source's model card."):
        block = REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig", errors="replace"))
        if not block:
            return {}
        metadata = dict(yaml.load(block[2], yaml.BaseLoader) or {})
    facts = {}
    for key in _KEYS:
        public_form = public_tags if key == "tags" else public_value
        value = public_form(metadata.get(key))
        if value and value != "null":
            facts[key] = value
    return facts


def public_value(value: Any) -> Any:
    """Returns what may be published of a value: a word, a link on the web, or a list of those.

    Anything that may be a path is left out.
    """
    if isinstance(value, list):
        single_items = [item for item in value if not isinstance(item, list)]
        return [item for item in single_items if public_value(item) is not None]
    if isinstance(value, dict):
        return None
    if isinstance(value, str) and not _LINK_OR_WORD.fullmatch(value):
        return None
    return value


def public_tags(tags: Any) -> list[str]:
    """Returns the tags that may be published, without those that hold for the source only."""
    if not isinstance(tags, list):
        tags = [tags]
    return [tag for tag in public_value(tags) if not _OF_THE_SOURCE.fullmatch(str(tag))]
