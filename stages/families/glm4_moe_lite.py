"""GLM-4.7 Flash, which computes as DeepSeek-V3 does."""

from __future__ import annotations

from typing import Any

from pipeline.errors import UserError
from stages.families.deepseek_v3 import DENSE_LAYERS, DeepSeekV3Gguf, DeepSeekV3Mlx
from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import Shapes
from stages.targets.gguf_rope import Metadata


def dense_layers(config: Any) -> int:
    """Counts the layers without experts. They must come first, as engines know only how many."""
    count: int = config.mlp_layer_types.count("dense")
    if "dense" in config.mlp_layer_types[count:]:
        raise UserError(
            "llama.cpp and mlx-lm have no dense layer after one with experts. Use another export."
        )
    return count


class Glm4MoeLiteGguf(DeepSeekV3Gguf):
    inert = ("mlp_layer_types", "head_dim", "first_k_dense_replace")

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | {DENSE_LAYERS: dense_layers(config)}


class Glm4MoeLiteMlx(DeepSeekV3Mlx):
    model_type = "glm4_moe_lite"
    reads = f"{DeepSeekV3Mlx.reads} mlp_layer_types"

    def keys(self, config: Any) -> Config:
        return {"first_k_dense_replace": dense_layers(config), "moe_layer_freq": 1}


class Glm4MoeLiteFamily(Family):
    model_types = ("glm4_moe_lite",)
    gguf = (Glm4MoeLiteGguf,)
    mlx = Glm4MoeLiteMlx
