"""The fact that a load stage leaves in the store: which model its tensors belong to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.ranks import Rank
from pipeline.store import Fact, Store
from stages.models.architecture import Architecture
from stages.models.families import FAMILIES
from stages.models.live import empty_model, live_config, quietly
from stages.models.spec import Spec
from stages.models.table import Row, Table
from stages.numerics.grids import Encoding
from stages.numerics.quantized import Quantized
from stages.sources.companions import tokenizer_files


@dataclass(frozen=True)
class Declaration:
    architecture: Architecture
    spec: Spec


@dataclass(frozen=True, eq=False)
class Model:
    table: Table
    declaration: Declaration | None
    dtype: torch.dtype
    folder: Path
    source_config: dict[str, Any] | None  # Hugging Face's; rank files of other tools come without one
    companions: Mapping[str, Path] = field(default_factory=dict)  # the tokenizer's files and the like, by name
    trust_remote_code: bool = False
    is_packed: bool = False  # its config calls it quantized, and its files are not there to say how

    @property
    def config(self) -> dict[str, Any]:
        if self.source_config is None:
            raise UserError(
                f"{self.folder} does not say which Hugging Face model it was made from, and this job needs to know. "
                "Copy that model's config.json into it as source_config.json."
            )
        return self.source_config

    @property
    def model_type(self) -> str:
        return self.declaration.architecture.model_type if self.declaration else str(self.config["model_type"])

    @property
    def vocab(self) -> int:
        return self.table.sizes.vocab

    @property
    def positions(self) -> int:
        return self.table.sizes.positions

    @property
    def spec(self) -> Spec:
        return self.declared().spec

    @property
    def architecture(self) -> Architecture:
        return self.declared().architecture

    def declared(self) -> Declaration:
        if self.declaration is None:
            raise UserError(
                f"This output needs each tensor's role, and quantkiln has not declared those of {self.model_type}. "
                "That is our limit, and no fault of the model: recipe=fp8, gptq and w8a8 take it. "
                f"Declared are {listed((each.model_type for each in FAMILIES), 'and', limit=20)}; "
                "model.architecture adds your own, which inspect and verify import with --trust."
            )
        return self.declaration

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        remedy = "Put the model's tokenizer files into that folder, or give rows of token ids."
        if self.folder.is_file():
            remedy = "A GGUF file's own is not read. Name a folder with the file and the model's tokenizer."
        with reading(f"the tokenizer in {self.folder}", remedy), quietly():
            if not (files := tokenizer_files(self.companions)):
                raise ValueError("there is none")
            folder = files.get("tokenizer_config.json", self.folder / "config.json").parent  # an adapter may bring it
            tokenizer = AutoTokenizer.from_pretrained(
                folder, config=self.live_config(), trust_remote_code=self.trust_remote_code
            )
            if not tokenizer("a", add_special_tokens=False).input_ids:  # transformers makes an empty one from nothing
                raise ValueError("it has no vocabulary")
            return tokenizer

    def live_config(self) -> Any:
        settings = self.architecture.runnable(self.config) if self.declaration else self.config
        return live_config(settings, self.folder, self.trust_remote_code)

    def empty(self) -> Any:
        """transformers' model, without weights."""
        return empty_model(self.live_config(), self.folder, self.trust_remote_code, as_saved=not self.declaration)


MODEL = Fact[Model]("model", "load")
SOURCE = Fact[Store]("source", "load")  # the store as it was loaded, in the source's own dtype
RANK = Fact[Rank]("rank", "shard")  # set once the store holds only one rank's share
SOLVED = Fact[bool]("solved", "quantize")  # whether a solver moved the weights; absent if that is not known


def model_of(store: Store) -> Model:
    return MODEL.require(store)


def whole_model_of(store: Store) -> Model:
    if RANK.get(store):
        raise UserError("A stage that works on the whole model comes after shard. Name an earlier stage in its needs.")
    return model_of(store)


def encodings_of(store: Store) -> dict[Row, Encoding]:
    weights = ((row, store.get(row.weight)) for row in model_of(store).table.rows)
    return {row: weight.encoding for row, weight in weights if isinstance(weight, Quantized)}


def is_tied(store: Store) -> bool:
    table = model_of(store).table
    return table.head is not None and store[table.head.weight] is store[table.embedding.weight]


def is_quantized(store: Store) -> bool:
    return model_of(store).is_packed or any(isinstance(entry, Quantized) for entry in store.values())


def refuse_quantized(store: Store, consequence: str) -> None:
    if is_quantized(store):
        raise UserError(
            f"{model_of(store).folder} is already quantized, and {consequence}. Start from the float model, or read "
            "this one as floats with model.dequantize=true. recipe=convert changes only its format."
        )
