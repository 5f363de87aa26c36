"""Which files and config keys are published: only what a loader reads or a licence demands."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.files import read_json
from pipeline.manifest import Manifest
from stages.sources.companions import NOTICE, read_by_loaders

_WRITTEN_BY_A_RUN = re.compile(
    r"[^/]+\.(safetensors|gguf)|model\.safetensors\.index\.json"
    r"|(quantize|hf_quant)_config\.json"
    r"|kv_cache_scales\.json|recipe\.yaml|Modelfile"
)
# Keys whose text is read by a tokenizer, a processor or an engine, and that no config class of
# transformers declares.
_TEXT_KEYS = re.compile(
    r"chat_template|auto_map|(base_model_)?architectures?|quantization(_config)?"
    r"|(rope|rotary)_(scaling|parameters)"
    r"|added_tokens_decoder|response_schema|transformers_weights|stop_strings|prompts"
    r"|(query|document)_prefix"
    r"|modality_config|id2label|label2id|hybrid_override_pattern"
)
# These name one choice among several, so they hold words: no path, and no sentence.
_WORD_KEYS = re.compile(
    r"\w+_(class|type|side|version|dtype|act|activation|variant|format|mode|method|func|strategy"
    r"|lang|task|pool)"
    r"|d?type|model_input_names|errors|backend|language|cache_implementation|activation_function"
    r"|layer_types"
    r"|(default_prompt|similarity_fn|module_output)_name|attention_layers"
)
# A tokenizer's special tokens, such as eos_token, but no credential, such as hf_token.
_TOKEN_KEYS = re.compile(
    r"(?!(\w+_)?(hf|huggingface|hub|auth|api|access|wandb|gh|github)_token)\w+_tokens?"
)


@dataclass
class Allowed:
    """Picks what may be published of the output in `folder`."""

    folder: Path
    manifest: Manifest
    dropped: list[str] = field(default_factory=list)  # the keys that `keys` has left out

    def files(self) -> list[str]:
        """Lists the files that may be published.

        A stage of the user's, or an earlier release, may have put others into the output.
        """
        loaded = read_by_loaders(self.folder, self.manifest.files)
        allowed = []
        for name in self.manifest.files:
            if name in loaded or _WRITTEN_BY_A_RUN.fullmatch(name) or NOTICE.fullmatch(name):
                allowed.append(name)
        return allowed

    def keys(self, name: str, code: Collection[str]) -> dict[str, Any]:
        """Reads a config, and drops the text under keys that no loader knows.

        `code` names the model's own Python files. Any word in those counts as a known key.
        """
        settings = read_json(self.folder / name)
        declared: set[str] = set()
        for file in code:
            declared.update(re.findall(r"\w+", self._text(file)))
        declared.update(_declared(settings))
        return self._known(settings, declared, f"{name}: ")

    def _known(
        self, settings: Mapping[str, Any], declared: set[str], prefix: str
    ) -> dict[str, Any]:
        """Filters one section of a config. `prefix` has the file's name and the section's key.

        A number or a switch is always kept: it gives nothing away, and an engine may read any.
        """
        kept = {}
        for key, value in settings.items():
            is_read = key in declared or _is_read_undeclared(key, value, prefix)
            is_plain_key = re.fullmatch(r"\w+", key)
            is_section = isinstance(value, dict) and (key.endswith("_config") or not is_read)
            if is_section and is_plain_key and not _TEXT_KEYS.fullmatch(key):
                kept[key] = self._known(value, declared, f"{prefix}{key}.")
            elif is_read or (is_plain_key and not _texts(value)):
                kept[key] = value
            else:
                self.dropped.append(prefix + key)
        return kept

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", errors="replace")


def _is_read_undeclared(key: str, value: Any, prefix: str) -> bool:
    """Says whether loaders are known to read this key, though no config class declares it."""
    if _TEXT_KEYS.fullmatch(key):
        return True
    is_in_tokenizers_file = re.match("tokenizer|special|.*processor", prefix)
    if is_in_tokenizers_file and _TOKEN_KEYS.fullmatch(key):
        return True
    if _WORD_KEYS.fullmatch(key):
        return all(re.fullmatch(r"[\w.+-]*", text) for text in _texts(value))
    return False


def _texts(value: Any) -> list[str]:
    """Returns every string within a JSON value, keys too."""
    return re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(value))


def _declared(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yields the keys that transformers' config classes have for the model types in a config."""
    from transformers import CONFIG_MAPPING

    model_types = re.findall(r'"model_type": "([^"]+)"', json.dumps(settings))
    classes = [CONFIG_MAPPING[name] for name in model_types if name in CONFIG_MAPPING]
    inner_classes = []
    for config_class in classes:
        inner_classes += config_class.sub_configs.values()
    for config_class in (*classes, *inner_classes):
        if hasattr(config_class, "__dataclass_fields__"):
            yield from (member.name for member in fields(config_class))
        yield from getattr(config_class, "attribute_map", ())
