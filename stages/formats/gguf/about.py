"""What apps read of a model besides its weights: name, origin, licence, sampling and pooling."""

from __future__ import annotations

import json
import re
from typing import Any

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
_POOLING = {"mean": 1, "cls": 2, "lasttoken": 3}  # the values of GGUF's pooling_type
_KNOWN_MODULES = {"Transformer", "Pooling", "Normalize"}  # of sentence-transformers
_SAMPLING_LIMIT = 1e9  # what is below this fits a key of 32 bits


def description(provenance: Provenance) -> Metadata:
    """The keys for a model's licence, languages and tags, and for its base model on the Hub."""
    card = provenance.card
    keys: Metadata = {
        "license": card.get("license"),
        "license.name": card.get("license_name"),
        "license.link": card.get("license_link"),
        "languages": _as_list(card.get("language")),
        "tags": _as_list(card.get("tags")) + _as_list(card.get("pipeline_tag")),
    }
    if provenance.source:
        organization, _, name = provenance.source.rpartition("/")
        keys |= {
            "base_model.count": 1,
            "base_model.0.name": name,
            "base_model.0.organization": organization,
            "base_model.0.repo_url": f"https://huggingface.co/{provenance.source}",
        }
    return {f"general.{key}": value for key, value in keys.items() if value}


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def named(metadata: Metadata, name: str | None, parameters: int, is_phi: bool) -> Metadata:
    """Returns the metadata with the keys that follow from the model's name.

    They come right after the first key, general.architecture, whatever name the model had before.
    So renaming a finished file gives the same header as writing it under that name.
    """
    import gguf

    components = gguf.Metadata.get_model_id_components(name, parameters)
    _, _, basename, finetune, version, size = components
    name_keys = {
        "general.name": _name_for_llama_cpp(name, is_phi),
        "general.basename": basename,
        "general.finetune": finetune,
        "general.version": version,
        "general.size_label": size or gguf.model_weight_count_rounded_notation(parameters, 2),
    }
    first, *others = [(key, value) for key, value in metadata.items() if key not in name_keys]
    known = [(key, value) for key, value in name_keys.items() if value]
    return dict([first, *known, *others])


def _name_for_llama_cpp(name: str | None, is_phi: bool) -> str | None:
    """Makes a name say Phi-3 if, and only if, the model's tokens behave as that one's do.

    llama.cpp tells by the name whether special tokens swallow the spaces beside them.
    """
    if not name:
        return "Phi-3" if is_phi else name
    if not is_phi:
        return _PHI.sub("Phi 3", name)
    return name if _PHI.search(name) else f"{name} (Phi-3)"


def is_named_phi(metadata: Metadata) -> bool:
    return bool(_PHI.search(str(metadata.get("general.name"))))


def without_private_text(metadata: Metadata) -> Metadata:
    """Drops the tags and links that hold paths, as those of other tools or earlier releases may."""
    public = {}
    for key, value in metadata.items():
        describes_model = key.startswith("general.") and not key.startswith("general.sampling")
        if key == "general.tags":
            value = public_tags(value)
        elif describes_model and isinstance(value, str | list):
            value = public_value(value)
        if value not in (None, []):
            public[key] = value
    return public


def sampling(model: Model) -> Metadata:
    """The keys that say how to sample, from the model's generation_config.json."""
    file = model.companions.get("generation_config.json")
    generation = read_json(file) if file else {}
    keys: Metadata = {}
    problems = []
    for option, key in _SAMPLING.items():
        value = generation.get(option)
        if value is None:
            continue
        if type(value) not in (int, float) or not abs(value) < _SAMPLING_LIMIT:
            problems.append(f"{file} gives {option} as {value!r}. Make that a number.")
        elif option == "top_k":
            keys[f"general.sampling.{key}"] = max(int(value), 0)
        else:
            keys[f"general.sampling.{key}"] = float(value)
    refuse(problems)
    return keys


def pooling(model: Model) -> Metadata:
    """The key that says how an embedding model pools, from its modules of sentence-transformers.

    llama.cpp scales a vector to length one by itself.
    """
    file = model.companions.get("modules.json")
    if not file:
        return {}
    with reading(file, "Restore the model's own file."):
        folders = {}  # by the module's class
        for module in json.loads(file.read_bytes()):
            class_name = module["type"].rpartition(".")[2]
            folders[class_name] = module["path"]
        config = {}
        if "Pooling" in folders:
            config = read_json(model.companions[f"{folders['Pooling']}/config.json"])
    modes = _pooling_modes(config)
    unknown = sorted(folders.keys() - _KNOWN_MODULES)
    # A mode may itself be a list, which cannot be looked up in a dict.
    unknown += [mode for mode in modes if mode not in list(_POOLING)]
    if unknown or len(modes) > 1:
        culprit = unknown[-1] if unknown else modes[-1]
        raise UserError(
            f"GGUF cannot say how {file} makes its vectors, by {culprit}. Use another export."
        )
    return {"pooling_type": _POOLING[modes[0]]} if modes else {}


def _pooling_modes(config: dict[str, Any]) -> list[Any]:
    """The modes that a pooling config names, in one key or with a flag for each."""
    if "pooling_mode" in config:
        return [config["pooling_mode"]]
    flags = [key for key, value in config.items() if value is True]
    modes = [re.sub("^pooling_mode_|_tokens?$", "", flag) for flag in flags]
    return [mode for mode in modes if mode != "include_prompt"]
