"""Discovers the module table of a model that has no declaration.

It comes from transformers' empty model and the files' headers. In the store the tensors have the
names of transformers' modules, whichever spelling the files use.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.models import anatomy, fusion
from stages.models.drafting_layers import DRAFTS_KEY
from stages.models.stored_names import StoredNames, Target
from stages.models.table import (
    MODULE_LIMIT,
    Attention,
    Conversion,
    Kind,
    Sizes,
    Stack,
    StoredTensor,
    Table,
    WeightInfo,
)

Shapes = Mapping[str, tuple[int, ...] | None]
"""A checkpoint's tensors as if it were float. The shape of a packed weight is not known."""

# Values of `WeightInfo.float_reason`.
OUTSIDE = "outside the language model's layers"
ROUTER = "a router"
FLOAT32 = "the model keeps it in float32"
# Where the files have such a weight in a wider dtype than the model's, the reader keeps that.
KEPT_FINE = (ROUTER, FLOAT32)
_OLD_BUFFERS = (
    "*rotary_emb.inv_freq",
    "*position_ids",
    "*.attn.bias",
    "*.attn.masked_bias",
    "*attention.masked_bias",
)
# The operations, by class name, with which transformers loads experts: _MERGES for those that are
# stored one by one, and _STACKS for those that are stored stacked.
_MERGES = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_STACKS: tuple[list[str], ...] = ([], ["Transpose"])
# One expert's weight. Group 1 is its layer's prefix, and group 2 the experts' module in that.
_UNSTACKED = re.compile(r"(.+?\.\d+\.)(.+)\.\d+\.(?:gate|up|down)_proj\.weight")
_MODULES_PER_LAYER = 10  # roughly
_SMALL_MATRIX = 1024  # values
_UNLIMITED_POSITIONS = 1 << 24

_Sources = dict[str, dict[str, Target]]
"""For each key of transformers, the stored tensors that it is made from, by name."""


def check_size(settings: Mapping[str, Any]) -> None:
    """Refuses a config that claims too many layers or experts, before transformers builds them."""
    for key, value in settings.items():
        if isinstance(value, dict):
            check_size(value)
            continue
        is_count = re.search(r"(layers?|experts)$", key) and type(value) is int
        if is_count and value * _MODULES_PER_LAYER > MODULE_LIMIT:
            raise ValueError(f"it describes more than the limit of {MODULE_LIMIT} modules")


def discovered_table(model: Any, shapes: Shapes | None, folder: Path) -> Table:
    """Makes the table of transformers' empty model.

    Without `shapes`, the files are taken to be what transformers would save.
    """
    return _Discovery(model, folder).table(shapes)


