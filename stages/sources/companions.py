"""The files that go with a model's weights into every output.

Those are what a loader reads, or a licence demands.
"""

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
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "*.model", "*.tiktoken", "tekken.json", "chat_template*", "additional_chat_templates/*",
)  # fmt: skip
# The configs of a model that sees pictures.
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
IMATRIX = "imatrix.gguf"
WHOLE_MODELS = ("*.gguf",)  # these need no other file
WEIGHTS = (
    "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz", *WHOLE_MODELS, "*.onnx",
    "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.nemo", "*.distcp",
)  # fmt: skip
# These describe weights that the output does not have, or are written anew.
_DESCRIPTIONS = (
    "config.json", "*.index.json", "params.json", "quantkiln.json", "source_config.json",
    "quantize_config.json", "quant_config.json", "hf_quant_config.json", "adapter_config.json",
    "*.quantkiln.log", "kv_cache_scales.json", "recipe.yaml", "modelfile",
)  # fmt: skip
# Licences, and the notices that go with them.
NOTICE = re.compile(
    r"((model|third_party)_)?(licen[cs]e|notices?|copying|use_policy)"
    r"([-_.](apache|mit|model|code|weights|llama|deepseek|gemma|qwen))?(\.(txt|md|pdf))?",
    re.IGNORECASE,
)
CONFIGS = re.compile(
    r"(|source_|generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_|sentence_bert_)"
    r"config\.json"
    r"|config_sentence_transformers\.json|special_tokens_map\.json"
)
# What loaders read besides the configs.
_READ = re.compile(
    r"[^/]+\.(model(\.v\d+)?|tiktoken)"
    r"|(tokenizer|vocab|added_tokens|tekken|chat_template|modules)\.json"
    r"|(vocab|merges)\.txt|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
# The files in the subfolder of a sentence-transformers module, such as 1_Pooling or 2_Dense.
_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
# `from .SOURCE import MEMBERS`, where the source may be empty.
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w*) import ([\w, ]*)", re.MULTILINE)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name matches any of some shell patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def companions_in(folder: Path) -> dict[str, Path]:
    """Returns a model's companions, by their names within its folder.

    A card or a licence that is a link out of the folder could be anything, and is left out.
    """
    files = _files_in(folder)
    taken = set(read_by_loaders(folder, files))
    for name, path in files.items():
        is_paper = name == CARD or NOTICE.fullmatch(name)
        if is_paper and not is_linked_out(name, path):
            taken.add(name)
    return {name: path for name, path in files.items() if name in taken}


def others_in(folder: Path, companions: Collection[str]) -> list[str]:
    """Names the files that are neither companions nor weights, such as a training's logs."""
    return [name for name in _files_in(folder) if name not in companions]


def read_by_loaders(folder: Path, names: Collection[str]) -> list[str]:
    """Returns those of the named files that a loader reads.

    They are the tokenizer's, the configs, an embedding model's modules, and the model's own code.
    """
    modules = _modules(folder) if "modules.json" in names else {}
    module_files: set[str] = set()
    for subfolder in modules:
        module_files.update(f"{subfolder}/{name}" for name in _OF_A_MODULE)
    configs = [name for name in names if CONFIGS.fullmatch(name)]
    others = [name for name in names if _READ.fullmatch(name) or name in module_files]

    config_paths = [folder / name for name in {*configs, "config.json"}]
    classes = [*_auto_classes(config_paths), *modules.values()]
    code = _own_code(folder, names, classes)
    return list(dict.fromkeys([*configs, *others, *code]))


def _modules(folder: Path) -> dict[str, str]:
    """Returns the class of each module of a sentence-transformers model, by its folder."""
    with reading(folder / "modules.json", "Restore the model's own file."):
        listed = json.loads((folder / "modules.json").read_bytes())
        return {module["path"] or ".": str(module.get("type")) for module in listed}


def _auto_classes(configs: Iterable[Path]) -> Iterator[str]:
    """Yields the classes that the configs name in their auto_map, each as MODULE.CLASS."""
    for config in configs:
        if config.is_file() and b"auto_map" in config.read_bytes():
            auto_map_text = json.dumps(read_json(config).get("auto_map"))
            yield from re.findall(r'(\w+\.\w+)"', auto_map_text)


def _own_code(folder: Path, names: Collection[str], classes: Iterable[str]) -> list[str]:
    """Names the modules of the classes, all that they import, and the vocabularies they name."""
    files: list[str] = []
    modules = [name.partition(".")[0] for name in classes]
    for module in modules:  # the list grows as it is walked
        file = f"{module}.py"
        if file not in names or file in files:
            continue
        files.append(file)
        code = (folder / file).read_text("utf-8", errors="replace")
        for name in names:
            if f'"{name}"' in code and matches(name, TOKENIZER):
                files.append(name)
        for source, members in _RELATIVE_IMPORT.findall(code):
            modules += re.findall(r"\w+", source or members)  # `from . import a, b` names modules
    return files


def _files_in(folder: Path) -> dict[str, Path]:
    """Returns a folder's files by their names in it, but for hidden ones, weights and our own.

    A subfolder with weights is another checkpoint and is left out, unless it is a module of an
    embedding model.
    """
    modules_text = ""
    if (folder / "modules.json").is_file():
        modules_text = (folder / "modules.json").read_text("utf-8", "replace")

    files: dict[str, Path] = {}
    for place, subfolders, file_names in os.walk(folder):
        # os.walk goes on into what `subfolders` then holds.
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith((".", "__pycache__"))
        )
        names = [name for name in sorted(file_names) if not name.startswith(".")]
        relative = Path(place).relative_to(folder)
        is_module = f'"{relative.as_posix()}"' in modules_text
        if relative == Path():
            left_out = (*WEIGHTS, *_DESCRIPTIONS)
            names = [name for name in names if not matches(name.lower(), left_out)]
        elif not is_module and _is_checkpoint(names):
            subfolders.clear()
            continue
        for name in names:
            path = Path(place, name)
            if path.is_file():
                files[(relative / name).as_posix()] = path
    return files


def _is_checkpoint(file_names: Iterable[str]) -> bool:
    """Whether a folder with those files has weights, or is an output of ours."""
    return any(matches(name.lower(), (*WEIGHTS, "quantkiln.json")) for name in file_names)


def tokenizer_files(companions: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in companions.items() if matches(name, TOKENIZER)}


def is_linked_out(name: str, path: Path) -> bool:
    """Whether a companion is a link that leaves the model's folder.

    The links in the Hub's cache, which all lead to its blobs, do not count.
    """
    depth = name.count("/")
    folder = path.parents[depth].resolve()
    target = path.resolve()
    is_blob = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    return not (target.is_relative_to(folder) or is_blob)


def model_digest(files: Iterable[tuple[str, str]]) -> str:
    """Returns a digest that stands for a model, given the name and the digest of each file.

    Only weights and configs count.
    """
    counted = (*WEIGHTS, "config.json", "adapter_config.json")
    digests = {digest for name, digest in files if matches(name.lower(), counted)}
    return digest_of(sorted(digests))


def is_imatrix(name: str) -> bool:
    """Whether a file is llama.cpp's importance matrix.

    That lies beside a model's GGUF files, and holds no weights.
    """
    return Path(name).name == IMATRIX
