"""The files by which Ollama learns a model's chat template and how it samples, from a GGUF file's keys."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.files import json_bytes
from stages.formats.gguf.go_template import go_template
from stages.targets.gguf_rope import Metadata

MODELFILE = "Modelfile"
HUB_FILES = ("template", "params")
_PARAMETERS = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty",
}  # fmt: skip


def modelfile(files: Sequence[str], metadata: Metadata, folder: str = ".") -> bytes:
    """For `ollama create`. `folder` is where the files lie, as seen from the Modelfile."""
    lines = [f"FROM {folder}/{name}" for name in files]
    if template := go_template(metadata):
        lines.append(f'TEMPLATE """{template}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(metadata).items()]
    return "".join(f"{line}\n" for line in lines).encode()


def hub_files(metadata: Metadata) -> dict[str, bytes]:
    """For `ollama run hf.co/REPO`, which reads no Modelfile. A default system text is a part of the template."""
    files = {}
    if template := go_template(metadata):
        files["template"] = template.encode()
    if parameters := _parameters(metadata):
        files["params"] = json_bytes(parameters)
    return files


def _parameters(metadata: Metadata) -> dict[str, float]:
    """Rounded, as a file holds them in float32."""
    given = {name: metadata.get(f"general.sampling.{key}") for key, name in _PARAMETERS.items()}
    return {
        name: round(value, 6) for name, value in given.items() if isinstance(value, int | float)
    }
