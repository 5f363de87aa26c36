"""Which model a store's tensors belong to, how that is changed, and the check that the two agree."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.store import Fact, Store
from stages.data.amount import Demand
from stages.models.architecture import Architecture, declared_table
from stages.models.discovery import Shapes, check_size, discovered_table
from stages.models.drafting_layers import drafting_shapes
from stages.models.family import Family, Vision
from stages.models.kv_scales import kv_scale_names
from stages.models.live import empty_model, live_config, quietly, with_text_settings
from stages.models.spec import Spec
from stages.models.table import FusedSet, Table, WeightInfo
from stages.models.tokenizers import load_tokenizer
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
    source_config: (
        dict[str, Any] | None
    )  # Hugging Face's; rank files of other tools come without one
    companions: Mapping[str, Path] = field(
        default_factory=dict
    )  # the tokenizer's files and the like, by name
    trust_remote_code: bool = False
    files: tuple[
        Path, ...
    ] = ()  # that hold or describe its weights; none if the folder has only a config
    is_packed: bool = False  # its config calls it quantized, and its files are not there to say how
    unread: tuple[str, ...] = ()  # parts of its checkpoint that the store lacks
    family: Family = field(default_factory=Family)  # of its language model
    vision: Vision | None = None
    is_laid_out_by_file: bool = (
        False  # a converter's, from which the output will take all but the matrices
    )
    absent: tuple[
        str, ...
    ] = ()  # weights that its files hold only in a converter's form, which cannot be read back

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
        return (
            self.declaration.architecture.model_type
            if self.declaration
            else str(self.config["model_type"])
        )

    @property
    def text_type(self) -> str:
        """That of the language model within."""
        kind = str(
            ((self.source_config or {}).get("text_config") or {}).get("model_type", self.model_type)
        )
        return self.family.same_as.get(kind, kind)

    @property
    def was_saved_with_head(self) -> bool:
        """A tied model that was saved as its base class has a head here, though its users read the hidden states."""
        return not re.search(
            r"(?<!Head)Model$", str(((self.source_config or {}).get("architectures") or [""])[0])
        )

    @property
    def sees_later_tokens(self) -> bool:
        """transformers obeys is_causal in every family, though none declares it."""
        config = self.source_config or {}
        return False in (
            config.get("is_causal"),
            (config.get("text_config") or {}).get("is_causal"),
        )

    @property
    def vocab(self) -> int:
        return self.table.sizes.vocab

    @property
    def positions(self) -> int:
        return self.table.sizes.positions

    @cached_property
    def routed_share(self) -> float:
        """Of the tokens, that one expert gets."""
        if self.declaration:
            return self.spec.top_k / self.spec.experts
        settings = self.live_config().get_text_config()
        counts = (
            getattr(settings, key, None)
            for key in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        )
        return (
            next((each for each in counts if isinstance(each, int)), 2) / self.table.sizes.experts
        )

    def demand_of(self, sets: Iterable[FusedSet]) -> Demand:
        """If those are to be calibrated."""

        def share_of(members: FusedSet) -> float:
            return self.routed_share if members[0].kind == "expert" else 1

        inputs = max(
            (members[0].shape[1] / share_of(members) for members in sets),
            default=self.table.sizes.hidden,
        )
        all_sets = self.table.fused_sets
        weights = sum(
            share_of(members) * math.prod(info.shape) for members in all_sets for info in members
        )
        return Demand(inputs, weights)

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
                "docs/families.md lists those that are declared. "
                "model.architecture adds your own, which inspect and verify import with --trust."
            )
        return self.declaration

    def tokenizer(self) -> Any:
        remedy = "Put the model's tokenizer files into a folder with it, or give rows of token ids."
        with reading(f"the tokenizer in {self.folder}", remedy), quietly():
            if not (files := tokenizer_files(self.companions)):
                raise ValueError("there is none")
            return load_tokenizer(files, self.live_config(), self.trust_remote_code, self.family)

    def live_config(self) -> Any:
        settings = (self.architecture if self.declaration else self.family).runnable(self.config)
        return live_config(settings, self.folder, self.trust_remote_code)

    def empty(self) -> Any:
        """transformers' model, without weights."""
        return empty_model(
            self.live_config(), self.folder, self.trust_remote_code, as_saved=not self.declaration
        )


MODEL = Fact[Model]("model", "load")
SOURCE = Fact[Store]("source", "load")  # the store as it was loaded, in the source's own dtype
BEFORE_ADAPTER = Fact[Store]("before adapter", "load")
FILES_READ = Fact[tuple[Path, ...]](
    "files read", "load"
)  # for the weights, the config and any adapter
LOADER = Fact[Context]("loader", "load")  # the stage that loaded it
RANK_SHAPES = Fact[Shapes]("rank", "shard")  # set once the store holds only one rank's share


