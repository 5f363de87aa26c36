"""A model, a tokenizer and rows that are in memory. They are saved for the run, so it is that of their files."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, cause, refuse, writing
from pipeline.output import Output
from pipeline.peers import Peers

NO_TOKENIZER = "The model was given without tokenizer=, so the output has no tokenizer."


@contextmanager
def saved(
    model: Any,
    tokenizer: Any,
    data: Any,
    overrides: Mapping[str, object],
    config: Mapping[str, Any],
) -> Iterator[dict[str, object]]:
    """The keys that name the files. `config` is that of the job without them."""
    if model is None and tokenizer is not None:
        raise UserError(
            "tokenizer= goes with model=. A model that model.path names brings its own."
        )
    if Peers.from_environment().count > 1:
        raise UserError(
            "Several processes cannot share model= or data=. Save them, and name the files in keys."
        )
    taken = [] if model is None else ["model.path", *["model.adapter"] * _is_peft(model)]
    refuse(
        f"model= and {key} both give the model. Leave one out."
        for key in taken
        if overrides.get(key)
    )
    with writing(), Output(Path(config["output"]).expanduser()).room_for_inputs() as folder:
        keys: dict[str, object] = {}
        if data is not None:
            file, others = _save_rows(data, folder), _texts_asked_for(overrides, config)
            keys["data.path"] = [*others, file] if others else file
        yield keys if model is None else keys | _save_model(model, tokenizer, folder)


def _texts_asked_for(overrides: Mapping[str, object], config: Mapping[str, Any]) -> list[object]:
    """By the caller, with the key or with a preset. A recipe's own give way, as they do to any key."""
    paths = overrides.get("data.path") or (
        "data" in overrides and (config.get("data") or {}).get("path")
    )
    return list(paths) if isinstance(paths, list | tuple) else [paths] if paths else []


def _is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def _save_model(model: Any, tokenizer: Any, folder: Path) -> dict[str, Path]:
    for name, value in (("model", model), ("tokenizer", tokenizer)):
        if value is not None and not hasattr(value, "save_pretrained"):
            raise UserError(
                f"{name}= takes a loaded {name}, and not a {type(value).__name__}. Name files in model.path."
            )
    if not _is_peft(model) and getattr(model, "peft_config", None):
        raise UserError(
            "This model holds an adapter. Give the PeftModel around it, or name the adapter in model.adapter."
        )
    # Saving changes the config, and unloading the modules. So both happen to a copy that shares the tensors.
    twin = copy.deepcopy(
        model, {id(each): each for each in (*model.parameters(), *model.buffers())}
    )
    keys = {"model.path": folder / "model"}
    if _is_peft(twin):
        status = twin.get_model_status()
        if len(status.active_adapters) != 1 or status.enabled is not True or status.merged_adapters:
            raise UserError(
                "The PEFT model must have one active adapter, unmerged. Or give its merge_and_unload()."
            )
        (name,) = status.active_adapters
        _record_scales(twin, name)
        twin.save_pretrained(folder / "adapter", selected_adapters=[name])
        keys["model.adapter"] = folder / "adapter" / ("" if name == "default" else name)
        twin = twin.unload()
    _save_with_sampling(twin, folder / "model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "model")
    return keys


def _record_scales(model: Any, adapter: str) -> None:
    """Puts into the adapter's config the scales that its layers have now, which `rescale_adapter_scale` changes."""
    config, alphas = model.peft_config[adapter], {}
    for name, layer in model.get_base_model().named_modules():
        if isinstance(scales := getattr(layer, "scaling", None), dict) and adapter in scales:
            rank = layer.r[adapter]
            alpha = scales[adapter] * (math.sqrt(rank) if config.use_rslora else rank)
            if not math.isclose(alpha, layer.lora_alpha[adapter]):
                parameter = getattr(layer, "parameter_name", None)  # of stacked experts
                target = f"{name.removesuffix('.base_layer')}.{parameter}" if parameter else name
                alphas[re.escape(target)] = alpha
    if alphas:
        config.alpha_pattern = alphas | config.alpha_pattern


def _save_with_sampling(model: Any, folder: Path) -> None:
    """transformers loads a temperature that comes without do_sample, but will not save one."""
    if (sampling := getattr(model, "generation_config", None)) is None:
        model.save_pretrained(folder)
        return
    model.generation_config = type(sampling)()
    model.save_pretrained(folder)
    sampling.to_json_file(
        folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"]
    )


def _save_rows(data: Any, folder: Path) -> Path:
    import pyarrow.parquet
    from datasets import Dataset

    if isinstance(data, Dataset) and data.format["type"] != "custom":
        pyarrow.parquet.write_table(
            data.with_format("arrow", data.format["columns"])[:], folder / "data.parquet"
        )
        return folder / "data.parquet"
    if (
        isinstance(data, str | Mapping)
        or hasattr(data, "columns")
        or not isinstance(data, Collection | Dataset)
    ):
        raise UserError(
            f"data= takes a Dataset, or a list of texts or chats, and not a {type(data).__name__}. "
            "Give one split, column or list of rows, or name a file in data.path."
        )
    with (folder / "data.jsonl").open("w", encoding="utf-8", newline="\n") as file:
        for number, row in enumerate(data):
            try:
                record = dict(row) if isinstance(row, Mapping) else {"text": row}
                print(json.dumps(record, default=lambda array: array.tolist()), file=file)
            except (AttributeError, TypeError) as error:
                raise UserError(
                    f"data[{number}] is no text, chat or token ids: {cause(error)}."
                ) from error
    return folder / "data.jsonl"
