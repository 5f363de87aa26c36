"""The names of published GGUF files, and of the model in them.

llama.cpp and Ollama choose among a repository's files by a tag in their names, such as Q4_K_M.
That tag is the file's *mix*: one of llama-quantize's presets of block types.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from stages.formats.gguf import about
from stages.formats.gguf.container import gguf_container, open_gguf, type_of
from stages.sources.companions import is_imatrix
from stages.targets.gguf_rope import Metadata


def type_label(file: Path) -> str:
    """A file's mix, such as Q4_K_M. A tower has none, and goes by its largest tensor's type."""
    tensors, metadata = open_gguf(file)
    if is_tower(file.name):
        largest = max(tensors.values(), key=lambda entry: math.prod(entry.shape))
        return type_of(largest)
    return str(mix_label(metadata))


def mix_label(metadata: Metadata) -> str | None:
    """The name of the mix that a file's keys label it with, or None if that is not known."""
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(metadata.get("general.file_type", -1))


def published_names(files: Mapping[str, Path], name: str, label: str) -> dict[str, str]:
    """The name under which each of a run's GGUF files is published, by the run's name for it."""
    names = {}
    for file, path in files.items():
        if not file.endswith(".gguf") or is_imatrix(file):
            continue
        if is_tower(file):
            names[file] = f"mmproj-{name}-{type_label(path)}.gguf"
        else:
            # A run's file is model.gguf, or a part such as model-00001-of-00002.gguf.
            names[file] = f"{name}-{label}{file.removeprefix('model')}"
    return names


def is_tower(file: str) -> bool:
    return file.startswith("mmproj")


def with_names(command: str, names: Mapping[str, str]) -> str:
    """Rewrites a command for the files under their published names."""

    def renamed(match: re.Match[str]) -> str:
        file = match[1]
        return f"./{names.get(file, file)}"

    return re.sub(r"(?<= )\./(\S+\.gguf)", renamed, command)


def is_found_by(tag: str, file: str, models: Iterable[str]) -> bool:
    """Whether `file` is the only one of the models that llama.cpp's -hf REPO:TAG can take.

    It takes the first name that holds the tag.
    """
    pattern = re.compile(rf"{re.escape(tag)}[.-]", re.IGNORECASE)
    candidates = [name for name in models if pattern.search(name)]
    return candidates == [file]


@dataclass(frozen=True)
class NewHeader:
    """A header to put in the place of a file's own."""

    replaced: int  # the size of the old one, in bytes
    content: bytes


def published_header(file: Path, name: str, parameters: int) -> NewHeader | None:
    """The header that a run with export.model_name=`name` writes, or None if the file has it."""
    tensors, metadata = open_gguf(file)
    public = about.without_private_text(metadata)
    public = about.named(public, name, parameters, about.is_named_phi(metadata))
    if public == metadata:
        return None
    container = gguf_container(public, tensors)
    tensor_bytes = container.size - len(container.header)
    return NewHeader(file.stat().st_size - tensor_bytes, container.header)
