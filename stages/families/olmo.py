"""OLMo 2 and 3."""

from __future__ import annotations

from typing import Any

from stages.models.family import Family
from stages.models.obeyed import FULL, SLIDING
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import LOCAL_BASE, PERIOD, WINDOW, GgufLayout, WindowedGguf
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import MlxLayout


class Olmo2Gguf(GgufLayout):
    architecture = "olmo2"
    model_type = "olmo2"
    head = "required"
    has_head_size = False

    def inside(self, config: Any) -> Places:
        norms = {
            "post_attention_layernorm": "post_attention_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        }
        return {**super().inside(config), **norms}


class Olmo3Gguf(WindowedGguf, Olmo2Gguf):
    model_type = "olmo3"
    marker = WINDOW
    defaults = {PERIOD: 4}

    def rope_settings(self, config: Any) -> Metadata:
        settings = super().rope_settings(config)
        # llama.cpp reads the local base, and does not use it for this family.
        if settings[LOCAL_BASE] != settings["rope.freq_base"]:
            raise gguf_rope.unsaid("another rope_theta in the layers that slide")
        return settings


class Olmo2Mlx(MlxLayout):
    model_type = "olmo2"
    reads = "attention_bias"


class Olmo3Mlx(MlxLayout):
    model_type = "olmo3"
    reads = "attention_bias"

    def assumed(self, config: Any) -> Config:
        theta = config.rope_parameters[FULL]["rope_theta"]
        local_rope = {"rope_type": "default", "rope_theta": theta}
        ropes = config.rope_parameters | {SLIDING: local_rope}
        return super().assumed(config) | {"rope_parameters": ropes}


class Olmo2Family(Family):
    model_types = ("olmo2",)
    gguf = (Olmo2Gguf,)
    mlx = Olmo2Mlx


class Olmo3Family(Family):
    model_types = ("olmo3",)
    gguf = (Olmo3Gguf,)
    mlx = Olmo3Mlx
