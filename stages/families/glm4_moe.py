"""GLM-4.5."""

from __future__ import annotations

from typing import Any

from stages.families.deepseek_v3 import RoutedGguf
from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import SIGMOID, GgufLayout, Shapes
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import ROUTING_KEYS, MlxLayout


class Glm4MoeGguf(RoutedGguf):
    architecture = "glm4moe"
    model_type = "glm4_moe"
    drafts = True
    ropes = (*GgufLayout.ropes, "partial")
    defaults = RoutedGguf.defaults | SIGMOID

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            "post_attention_layernorm": "post_attention_norm",
            # These are the drafting layer's.
            "eh_proj": "nextn.eh_proj",
            "enorm": "nextn.enorm",
            "hnorm": "nextn.hnorm",
            "embed_tokens": "nextn.embed_tokens",
            "shared_head.head": "nextn.shared_head_head",
            "shared_head.norm": "nextn.shared_head_norm",
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        config["attention_bias"] = "blk.0.attn_q.bias" in shapes
        config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in shapes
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
