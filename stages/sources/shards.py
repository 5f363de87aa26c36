"""A Hugging Face folder's weight files, chosen as transformers chooses them."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.text import leaves_its_folder
from stages.sources.weights import open_weights

SAFETENSORS = "model.safetensors"
_IN_ORDER = (
    SAFETENSORS,
    f"{SAFETENSORS}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What torch.compile, PEFT, DDP, FSDP and activation checkpointing put into names.
_WRAPPERS = re.compile(
    r"^(module\.|base_model\.model\.|_orig_mod\.)+|_(orig_mod|(fsdp|checkpoint)_wrapped_module)\."
)


def weight_sets(folder: Path) -> list[Path]:
    """Each whole file or index that the folder has. transformers loads the first."""
    named = read_json(folder / "config.json").get("transformers_weights")
    is_file = str(named).endswith(
        (".safetensors", ".json", ".bin")
    )  # or else it keeps transformers out
    names = [_inside(str(named), folder / "config.json")] if is_file else _IN_ORDER
    return [folder / name for name in names if (folder / name).exists()]


def weight_files(folder: Path) -> list[Path]:
    """The index, if there is one, and the files that count. Others may be left over from an earlier save."""
    first = weight_sets(folder)[:1]
    if not first or first[0].suffix != ".json":
        return first
    shards = [
        folder / _inside(name, first[0])
        for name in sorted(set(read_json(first[0])["weight_map"].values()))
    ]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(
            f"{first[0]} names {missing[0].name}, which is missing. Put that file beside it."
        )
    return [*first, *shards]


def _inside(name: str, listing: Path) -> str:
    if leaves_its_folder(name):
        raise UserError(
            f"{listing} names {name}, which is outside its folder. Restore the model's own file."
        )
    return name


def read_shards(folder: Path) -> dict[str, Entry]:
    first, *shards = weight_files(folder)
    listing, entries = read_json(first)["weight_map"] if shards else {}, {}
    for shard in shards or [first]:
        for name, entry in open_weights(shard).items():
            if name not in listing or folder / listing[name] == shard:
                entries[name] = entry
    plain = {_WRAPPERS.sub("", name): entry for name, entry in entries.items()}
    return plain if len(plain) == len(entries) else entries
