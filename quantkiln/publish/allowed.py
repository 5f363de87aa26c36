"""The files and the config keys that are published: what a loader reads, or a licence demands, and nothing else."""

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
    r"[^/]+\.(safetensors|gguf)|model\.safetensors\.index\.json|(quantize|hf_quant)_config\.json"
    r"|kv_cache_scales\.json|recipe\.yaml|Modelfile"
)
# Keys whose text is read by a tokenizer, a processor or an engine, and that no config class of transformers declares.
_TEXT_KEYS = re.compile(
    r"chat_template|auto_map|(base_model_)?architectures?|quantization(_config)?|(rope|rotary)_(scaling|parameters)"
    r"|added_tokens_decoder|response_schema|transformers_weights|stop_strings|prompts|(query|document)_prefix"
    r"|modality_config|id2label|label2id|hybrid_override_pattern"
)
# These name one choice among several, so they hold words: no path, and no sentence.
_WORD_KEYS = re.compile(
    r"\w+_(class|type|side|version|dtype|act|activation|variant|format|mode|method|func|strategy|lang|task|pool)"
    r"|d?type|model_input_names|errors|backend|language|cache_implementation|activation_function|layer_types"
    r"|(default_prompt|similarity_fn|module_output)_name|attention_layers"
)
_TOKEN_KEYS = re.compile(
    r"(?!(\w+_)?(hf|huggingface|hub|auth|api|access|wandb|gh|github)_token)\w+_tokens?"
)


@dataclass
class Allowed:
    folder: Path
    manifest: Manifest
    dropped: list[str] = field(default_factory=list)  # keys

    def files(self) -> list[str]:
        """A stage of the user's, or an earlier release, may have put others into the output."""
        names = self.manifest.files
        read = read_by_loaders(self.folder, names)
        return [
            name
            for name in names
            if name in read or _WRITTEN_BY_A_RUN.fullmatch(name) or NOTICE.fullmatch(name)
        ]

    def keys(self, name: str, code: Collection[str]) -> dict[str, Any]:
        """A config without the text under keys that neither transformers nor the model's own `code` knows."""
        settings = read_json(self.folder / name)
        words = {word for each in code for word in re.findall(r"\w+", self._text(each))}
        return self._known(settings, words | set(_declared(settings)), f"{name}: ")

    def _known(
        self, settings: Mapping[str, Any], declared: set[str], prefix: str
    ) -> dict[str, Any]:
        """A number or a switch gives nothing away, and an engine may read any."""
        kept = {}
        for key, value in settings.items():
            is_token = re.match("tokenizer|special|.*processor", prefix) and _TOKEN_KEYS.fullmatch(
                key
            )
            is_word = _WORD_KEYS.fullmatch(key) and all(
                re.fullmatch(r"[\w.+-]*", each) for each in _texts(value)
            )
            is_read = key in declared or _TEXT_KEYS.fullmatch(key) or is_token or is_word
            is_section = isinstance(value, dict) and (key.endswith("_config") or not is_read)
            if is_section and re.fullmatch(r"\w+", key) and not _TEXT_KEYS.fullmatch(key):
                kept[key] = self._known(value, declared, f"{prefix}{key}.")
            elif is_read or (re.fullmatch(r"\w+", key) and not _texts(value)):
                kept[key] = value
            else:
                self.dropped.append(prefix + key)
        return kept

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", errors="replace")


def _texts(value: Any) -> list[str]:
    return re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(value))


def _declared(settings: Mapping[str, Any]) -> Iterator[str]:
    from transformers import CONFIG_MAPPING

    kinds = re.findall(r'"model_type": "([^"]+)"', json.dumps(settings))
    classes = [CONFIG_MAPPING[kind] for kind in kinds if kind in CONFIG_MAPPING]
    for each in (*classes, *(inner for outer in classes for inner in outer.sub_configs.values())):
        yield from (
            member.name
            for member in (fields(each) if hasattr(each, "__dataclass_fields__") else ())
        )
        yield from getattr(each, "attribute_map", ())
