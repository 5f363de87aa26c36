"""gpt-oss."""

from __future__ import annotations

from typing import Any

from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    DENSE,
    EXPERTS,
    PERIOD,
    WINDOW,
    GgufLayout,
    Shapes,
    period_of,
    periodic,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, MlxLayout
from stages.targets.transforms import Pick


def _gate_and_up(config: Any) -> tuple[Pick, Pick]:
    """Returns the transforms that take the gate's and up's biases from gate_up_proj_bias.

    That is [experts, 2 * width], with the gate's in the even columns and up's in the odd ones.
    """
    length = 2 * config.intermediate_size
    gate = Pick(tuple(range(0, length, 2)), axis=1)
    up = Pick(tuple(range(1, length, 2)), axis=1)
    return gate, up


class GptOssGguf(GgufLayout):
    architecture = "gpt-oss"
    model_type = "gpt_oss"
    head = "required"
    defaults = {PERIOD: 2}
    keys = {
        **DENSE,
        **EXPERTS,
        WINDOW: "sliding_window",
        "expert_feed_forward_length": "intermediate_size",
    }
    ropes = (*GgufLayout.ropes, "untruncated")

    def inside(self, config: Any) -> Places:
        gate, up = _gate_and_up(config)
        biases = (To("ffn_gate_exps.bias", gate), To("ffn_up_exps.bias", up))
        return {
            **super().inside(config),
            "post_attention_layernorm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.experts.gate_up_proj_bias": biases,
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | {PERIOD: period_of(config)}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        return super().config(settings, shapes) | {
            "layer_types": periodic(settings, settings[PERIOD])
        }


class GptOssMlx(MlxLayout):
    model_type = "gpt_oss"
    head = "required"
    reads = EXPERT_KEYS

    def inside(self, config: Any) -> Places:
        gate, up = _gate_and_up(config)
        biases = (To("mlp.experts.gate_proj.bias", gate), To("mlp.experts.up_proj.bias", up))
        return {
            "mlp.experts.gate_up_proj_bias": biases,
            "mlp.experts.down_proj_bias": "mlp.experts.down_proj.bias",
        }

    def assumed(self, config: Any) -> Config:
        return {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True}


class GptOssFamily(Family):
    model_types = ("gpt_oss",)
    gguf = (GptOssGguf,)
    mlx = GptOssMlx
    keeps_experts_stacked = True
