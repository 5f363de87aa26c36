"""Opens a checkpoint of any format."""

from __future__ import annotations

from pathlib import Path

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Format, Source
from stages.formats.hf.compressed_tensors import CompressedTensors
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.fp8 import Fp8Folder
from stages.formats.hf.gptq import GptqFolder
from stages.formats.hf.modelopt import ModelOpt
from stages.formats.trtllm.format import TrtLlm
from stages.formats.weights import in_row_blocks
from stages.models.spec import EMBEDDING, HEAD

FORMATS: tuple[type[Format], ...] = (TrtLlm, ModelOpt, GptqFolder, Fp8Folder, CompressedTensors, HuggingFace)


def format_of(source: Source) -> type[Format]:
    with reading(source.folder / "config.json", "Restore the checkpoint's own file."):
        found = next((each for each in FORMATS if each.claims(source)), None)
        if found is None:
            raise UserError(
                f"{source.folder} is already quantized, by {quantization_of(source).get('quant_method')!r}, which "
                f"cannot be read. Start from the float model, or from {listed(each.name for each in FORMATS[:-1])}."
            )
    return found


def open_checkpoint(source: Source) -> tuple[Store, list[Path]]:
    """The store, and the weight files behind it. Without any, the store has the shapes that the config gives."""
    kind = format_of(source)
    with reading(source.folder, "Its config does not follow its format."):
        files = kind.files(source)
        store = kind.read(source) if files else shapes_only(source)
    return store, files


def shapes_only(source: Source) -> Store:
    def absent() -> torch.Tensor:
        raise UserError(no_weights(source.folder))

    with reading(source.folder / "config.json", "Restore the checkpoint's own file."):
        model = format_of(source).model(source)
    store = Store(
        {name: Entry(shape, model.dtype, absent) for name, shape in model.spec.tensors.items()}, {"model": model}
    )
    for name in (EMBEDDING.weight, HEAD.weight):  # in blocks, as readers give them, for a true estimate of memory
        store[name] = concat([Entry(block.shape, model.dtype, absent) for block in in_row_blocks(store[name])])
    if model.spec.tied:
        store[HEAD.weight] = store[EMBEDDING.weight]
    return store


def no_weights(folder: Path) -> str:
    return (
        f"{folder} has a config.json but no weights. Add its model.safetensors or pytorch_model.bin, or their shards."
    )
