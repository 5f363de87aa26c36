"""GLM-4.5."""

from __future__ import annotations

from typing import Any

from stages.families.deepseek_v3 import RoutedGguf
from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    SIGMOID,
    GgufLayout,
    Shapes,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import (
    ROUTING_KEYS,
    MlxLayout,
)


class Glm4MoeGguf(RoutedGguf):
    architecture = "glm4moe"
    model_type = "glm4_moe"
    drafts = True
    ropes = (*GgufLayout.ropes, "partial")
    defaults = RoutedGguf.defaults | SIGMOID

    def inside(self, config: Any) -> Places:
        drafter = (
            "eh_proj",
            "enorm",
            "hnorm",
            "embed_tokens",
            "shared_head.head",
            "shared_head.norm",
        )
        return {
            **super().inside(config),
            "post_attention_layernorm": "post_attention_norm",
            **{name: f"nextn.{name.replace('.', '_')}" for name in drafter},
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        optional = {
            "attention_bias": "blk.0.attn_q.bias",
            "use_qk_norm": "blk.0.attn_q_norm.weight",
        }
        config: Config = super().config(settings, shapes) | {
            key: name in shapes for key, name in optional.items()
        }
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config


class Glm4MoeMlx(MlxLayout):
    model_type = "glm4_moe"
    head = "required"
    ropes = ("default",)
    has_partial_rope = True
    reads = f"{ROUTING_KEYS} use_qk_norm"


class Glm4MoeFamily(Family):
    model_types = ("glm4_moe",)
    gguf = (Glm4MoeGguf,)
    mlx = Glm4MoeMlx
