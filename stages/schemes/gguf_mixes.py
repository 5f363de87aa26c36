"""The block type that llama-quantize gives each tensor in each mix, so that our files are the size of its own."""

from __future__ import annotations

from typing import Literal

from stages.models.table import Sizes
from stages.numerics.block_types import BLOCK_TYPES, BlockType

Mix = Literal[
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1",
    "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
]  # fmt: skip
# For rows that hold no whole number of super-blocks.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def fitting(kind: BlockType, width: int) -> BlockType:
    return BLOCK_TYPES[_FALLBACKS.get(kind.name, kind.name)] if width % kind.length else kind


def type_in_mix(mix: str, role: str, layer: int, sizes: Sizes, has_data: bool) -> BlockType:
    """With data, the mix is the one that llama-quantize makes with an importance matrix."""
    usual = mix if mix in BLOCK_TYPES else mix[:-2]
    if role == "output":
        name = "Q8_0" if mix == "Q8_0" else "Q6_K"
    elif role in ("attn_k", "attn_v", "attn_qkv") and sizes.experts == 8:
        name = "Q8_0"
    elif role in ("attn_v", "attn_qkv"):
        name = _for_values(layer, sizes).get(mix) or usual
        is_70b = sizes.layers == 80 and sizes.kv_heads < sizes.heads
        name = "Q5_K" if is_70b and name in ("Q3_K", "Q4_K") else name
    elif role == "ffn_down":
        name = _for_down(layer, sizes.layers, has_data).get(mix) or usual
    elif role == "attn_output" and sizes.experts == 8:
        name = "Q5_K" if mix.startswith(("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4", "Q4_K")) else usual
    elif role == "attn_output":
        name = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix, usual)
    else:
        name = usual
    return BLOCK_TYPES[name]


def _for_values(layer: int, sizes: Sizes) -> dict[str, str | None]:
    are_few = sizes.heads >= 4 * sizes.kv_heads
    return {
        "Q2_K": "Q4_K" if are_few else "Q3_K",
        "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if layer < 4 else None,
        **dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K" if are_few else None),
        **_in_some_layers(layer, sizes.layers),
    }


def _for_down(layer: int, count: int, has_data: bool) -> dict[str, str | None]:
    early = {"Q4_K_S": "Q5_K"} | (
        {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if has_data else {"IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
    )
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if layer < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        **(early if layer < count // 8 else {}),
        **_in_some_layers(layer, count),
    }


def _in_some_layers(layer: int, count: int) -> dict[str, str]:
    is_chosen = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
    return {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"} if is_chosen else {}
