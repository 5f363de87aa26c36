"""What apps read of a model besides its weights: its name, origin and licence, how to sample, and how to pool."""

from __future__ import annotations

import json
import re

from pipeline.errors import UserError, reading, refuse
from pipeline.files import read_json
from stages.models.model import Model
from stages.models.provenance import Provenance
from stages.sources.cards import public_tags, public_value
from stages.targets.gguf_rope import Metadata

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_PHI = re.compile("phi-?3", re.IGNORECASE)
_POOLING = {"mean": 1, "cls": 2, "lasttoken": 3}


def description(done: Provenance) -> Metadata:
    """Under general: its licence, languages and tags, and the model on the Hub that it stems from."""
    card = done.card
    found: Metadata = {
        **{
            key.replace("_", "."): card.get(key)
            for key in ("license", "license_name", "license_link")
        },
        "languages": _as_list(card.get("language")),
        "tags": _as_list(card.get("tags")) + _as_list(card.get("pipeline_tag")),
    }
    if done.source:
        organization, _, name = done.source.rpartition("/")
        base = {
            "name": name,
            "organization": organization,
            "repo_url": f"https://huggingface.co/{done.source}",
        }
        found |= {
            "base_model.count": 1,
            **{f"base_model.0.{key}": value for key, value in base.items()},
        }
    return {f"general.{key}": value for key, value in found.items() if value}


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def named(metadata: Metadata, name: str | None, parameters: int, is_phi: bool) -> Metadata:
    """With the keys that follow from the model's name, in the same place whatever name it had before.

    llama.cpp tells by that name whether special tokens swallow the spaces beside them, as Phi-3's do.
    """
    import gguf

    _, _, basename, finetune, version, size = gguf.Metadata.get_model_id_components(
        name, parameters
    )
    if is_phi and not _PHI.search(name or ""):
        name = f"{name} (Phi-3)" if name else "Phi-3"
    elif name and not is_phi:
        name = _PHI.sub("Phi 3", name)
    size = size or gguf.model_weight_count_rounded_notation(parameters, 2)
    parts = {
        "name": name,
        "basename": basename,
        "finetune": finetune,
        "version": version,
        "size_label": size,
    }
    names = {f"general.{key}": value for key, value in parts.items()}
    first, *others = (item for item in metadata.items() if item[0] not in names)
    return dict([first, *(item for item in names.items() if item[1]), *others])


def is_named_phi(metadata: Metadata) -> bool:
    return bool(_PHI.search(str(metadata.get("general.name"))))


def without_private_text(metadata: Metadata) -> Metadata:
    """Of a file that another tool or an earlier release wrote. Its tags and links may hold paths."""
    public = {}
    for key, value in metadata.items():
        if key == "general.tags":
            value = public_tags(value)
        elif key.startswith("general.") and not key.startswith("general.sampling"):
            value = public_value(value) if isinstance(value, str | list) else value
        if value not in (None, []):
            public[key] = value
    return public


def sampling(model: Model) -> Metadata:
    own = read_json(file) if (file := model.companions.get("generation_config.json")) else {}
    given = {key: own[key] for key in _SAMPLING if own.get(key) is not None}
    refuse(
        f"{file} gives {key} as {value!r}. Make that a number."
        for key, value in given.items()
        if type(value) not in (int, float) or not abs(value) < 1e9
    )
    typed = {
        key: max(int(value), 0) if key == "top_k" else float(value) for key, value in given.items()
    }
    return {f"general.sampling.{_SAMPLING[key]}": value for key, value in typed.items()}


def pooling(model: Model) -> Metadata:
    """By the modules of sentence-transformers. llama.cpp scales a vector to length one by itself."""
    if not (file := model.companions.get("modules.json")):
        return {}
    with reading(file, "Restore the model's own file."):
        modules = {
            each["type"].rpartition(".")[2]: each["path"] for each in json.loads(file.read_bytes())
        }
        own = (
            read_json(model.companions[f"{modules['Pooling']}/config.json"])
            if "Pooling" in modules
            else {}
        )
    modes = [
        re.sub("^pooling_mode_|_tokens?$", "", key) for key, value in own.items() if value is True
    ]
    modes = (
        [own["pooling_mode"]]
        if "pooling_mode" in own
        else [each for each in modes if each != "include_prompt"]
    )
    unknown = [
        *modules.keys() - {"Transformer", "Pooling", "Normalize"},
        *(m for m in modes if m not in [*_POOLING]),
    ]
    if unknown or len(modes) > 1:
        raise UserError(
            f"GGUF cannot say how {file} makes its vectors, by {(unknown or modes)[-1]}. Use another export."
        )
    return {"pooling_type": _POOLING[modes[0]]} if modes else {}
