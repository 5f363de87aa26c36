"""The files that go with a model's weights into every output: what a loader reads, or a licence demands."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.digest import digest_of
from pipeline.errors import reading
from pipeline.files import read_json
from stages.sources.cards import CARD

TOKENIZER = (
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken",
    "tekken.json", "chat_template*", "additional_chat_templates/*",
)  # fmt: skip
PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
)  # of a model that sees pictures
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
NOTICE = re.compile(
    r"((model|third_party)_)?(licen[cs]e|notices?|copying|use_policy)"
    r"([-_.](apache|mit|model|code|weights|llama|deepseek|gemma|qwen))?(\.(txt|md|pdf))?",
    re.IGNORECASE,
)
CONFIGS = re.compile(
    r"(|source_|generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_|sentence_bert_)config\.json"
    r"|config_sentence_transformers\.json|special_tokens_map\.json"
)
_READ = re.compile(
    r"[^/]+\.(model(\.v\d+)?|tiktoken)|(tokenizer|vocab|added_tokens|tekken|chat_template|modules)\.json"
    r"|(vocab|merges)\.txt|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def companions_in(folder: Path) -> dict[str, Path]:
    """By their names within the folder. A card or a licence that is a link out of it could be anything."""
    files = _files_in(folder)
    papers = [name for name in files if name == CARD or NOTICE.fullmatch(name)]
    taken = {
        *read_by_loaders(folder, files),
        *(name for name in papers if not is_linked_out(name, files[name])),
    }
    return {name: path for name, path in files.items() if name in taken}


def others_in(folder: Path, companions: Collection[str]) -> list[str]:
    """The files that are neither among those nor weights, such as a training's logs."""
    return [name for name in _files_in(folder) if name not in companions]


def read_by_loaders(folder: Path, names: Collection[str]) -> list[str]:
    """Of those files: the tokenizer's, the configs, an embedding model's modules, and the model's own code."""
    modules = _modules(folder) if "modules.json" in names else {}
    module_files = {f"{inner}/{name}" for inner in modules for name in _OF_A_MODULE}
    configs = [name for name in names if CONFIGS.fullmatch(name)]
    others = [name for name in names if _READ.fullmatch(name) or name in module_files]
    classes = [
        *_auto_classes(folder / name for name in {*configs, "config.json"}),
        *modules.values(),
    ]
    return list(dict.fromkeys([*configs, *others, *_own_code(folder, names, classes)]))


def _modules(folder: Path) -> dict[str, str]:
    """Those of sentence-transformers: each one's folder and class."""
    with reading(folder / "modules.json", "Restore the model's own file."):
        listed = json.loads((folder / "modules.json").read_bytes())
        return {module["path"] or ".": str(module.get("type")) for module in listed}


def _auto_classes(configs: Iterable[Path]) -> Iterator[str]:
    """Those that the configs name in their auto_map, each as MODULE.CLASS."""
    for config in configs:
        if config.is_file() and b"auto_map" in config.read_bytes():
            yield from re.findall(r'(\w+\.\w+)"', json.dumps(read_json(config).get("auto_map")))


def _own_code(folder: Path, names: Collection[str], classes: Iterable[str]) -> list[str]:
    """The modules of those classes, all that they import, and the vocabularies that they name."""
    found: list[str] = []
    modules = [name.partition(".")[0] for name in classes]
    for module in modules:  # which grows
        if (file := f"{module}.py") in names and file not in found:
            code = (folder / file).read_text("utf-8", errors="replace")
            found += [
                file,
                *(name for name in names if f'"{name}"' in code and matches(name, TOKENIZER)),
            ]
            for source, members in re.findall(
                r"^\s*from \.(\w*) import ([\w, ]*)", code, re.MULTILINE
            ):
                modules += re.findall(r"\w+", source or members)
    return found


def _files_in(folder: Path) -> dict[str, Path]:
    """All that are not known to be weights, or ours.

    A subfolder with weights is another checkpoint and is left out, unless it is a module of an embedding model.
    """
    modules = (
        (folder / "modules.json").read_text("utf-8", "replace")
        if (folder / "modules.json").is_file()
        else ""
    )
    found: dict[str, Path] = {}
    for place, folders, files in os.walk(folder):
        inner = Path(place).relative_to(folder)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        names = [name for name in sorted(files) if not name.startswith(".")]
        is_module = f'"{inner.as_posix()}"' in modules
        if inner == Path():
            names = [
                name for name in names if not matches(name.lower(), (*WEIGHTS, *_DESCRIPTIONS))
            ]
        elif not is_module and any(
            matches(name.lower(), (*WEIGHTS, "quantkiln.json")) for name in names
        ):
            folders[:], names = [], []
        found |= {
            (inner / name).as_posix(): Path(place, name)
            for name in names
            if Path(place, name).is_file()
        }
    return found


def tokenizer_files(companions: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in companions.items() if matches(name, TOKENIZER)}


def is_linked_out(name: str, path: Path) -> bool:
    """Whether a companion is a link that leaves its folder. Those of the Hub's cache all lead to its blobs."""
    folder, target = path.parents[name.count("/")].resolve(), path.resolve()
    is_blob = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    return not (target.is_relative_to(folder) or is_blob)


def model_digest(files: Iterable[tuple[str, str]]) -> str:
    """Stands for a model, from the names and digests of its files. Only weights and configs count."""
    computing = (*WEIGHTS, "config.json", "adapter_config.json")
    return digest_of(sorted({digest for name, digest in files if matches(name.lower(), computing)}))


def is_imatrix(name: str) -> bool:
    """llama.cpp's importance matrix lies beside a model's GGUF files, and holds no weights."""
    return Path(name).name == IMATRIX
