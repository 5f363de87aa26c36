"""The block type that llama-quantize gives each tensor in each mix.

A *mix* is one of its presets, such as Q4_K_M: a usual type, and finer ones for some tensors. We
follow its rules so that our files are the size of its own. The thresholds here are therefore its
choices, such as exactly 8 experts or the first eighth of the layers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from pipeline.store import Store
from stages.engines.llama_cpp import FINER_AT_70B
from stages.formats.gguf.converted import CONVERTED
from stages.formats.gguf.layout import family_of, matrices_of
from stages.formats.gguf.settings import settings_for
from stages.models.model import model_of
from stages.numerics.block_types import BLOCK_TYPES, SUPER_BLOCK, BlockType
from stages.targets.gguf_layout import HEADS, KV_HEADS
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import TargetTensor

Mix = Literal[
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M",
    "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M",
    "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M",
]  # fmt: skip
_SMALLEST_BLOCK = 32  # weights
# For rows that hold no whole number of super-blocks.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# The type of most tensors, in the mixes whose names do not say it.
_USUAL = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
Types = dict[str, str]  # a type's name by mix. A mix that is not there gives its usual type
# The finer type that each IQ2 mix gives its sensitive tensors.
_ABOVE_TWO_BITS: Types = {"IQ2_XXS": "Q2_K", "IQ2_XS": "Q2_K", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}
_MORE_BITS: Types = {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}


def fitting(kind: BlockType, width: int) -> BlockType | None:
    """The type for rows of this width: `kind`, its fallback, or None if no block fits."""
    if width % _SMALLEST_BLOCK:
        return None
    if width % kind.length:
        return BLOCK_TYPES[_FALLBACKS.get(kind.name, "IQ4_NL")]
    return kind


def types_in_mix(mix: str, store: Store, has_data: bool) -> dict[TargetTensor, BlockType]:
    """Each matrix's type in a mix, before any fallback.

    `has_data` says that calibration samples or an importance matrix guide the rounding. The mix is
    then the one that llama-quantize makes with an importance matrix.
    """
    matrices = matrices_of(store)
    is_tied = not any(tensor.name == "output.weight" for tensor in matrices)
    rules = _rules_for(store, is_tied, has_data)
    usual = _usual_type(mix)
    ordered = sorted(matrices, key=lambda tensor: (tensor.layer or 0, tensor.name))
    value_names = (".attn_v.weight", ".attn_qkv.weight")
    values = [tensor for tensor in ordered if tensor.name.endswith(value_names)]
    downs = [tensor for tensor in ordered if "ffn_down" in tensor.name]

    names = {tensor: rules.others(tensor, is_tied).get(mix, usual) for tensor in ordered}
    for index, tensor in enumerate(values):
        names[tensor] = rules.values(index, len(values), usual).get(mix, usual)
    for index, tensor in enumerate(downs):
        names[tensor] = rules.down(index, tensor.layer or 0).get(mix, usual)
    return {tensor: BLOCK_TYPES[names[tensor]] for tensor in matrices}


def _usual_type(mix: str) -> str:
    if mix in _USUAL:
        return _USUAL[mix]
    if mix in BLOCK_TYPES:
        return mix
    return mix[:-2]  # without its _S, _M or _L


def _rules_for(store: Store, is_tied: bool, has_data: bool) -> _Rules:
    architecture, settings = _settings_of(store, is_tied)
    heads = _in_first_layer(settings.get(HEADS, 0))
    kv_heads = _in_first_layer(settings.get(KV_HEADS, heads))
    heads_per_kv_head = heads // kv_heads if kv_heads else 0
    layers = max(tensor.layer or 0 for tensor in matrices_of(store)) + 1
    return _Rules(
        layers=layers,
        experts=settings.get("expert_count", 0),
        has_few_values=heads_per_kv_head >= 4,
        is_70b=layers == 80 and architecture in FINER_AT_70B and heads_per_kv_head > 1,
        has_data=has_data,
    )


def _settings_of(store: Store, is_tied: bool) -> tuple[str, Metadata]:
    """The file's architecture, and its keys under that."""
    if converted := CONVERTED.get(store):
        prefix = f"{converted.architecture}."
        settings = {key.removeprefix(prefix): value for key, value in converted.metadata.items()}
        return converted.architecture, settings
    model = model_of(store)
    family, _ = family_of(model)
    settings = settings_for(model, is_tied or model.table.tied, warn=lambda _: None)
    return family.architecture, settings


