"""The files and the config keys that are published: what a loader reads, or a licence demands, and nothing else."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.errors import reading
from pipeline.files import read_json
from pipeline.manifest import Manifest

NOTICE = re.compile(
    r"((model|third_party)_)?(licen[cs]e|notices?|copying|use_policy)"
    r"([-_.](apache|mit|model|code|weights|llama|deepseek|gemma|qwen))?(\.(txt|md|pdf))?",
    re.I,
)
CONFIGS = re.compile(
    r"(|source_|generation_|tokenizer_|(video_)?(pre)?processor_|sentence_bert_)config\.json"
    r"|config_sentence_transformers\.json|special_tokens_map\.json"
)
_FILES = re.compile(
    r"[^/]+\.(safetensors|gguf|model(\.v\d+)?|tiktoken)|model\.safetensors\.index\.json|(quantize|hf_quant)_config\.json"
    r"|(tokenizer|vocab|added_tokens|tekken|chat_template|modules|kv_cache_scales)\.json|(vocab|merges)\.txt"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja|recipe\.yaml|Modelfile"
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
_TOKEN_KEYS = re.compile(r"(?!(\w+_)?(hf|huggingface|hub|auth|api|access|wandb|gh|github)_token)\w+_tokens?")


@dataclass
class Allowed:
    folder: Path
    manifest: Manifest
    dropped: list[str] = field(default_factory=list)  # keys

    def files(self) -> list[str]:
        """The model's own code is what its configs name, and what that imports."""
        modules, names = self._modules(), self.manifest.files
        found = [
            name
            for name in names
            for inner, _, leaf in [name.rpartition("/")]
            if any(pattern.fullmatch(name) for pattern in (_FILES, CONFIGS, NOTICE))
            or (inner in modules and leaf in ("config.json", "model.safetensors", "pytorch_model.bin"))
        ]
        maps = [read_json(self.folder / name).get("auto_map") for name in found if CONFIGS.fullmatch(name)]
        code = re.findall(r"(\w+)\.\w+\"", json.dumps(maps)) + [each.partition(".")[0] for each in modules.values()]
        for module in code:  # which grows
            if (name := f"{module}.py") in names and name not in found:
                found.append(name)
                imports = re.findall(r"^\s*from \.(\w*) import ([\w, ]*)", self._text(name), re.MULTILINE)
                code += [each for source, members in imports for each in re.findall(r"\w+", source or members)]
        return found

    def keys(self, name: str, code: Collection[str]) -> dict[str, Any]:
        """A config without the text under keys that neither transformers nor the model's own `code` knows."""
        settings = read_json(self.folder / name)
        words = {word for each in code for word in re.findall(r"\w+", self._text(each))}
        return self._known(settings, words | set(_declared(settings)), f"{name}: ")

    def _known(self, settings: Mapping[str, Any], declared: set[str], prefix: str) -> dict[str, Any]:
        """A number or a switch gives nothing away, and an engine may read any."""
        kept = {}
        for key, value in settings.items():
            is_token = re.match("tokenizer|special|.*processor", prefix) and _TOKEN_KEYS.fullmatch(key)
            is_word = _WORD_KEYS.fullmatch(key) and all(re.fullmatch(r"[\w.+-]*", each) for each in _texts(value))
            is_read = key in declared or _TEXT_KEYS.fullmatch(key) or is_token or is_word
            is_section = isinstance(value, dict) and (key.endswith("_config") or not is_read)
            if is_section and re.fullmatch(r"\w+", key) and not _TEXT_KEYS.fullmatch(key):
                kept[key] = self._known(value, declared, f"{prefix}{key}.")
            elif is_read or (re.fullmatch(r"\w+", key) and not _texts(value)):
                kept[key] = value
            else:
                self.dropped.append(prefix + key)
        return kept

    def _modules(self) -> dict[str, str]:
        """Those of sentence-transformers: each one's folder and class."""
        with reading(self.folder / "modules.json", "Restore the model's own file."):
            listed = json.loads(self._text("modules.json")) if "modules.json" in self.manifest.files else []
            return {each["path"] or ".": str(each.get("type")) for each in listed}

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text(errors="replace")


def _texts(value: Any) -> list[str]:
    return re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(value))


def _declared(settings: Mapping[str, Any]) -> Iterator[str]:
    from transformers import CONFIG_MAPPING

    kinds = re.findall(r'"model_type": "([^"]+)"', json.dumps(settings))
    classes = [CONFIG_MAPPING[kind] for kind in kinds if kind in CONFIG_MAPPING]
    for each in (*classes, *(inner for outer in classes for inner in outer.sub_configs.values())):
        yield from (member.name for member in (fields(each) if hasattr(each, "__dataclass_fields__") else ()))
        yield from getattr(each, "attribute_map", ())
