"""Writes a folder's weight files and their index."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.entry import Entry
from pipeline.files import json_bytes
from stages.formats.format import Destination
from stages.sources.shards import SAFETENSORS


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
        to.ctx.save_tensors(to.path(SAFETENSORS), tensors)
        return
    listing: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        to.ctx.save_tensors(to.path(file), shard)
        listing |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(entry.nbytes for entry in tensors.values())}, "weight_map": listing}
    to.ctx.save(to.path(f"{SAFETENSORS}.index.json"), json_bytes(index))
