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
    """Returns each whole file or index that the folder has. transformers loads the first."""
    config = folder / "config.json"
    named = str(read_json(config).get("transformers_weights"))
    # quantkiln writes a value that names no file into some outputs, to make transformers refuse
    # them. Such a value is ignored here.
    names_a_file = named.endswith((".safetensors", ".json", ".bin"))
    names = [_inside(named, config)] if names_a_file else _IN_ORDER
    return [folder / name for name in names if (folder / name).exists()]


def weight_files(folder: Path) -> list[Path]:
    """Returns the one file of weights that counts, or an index and then its shards.

    Any other files may be left over from an earlier save.
    """
    candidates = weight_sets(folder)
    if not candidates:
        return []
    if candidates[0].suffix != ".json":
        return [candidates[0]]
    index = candidates[0]
    names = sorted(set(read_json(index)["weight_map"].values()))
    shards = [folder / _inside(name, index) for name in names]
    for shard in shards:
        if not shard.is_file():
            raise UserError(
                f"{index} names {shard.name}, which is missing. Put that file beside it."
            )
    return [index, *shards]


def _inside(name: str, listing: Path) -> str:
    """Returns a name that the file `listing` gives, unless it leads out of the folder."""
    if leaves_its_folder(name):
        raise UserError(
            f"{listing} names {name}, which is outside its folder. Restore the model's own file."
        )
    return name


def read_shards(folder: Path) -> dict[str, Entry]:
    """Opens a folder's weights lazily, and takes the wrappers of training out of their names."""
    first, *shards = weight_files(folder)
    if shards:
        shard_names = read_json(first)["weight_map"]  # by tensor
    else:
        shards = [first]
        shard_names = {}

    entries = {}
    for shard in shards:
        for name, entry in open_weights(shard).items():
            # Of a tensor that several shards hold, the index says which counts.
            if name not in shard_names or folder / shard_names[name] == shard:
                entries[name] = entry
    unwrapped = {_WRAPPERS.sub("", name): entry for name, entry in entries.items()}
    names_collide = len(unwrapped) != len(entries)
    return entries if names_collide else unwrapped
