"""SmolLM3."""

from __future__ import annotations

from typing import Any

from stages.families.llama import LlamaMlx
from stages.models.family import Family
from stages.targets.gguf_layout import GgufLayout, paired
from stages.targets.layout import Places


class SmolLm3Gguf(GgufLayout):
    """The layout in which every fourth layer has no RoPE, as by transformers' default."""

    architecture = "smollm3"
    model_type = "smollm3"
    inert = ("no_rope_layer_interval",)

    def inside(self, config: Any) -> Places:
        return {**super().inside(config), **paired(config)}


class SmolLm3Mlx(LlamaMlx):
    model_type = "smollm3"
    reads = f"{LlamaMlx.reads} no_rope_layers no_rope_layer_interval"


class SmolLm3Family(Family):
    model_types = ("smollm3",)
    gguf = (SmolLm3Gguf,)
    mlx = SmolLm3Mlx
