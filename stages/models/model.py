"""The model that a store's tensors belong to: how it is changed, and the check that they agree."""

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

# The keys by which configs say how many experts each token goes to.
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_USUAL_TOP_K = 2


@dataclass(frozen=True)
class Declaration:
    """A declared family, with what it makes of one model's config."""

    architecture: Architecture
    spec: Spec


@dataclass(frozen=True, eq=False)
class Model:
    """All that is known of a model but its weights: its table, config, files and family."""

    table: Table
    declaration: Declaration | None
    dtype: torch.dtype
    folder: Path
    # Hugging Face's config. Rank files of other tools come without one.
    source_config: dict[str, Any] | None
    # The tokenizer's files and the like, by name.
    companions: Mapping[str, Path] = field(default_factory=dict)
    trust_remote_code: bool = False
    # The files that hold or describe its weights. There are none if the folder has only a config.
    files: tuple[Path, ...] = ()
    is_packed: bool = False  # its config calls it quantized, and its files are not there to say how
    # Parts of its checkpoint that the reader passed over, such as a GGUF's mmproj file. They are
    # worded for a warning.
    unread: tuple[str, ...] = ()
    family: Family = field(default_factory=Family)  # of its language model
    vision: Vision | None = None
    # Set for export.like: the output takes all but the matrices from a converter's float GGUF.
    is_laid_out_by_file: bool = False
    # Weights that a file made with export.like holds only in the converter's form. The store has
    # entries for them, which raise an error when they are read.
    absent: tuple[str, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        if self.source_config is None:
            raise UserError(
                f"{self.folder} does not say which Hugging Face model it was made from, and this "
                "job needs to know. Copy that model's config.json into it as source_config.json."
            )
        return self.source_config

    @property
    def model_type(self) -> str:
        if self.declaration:
            return self.declaration.architecture.model_type
        return str(self.config["model_type"])

    @property
    def text_type(self) -> str:
        """The model type of the language model within."""
        config = self.source_config or {}
        text_config = config.get("text_config") or {}
        text_type = str(text_config.get("model_type", self.model_type))
        return self.family.same_as.get(text_type, text_type)

    @property
    def was_saved_with_head(self) -> bool:
        """Whether the class that it was saved as has a head.

        The table cannot tell. A tied model of a declared family has a head there even if it was
        saved as its base class, such as Qwen3Model, whose users read the hidden states.
        """
        config = self.source_config or {}
        class_names = config.get("architectures") or [""]
        is_base_class = re.search(r"(?<!Head)Model$", str(class_names[0]))
        return not is_base_class

    @property
    def sees_later_tokens(self) -> bool:
        """Whether its config turns causal attention off.

        transformers obeys is_causal in every family, though none declares it.
        """
        config = self.source_config or {}
        text_config = config.get("text_config") or {}
        return False in (config.get("is_causal"), text_config.get("is_causal"))

    @property
    def vocab(self) -> int:
        return self.table.sizes.vocab

    @property
    def positions(self) -> int:
        return self.table.sizes.positions

    @cached_property
    def routed_share(self) -> float:
        """The share of the tokens that one expert gets."""
        if self.declaration:
            return self.spec.top_k / self.spec.experts
        settings = self.live_config().get_text_config()
        for key in _TOP_K_KEYS:
            top_k = getattr(settings, key, None)
            if isinstance(top_k, int):
                return top_k / self.table.sizes.experts
        return _USUAL_TOP_K / self.table.sizes.experts

    def demand_of(self, sets: Iterable[FusedSet]) -> Demand:
        """What the model asks of the calibration text, if those sets are to be calibrated.

        A set needs a token for each of its inputs. An expert sees only `routed_share` of the
        tokens, so it needs more in proportion, and its weights count for less in the arithmetic.
        """

        def token_share(members: FusedSet) -> float:
            return self.routed_share if members[0].kind == "expert" else 1

        tokens_needed = [members[0].shape[1] / token_share(members) for members in sets]
        weights_per_token = []
        for members in self.table.fused_sets:
            for info in members:
                weights_per_token.append(token_share(members) * math.prod(info.shape))
        return Demand(
            inputs=max(tokens_needed, default=self.table.sizes.hidden),
            weights=sum(weights_per_token),
        )

    @property
    def spec(self) -> Spec:
        return self.declared().spec

    @property
    def architecture(self) -> Architecture:
        return self.declared().architecture

    def declared(self) -> Declaration:
        """Returns the declaration, or refuses a model that has none."""
        if self.declaration is None:
            raise UserError(
                "This output needs each tensor's role, and quantkiln has not declared those of "
                f"{self.model_type}. That is our limit, and no fault of the model: recipe=fp8, "
                "gptq and w8a8 take it. docs/families.md lists those that are declared. "
                "model.architecture adds your own, which inspect and verify import with --trust."
            )
        return self.declaration

    def tokenizer(self) -> Any:
        remedy = "Put the model's tokenizer files into a folder with it, or give rows of token ids."
        with reading(f"the tokenizer in {self.folder}", remedy), quietly():
            files = tokenizer_files(self.companions)
            if not files:
                raise ValueError("there is none")
            return load_tokenizer(files, self.live_config(), self.trust_remote_code, self.family)

    def live_config(self) -> Any:
        """Builds transformers' config object.

        `runnable` first restates what transformers would refuse or misread in the stored config.
        """
        if self.declaration:
            settings = self.architecture.runnable(self.config)
        else:
            settings = self.family.runnable(self.config)
        return live_config(settings, self.folder, self.trust_remote_code)

    def empty(self) -> Any:
        """Builds transformers' model, without weights."""
        return empty_model(
            self.live_config(), self.folder, self.trust_remote_code, as_saved=not self.declaration
        )


MODEL = Fact[Model]("model", "load")
SOURCE = Fact[Store]("source", "load")  # as loaded, with any adapter, in the source's own dtype
# The store before an adapter was merged. It is set with no adapter too. export.like matches a
# converter's tensors against it.
BEFORE_ADAPTER = Fact[Store]("before adapter", "load")
# The files that were read for the weights, the config and any adapter.
FILES_READ = Fact[tuple[Path, ...]]("files read", "load")
# The load stage's context. With it, evaluate keys the float model's results by that stage alone.
LOADER = Fact[Context]("loader", "load")
# The shapes of one rank's tensors. It is set once the store holds only that rank's share.
RANK_SHAPES = Fact[Shapes]("rank", "shard")


def model_of(store: Store) -> Model:
    return MODEL.require(store)


def whole_model_of(store: Store) -> Model:
    """Returns the store's model. It refuses one rank's share, and tensors that do not fit."""
    if RANK_SHAPES.get(store):
        raise UserError(
            "A stage that works on the whole model comes after shard. "
            "Name an earlier stage in its needs."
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
    """Makes the table from the declaration or, without one, from transformers' empty model.

    `trusted` is trust_remote_code. `shapes` has the files' tensors or, with None, they are taken to
    be what transformers would save.
    """
    if declaration:
        return declared_table(declaration.architecture, declaration.spec)
    with reading(folder / "config.json", "Restore the model's own file."):
        check_size(config)
    empty = empty_model(live_config(config, folder, trusted), folder, trusted, as_saved=True)
    return discovered_table(empty, shapes, folder)


def settings_of(store: Store) -> dict[str, Any]:
    """The keys of the language model's config, with transformers' defaults.

    `change_model` takes the same names.
    """
    settings: dict[str, Any] = model_of(store).live_config().get_text_config().to_dict()
    return settings


def change_model(store: Store, **settings: Any) -> None:
    """Gives keys of the language model's config other values. The caller makes the tensors fit."""
    model = model_of(store)
    config = with_text_settings(model.config, settings)
    declaration = model.declaration
    with reading(f"the config with {listed(settings, 'and')} changed", "Check the values."):
        if declaration:
            declaration = replace(declaration, spec=declaration.architecture.spec(config))
    runnable = model.family.runnable(config)
    table_with = partial(table_for, declaration, runnable, model.folder, model.trust_remote_code)
    # The old stored tensors tell how the files spell names. The modules' new shapes come from the
    # changed config, but a drafter has no modules, so its shapes must be given.
    if model.table.stacks["drafter"]:
        # Any tensor past the new last layer would be taken for a drafting layer's.
        shapes = _shapes_in_first_layers(model.table, table_with(None).sizes.layers)
        shapes |= drafting_shapes(model.table, table_with(shapes), settings)
    else:
        shapes = {stored.tensor: stored.shape for stored in model.table.stored}
    table = table_with(shapes)
    MODEL.set(store, replace(model, table=table, declaration=declaration, source_config=config))


def _shapes_in_first_layers(table: Table, layers: int) -> dict[str, tuple[int, ...]]:
    """The stored shapes in that many layers and outside the layers, but for a drafter's."""
    shapes = {}
    for stored in table.stored:
        if (stored.first.layer or 0) < layers and stored.first.stack != "drafter":
            shapes[stored.tensor] = stored.shape
    return shapes


def refuse_mismatch(store: Store) -> None:
    """Refuses tensors that differ from what the config says, which is all that a loader knows."""
    expected = RANK_SHAPES.get(store) or model_of(store).table.shapes
    for name, shape in expected.items():
        if name not in store or store[name].shape != shape:
            state = f"is {list(store[name].shape)}" if name in store else "is gone"
            raise UserError(
                f"After a stage's change, {name} {state}, and the model's config calls for "
                f"{list(shape or ())}. Have that stage say what the model has become with "
                "stages.change_model, before quantize."
            )


def unknown_tensors(store: Store) -> list[str]:
    """The names of the store's tensors that are no part of the model, such as a drafter's."""
    table = model_of(store).table
    scales = kv_scale_names(table)
    return [name for name in store if name not in table.shapes and name not in scales]


def encodings_of(store: Store) -> dict[WeightInfo, Encoding]:
    """The encoding of each weight that is quantized."""
    encodings = {}
    for info in model_of(store).table.weights:
        weight = store.get(info.weight)
        if isinstance(weight, Quantized):
            encodings[info] = weight.encoding
    return encodings


def is_tied(store: Store) -> bool:
    """Whether the head and the embedding are one entry of the store."""
    table = model_of(store).table
    return table.head is not None and store[table.head.weight] is store[table.embedding.weight]


def is_quantized(store: Store) -> bool:
    if model_of(store).is_packed:
        return True
    return any(isinstance(entry, Quantized) for entry in store.values())


def published_experts(store: Store) -> dict[WeightInfo, Encoding]:
    """The experts' encodings if only experts are quantized, and else an empty dict.

    Some models are released with quantized experts and all else float, for example in MXFP4. Such
    *published* experts are kept as they are.
    """
    encodings = encodings_of(store)
    are_all_experts = all(info.kind == "expert" for info in encodings)
    return encodings if are_all_experts else {}


def refuse_quantized(store: Store, consequence: str) -> None:
    if is_quantized(store):
        raise UserError(
            f"{model_of(store).folder} is already quantized, and {consequence}. "
            "Start from the float model, or read this one as floats with model.dequantize=true. "
            "recipe=convert changes only its format."
        )


def refuse_rounding_twice(store: Store) -> None:
    """Refuses a quantized model, unless only its experts are.

    Published experts are kept as they are, so the rest of their model may still be quantized.
    """
    if not published_experts(store):
        refuse_quantized(store, "would be rounded twice")