def model_of(store: Store) -> Model:
    return MODEL.require(store)


def whole_model_of(store: Store) -> Model:
    if RANK_SHAPES.get(store):
        raise UserError(
            "A stage that works on the whole model comes after shard. Name an earlier stage in its needs."
        )
    refuse_mismatch(store)
    return model_of(store)


def table_for(
    declaration: Declaration | None,
    config: Mapping[str, Any],
    folder: Path,
    trusted: bool,
    shapes: Shapes | None,
) -> Table:
    """Without a declaration, transformers tells what the model is."""
    if declaration:
        return declared_table(declaration.architecture, declaration.spec)
    with reading(folder / "config.json", "Restore the model's own file."):
        check_size(config)
    empty = empty_model(live_config(config, folder, trusted), folder, trusted, as_saved=True)
    return discovered_table(empty, shapes, folder)


def settings_of(store: Store) -> dict[str, Any]:
    """The keys of the language model's config, with transformers' defaults. `change_model` takes the same names."""
    settings: dict[str, Any] = model_of(store).live_config().get_text_config().to_dict()
    return settings


def change_model(store: Store, **settings: Any) -> None:
    """Gives keys of the language model's config other values. The caller makes the tensors fit."""
    model = model_of(store)
    config, declaration = with_text_settings(model.config, settings), model.declaration
    with reading(f"the config with {listed(settings, 'and')} changed", "Check the values."):
        declaration = declaration and replace(
            declaration, spec=declaration.architecture.spec(config)
        )
    table_with = partial(
        table_for, declaration, model.family.runnable(config), model.folder, model.trust_remote_code
    )
    stored_tensors = model.table.stored
    if model.table.stacks["drafter"]:
        # Any tensor past the new last layer would be taken for a drafting layer's.
        layers = table_with(None).sizes.layers
        kept = (each for each in stored_tensors if (each.first.layer or 0) < layers)
        shapes = {stored.tensor: stored.shape for stored in kept if stored.first.stack != "drafter"}
        shapes |= drafting_shapes(model.table, table_with(shapes), settings)
    else:
        shapes = {stored.tensor: stored.shape for stored in stored_tensors}
    MODEL.set(
        store,
        replace(model, table=table_with(shapes), declaration=declaration, source_config=config),
    )


def refuse_mismatch(store: Store) -> None:
    """Holds the tensors against what the config says of them, which is all that a loader will know."""
    for name, shape in (RANK_SHAPES.get(store) or model_of(store).table.shapes).items():
        if name not in store or store[name].shape != shape:
            found = f"is {list(store[name].shape)}" if name in store else "is gone"
            raise UserError(
                f"After a stage's change, {name} {found}, and the model's config calls for {list(shape or ())}. "
                "Have that stage say what the model has become with stages.change_model, before quantize."
            )


def unknown_tensors(store: Store) -> list[str]:
    """Those that are no part of the model, such as a drafter's."""
    table = model_of(store).table
    scales = kv_scale_names(table)
    return [name for name in store if name not in table.shapes and name not in scales]


def encodings_of(store: Store) -> dict[WeightInfo, Encoding]:
    weights = ((info, store.get(info.weight)) for info in model_of(store).table.weights)
    return {info: weight.encoding for info, weight in weights if isinstance(weight, Quantized)}


def is_tied(store: Store) -> bool:
    table = model_of(store).table
    return table.head is not None and store[table.head.weight] is store[table.embedding.weight]


def is_quantized(store: Store) -> bool:
    return model_of(store).is_packed or any(
        isinstance(entry, Quantized) for entry in store.values()
    )


def published_experts(store: Store) -> dict[WeightInfo, Encoding]:
    """The experts of a model in which nothing else is quantized, as the largest are published."""
    encodings = encodings_of(store)
    return encodings if all(info.kind == "expert" for info in encodings) else {}


def refuse_quantized(store: Store, consequence: str) -> None:
    if is_quantized(store):
        raise UserError(
            f"{model_of(store).folder} is already quantized, and {consequence}. Start from the float model, or read "
            "this one as floats with model.dequantize=true. recipe=convert changes only its format."
        )


def refuse_rounding_twice(store: Store) -> None:
    """Published experts are kept as they are, so the rest of their model may still be quantized."""
    if not published_experts(store):
        refuse_quantized(store, "would be rounded twice")
