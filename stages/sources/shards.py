"""A Hugging Face folder's weight files and their index."""

from __future__ import annotations

from pathlib import Path

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.files import read_json
from stages.sources.weights import open_weights

SAFETENSORS = "model.safetensors"


def weight_files(folder: Path) -> list[Path]:
    """The index, if there is one, and the files that count. Others may be left over from an earlier save."""
    for name in (SAFETENSORS, "pytorch_model.bin"):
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
