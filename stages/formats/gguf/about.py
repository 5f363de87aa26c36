"""What apps read of a model besides its weights: its name, origin and licence, how to sample, and how to pool."""

from __future__ import annotations

import json
import re

from pipeline.errors import UserError, reading, refuse
from pipeline.files import read_json
from stages.formats.gguf.container import Metadata
from stages.models.model import Model
from stages.sources.companions import card_metadata

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_POOLING = {"mean": 1, "cls": 2, "lasttoken": 3}


def description(model: Model, source: str | None, name: str | None, parameters: int) -> Metadata:
    """Under general. `source` is a Hub id. A folder's name is not used, so that the bytes do not depend on it."""
    import gguf

    card, name = card_metadata(model.companions.get("README.md")), name or (source and source.rpartition("/")[2])
    _, _, basename, finetune, version, size = gguf.Metadata.get_model_id_components(name, parameters)
    lists = {key: [each] if isinstance(each, str) else each for key, each in card.items()}
    found: Metadata = {
        "name": name,
        "basename": basename,
        "finetune": finetune,
        "version": version,
        "size_label": size or gguf.model_weight_count_rounded_notation(parameters, 2),
        **{key.replace("_", "."): str(card.get(key, "")) for key in ("license", "license_name", "license_link")},
        "languages": [str(each) for each in lists.get("language", ())],
        "tags": [str(each) for key in ("tags", "pipeline_tag") for each in lists.get(key, ())],
    }
    if source:
        base = {"name": source.rpartition("/")[2], "organization": source.rpartition("/")[0]}
        base["repo_url"] = f"https://huggingface.co/{source}"
        found |= {"base_model.count": 1, **{f"base_model.0.{key}": value for key, value in base.items()}}
    return {f"general.{key}": value for key, value in found.items() if value}


def sampling(model: Model) -> Metadata:
    own = read_json(file) if (file := model.companions.get("generation_config.json")) else {}
    given = {key: own[key] for key in _SAMPLING if own.get(key) is not None}
    refuse(
        f"{file} gives {key} as {value!r}. Make that a number."
        for key, value in given.items()
        if type(value) not in (int, float) or not abs(value) < 1e9
    )
    typed = {key: max(int(value), 0) if key == "top_k" else float(value) for key, value in given.items()}
    return {f"general.sampling.{_SAMPLING[key]}": value for key, value in typed.items()}


def pooling(model: Model) -> Metadata:
    """By the modules of sentence-transformers. llama.cpp scales a vector to length one by itself."""
    if not (file := model.companions.get("modules.json")):
        return {}
    with reading(file, "Restore the model's own file."):
        modules = {each["type"].rpartition(".")[2]: each["path"] for each in json.loads(file.read_text())}
        own = read_json(model.companions[f"{modules['Pooling']}/config.json"]) if "Pooling" in modules else {}
    modes = [re.sub("^pooling_mode_|_tokens?$", "", key) for key, value in own.items() if value is True]
    modes = [own["pooling_mode"]] if "pooling_mode" in own else [each for each in modes if each != "include_prompt"]
    unknown = [*modules.keys() - {"Transformer", "Pooling", "Normalize"}, *(m for m in modes if m not in [*_POOLING])]
    if unknown or len(modes) > 1:
        raise UserError(
            f"GGUF cannot say how {file} makes its vectors, by {(unknown or modes)[-1]}. Use another export."
        )
    return {"pooling_type": _POOLING[modes[0]]} if modes else {}
