"""The names of published GGUF files, and of the model in them. llama.cpp and Ollama find a type by a file's name."""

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
    """Such as Q4_K_M. A tower has no mix, and goes by the type of its largest tensor."""
    tensors, metadata = open_gguf(file)
    if is_tower(file.name):
        return type_of(max(tensors.values(), key=lambda each: math.prod(each.shape)))
    return str(mix_label(metadata))


def mix_label(metadata: Metadata) -> str | None:
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(metadata.get("general.file_type", -1))


def published_names(files: Mapping[str, Path], name: str, label: str) -> dict[str, str]:
    """For the GGUF files among a run's, which are given by the names that the run gave them."""
    return {
        file: f"mmproj-{name}-{type_label(files[file])}.gguf"
        if is_tower(file)
        else f"{name}-{label}{file.removeprefix('model')}"
        for file in files
        if file.endswith(".gguf") and not is_imatrix(file)
    }


def is_tower(file: str) -> bool:
    return file.startswith("mmproj")


def with_names(command: str, names: Mapping[str, str]) -> str:
    """For the files under their published names."""
    return re.sub(
        r"(?<= )\./(\S+\.gguf)", lambda found: f"./{names.get(found[1], found[1])}", command
    )


def is_found_by(tag: str, file: str, models: Iterable[str]) -> bool:
    """Whether llama.cpp's -hf REPO:TAG can only take that one. It takes the first name that holds the tag."""
    return [
        name for name in models if re.search(rf"{re.escape(tag)}[.-]", name, re.IGNORECASE)
    ] == [file]


@dataclass(frozen=True)
class NewHeader:
    replaced: int  # the bytes of the old one
    content: bytes


def published_header(file: Path, name: str, parameters: int) -> NewHeader | None:
    """As a run with export.model_name=`name` writes it today, or None if the file has that one."""
    tensors, metadata = open_gguf(file)
    public = about.named(
        about.without_private_text(metadata), name, parameters, about.is_named_phi(metadata)
    )
    if public == metadata:
        return None
    container = gguf_container(public, tensors)
    tensor_bytes = container.size - len(container.header)
    return NewHeader(file.stat().st_size - tensor_bytes, container.header)
