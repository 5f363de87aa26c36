"""The list of formats, and opening a checkpoint of any of them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Format, Source
from stages.formats.gguf.format import GgufFile
from stages.formats.hf.awq import AwqFolder
from stages.formats.hf.bitsandbytes import Bitsandbytes
from stages.formats.hf.compressed_tensors import CompressedTensors
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.fp8 import Fp8Folder
from stages.formats.hf.gptq import GptqFolder
from stages.formats.hf.modelopt import ModelOpt
from stages.formats.hf.mxfp4 import Mxfp4Folder
from stages.formats.mlx.format import MlxFolder
from stages.formats.trtllm.format import TrtLlm
from stages.models.kv_scales import KV, kv_scale_names
from stages.models.manifests import find_manifest, recorded
from stages.models.model import MODEL, is_quantized, model_of
from stages.models.provenance import PROVENANCE, provenance_of
from stages.numerics.quantized import Quantized
from stages.sources.weights import finite, in_row_blocks, open_weights

# A source belongs to the first that claims it.
FORMATS: tuple[type[Format], ...] = (
    GgufFile, TrtLlm, MlxFolder, CompressedTensors, GptqFolder, AwqFolder, Fp8Folder, ModelOpt, Mxfp4Folder,
    Bitsandbytes, HuggingFace,
)  # fmt: skip


def format_of(source: Source) -> type[Format]:
    if not ((source.folder / "config.json").is_file() or FORMATS[0].claims(source)):
        raise UserError(
            f"{source.folder} has no config.json. Name the folder that holds the model's files."
        )
    with reading(source.folder / "config.json", "Restore the checkpoint's own file."):
        found = next((each for each in FORMATS if each.claims(source)), None)
        if found is None:
            raise UserError(
                f"{source.folder} is already quantized, by {quantization_of(source).get('quant_method')!r}, which "
                "cannot be read. Start from the float model, or from "
                f"{listed((each.name for each in FORMATS[:-1]), limit=20)}."
            )
    return found


def open_checkpoint(source: Source, with_weights: bool = True) -> Store:
    """Without weight files, the store has the shapes that the config gives."""
    kind, manifest = format_of(source), find_manifest(source.folder)
    with reading(source.folder, "Its config does not follow its format."):
        files = kind.files(source) if with_weights else []
        store = kind.read(source) if files else _shapes_only(source)
    MODEL.set(store, replace(model_of(store), files=tuple(files)))
    if (
        manifest and "." in manifest.checkpoints
    ):  # what the files themselves show holds over what it says
        PROVENANCE.set(
            store,
            replace(
                recorded(manifest.checkpoints["."]), departures=provenance_of(store).departures
            ),
        )
    return _dequantized(store) if source.dequantize else store


def tensors_in(file: Path) -> dict[str, Entry]:
    return next(
        (found for each in FORMATS if (found := each.tensors_in(file))), None
    ) or open_weights(file)


def _shapes_only(source: Source) -> Store:
    def absent() -> torch.Tensor:
        raise UserError(no_weights(source.folder))

    with reading(source.folder / "config.json", "Restore the checkpoint's own file."):
        model = (kind := format_of(source)).model(source)
    table, quantization = model.table, quantization_of(source)
    store = Store({info.weight: Entry(info.shape, model.dtype, absent) for info in table.weights})
    published = kind.published(source, model)
    is_packed = bool(quantization and quantization.get("config_groups") != {}) and not published
    MODEL.set(store, replace(model, is_packed=is_packed))
    for info, encoding in published.items():
        parts = {name: Entry(*form, absent) for name, form in encoding.layout(info.shape).items()}
        store[info.weight] = Quantized(encoding, parts)
    for info in table.weights:
        if info.kind in (
            "embedding",
            "head",
        ):  # in blocks, as readers give them, for a true estimate of memory
            blocks = in_row_blocks(store[info.weight])
            store[info.weight] = concat(
                [Entry(block.shape, model.dtype, absent) for block in blocks]
            )
    if table.tied and table.head:
        store[table.head.weight] = store[table.embedding.weight]
    return store


def _dequantized(store: Store) -> Store:
    """The float model that a quantized one stands for. Scales for activations and the KV cache have no part in it."""
    model, scales = model_of(store), kv_scale_names(model_of(store).table)
    floats = Store(
        {name: entry for name, entry in store.items() if name not in scales}, store.facts
    )
    weights = {
        entry: name for name, entry in floats.items() if isinstance(entry, Quantized)
    }  # a tied one only once
    plain = {
        w: finite(Entry(w.shape, w.dtype, w.compute, *w.inputs), name, model.dtype)
        for w, name in weights.items()
    }
    floats |= {name: plain[entry] for name, entry in floats.items() if entry in plain}
    config = model.source_config and {
        key: each for key, each in model.config.items() if key != "quantization_config"
    }
    MODEL.set(floats, replace(model, source_config=config, is_packed=False))
    done = provenance_of(store)
    PROVENANCE.set(
        floats, replace(done.as_floats(), dequantized=done.dequantized or is_quantized(store))
    )
    KV.remove(floats)
    return floats


def no_weights(folder: Path) -> str:
    return f"{folder} has a config.json but no weights. Add its model.safetensors or pytorch_model.bin, or their shards."
