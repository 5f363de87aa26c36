"""The module table of a model that has no declaration, from transformers' empty model and the files' headers.

In the store its tensors have the names of transformers' modules, whichever spelling the files use.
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

OUTSIDE = "outside the language model's layers"
ROUTER, FLOAT32 = KEPT_FINE = ("a router", "the model keeps it in float32")
_OLD_BUFFERS = (
    "*rotary_emb.inv_freq",
    "*position_ids",
    "*.attn.bias",
    "*.attn.masked_bias",
    "*attention.masked_bias",
)
_MERGES = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_STACKS: tuple[list[str], ...] = ([], ["Transpose"])
_UNSTACKED = re.compile(r"(.+?\.\d+\.)(.+)\.\d+\.(?:gate|up|down)_proj\.weight")


def check_size(settings: Mapping[str, Any]) -> None:
    """Before transformers builds a module for each layer that a config claims."""
    for key, value in settings.items():
        if isinstance(value, dict):
            check_size(value)
        elif (
            re.search(r"(layers?|experts)$", key)
            and type(value) is int
            and value * 10 > MODULE_LIMIT
        ):
            raise ValueError(f"it describes more than the limit of {MODULE_LIMIT} modules")


def discovered_table(model: Any, shapes: Shapes | None, folder: Path) -> Table:
    """Without `shapes`, the files are taken to be what transformers would save."""
    return _Discovery(model, folder).table(shapes)


class _Discovery:
    def __init__(self, model: Any, folder: Path) -> None:
        self.model, self.folder, self.names = model, folder, StoredNames(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        self.layers, self.ties = anatomy.layer_list(model), self.names.ties()
        self.experts = {
            name: layout
            for name, module in self.modules.items()
            if self._layer_of(name) is not None and (layout := anatomy.expert_layout(module))
        }
        if len(self.modules) + sum(3 * each.count for each in self.experts.values()) > MODULE_LIMIT:
            raise UserError(f"{folder} describes more than the limit of {MODULE_LIMIT} modules.")
        self.embedding = self._weight_key(model.get_input_embeddings())
        self.head = self._weight_key(model.get_output_embeddings())
        self.conversions: dict[str, Conversion] = {}

    def table(self, shapes: Shapes | None) -> Table:
        state = self.names.state
        if shapes is None:
            shapes = self.names.saved(key for key in state if key not in self.ties)
        sources: dict[str, dict[str, Target]] = defaultdict(dict)
        unused = {}
        for name, shape in (shapes := self._restacked(shapes)).items():
            if (target := self.names.target(name)).key in state:
                sources[target.key][name] = target
            elif self._is_extra(name, target.key):
                unused[name] = shape
        for (
            key,
            targets,
        ) in sources.items():  # experts of which any part is rearranged are tensors like any other
            if next(iter(targets.values())).operations not in (*_MERGES, *_STACKS):
                self.experts.pop(key.rpartition(".")[0], None)
        tied = self.head is not None and self.embedding in (
            self.ties.get(self.head),
            self._tied_to(self.head),
        )
        stored_tensors = [
            stored
            for key in state
            if key in sources
            for stored in self._stored(key, sources[key], shapes)
        ]
        ties, stripped = {}, self._stripped_tower(sources)
        for key in state:
            if key in sources or key in self.conversions or key in stripped:
                continue
            twin = next((each for each in self._twins(key) if each in sources), None)
            if twin and key not in (self.head, self.embedding):
                ties[key] = twin
            elif twin and twin not in (
                self.head,
                self.embedding,
            ):  # the tied table is stored under a third name
                stored_tensors.append(
                    StoredTensor(next(iter(sources[twin])), ((self._info(key),),))
                )
            elif twin or not self.names.may_be_absent(
                key
            ):  # the reader finds a tied copy, or says what is missing
                in_file = next(iter(self.names.saved([key])))
                stored_tensors.append(StoredTensor(in_file, ((self._info(key),),)))
        stored_tensors += [
            self._copied(name, shape, OUTSIDE)
            for name, shape in unused.items()
            if shape is not None
        ]
        sizes = self._sizes(stored_tensors)
        return Table(
            stored_tensors,
            sizes,
            self.layers,
            tied,
            self._attention(stored_tensors),
            _OLD_BUFFERS,
            ties,
            self.conversions,
            bool(stripped),
        )

    def _stripped_tower(self, present: Collection[str]) -> set[str]:
        """The keys outside of the language model, if the files have none of the vision tower's."""
        tower = [key for key in self.names.state if anatomy.VISION.search(key)]
        if not tower or any(key in present for key in tower):
            return set()
        language_model = self.layers.rpartition(".")[0]
        return {
            key
            for key in self.names.state
            if not key.startswith(f"{language_model}.") and key != self.head
        }

    def _weight_key(self, module: Any) -> str | None:
        keys = (f"{name}.weight" for name, each in self.modules.items() if each is module)
        return next((key for key in keys if key in self.names.state), None)

    def _layer_of(self, name: str) -> int | None:
        return (
            int(name[len(self.layers) + 1 :].partition(".")[0])
            if name.startswith(f"{self.layers}.")
            else None
        )

    def _tied_to(self, key: str) -> str | None:
        return next((tied for tied, source in self.ties.items() if source == key), None)

    def _twins(self, key: str) -> list[str]:
        """The other keys of the same tensor."""
        source = self.ties.get(key, key)
        return [
            each
            for each in (source, *(k for k, v in self.ties.items() if v == source))
            if each != key
        ]

    def _is_extra(self, name: str, key: str) -> bool:
        """Whether a tensor that no module takes belongs to the model all the same, as a layer that drafts tokens."""
        drafts = any(
            value for option, value in self._text_settings().items() if DRAFTS_KEY.search(option)
        )
        return (
            self.names.may_be_unused(key)
            or "mtp" in name
            or (self._is_past_the_last(key) and drafts)
        )

    def _is_past_the_last(self, key: str) -> bool:
        index = re.search(rf"(?:^|\.){self.layers.rpartition('.')[2]}\.(\d+)\.", key)
        return index is not None and int(index[1]) >= len(self.modules[self.layers])

    def _stack_of(self, key: str) -> Stack:
        """By a tensor's key in transformers, whether or not a module takes it."""
        is_in_language_model = key.startswith(self.layers.rpartition(".")[0]) or key == self.head
        if not is_in_language_model and anatomy.AUDIO.search(key):
            return "audio"
        is_unused = key not in self.names.state
        if (
            is_unused
            and not anatomy.VISION.search(key)
            and ("mtp" in key or self._is_past_the_last(key))
        ):
            return "drafter"
        has_tower = hasattr(self.model.config, "vision_config")
        return "tower" if has_tower and not (is_in_language_model or is_unused) else "language"

    def _text_settings(self) -> dict[str, Any]:
        config = self.model.config.get_text_config()
        return vars(config) | {
            alias: vars(config).get(own) for alias, own in config.attribute_map.items()
        }

    # Stored tensors.

    def _restacked(self, shapes: Shapes) -> Shapes:
        """Experts that were taken apart to be quantized, under the names that they have as floats."""
        result: dict[str, tuple[int, ...] | None] = {}
        stacks: dict[tuple[str, str], Shapes | None] = {}
        for name, shape in shapes.items():
            match = _UNSTACKED.fullmatch(name)
            if match and (key := (match[1], match[2])) not in stacks:
                stacks[key] = (
                    None
                    if self.names.target(name).key in self.names.state
                    else self._stacks_of(*key)
                )
            result |= (match and stacks[match[1], match[2]]) or {name: shape}
        return result

    def _stacks_of(self, stored_layer: str, inner: str) -> Shapes | None:
        index = stored_layer.split(".")[-2]
        if (
            module := f"{self.layers}.{index}.{inner}"
        ) not in self.experts or "mtp" in stored_layer:
            return None
        saved = self.names.saved(
            f"{module}.{parameter}" for parameter in self.experts[module].parts
        )
        return {
            stored_layer + name.partition(f".{index}.")[2]: shape for name, shape in saved.items()
        }

    def _stored(
        self, key: str, sources: Mapping[str, Target], shapes: Shapes
    ) -> list[StoredTensor]:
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
        layout, name = self.experts[module], f"{module}.{expert}.{part}_proj.weight"
        fused_as = "" if part == "down" else "gate_up_proj"
        return WeightInfo(
            name,
            layout.shape(part),
            "expert",
            module,
            self._layer_of(module),
            expert,
            part,
            fused_as,
        )

    def _single_experts(
        self, module: str, parameter: str, sources: Mapping[str, Target]
    ) -> list[StoredTensor]:
        layout = self.experts[module]
        examples = {
            target.converter.source_patterns.index(target.pattern): name
            for name, target in sources.items()
        }
        stored_tensors = []
        for expert in range(layout.count):
            for position, part in enumerate(layout.parts[parameter]):
                example = examples.get(position, f"{module}.0.{part}_proj.weight")
                name = re.sub(r"(.*\.)\d+\.", rf"\g<1>{expert}.", example, count=1)
                stored_tensors.append(
                    StoredTensor(name, ((self._expert_info(module, expert, part),),))
                )
        return stored_tensors

    def _stacked_experts(
        self, module: str, parameter: str, name: str, target: Target, shape: tuple[int, ...] | None
    ) -> StoredTensor:
        layout, layer = self.experts[module], self._layer_of(module)
        parts = layout.parts[parameter]
        groups = tuple(
            tuple(self._expert_info(module, expert, part) for part in parts)
            for expert in range(layout.count)
        )
        is_flipped = bool(target.converter)
        if is_flipped and target.converter.operations[0].check_dims:
            is_flipped = shape != self.names.state[target.key].shape
        stored_layer = name.partition(f".{layer}.")[0]
        apart = tuple(
            StoredTensor(stored_layer + info.weight.removeprefix(self.layers), ((info,),))
            for group in groups
            for info in group
        )
        interleaved = layout.interleaved and len(parts) > 1
        return StoredTensor(
            name, groups, layout.transposed != is_flipped, "stacked", interleaved, apart
        )

    def _converted(self, sources: Mapping[str, Target], shapes: Shapes) -> list[StoredTensor]:
        """Tensors whose values transformers moves are stored and kept as they are."""
        order = sorted(sources, key=lambda name: [each.zfill(9) for each in name.split(".")])
        targets = [sources[name] for name in order]
        known = {name: shape for name in order if (shape := shapes[name]) is not None}
        if len(known) < len(order):
            raise UserError(
                f"{order[0]} in {self.folder} is packed in a way that cannot be read. Use the float model."
            )

        def compute(key: str, *values: torch.Tensor) -> torch.Tensor:
            return self.names.converted(targets, values)[key]

        for key in self.names.converted(
            targets, [torch.empty(shape, device="meta") for shape in known.values()]
        ):
            self.conversions[key] = Conversion(tuple(order), partial(compute, key))
        layer, reason = self._layer_of(targets[0].key), "transformers rearranges it while loading"
        return [
            self._copied(name, shape, OUTSIDE if layer is None else reason, layer)
            for name, shape in known.items()
        ]

    # Weights.

    def _is_transposed(self, key: str) -> bool:
        return key.endswith(".weight") and anatomy.is_transposed_linear(
            self.modules[key.rpartition(".")[0]]
        )

    def _info(self, key: str) -> WeightInfo:
        name, _, parameter = key.rpartition(".")
        module, shape, layer = (
            self.modules[name],
            tuple(self.names.state[key].shape),
            self._layer_of(key),
        )
        info = WeightInfo(
            key,
            shape[::-1] if self._is_transposed(key) else shape,
            "other",
            key,
            layer,
            stack=self._stack_of(key),
        )
        if key not in self.parameters:
            return replace(info, kind="buffer")
        if key == self.embedding or (
            parameter == "weight" and isinstance(module, torch.nn.Embedding)
        ):
            return replace(
                info, kind="embedding", part="embedding" if key == self.embedding else ""
            )
        if key == self.head:
            return replace(info, kind="head", part="head")
        if parameter != "weight" or len(shape) != 2:
            unusual = layer is not None and len(shape) > 2 and math.prod(sorted(shape)[-2:]) > 1024
            reason = (
                "a convolution" if "conv" in type(module).__name__.lower() else "not a linear layer"
            )
            return replace(
                info,
                float_reason=reason if unusual or (len(shape) > 2 and "conv" in name) else None,
            )
        if layer is None:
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
        if (
            fusion.GATE.fullmatch(info.name.rpartition(".")[2])
            or info.shape[0] < fusion.FEWEST_OUTPUTS
        ):
            return "a gate"
        if self.names.stays_float32(info.weight):
            return FLOAT32
        return "shared between layers" if self._twins(info.weight) else None

    def _fused_as(self, parent: str, part: str) -> str:
        children = self.modules[parent].named_children()
        widths = {
            fusion.PART_OF.get(leaf, leaf): getattr(child, "in_features", None)
            for leaf, child in children
        }
        for name, members in fusion.FUSED.items():
            if part in members and all(
                widths.get(member, -1) == widths[part] for member in members
            ):
                return name
        return ""

    def _copied(
        self, name: str, shape: tuple[int, ...], reason: str, layer: int | None = None
    ) -> StoredTensor:
        kind: Kind = "linear" if len(shape) == 2 and name.endswith(".weight") else "buffer"
        stack = self._stack_of(self.names.target(name).key)
        info = WeightInfo(
            name,
            shape,
            kind,
            layer=layer,
            float_reason=reason if len(shape) > 1 else None,
            stack=stack,
        )
        return StoredTensor(name, ((info,),))

    # The model as a whole.

    def _attention(self, stored_tensors: list[StoredTensor]) -> dict[int, Attention]:
        in_file = {
            stored.first.module.rpartition(".")[0]: stored.name
            for stored in stored_tensors
            if stored.first.module
        }
        return {
            layer: Attention(in_file[name].rpartition(".")[0], name)
            for name, module in self.modules.items()
            if (layer := self._layer_of(name)) is not None
            and name in in_file
            and anatomy.caches_keys_and_values(module)
        }

    def _sizes(self, stored_tensors: list[StoredTensor]) -> Sizes:
        if self.embedding is None:
            raise UserError(
                f"quantkiln finds no embedding table in {self.folder}. That is a limit of ours."
            )
        settings, (vocab, width) = self._text_settings(), self.names.state[self.embedding].shape

        def count(*keys: str, otherwise: int) -> int:
            return next(
                (value for key in keys if type(value := settings.get(key)) is int and value > 0),
                otherwise,
            )

        heads, hidden = (
            count("num_attention_heads", otherwise=1),
            count("hidden_size", otherwise=width),
        )
        return Sizes(
            layers=len(self.modules[self.layers]),
            hidden=hidden,
            heads=heads,
            kv_heads=count("num_key_value_heads", otherwise=heads),
            head_size=count("head_dim", otherwise=hidden // heads),
            ffn=math.gcd(
                *{stored.first.shape[1] for stored in stored_tensors if stored.first.part == "down"}
            ),
            experts=max((each.count for each in self.experts.values()), default=0),
            vocab=vocab,
            positions=count(
                "max_position_embeddings", "max_target_positions", "max_seq_len", otherwise=1 << 24
            ),
        )