class _Discovery:
    """The making of one table.

    A *key* names a tensor in transformers' state dict, and a stored tensor's *name* is the files'.

    A key's *sources* are the stored tensors that transformers makes it from, and its *twins* are
    the other keys that are tied to the same tensor. An *extra* is a stored tensor that no module
    takes and that is kept all the same, such as an MTP layer's.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self.model = model
        self.folder = folder
        self.names = StoredNames(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        self.layers = anatomy.layer_list(model)
        self.ties = self.names.ties()
        self.experts = self._expert_layouts()
        projections = sum(3 * layout.count for layout in self.experts.values())
        if len(self.modules) + projections > MODULE_LIMIT:
            raise UserError(f"{folder} describes more than the limit of {MODULE_LIMIT} modules.")
        self.embedding = self._weight_key(model.get_input_embeddings())
        self.head = self._weight_key(model.get_output_embeddings())
        self.conversions: dict[str, Conversion] = {}  # `_converted` fills it

    def table(self, shapes: Shapes | None) -> Table:
        if shapes is None:
            shapes = self.names.saved(key for key in self.names.state if key not in self.ties)
        shapes = self._restacked(shapes)
        sources, extras = self._sources_and_extras(shapes)
        self._forget_rearranged_experts(sources)

        stored_tensors = []
        for key in self.names.state:
            if key in sources:
                stored_tensors += self._stored(key, sources[key], shapes)
        stripped = self._stripped_tower(sources)
        unmatched, ties = self._without_sources(sources, stripped)
        stored_tensors += unmatched
        for name, shape in extras.items():
            if shape is not None:
                stored_tensors.append(self._copied(name, shape, OUTSIDE))

        return Table(
            stored=stored_tensors,
            sizes=self._sizes(stored_tensors),
            layers=self.layers,
            tied=self._is_head_tied(),
            attention=self._attention(stored_tensors),
            ignored=_OLD_BUFFERS,
            ties=ties,
            conversions=self.conversions,
            lacks_tower=bool(stripped),
        )

    def _expert_layouts(self) -> dict[str, anatomy.ExpertLayout]:
        """The layout of each module of routed experts in the language model's layers."""
        layouts = {}
        for name, module in self.modules.items():
            if self._layer_of(name) is None:
                continue
            if layout := anatomy.expert_layout(module):
                layouts[name] = layout
        return layouts

    def _sources_and_extras(self, shapes: Shapes) -> tuple[_Sources, Shapes]:
        """Sorts the stored tensors into those that a module takes, and the model's others."""
        sources: _Sources = defaultdict(dict)
        extras = {}
        for name, shape in shapes.items():
            target = self.names.target(name)
            if target.key in self.names.state:
                sources[target.key][name] = target
            elif self._is_extra(name, target.key):
                extras[name] = shape
        return sources, extras

    def _forget_rearranged_experts(self, sources: _Sources) -> None:
        """Stops treating as experts the modules whose loading is not understood.

        It drops a module from `self.experts` if transformers does more to any of its tensors than
        stack, join or transpose them. Those are then not cut into a weight for each expert.
        """
        for key, targets in sources.items():
            first_target = next(iter(targets.values()))
            if first_target.operations not in (*_MERGES, *_STACKS):
                module = key.rpartition(".")[0]
                self.experts.pop(module, None)

    def _without_sources(
        self, sources: _Sources, stripped: Collection[str]
    ) -> tuple[list[StoredTensor], dict[str, str]]:
        """Accounts for the keys that no stored tensor goes to.

        It returns two things. The first has the tensors that the table lists all the same: a tied
        head or embedding, and any required tensor that is missing. The second maps each other tied
        key to its twin that is stored. Keys in `stripped` are passed over.
        """
        stored_tensors = []
        ties = {}
        head_and_embedding = (self.head, self.embedding)
        for key in self.names.state:
            if key in sources or key in self.conversions or key in stripped:
                continue
            twin = next((other for other in self._twins(key) if other in sources), None)
            if twin and key not in head_and_embedding:
                ties[key] = twin
            elif twin and twin not in head_and_embedding:
                # The tied table is stored under a third name.
                in_file = next(iter(sources[twin]))
                stored_tensors.append(StoredTensor(in_file, ((self._info(key),),)))
            elif twin or not self.names.may_be_absent(key):
                # The reader finds a tied copy, or says what is missing.
                in_file = next(iter(self.names.saved([key])))
                stored_tensors.append(StoredTensor(in_file, ((self._info(key),),)))
        return stored_tensors, ties

    def _stripped_tower(self, present: Collection[str]) -> set[str]:
        """The keys outside of the language model, if the files have none of the vision tower's."""
        tower = [key for key in self.names.state if anatomy.VISION.search(key)]
        if not tower or any(key in present for key in tower):
            return set()
        language_model = self.layers.rpartition(".")[0]
        outside = {key for key in self.names.state if not key.startswith(f"{language_model}.")}
        return outside - {self.head}

    def _weight_key(self, module: Any) -> str | None:
        """The key of that module's weight, if the model has both."""
        for name, candidate in self.modules.items():
            if candidate is module and f"{name}.weight" in self.names.state:
                return f"{name}.weight"
        return None

    def _layer_of(self, name: str) -> int | None:
        """The number of the language model's layer that a module or a key lies in."""
        prefix = f"{self.layers}."
        if not name.startswith(prefix):
            return None
        return int(name.removeprefix(prefix).partition(".")[0])

    def _is_head_tied(self) -> bool:
        """Whether the head is tied to the embedding, or the embedding to the head."""
        if self.head is None:
            return False
        return self.embedding in (self.ties.get(self.head), self._tied_to(self.head))

    def _tied_to(self, key: str) -> str | None:
        """The first key that shares the tensor of that one."""
        return next((tied for tied, source in self.ties.items() if source == key), None)

    def _twins(self, key: str) -> list[str]:
        """The other keys of the same tensor."""
        source = self.ties.get(key, key)
        sharing = [tied for tied in self.ties if self.ties[tied] == source]
        return [twin for twin in (source, *sharing) if twin != key]

    def _is_extra(self, name: str, key: str) -> bool:
        """Whether a tensor that no module takes is the model's all the same, as a drafter's is."""
        settings = self._text_settings()
        drafts = any(settings[option] for option in settings if DRAFTS_KEY.search(option))
        if self.names.may_be_unused(key) or "mtp" in name:
            return True
        return self._is_past_the_last(key) and drafts

    def _is_past_the_last(self, key: str) -> bool:
        """Whether a key lies in a layer that is numbered after the model's last."""
        list_name = self.layers.rpartition(".")[2]
        index = re.search(rf"(?:^|\.){list_name}\.(\d+)\.", key)
        return index is not None and int(index[1]) >= len(self.modules[self.layers])

    def _stack_of(self, key: str) -> Stack:
        """Tells a tensor's stack by its key in transformers, whether or not a module takes it."""
        language_model = self.layers.rpartition(".")[0]
        is_in_language_model = key.startswith(language_model) or key == self.head
        if not is_in_language_model and anatomy.AUDIO.search(key):
            return "audio"
        if key not in self.names.state:  # no module takes it
            if anatomy.VISION.search(key):
                return "language"
            is_drafting = "mtp" in key or self._is_past_the_last(key)
            return "drafter" if is_drafting else "language"
        if hasattr(self.model.config, "vision_config") and not is_in_language_model:
            return "tower"
        return "language"

    def _text_settings(self) -> dict[str, Any]:
        """The language model's config, with each value also under its aliases."""
        config = self.model.config.get_text_config()
        settings = vars(config)
        aliased = {alias: settings.get(key) for alias, key in config.attribute_map.items()}
        return settings | aliased

    # Stored tensors.

    def _restacked(self, shapes: Shapes) -> Shapes:
        """Gives experts that were taken apart to be quantized their float names and shapes."""
        restacked: dict[str, tuple[int, ...] | None] = {}
        stacks: dict[tuple[str, str], Shapes | None] = {}  # by layer and experts' module
        for name, shape in shapes.items():
            match = _UNSTACKED.fullmatch(name)
            if not match:
                restacked[name] = shape
                continue
            module = (match[1], match[2])
            if module not in stacks:
                is_loadable = self.names.target(name).key in self.names.state
                stacks[module] = None if is_loadable else self._stacks_of(*module)
            # Experts that transformers loads one by one keep their names. Any other is replaced by
            # its module's stacked tensors, which are the same for all of that module's experts.
            restacked |= stacks[module] or {name: shape}
        return restacked

    def _stacks_of(self, stored_layer: str, inner: str) -> Shapes | None:
        """The float tensors of the experts' module `inner`, in a layer as the files name it."""
        index = stored_layer.split(".")[-2]
        module = f"{self.layers}.{index}.{inner}"
        if module not in self.experts or "mtp" in stored_layer:
            return None
        keys = [f"{module}.{parameter}" for parameter in self.experts[module].parts]
        stacks = {}
        for name, shape in self.names.saved(keys).items():
            within_layer = name.partition(f".{index}.")[2]
            stacks[stored_layer + within_layer] = shape
        return stacks

    def _stored(
        self, key: str, sources: Mapping[str, Target], shapes: Shapes
    ) -> list[StoredTensor]:
        """Describes the stored tensors that one key is made from."""
        module, _, parameter = key.rpartition(".")
        name, target = next(iter(sources.items()))
        if module in self.experts and parameter in self.experts[module].parts:
            if target.operations in _MERGES:
                return self._single_experts(module, parameter, sources)
            return [self._stacked_experts(module, parameter, name, target, shapes[name])]
        if target.converter:
            return self._converted(sources, shapes)
        return [StoredTensor(name, ((self._info(key),),), transposed=self._is_transposed(key))]

    def _expert_info(self, module: str, expert: int, part: str) -> WeightInfo:
        return WeightInfo(
            weight=f"{module}.{expert}.{part}_proj.weight",
            shape=self.experts[module].shape(part),
            kind="expert",
            live=module,
            layer=self._layer_of(module),
            expert=expert,
            part=part,
            fused_as="" if part == "down" else "gate_up_proj",
        )

    def _single_experts(
        self, module: str, parameter: str, sources: Mapping[str, Target]
    ) -> list[StoredTensor]:
        """Describes a parameter of experts that is stored as a tensor for each expert and part."""
        layout = self.experts[module]
        examples = {}  # a stored name, by its part's position in the parameter
        for name, target in sources.items():
            examples[target.converter.source_patterns.index(target.pattern)] = name
        stored_tensors = []
        for expert in range(layout.count):
            for position, part in enumerate(layout.parts[parameter]):
                example = examples.get(position, f"{module}.0.{part}_proj.weight")
                # The last number in the name is the expert's.
                name = re.sub(r"(.*\.)\d+\.", rf"\g<1>{expert}.", example, count=1)
                info = self._expert_info(module, expert, part)
                stored_tensors.append(StoredTensor(name, ((info,),)))
        return stored_tensors

    def _stacked_experts(
        self, module: str, parameter: str, name: str, target: Target, shape: tuple[int, ...] | None
    ) -> StoredTensor:
        """Describes a parameter of experts that is stored as one tensor."""
        layout = self.experts[module]
        parts = layout.parts[parameter]
        stored_layer = name.partition(f".{self._layer_of(module)}.")[0]
        groups = []
        apart = []
        for expert in range(layout.count):
            group = tuple(self._expert_info(module, expert, part) for part in parts)
            groups.append(group)
            for info in group:
                in_file = stored_layer + info.weight.removeprefix(self.layers)
                apart.append(StoredTensor(in_file, ((info,),)))
        is_flipped = bool(target.converter)  # transformers transposes it while loading
        # With check_dims, transformers transposes only if the stored shape is not the parameter's.
        if is_flipped and target.converter.operations[0].check_dims:
            is_flipped = shape != self.names.state[target.key].shape
        return StoredTensor(
            tensor=name,
            groups=tuple(groups),
            transposed=layout.transposed != is_flipped,
            experts="stacked",
            interleaved=layout.interleaved and len(parts) > 1,
            apart=tuple(apart),
        )

    def _converted(self, sources: Mapping[str, Target], shapes: Shapes) -> list[StoredTensor]:
        """Describes tensors that transformers splits, joins or reorders while it loads them.

        The store and the output have such tensors as the files do, and they stay float. The
        `Conversion` makes transformers' own tensor from them when the model is run.
        """
        order = sorted(sources, key=_numeric_order)
        targets = [sources[name] for name in order]
        known = {}
        for name in order:
            shape = shapes[name]
            if shape is None:
                raise UserError(
                    f"{order[0]} in {self.folder} is packed in a way that cannot be read. "
                    "Use the float model."
                )
            known[name] = shape

        def compute(key: str, *values: torch.Tensor) -> torch.Tensor:
            return self.names.converted(targets, values)[key]

        empty_values = [torch.empty(shape, device="meta") for shape in known.values()]
        for key in self.names.converted(targets, empty_values):
            self.conversions[key] = Conversion(tuple(order), partial(compute, key))
        layer = self._layer_of(targets[0].key)
        reason = OUTSIDE if layer is None else "transformers rearranges it while loading"
        return [self._copied(name, shape, reason, layer) for name, shape in known.items()]

    # Weights.

    def _is_transposed(self, key: str) -> bool:
        if not key.endswith(".weight"):
            return False
        return anatomy.is_transposed_linear(self.modules[key.removesuffix(".weight")])

    def _info(self, key: str) -> WeightInfo:
        """Describes the weight of a key that is no expert's."""
        name, _, parameter = key.rpartition(".")
        module = self.modules[name]
        shape = tuple(self.names.state[key].shape)
        if self._is_transposed(key):
            shape = tuple(reversed(shape))
        info = WeightInfo(
            key, shape, live=key, layer=self._layer_of(key), stack=self._stack_of(key)
        )
        if key not in self.parameters:
            return replace(info, kind="buffer")
        if key == self.embedding:
            return replace(info, kind="embedding", part="embedding")
        if parameter == "weight" and isinstance(module, torch.nn.Embedding):
            return replace(info, kind="embedding")
        if key == self.head:
            return replace(info, kind="head", part="head")
        if parameter != "weight" or len(shape) != 2:
            return replace(info, float_reason=self._non_matrix_reason(info, name))
        return self._matrix_info(info, name)

    def _non_matrix_reason(self, info: WeightInfo, name: str) -> str | None:
        """Why a parameter of the module `name` stays float.

        Small ones and vectors need no reason.
        """
        if len(info.shape) <= 2:
            return None
        largest_matrix = math.prod(sorted(info.shape)[-2:])
        is_large_in_a_layer = info.layer is not None and largest_matrix > _SMALL_MATRIX
        if not is_large_in_a_layer and "conv" not in name:
            return None
        class_name = type(self.modules[name]).__name__
        return "a convolution" if "conv" in class_name.lower() else "not a linear layer"

    def _matrix_info(self, info: WeightInfo, name: str) -> WeightInfo:
        """Fills in what the weight matrix of the module `name` is."""
        module = self.modules[name]
        if info.layer is None:
            return replace(info, kind="linear", float_reason=OUTSIDE)
        if fusion.ROUTER.search(name.removeprefix(self.layers)):
            return replace(info, kind="router", float_reason=ROUTER)
        if not anatomy.is_plain_linear(module):
            kind: Kind = "router" if isinstance(module, torch.nn.Linear) else "other"
            return replace(info, kind=kind, float_reason="not a linear layer")
        parent, _, leaf = name.rpartition(".")
        part = fusion.PART_OF.get(leaf, leaf)
        return replace(
            info,
            kind="linear",
            part=part,
            fused_as=self._fused_as(parent, part),
            float_reason=self._float_reason(info),
        )

    def _float_reason(self, info: WeightInfo) -> str | None:
        """Why a plain linear layer stays float, if it does."""
        leaf = info.name.rpartition(".")[2]
        if fusion.GATE.fullmatch(leaf) or info.shape[0] < fusion.FEWEST_OUTPUTS:
            return "a gate"
        if self.names.stays_float32(info.weight):
            return FLOAT32
        if self._twins(info.weight):
            return "shared between layers"
        return None

    def _fused_as(self, parent: str, part: str) -> str:
        """The name of a part's fused set, if `parent` has all its members with inputs as wide."""
        widths = {}
        for leaf, child in self.modules[parent].named_children():
            widths[fusion.PART_OF.get(leaf, leaf)] = getattr(child, "in_features", None)
        for name, members in fusion.FUSED.items():
            if part not in members:
                continue
            if all(widths.get(member, -1) == widths[part] for member in members):
                return name
        return ""

    def _copied(
        self, name: str, shape: tuple[int, ...], reason: str, layer: int | None = None
    ) -> StoredTensor:
        """Describes a tensor that goes from the files to the output as it is, under its name."""
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        info = WeightInfo(
            weight=name,
            shape=shape,
            kind="linear" if is_matrix else "buffer",
            layer=layer,
            float_reason=reason if len(shape) > 1 else None,
            stack=self._stack_of(self.names.target(name).key),
        )
        return StoredTensor(name, ((info,),))

    # The model as a whole.

    def _attention(self, stored_tensors: list[StoredTensor]) -> dict[int, Attention]:
        """For each layer, the module that caches keys and values."""
        parents_in_file = {}  # by the parent's name in transformers
        for stored in stored_tensors:
            if stored.first.module:
                parent = stored.first.module.rpartition(".")[0]
                parents_in_file[parent] = stored.name.rpartition(".")[0]
        attention = {}
        for name, module in self.modules.items():
            layer = self._layer_of(name)
            if layer is None or name not in parents_in_file:
                continue
            if anatomy.caches_keys_and_values(module):
                attention[layer] = Attention(stored=parents_in_file[name], live=name)
        return attention

    def _sizes(self, stored_tensors: list[StoredTensor]) -> Sizes:
        if self.embedding is None:
            raise UserError(
                f"quantkiln finds no embedding table in {self.folder}. That is a limit of ours."
            )
        settings = self._text_settings()
        vocab, width = self.names.state[self.embedding].shape

        def count(*keys: str, otherwise: int) -> int:
            """The first positive integer that the config has under those keys."""
            for key in keys:
                value = settings.get(key)
                if type(value) is int and value > 0:
                    return value
            return otherwise

        heads = count("num_attention_heads", otherwise=1)
        hidden = count("hidden_size", otherwise=width)
        downs = [stored.first for stored in stored_tensors if stored.first.part == "down"]
        mlp_widths = {info.shape[1] for info in downs}
        position_keys = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        return Sizes(
            layers=len(self.modules[self.layers]),
            hidden=hidden,
            heads=heads,
            kv_heads=count("num_key_value_heads", otherwise=heads),
            head_size=count("head_dim", otherwise=hidden // heads),
            # Layers may differ in width, and a number of ranks that divides this divides each.
            ffn=math.gcd(*mlp_widths),
            experts=max((layout.count for layout in self.experts.values()), default=0),
            vocab=vocab,
            positions=count(*position_keys, otherwise=_UNLIMITED_POSITIONS),
        )


def _numeric_order(name: str) -> list[str]:
    """A key for sorting tensors' names, by which expert 2 comes before expert 10."""
    return [word.zfill(9) for word in name.split(".")]
