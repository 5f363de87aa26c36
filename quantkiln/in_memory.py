"""A model, a tokenizer and rows that are in memory. They are saved for the run, so it is that of their files."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, cause, refuse
from pipeline.peers import Peers

NO_TOKENIZER = "The model was given without tokenizer=, so the output has no tokenizer."


@contextmanager
def saved(
    model: Any, tokenizer: Any, data: Any, overrides: Mapping[str, object], near: Path
) -> Iterator[dict[str, object]]:
    """The keys that name the files. Those lie in the folder `near`, since /tmp is often small, or memory itself."""
    if model is None and tokenizer is not None:
        raise UserError("tokenizer= goes with model=. A model that model.path names brings its own.")
    if Peers.from_environment().count > 1:
        raise UserError("Several processes cannot share model= or data=. Save them, and name the files in keys.")
    taken = [] if model is None else ["model.path", *["model.adapter"] * _is_peft(model)]
    refuse(f"model= and {key} both give the model. Leave one out." for key in taken if overrides.get(key))
    near.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".quantkiln-", dir=near) as place:
        keys: dict[str, object] = {}
        if data is not None:
            file, others = _save_rows(data, Path(place)), overrides.get("data.path")
            keys["data.path"] = [*(others if isinstance(others, list | tuple) else [others]), file] if others else file
        yield keys if model is None else keys | _save_model(model, tokenizer, Path(place))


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
    twin = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
    keys = {"model.path": folder / "model"}
    if _is_peft(twin):
        status = twin.get_model_status()
        if len(status.active_adapters) != 1 or status.enabled is not True or status.merged_adapters:
            raise UserError("The PEFT model must have one active adapter, unmerged. Or give its merge_and_unload().")
        (name,) = status.active_adapters
        twin.save_pretrained(folder / "adapter", selected_adapters=[name])
        keys["model.adapter"] = folder / "adapter" / ("" if name == "default" else name)
        twin = twin.unload()
    twin.save_pretrained(folder / "model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "model")
    return keys


def _save_rows(data: Any, folder: Path) -> Path:
    import pyarrow.parquet
    from datasets import Dataset

    if isinstance(data, Dataset) and data.format["type"] != "custom":
        pyarrow.parquet.write_table(data.with_format("arrow", data.format["columns"])[:], folder / "data.parquet")
        return folder / "data.parquet"
    if isinstance(data, str | Mapping) or hasattr(data, "columns") or not isinstance(data, Collection | Dataset):
        raise UserError(
            f"data= takes a Dataset, or a list of texts or chats, and not a {type(data).__name__}. "
            "Give one split, column or list of rows, or name a file in data.path."
        )
    with (folder / "data.jsonl").open("w") as file:
        for number, row in enumerate(data):
            try:
                record = dict(row) if isinstance(row, Mapping) else {"text": row}
                print(json.dumps(record, default=lambda array: array.tolist()), file=file)
            except (AttributeError, TypeError) as error:
                raise UserError(f"data[{number}] is no text, chat or token ids: {cause(error)}.") from error
    return folder / "data.jsonl"
