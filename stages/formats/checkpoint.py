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
    GgufFile,
    TrtLlm,
    MlxFolder,
    CompressedTensors,
    GptqFolder,
    AwqFolder,
    Fp8Folder,
    ModelOpt,
    Mxfp4Folder,
    Bitsandbytes,
    HuggingFace,
)


def format_of(source: Source) -> type[Format]:
    config_file = source.folder / "config.json"
    if not (config_file.is_file() or GgufFile.claims(source)):
        raise UserError(
            f"{source.folder} has no config.json. Name the folder that holds the model's files."
        )
    with reading(config_file, "Restore the checkpoint's own file."):
        for kind in FORMATS:
            if kind.claims(source):
                return kind
        method = quantization_of(source).get("quant_method")
        quantized_formats = [kind.name for kind in FORMATS if kind is not HuggingFace]
        raise UserError(
            f"{source.folder} is already quantized, by {method!r}, which cannot be read. "
            f"Start from the float model, or from {listed(quantized_formats, limit=20)}."
        )


def open_checkpoint(source: Source, with_weights: bool = True) -> Store:
    """Opens a checkpoint lazily. Without weight files, the store has the config's shapes."""
    kind = format_of(source)
    manifest = find_manifest(source.folder)
    with reading(source.folder, "Its config does not follow its format."):
        files = kind.files(source) if with_weights else []
        store = kind.read(source) if files else _shapes_only(source)
    MODEL.set(store, replace(model_of(store), files=tuple(files)))
    # The manifest lists checkpoints by their path in the output, so "." is this folder's.
    if manifest and "." in manifest.checkpoints:
        # `departures` are the options by which rank files compute something else than their model.
        # The reader has found them in the files, which outrank the manifest.
        saved = recorded(manifest.checkpoints["."])
        PROVENANCE.set(store, replace(saved, departures=provenance_of(store).departures))
    return _dequantized(store) if source.dequantize else store


def tensors_in(file: Path) -> dict[str, Entry]:
    """The tensors of one weight file, as they are stored, whichever container it has."""
    for kind in FORMATS:
        if tensors := kind.tensors_in(file):
            return tensors
    return open_weights(file)


def _shapes_only(source: Source) -> Store:
    """A store that can be planned with, made from the config. Reading a weight is an error."""

    def absent() -> torch.Tensor:
        raise UserError(no_weights(source.folder))

    with reading(source.folder / "config.json", "Restore the checkpoint's own file."):
        kind = format_of(source)
        model = kind.model(source)
    table = model.table
    quantization = quantization_of(source)
    store = Store({info.weight: Entry(info.shape, model.dtype, absent) for info in table.weights})
    published = kind.published(source, model)
    # A compressed-tensors config with empty `config_groups` quantizes no weight.
    is_said_quantized = bool(quantization) and quantization.get("config_groups") != {}
    MODEL.set(store, replace(model, is_packed=is_said_quantized and not published))
    for info, encoding in published.items():
        parts = {name: Entry(*form, absent) for name, form in encoding.layout(info.shape).items()}
        store[info.weight] = Quantized(encoding, parts)
    for info in table.weights:
        if info.kind in ("embedding", "head"):
            # Readers give these in blocks of rows. So do we, for a true estimate of memory.
            shapes = [block.shape for block in in_row_blocks(store[info.weight])]
            store[info.weight] = concat([Entry(shape, model.dtype, absent) for shape in shapes])
    if table.tied and table.head:
        store[table.head.weight] = store[table.embedding.weight]
    return store


def _dequantized(store: Store) -> Store:
    """The float model that a quantized one stands for.

    Scales for activations and the KV cache have no part in it.
    """
    model = model_of(store)
    kv_scales = kv_scale_names(model.table)
    kept = {name: entry for name, entry in store.items() if name not in kv_scales}
    floats = Store(kept, store.facts)
    floats |= _as_float_entries(floats, model.dtype)

    config = model.source_config
    if config:
        config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    MODEL.set(floats, replace(model, source_config=config, is_packed=False))

    provenance = provenance_of(store)
    was_quantized = provenance.dequantized or is_quantized(store)
    PROVENANCE.set(floats, replace(provenance.as_floats(), dequantized=was_quantized))
    KV.remove(floats)
    return floats


def _as_float_entries(store: Store, dtype: torch.dtype) -> dict[str, Entry]:
    """A plain entry for each quantized weight. A tied weight keeps one entry under two names."""
    names = {entry: name for name, entry in store.items() if isinstance(entry, Quantized)}
    plain: dict[Entry, Entry] = {}
    for weight, name in names.items():
        values = Entry(weight.shape, weight.dtype, weight.compute, *weight.inputs)
        plain[weight] = finite(values, name, dtype)
    return {name: plain[entry] for name, entry in store.items() if entry in plain}


def no_weights(folder: Path) -> str:
    """The message for a folder that has only its config."""
    return (
        f"{folder} has a config.json but no weights. "
        "Add its model.safetensors or pytorch_model.bin, or their shards."
    )
