"""Phi-3."""

from __future__ import annotations

from typing import Any

from stages.models.family import Family
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import GgufLayout, Shapes
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import EvenHeadsMlx


class Phi3Gguf(GgufLayout):
    architecture = "phi3"
    model_type = "phi3"
    has_head_size = False
    ropes = ("default", "longrope", "partial")
    inert = ("original_max_position_embeddings",)

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            "self_attn.qkv_proj": "attn_qkv",
            "mlp.gate_up_proj": "ffn_up",
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        original = settings.get(gguf_rope.ORIGINAL, settings["context_length"])
        return super().config(settings, shapes) | {"original_max_position_embeddings": original}


class Phi3Mlx(EvenHeadsMlx):
    model_type = "phi3"
    ropes = ("default", "longrope")
    has_partial_rope = True
    reads = "original_max_position_embeddings"


class Phi3Family(Family):
    model_types = ("phi3",)
    gguf = (Phi3Gguf,)
    mlx = Phi3Mlx
