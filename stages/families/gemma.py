"""Gemma, from 1 to 3."""

from __future__ import annotations

import math
from typing import Any

from stages.models.family import Family, Vision
from stages.models.obeyed import FULL, SLIDING
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    DENSE,
    HEAD_SIZE,
    HEADS,
    LOCAL_BASE,
    PERIOD,
    WINDOW,
    GgufLayout,
    Shapes,
    WindowedGguf,
    period_of,
    periodic,
    plus_one,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import SiglipTowerGguf
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import (
    MlxLayout,
    period_and_layers,
)
from stages.targets.mlx_tower import Assumed, MlxTower
from stages.targets.transforms import PlusOne

CAP = "final_logit_softcapping"
NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class EarlyGemmaGguf(GgufLayout):
    narrow_depth: int  # llama.cpp knows by its layers the one model whose queries are scaled by width over heads

    def outside(self, config: Any) -> Places:
        return plus_one(super().outside(config))

    def inside(self, config: Any) -> Places:
        return plus_one({**super().inside(config), **NORMS})

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        is_narrow = settings["block_count"] == self.narrow_depth
        scalar = (
            settings["embedding_length"] // settings[HEADS] if is_narrow else settings[HEAD_SIZE]
        )
        return super().config(settings, shapes) | {
            "query_pre_attn_scalar": scalar,
            CAP: settings[CAP] or None,
        }


class Gemma2Gguf(EarlyGemmaGguf):
    architecture = "gemma2"
    model_type = "gemma2"
    head = "never"
    narrow_depth = 46
    keys = (
        DENSE | {WINDOW: "sliding_window"} | {key: key for key in (CAP, "attn_logit_softcapping")}
    )
    defaults = {WINDOW: 4096, PERIOD: 2, CAP: 30.0, "attn_logit_softcapping": 50.0}

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        cap = {
            "attn_logit_softcapping": float(config.attn_logit_softcapping or 50)
        }  # it cannot be left out
        return super().settings(config, shapes) | cap | {PERIOD: period_of(config)}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        return super().config(settings, shapes) | {
            "layer_types": periodic(settings, settings[PERIOD])
        }


class Gemma3Gguf(EarlyGemmaGguf, WindowedGguf):
    architecture = "gemma3"
    model_type = "gemma3_text"
    narrow_depth = 62
    keys = DENSE | {CAP: CAP}
    defaults = {WINDOW: 0, PERIOD: 6, LOCAL_BASE: 10000.0, CAP: 0}
    inert = ("attn_logit_softcapping",)

    def rope_settings(self, config: Any) -> Metadata:
        settings = super().rope_settings(config)
        return settings | {"rope.local.freq_base": settings[LOCAL_BASE]}  # Ollama's name for it


class GemmaMlx(MlxLayout):
    def assumed(self, config: Any) -> Config:
        both_ways = (
            config.use_bidirectional_attention == "vision" and "vision"
        )  # which is only for pictures
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "use_bidirectional_attention": both_ways,
        }


class Gemma2Mlx(GemmaMlx):
    model_type = "gemma2"
    ropes = ("default",)
    head = "never"
    reads = "query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping"


class Gemma3Mlx(GemmaMlx):
    model_type = "gemma3_text"
    reads = "query_pre_attn_scalar"

    def keys(self, config: Any) -> Config:
        local = config.rope_parameters[SLIDING]["rope_theta"]
        return {
            "rope_local_base_freq": local,
            "sliding_window_pattern": period_and_layers(config, SLIDING)[0],
        }

    def assumed(self, config: Any) -> Config:
        local = {
            "rope_type": "default",
            "rope_theta": config.rope_parameters[SLIDING]["rope_theta"],
        }
        return super().assumed(config) | {
            "final_logit_softcapping": None,
            "attn_logit_softcapping": None,
            "layer_types": period_and_layers(config, SLIDING)[1],
            "rope_parameters": config.rope_parameters | {SLIDING: local},
        }


class Gemma3TowerGguf(SiglipTowerGguf):
    projector = "gemma3"
    in_float32 = (
        "_embd",
        "input_projection",
    )  # llama.cpp transposes the second, and cannot in bfloat16

    def places(self) -> Places:
        return {
            **super().places(),
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
            "multi_modal_projector.mm_soft_emb_norm": To("mm.soft_emb_norm", PlusOne()),
        }

    def settings(self) -> Metadata:
        patches = self.vision.image_size // self.vision.patch_size
        return super().settings() | {
            "projector.scale_factor": patches // math.isqrt(self.config.mm_tokens_per_image)
        }


class Gemma3TowerMlx(MlxTower):
    renames = {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}
    needs_head = True  # for its scales: mlx-vlm copies only the codes from the embedding

    def text_keys(self) -> Config:
        return {
            "mm_tokens_per_image": self.config.mm_tokens_per_image,
            "rope_global_base_freq": self.text.rope_parameters[FULL]["rope_theta"],
        }

    def assumed(self) -> Assumed:
        return super().assumed() | {
            "vision_use_head": (getattr(self.vision, "vision_use_head", True), False)
        }


class GemmaFamily(Family):
    model_types = ("gemma",)
    is_always_tied = True


class Gemma2Family(Family):
    model_types = ("gemma2",)
    gguf = (Gemma2Gguf,)
    mlx = Gemma2Mlx


class Gemma3Family(Family):
    model_types = ("gemma3_text",)
    gguf = (Gemma3Gguf,)
    mlx = Gemma3Mlx


class Gemma3Vision(Vision):
    model_types = ("gemma3",)
    processor = ("gemma3", "Gemma3Processor")
    gguf = Gemma3TowerGguf
    mlx = Gemma3TowerMlx
