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
from stages.targets.mlx_layout import MlxLayout, period_and_layers
from stages.targets.mlx_tower import Assumed, MlxTower
from stages.targets.transforms import PlusOne

# The bounds on logits and on attention scores. GGUF and transformers have the same keys for them.
CAP = "final_logit_softcapping"
_ATTENTION_CAP = "attn_logit_softcapping"
NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class EarlyGemmaGguf(GgufLayout):
    """The base of Gemma 2 and 3, whose norms multiply by one plus their weight."""

    # GGUF has no key for query_pre_attn_scalar. llama.cpp takes the head size for it, except in a
    # model with this number of layers, where it takes hidden_size / num_attention_heads.
    narrow_depth: int

    def outside(self, config: Any) -> Places:
        return plus_one(super().outside(config))

    def inside(self, config: Any) -> Places:
        return plus_one({**super().inside(config), **NORMS})

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        if settings["block_count"] == self.narrow_depth:
            query_scalar = settings["embedding_length"] // settings[HEADS]
        else:
            query_scalar = settings[HEAD_SIZE]
        return super().config(settings, shapes) | {
            "query_pre_attn_scalar": query_scalar,
            CAP: settings[CAP] or None,
        }


class Gemma2Gguf(EarlyGemmaGguf):
    architecture = "gemma2"
    model_type = "gemma2"
    head = "never"
    narrow_depth = 46
    keys = DENSE | {WINDOW: "sliding_window", CAP: CAP, _ATTENTION_CAP: _ATTENTION_CAP}
    defaults = {WINDOW: 4096, PERIOD: 2, CAP: 30.0, _ATTENTION_CAP: 50.0}

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        attention_cap = float(config.attn_logit_softcapping or 50)  # it cannot be left out
        return super().settings(config, shapes) | {
            _ATTENTION_CAP: attention_cap,
            PERIOD: period_of(config),
        }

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
    inert = (_ATTENTION_CAP,)

    def rope_settings(self, config: Any) -> Metadata:
        settings = super().rope_settings(config)
        return settings | {"rope.local.freq_base": settings[LOCAL_BASE]}  # Ollama's name for it


class GemmaMlx(MlxLayout):
    def assumed(self, config: Any) -> Config:
        # Attention may go both ways only within pictures.
        both_ways = "vision" if config.use_bidirectional_attention == "vision" else False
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
        local_theta = config.rope_parameters[SLIDING]["rope_theta"]
        period, _ = period_and_layers(config, SLIDING)
        return {"rope_local_base_freq": local_theta, "sliding_window_pattern": period}

    def assumed(self, config: Any) -> Config:
        local_theta = config.rope_parameters[SLIDING]["rope_theta"]
        local_rope = {"rope_type": "default", "rope_theta": local_theta}
        _, layer_types = period_and_layers(config, SLIDING)
        return super().assumed(config) | {
            CAP: None,
            _ATTENTION_CAP: None,
            "layer_types": layer_types,
            "rope_parameters": config.rope_parameters | {SLIDING: local_rope},
        }


class Gemma3TowerGguf(SiglipTowerGguf):
    projector = "gemma3"
    # llama.cpp transposes the input projection, and cannot do that in bfloat16.
    in_float32 = ("_embd", "input_projection")

    def places(self) -> Places:
        return {
            **super().places(),
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
            "multi_modal_projector.mm_soft_emb_norm": To("mm.soft_emb_norm", PlusOne()),
        }

    def settings(self) -> Metadata:
        patches_per_side = self.vision.image_size // self.vision.patch_size
        tokens_per_side = math.isqrt(self.config.mm_tokens_per_image)
        return super().settings() | {"projector.scale_factor": patches_per_side // tokens_per_side}


class Gemma3TowerMlx(MlxTower):
    renames = {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}
    needs_head = True  # for its scales: mlx-vlm copies only the codes from the embedding

    def text_keys(self) -> Config:
        return {
            "mm_tokens_per_image": self.config.mm_tokens_per_image,
            "rope_global_base_freq": self.text.rope_parameters[FULL]["rope_theta"],
        }

    def assumed(self) -> Assumed:
        uses_head = getattr(self.vision, "vision_use_head", True)
        return super().assumed() | {"vision_use_head": (uses_head, False)}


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
