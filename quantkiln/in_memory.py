"""Saves a model, a tokenizer and rows that are in memory, so that a run reads them as files."""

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
    """Saves what was passed until the block ends, and yields the keys that name the files.

    `config` is that of the job without those keys.
    """
    if model is None and tokenizer is not None:
        raise UserError(
            "tokenizer= goes with model=. A model that model.path names brings its own."
        )
    if Peers.from_environment().count > 1:
        raise UserError(
            "Several processes cannot share model= or data=. Save them, and name the files in keys."
        )
    if model is not None:
        _refuse_second_model(model, overrides)
    with writing(), Output(Path(config["output"]).expanduser()).room_for_inputs() as folder:
        keys: dict[str, object] = {}
        if data is not None:
            file = _save_rows(data, folder)
            other_texts = _texts_asked_for(overrides, config)
            keys["data.path"] = [*other_texts, file] if other_texts else file
        if model is not None:
            keys |= _save_model(model, tokenizer, folder)
        yield keys


def _refuse_second_model(model: Any, overrides: Mapping[str, object]) -> None:
    keys = ["model.path"]
    if _is_peft(model):
        keys.append("model.adapter")
    clashing = [key for key in keys if overrides.get(key)]
    refuse(f"model= and {key} both give the model. Leave one out." for key in clashing)


def _texts_asked_for(overrides: Mapping[str, object], config: Mapping[str, Any]) -> list[object]:
    """Returns the texts that the caller has named, with the key data.path or with a preset.

    A recipe's own texts give way, as they do to any key.
    """
    paths = overrides.get("data.path")
    if not paths and "data" in overrides:
        paths = (config.get("data") or {}).get("path")
    if isinstance(paths, list | tuple):
        return list(paths)
    return [paths] if paths else []


def _is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def _save_model(model: Any, tokenizer: Any, folder: Path) -> dict[str, Path]:
    """Saves the model, its adapter and the tokenizer, and returns the keys that name them."""
    for name, value in (("model", model), ("tokenizer", tokenizer)):
        if value is not None and not hasattr(value, "save_pretrained"):
            raise UserError(
                f"{name}= takes a loaded {name}, and not a {type(value).__name__}. "
                "Name files in model.path."
            )
    if not _is_peft(model) and getattr(model, "peft_config", None):
        raise UserError(
            "This model holds an adapter. "
            "Give the PeftModel around it, or name the adapter in model.adapter."
        )
    # Saving changes the config, and unloading changes the modules. So both happen to a copy.
    twin = _copy_sharing_tensors(model)
    keys = {"model.path": folder / "model"}
    if _is_peft(twin):
        keys["model.adapter"] = _save_adapter(twin, folder / "adapter")
        twin = twin.unload()
    _save_with_sampling(twin, folder / "model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "model")
    return keys


def _copy_sharing_tensors(model: Any) -> Any:
    tensors = [*model.parameters(), *model.buffers()]
    already_copied = {id(tensor): tensor for tensor in tensors}
    return copy.deepcopy(model, already_copied)


def _save_adapter(model: Any, folder: Path) -> Path:
    """Saves a PEFT model's one adapter, and returns the folder that PEFT has put it in."""
    status = model.get_model_status()
    if len(status.active_adapters) != 1 or status.enabled is not True or status.merged_adapters:
        raise UserError(
            "The PEFT model must have one active adapter, unmerged. Or give its merge_and_unload()."
        )
    (name,) = status.active_adapters
    _record_scales(model, name)
    model.save_pretrained(folder, selected_adapters=[name])
    return folder if name == "default" else folder / name


def _record_scales(model: Any, adapter: str) -> None:
    """Puts the scales that the adapter's layers have now into its config.

    `rescale_adapter_scale` changes them in the layers alone.
    """
    config = model.peft_config[adapter]
    alphas = {}
    for name, layer in model.get_base_model().named_modules():
        scales = getattr(layer, "scaling", None)
        if not isinstance(scales, dict) or adapter not in scales:
            continue
        rank = layer.r[adapter]
        divisor = math.sqrt(rank) if config.use_rslora else rank
        alpha = scales[adapter] * divisor
        if math.isclose(alpha, layer.lora_alpha[adapter]):
            continue
        target = name
        if parameter := getattr(layer, "parameter_name", None):  # of stacked experts
            target = f"{name.removesuffix('.base_layer')}.{parameter}"
        alphas[re.escape(target)] = alpha
    if alphas:
        config.alpha_pattern = alphas | config.alpha_pattern


def _save_with_sampling(model: Any, folder: Path) -> None:
    """Saves the model, and its generation config apart from it.

    transformers loads a temperature that comes without do_sample, but will not save one.
    """
    sampling = getattr(model, "generation_config", None)
    if sampling is None:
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
        table = data.with_format("arrow", data.format["columns"])[:]
        pyarrow.parquet.write_table(table, folder / "data.parquet")
        return folder / "data.parquet"
    iterates_over_no_rows = isinstance(data, str | Mapping) or hasattr(data, "columns")
    if iterates_over_no_rows or not isinstance(data, Collection | Dataset):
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
