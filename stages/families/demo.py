"""A miniature model with random weights, so that a recipe can be tried offline."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from pipeline.digest import code_digest
from pipeline.entry import Entry
from pipeline.files import json_bytes, locked, write_atomically
from pipeline.lazy import torch
from pipeline.tensorfile import TensorWriter, safetensors_container
from stages.families.dbrx import MINIATURE, Dbrx
from stages.models.architecture import declared_table

NOTICE = (
    "No model.path was given, so this is a demonstration on a generated miniature DBRX with "
    "random weights. Add model.path=FOLDER_OR_HUB_ID to convert a real model."
)


def demo_model(cache: Path) -> Path:
    """Returns the miniature's folder in the cache, and writes it if it is not there yet."""
    folder = cache / "demo" / code_digest([Dbrx])[:12]
    with locked(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():
            _write_weights(folder / "model.safetensors")
            write_byte_tokenizer(folder)
            write_atomically(folder / "config.json", json_bytes(MINIATURE))
    return folder


def _write_weights(path: Path) -> None:
    architecture = Dbrx()
    table = declared_table(architecture, architecture.spec(MINIATURE))
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for stored in table.stored:
        weight = torch.randn(stored.shape, generator=generator) * 0.04
        if weight.ndim == 1:  # a norm, whose weights lie around 1
            weight = weight + 1
        tensors[stored.tensor] = weight.bfloat16()
    container = safetensors_container({name: Entry.of(value) for name, value in tensors.items()})
    with closing(TensorWriter(path, container)) as writer:
        for name, value in tensors.items():
            writer.append(name, value)


def write_byte_tokenizer(folder: Path) -> None:
    """Writes a tokenizer that has one token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))
