"""A folder's weight files and their index."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.files import json_bytes, read_json
from stages.formats.format import Destination
from stages.formats.weights import open_weights

_NAMES = ("model.safetensors", "pytorch_model.bin")


def weight_files(folder: Path) -> list[Path]:
    """The index, if there is one, and the files that count. Others may be left over from an earlier save."""
    for name in _NAMES:
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(read_json(index)["weight_map"].values()))
            for shard in shards:
                if Path(shard).is_absolute() or ".." in Path(shard).parts:
                    raise UserError(
                        f"{index} names {shard}, which is outside its folder. Restore the model's own index."
                    )
                if not (folder / shard).is_file():
                    raise UserError(f"{index} names {shard}, which is missing. Download the model again.")
            return [index, *(folder / shard for shard in shards)]
        if (folder / name).exists():
            return [folder / name]
    return []


def read_shards(folder: Path) -> dict[str, Entry]:
    first, *shards = weight_files(folder)
    if not shards:
        return open_weights(first)
    entries: dict[str, Entry] = {}
    listing = read_json(first)["weight_map"]
    for shard in shards:
        for name, entry in open_weights(shard).items():
            if name not in listing or folder / listing[name] == shard:
                entries[name] = entry
    return entries


def write_shards(tensors: Mapping[str, Entry], limit: float, to: Destination) -> None:
    """No file is larger than `limit` bytes, unless one tensor is."""
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for name, entry in tensors.items():
        size = entry.nbytes + len(name) + 128  # with its line in the header
        if filled and filled + size > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = entry
        filled += size
    if len(shards) == 1:
        to.ctx.save_tensors(to.path(_NAMES[0]), tensors)
        return
    listing: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        to.ctx.save_tensors(to.path(file), shard)
        listing |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(entry.nbytes for entry in tensors.values())}, "weight_map": listing}
    to.ctx.save(to.path(f"{_NAMES[0]}.index.json"), json_bytes(index))
