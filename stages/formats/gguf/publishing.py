"""The names of published GGUF files. llama.cpp, Ollama and the Hub all find a type in the file's name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from stages.formats.gguf.container import Metadata, open_gguf, type_of
from stages.sources.companions import is_imatrix

MODELFILE = "Modelfile"


def type_label(file: Path) -> str:
    """Such as Q4_K_M. A tower has no mix, and goes by the type of its largest tensor."""
    tensors, metadata = open_gguf(file)
    if is_tower(file.name):
        return type_of(max(tensors.values(), key=lambda each: math.prod(each.shape)))
    return str(mix_label(metadata))


def mix_label(metadata: Metadata) -> str | None:
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(metadata.get("general.file_type", -1))


def published_names(folder: Path, files: Iterable[str], name: str, label: str) -> dict[str, str]:
    """For the GGUF files among a run's."""
    return {
        file: f"mmproj-{name}-{type_label(folder / file)}.gguf"
        if is_tower(file)
        else f"{name}-{label}{file.removeprefix('model')}"
        for file in files
        if file.endswith(".gguf") and not is_imatrix(file)
    }


def is_tower(file: str) -> bool:
    return file.startswith("mmproj")


def with_names(text: str, names: Mapping[str, str], folder: str = ".") -> str:
    """A command or a Modelfile, for the files under their published names in `folder`."""
    return re.sub(r"(?<= )\./(\S+\.gguf)", lambda found: f"{folder}/{names.get(found[1], found[1])}", text)
