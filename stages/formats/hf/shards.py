"""Writes a folder's weight files and their index."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.entry import Entry
from pipeline.files import json_bytes
from stages.formats.format import Destination
from stages.sources.shards import SAFETENSORS

_HEADER_LINE_BYTES = 256  # allowed for each tensor's line in a file's header


def write_shards(tensors: Mapping[str, Entry], limit: float, to: Destination) -> None:
    """Saves the tensors in files of at most `limit` bytes. A larger tensor gets its own file."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda entry: entry.nbytes + _HEADER_LINE_BYTES,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=int(limit),
    )
    for file, names in split.filename_to_tensors.items():
        to.ctx.save_tensors(to.path(file), {name: tensors[name] for name in names})
    if split.is_sharded:
        total = sum(entry.nbytes for entry in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": split.tensor_to_filename}
        to.ctx.save(to.path(f"{SAFETENSORS}.index.json"), json_bytes(index))
