"""The block type that llama-quantize gives each tensor in each mix, so that our files are the size of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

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
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1",
    "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M",
]  # fmt: skip
# For rows that hold no whole number of super-blocks.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_USUAL = {
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "IQ3_XS": "IQ3_S",
    "IQ3_M": "IQ3_S",
}  # where the name does not say
Types = dict[str, Any]  # by mix: a type's name, or None for the usual
_ABOVE_TWO_BITS: Types = {"IQ2_XXS": "Q2_K", "IQ2_XS": "Q2_K", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}


def fitting(kind: BlockType, width: int) -> BlockType | None:
    if width % 32:
        return None
    return BLOCK_TYPES[_FALLBACKS.get(kind.name, "IQ4_NL")] if width % kind.length else kind


def types_in_mix(mix: str, store: Store, has_data: bool) -> dict[TargetTensor, BlockType]:
    """With data, the mix is the one that llama-quantize makes with an importance matrix."""
    matrices = matrices_of(store)
    is_tied = not any(each.name == "output.weight" for each in matrices)
    architecture, settings = _settings_of(store, is_tied)
    heads = _in_first_layer(settings.get(HEADS, 0))
    kv_heads = _in_first_layer(settings.get(KV_HEADS, heads))
    sharing, layers = kv_heads and heads // kv_heads, max(each.layer or 0 for each in matrices) + 1
    is_70b = layers == 80 and architecture in FINER_AT_70B and sharing > 1
    rules = _Rules(layers, settings.get("expert_count", 0), sharing >= 4, is_70b, has_data)
    ordered = sorted(matrices, key=lambda each: (each.layer or 0, each.name))
    values = [
        each for each in ordered if each.name.endswith((".attn_v.weight", ".attn_qkv.weight"))
    ]
    downs = [each for each in ordered if "ffn_down" in each.name]
    usual = _USUAL.get(mix, mix if mix in BLOCK_TYPES else mix[:-2])
    found = {each: rules.others(each, is_tied).get(mix) for each in ordered}
    found |= {
        each: rules.values(index, len(values), usual).get(mix) for index, each in enumerate(values)
    }
    found |= {each: rules.down(index, each.layer or 0).get(mix) for index, each in enumerate(downs)}
    return {each: BLOCK_TYPES[found[each] or usual] for each in matrices}


def _settings_of(store: Store, is_tied: bool) -> tuple[str, Metadata]:
    """The file's architecture, and its keys under that."""
    if converted := CONVERTED.get(store):
        prefix = f"{converted.architecture}."
        return converted.architecture, {
            key.removeprefix(prefix): value for key, value in converted.metadata.items()
        }
    model = model_of(store)
    return family_of(model)[0].architecture, settings_for(
        model, is_tied or model.table.tied, lambda _: None
    )


def _in_first_layer(count: int | list[int]) -> int:
    """llama-quantize looks at no other."""
    return count[0] if isinstance(count, list) else count


@dataclass(frozen=True)
class _Rules:
    layers: int
    experts: int
    has_few_values: bool
    is_70b: bool
    has_data: bool

    def others(self, tensor: TargetTensor, is_tied: bool) -> Types:
        role, has_eight = tensor.name.split(".")[-2], self.experts == 8
        if role == "output" or (role.endswith("token_embd") and is_tied):
            finer = _all("Q6_K") | _all("Q5_K", "IQ2", "IQ3_XXS") | {"Q8_0": "Q8_0"}
            return _all("Q8_0") if tensor.shape[-1] % SUPER_BLOCK else finer
        if role.endswith("token_embd"):
            return _ABOVE_TWO_BITS | {"IQ3_XXS": "IQ3_S"}
        if role == "attn_k" and has_eight:
            return _all("Q8_0") | _all("Q4_K", "IQ2")
        if role in ("attn_q", "attn_k"):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}
        if role == "attn_output" and has_eight:
            return _all("Q5_K", "Q2_K", "Q3_K_S", "Q3_K_M", "IQ", "Q4_K")
        if role == "attn_output":
            finer = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K"}
            return _all("IQ3_S", "IQ2_S", "IQ2_M", "IQ3_XXS") | finer
        is_inner = self.layers // 8 <= (tensor.layer or 0) < 7 * self.layers // 8
        return {"IQ3_XS": "IQ3_XXS"} if role.startswith(("ffn_gate", "ffn_up")) and is_inner else {}

    def values(self, index: int, count: int, usual: str) -> Types:
        found = {
            **_all(usual),
            "Q2_K": "Q3_K",
            "IQ3_XXS": "IQ3_XXS" if self.has_data else "IQ3_S",
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else "Q4_K",
            **(_all("Q5_K", "IQ4") | _all("Q4_K", "Q2_K", "IQ3") if self.has_few_values else {}),
            **_in_some_layers(index, count),
        }
        if self.is_70b:
            found |= {mix: "Q5_K" for mix, name in found.items() if name in ("Q3_K", "Q4_K")}
        lowest = (
            _all("Q4_K", "IQ2") if self.has_few_values or self.experts >= 4 else _ABOVE_TWO_BITS
        )
        return (_all("Q8_0") if self.experts == 8 else found) | lowest

    def down(self, index: int, layer: int) -> Types:
        """In the IQ2 mixes it counts tensors, and in the others layers if there are experts."""
        place = layer if self.experts > 1 else index
        is_early, some = place < self.layers // 8, _in_some_layers(place, self.layers)
        early = (
            {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}
            if self.has_data
            else _all("Q5_K", "IQ4") | {"IQ3_XXS": "Q4_K"}
        )
        return {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if place < self.layers // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "IQ3_XXS": None if self.has_data else "Q3_K",
            "IQ3_M": "Q4_K" if is_early or (self.experts == 8 and some) else None,
            **(early | {"Q4_K_S": "Q5_K"} if is_early else {}),
            **(_ABOVE_TWO_BITS if index < self.layers // 8 else {}),
            **some,
        }


def _all(name: str, *prefixes: str) -> Types:
    """For every mix, or for those that start so."""
    return {mix: name for mix in Mix.__args__ if mix.startswith(prefixes or "")}  # type: ignore[attr-defined]


def _in_some_layers(layer: int, count: int) -> Types:
    is_chosen = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
    return {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"} if is_chosen else {}
