"""GLM-5, in which an indexer chooses the tokens that each one attends to."""

from __future__ import annotations

from typing import Any

from stages.families.deepseek_v3 import DeepSeekV3Gguf
from stages.families.glm4_moe_lite import Glm4MoeLiteGguf, Glm4MoeLiteMlx
from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import Shapes
from stages.targets.gguf_rope import Metadata

# A flag for each layer. One without an indexer takes the choice of the last layer that has one.
_HAS_INDEXER = "attention.indexer.types"


class GlmMoeDsaGguf(Glm4MoeLiteGguf):
    architecture = "glm-dsa"
    model_type = "glm_moe_dsa"
    keys = DeepSeekV3Gguf.keys | {
        "attention.indexer.head_count": "index_n_heads",
        "attention.indexer.key_length": "index_head_dim",
        "attention.indexer.top_k": "index_topk",
    }
    defaults = DeepSeekV3Gguf.defaults | {"expert_gating_func": 2}  # sigmoid

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        settings = super().settings(config, shapes)
        has_indexer = [kind == "full" for kind in config.indexer_types]
        return settings | {_HAS_INDEXER: has_indexer}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        has_indexer = settings.get(_HAS_INDEXER, [True] * settings["block_count"])
        return super().config(settings, shapes) | {
            "q_lora_rank": settings["attention.q_lora_rank"],
            "indexer_types": ["full" if has else "shared" for has in has_indexer],
        }


class GlmMoeDsaMlx(Glm4MoeLiteMlx):
    model_type = "glm_moe_dsa"
    rope_keys = "nested"
    reads = f"{Glm4MoeLiteMlx.reads} index_topk index_head_dim index_n_heads"

    def keys(self, config: Any) -> Config:
        return super().keys(config) | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

    def assumed(self, config: Any) -> Config:
        return super().assumed(config) | {"indexer_types": ["full"] * config.num_hidden_layers}


class GlmMoeDsaFamily(Family):
    model_types = ("glm_moe_dsa",)
    gguf = (GlmMoeDsaGguf,)
    mlx = GlmMoeDsaMlx
