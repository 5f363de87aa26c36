"""The files that tell Ollama a model's chat template and sampling, from a GGUF file's keys."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.files import json_bytes
from stages.formats.gguf.go_template import go_template
from stages.targets.gguf_rope import Metadata

MODELFILE = "Modelfile"
HUB_FILES = ("template", "params")
# Ollama's name for each key under general.sampling.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


def modelfile(files: Sequence[str], metadata: Metadata, folder: str = ".") -> bytes:
    """The file for `ollama create`. `folder` is where the GGUF files lie, as seen from it."""
    lines = [f"FROM {folder}/{name}" for name in files]
    if template := go_template(metadata):
        lines.append(f'TEMPLATE """{template}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(metadata).items()]
    return "".join(f"{line}\n" for line in lines).encode()


def hub_files(metadata: Metadata) -> dict[str, bytes]:
    """The files for `ollama run hf.co/REPO`, which reads no Modelfile.

    There is no `system` file, since a default system prompt is a part of the template.
    """
    files = {}
    if template := go_template(metadata):
        files["template"] = template.encode()
    if parameters := _parameters(metadata):
        files["params"] = json_bytes(parameters)
    return files


def _parameters(metadata: Metadata) -> dict[str, float]:
    """The sampling parameters under Ollama's names, rounded since a file holds them in float32."""
    parameters = {}
    for key, name in _PARAMETERS.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float):
            parameters[name] = round(value, 6)
    return parameters
