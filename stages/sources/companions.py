"""The files that go with a model's weights into every output: all that are not known to be weights, or ours."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pipeline.errors import reading

TOKENIZER = (
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken",
    "tekken.json", "chat_template*", "additional_chat_templates/*",
)  # fmt: skip
IMATRIX = "imatrix.gguf"
WHOLE_MODELS = ("*.gguf",)  # these need no other file
WEIGHTS = (
    "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz", *WHOLE_MODELS, "*.onnx", "*.onnx_data", "*.h5",
    "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.nemo", "*.distcp",
)  # fmt: skip
# These describe weights that the output does not have, or are written anew.
_DESCRIPTIONS = (
    "config.json", "*.index.json", "params.json", "quantkiln.json", "source_config.json", "quantize_config.json",
    "quant_config.json", "hf_quant_config.json", "adapter_config.json", "*.quantkiln.log",
    "kv_cache_scales.json", "recipe.yaml", "modelfile",
)  # fmt: skip


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def companions_in(folder: Path) -> dict[str, Path]:
    """By their names within the folder.

    A subfolder with weights is another checkpoint and is left out, unless it is a module of an embedding model.
    """
    modules = (folder / "modules.json").read_text(errors="replace") if (folder / "modules.json").is_file() else ""
    found: dict[str, Path] = {}
    for place, folders, files in os.walk(folder):
        inner = Path(place).relative_to(folder)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        names = [name for name in sorted(files) if not name.startswith(".")]
        if inner == Path():
            names = [name for name in names if not matches(name.lower(), (*WEIGHTS, *_DESCRIPTIONS))]
        elif f'"{inner}"' not in modules and any(matches(name.lower(), (*WEIGHTS, "quantkiln.json")) for name in names):
            folders[:], names = [], []
        found |= {str(inner / name): Path(place, name) for name in names if Path(place, name).is_file()}
    return found


def tokenizer_files(companions: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in companions.items() if matches(name, TOKENIZER)}


def is_linked_out(name: str, path: Path) -> bool:
    """Whether a companion is a link that leaves its folder. Those of the Hub's cache all lead to its blobs."""
    folder, target = path.parents[name.count("/")].resolve(), path.resolve()
    is_blob = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    return not (target.is_relative_to(folder) or is_blob)


def card_metadata(card: Path | None) -> dict[str, Any]:
    """What stands at the top of a model card, all as text: the language "no" is Norwegian."""
    import yaml
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    with reading(card, "Correct the metadata at the top of the source's model card."):
        top = card and REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig"))
        found = (top and yaml.load(top[2], yaml.BaseLoader)) or {}
        return {key: value for key, value in found.items() if value not in ("", "null")}


def is_imatrix(name: str) -> bool:
    """llama.cpp's importance matrix lies beside a model's GGUF files, and holds no weights."""
    return Path(name).name == IMATRIX
