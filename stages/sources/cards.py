"""What a source's model card says at its top, as far as that holds for an output and may be published."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pipeline.errors import reading

CARD = "README.md"
_KEYS = ("license", "license_name", "license_link", "language", "pipeline_tag", "tags")
# Tags that tell how the source's weights are stored, or what it was made from.
_OF_THE_SOURCE = re.compile(
    r"base_model:.*|onnx|safetensors|pytorch|tf|tflite|jax|rust|coreml|openvino|tensorboard|transformers(\.js)?|peft"
    r"|gguf|mlx|gptq|awq|fp8|bitsandbytes|compressed-tensors|modelopt|exl\d|\d+-?bit",
    re.IGNORECASE,
)


def card_facts(card: Path) -> dict[str, Any]:
    """All as text: the language "no" is Norwegian."""
    import yaml
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    with reading(card, "Correct the metadata at the top of the source's model card."):
        top = REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig", errors="replace"))
        given = dict((top and yaml.load(top[2], yaml.BaseLoader)) or {})
    facts = {
        key: public_tags(given.get(key)) if key == "tags" else public_value(given.get(key))
        for key in _KEYS
    }
    return {key: value for key, value in facts.items() if value and value != "null"}


def public_value(value: Any) -> Any:
    """A word, a link on the web, or a list of those. Anything that may be a path is left out."""
    if isinstance(value, list):
        return [
            item for item in value if not isinstance(item, list) and public_value(item) is not None
        ]
    if isinstance(value, str):
        return value if re.fullmatch(r"https?://\S+|[^/\\]*", value) else None
    return None if isinstance(value, dict) else value


def public_tags(tags: Any) -> list[str]:
    kept = public_value(tags if isinstance(tags, list) else [tags])
    return [tag for tag in kept if not _OF_THE_SOURCE.fullmatch(str(tag))]