def _in_first_layer(count: int | list[int]) -> int:
    """The first layer's count, where each has its own. llama-quantize looks at no other."""
    return count[0] if isinstance(count, list) else count


@dataclass(frozen=True)
class _Rules:
    """llama-quantize's rules for one model. Each method gives one tensor's type in every mix."""

    layers: int
    experts: int
    has_few_values: bool  # four or more heads share a KV head
    is_70b: bool  # it has 80 layers and shared KV heads, in an architecture of `FINER_AT_70B`
    has_data: bool  # as in `types_in_mix`

    def others(self, tensor: TargetTensor, is_tied: bool) -> Types:
        """The types of a tensor that is neither a value projection nor a down projection."""
        role = tensor.name.split(".")[-2]
        if role == "output" or (role.endswith("token_embd") and is_tied):
            if tensor.shape[-1] % SUPER_BLOCK:
                return _in_all("Q8_0")
            return _in_all("Q6_K") | _in(["IQ2", "IQ3_XXS"], "Q5_K") | {"Q8_0": "Q8_0"}
        if role.endswith("token_embd"):
            return _ABOVE_TWO_BITS | {"IQ3_XXS": "IQ3_S"}
        if role == "attn_k" and self.experts == 8:
            return _in_all("Q8_0") | _in(["IQ2"], "Q4_K")
        if role in ("attn_q", "attn_k"):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}
        if role == "attn_output" and self.experts == 8:
            return _in(["Q2_K", "Q3_K_S", "Q3_K_M", "IQ", "Q4_K"], "Q5_K")
        if role == "attn_output":
            finer = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K"}
            return _in(["IQ2_S", "IQ2_M", "IQ3_XXS"], "IQ3_S") | finer
        if role.startswith(("ffn_gate", "ffn_up")) and _is_inner(tensor.layer or 0, self.layers):
            return {"IQ3_XS": "IQ3_XXS"}
        return {}

    def values(self, index: int, count: int, usual: str) -> Types:
        """The types of a value projection, which is number `index` of `count`."""
        types = _in_all(usual) | {
            "Q2_K": "Q3_K",
            "IQ3_XXS": "IQ3_XXS" if self.has_data else "IQ3_S",
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else "Q4_K",
        }
        if self.has_few_values:
            types |= _in(["IQ4"], "Q5_K") | _in(["Q2_K", "IQ3"], "Q4_K")
        if _gets_more_bits(index, count):
            types |= _MORE_BITS
        if self.is_70b:
            types |= {mix: "Q5_K" for mix, name in types.items() if name in ("Q3_K", "Q4_K")}
        if self.experts == 8:
            types = _in_all("Q8_0")
        # The IQ2 mixes have a rule of their own, which holds over all those.
        if self.has_few_values or self.experts >= 4:
            return types | _in(["IQ2"], "Q4_K")
        return types | _ABOVE_TWO_BITS

    def down(self, index: int, layer: int) -> Types:
        """The types of a down projection, which is number `index` of those.

        The IQ2 mixes place it by `index`. So do the others, but in a model with experts, whose
        layers may have several down projections, they place it by `layer`.
        """
        place = layer if self.experts > 1 else index
        is_early = place < self.layers // 8
        gets_more_bits = _gets_more_bits(place, self.layers)
        types = {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if place < self.layers // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
        }
        if not self.has_data:
            types["IQ3_XXS"] = "Q3_K"
        if is_early or (self.experts == 8 and gets_more_bits):
            types["IQ3_M"] = "Q4_K"
        if is_early:
            types["Q4_K_S"] = "Q5_K"
            if self.has_data:
                types |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}
            else:
                types |= _in(["IQ4"], "Q5_K") | {"IQ3_XXS": "Q4_K"}
        if index < self.layers // 8:
            types |= _ABOVE_TWO_BITS
        if gets_more_bits:
            types |= _MORE_BITS
        return types


def _in_all(name: str) -> Types:
    """One type in every mix."""
    return dict.fromkeys(get_args(Mix), name)


def _in(prefixes: list[str], name: str) -> Types:
    """One type in the mixes that start with any of the prefixes."""
    return {mix: name for mix in get_args(Mix) if mix.startswith(tuple(prefixes))}


def _is_inner(layer: int, count: int) -> bool:
    """Whether a layer is in neither the first nor the last eighth."""
    return count // 8 <= layer < 7 * count // 8


def _gets_more_bits(layer: int, count: int) -> bool:
    """Whether a layer is an outer one, or every third of the inner ones."""
    return not _is_inner(layer, count) or (layer - count // 8) % 3 == 2
